"""The folder that a run of the benchmarks writes to."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import torch
import triton

from actfuse import search
from harness.results import RESULTS, Results, Row, write_text


def checked_out_commit() -> str:
    try:
        command = ["git", "-C", str(RESULTS.parent), "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):  # a copy without its history
        return "unknown"


class StampedResults(Results):
    """`<gpu>.csv`, with each new row marked by what measured it."""

    def __init__(self, folder: Path, gpu: str, commit: str | None = None) -> None:
        super().__init__(folder / f"{gpu}.csv")
        versions = {"torch": str(torch.__version__), "triton": triton.__version__}
        self._stamp = {"gpu": gpu, "commit": commit or checked_out_commit(), **versions}

    def record(self, rows: list[Row]) -> None:
        self.add(replace(row, **self._stamp) for row in rows)


def merge_tuning_tables(sources: list[Path], target: Path) -> int:
    """Later sources win, and missing ones are passed over. Returns the number of layers."""
    plans: dict[str, list[str]] = {}
    for source in filter(Path.exists, sources):
        table = json.loads(source.read_bytes())
        if table["version"] != search.TABLE_VERSION:
            raise ValueError(
                f"{source} has version {table['version']}, and this code reads "
                f"{search.TABLE_VERSION}"
            )
        plans |= table["plans"]
    if plans:
        table = {"version": search.TABLE_VERSION, "plans": plans}
        write_text(target, json.dumps(table, indent=1, sort_keys=True) + "\n")
    return len(plans)
