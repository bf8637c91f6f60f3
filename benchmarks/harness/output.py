"""The folder that a run of the benchmarks writes to."""

import subprocess
from dataclasses import replace
from pathlib import Path

import torch
import triton

from actfuse.dispatch.tables import Table, read_table, write_table
from harness.results import RESULTS, Results, Row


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
    merged: Table = {}
    for source in filter(Path.exists, sources):
        merged |= read_table(source)
    if merged:
        write_table(target, merged)
    return len(merged)
