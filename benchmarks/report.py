"""Writes the tables and the chart in the docs from benchmarks/results/<gpu>.csv.

Given a folder that `gpu_check.py` wrote, it first takes in that run's results.
"""

import argparse
import re
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / name) for name in ("benchmarks", "kernels", "models", "training")]

from harness import tables, targets  # noqa: E402
from harness.output import merge_tuning_tables  # noqa: E402
from harness.results import REHEARSAL, Results, Row, read_rows, write_text  # noqa: E402
from matplotlib import rc_context  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402

from actfuse.dispatch.tables import SHIPPED  # noqa: E402

NOT_MEASURED = "Speed on a GPU is not measured: there is no results file yet."
_BLOCK = re.compile(r"(<!-- results -->\n).*?(<!-- /results -->)", re.DOTALL)


def _measured(path: Path) -> list[Row]:
    rows = read_rows(path)
    if any(row.gpu == REHEARSAL for row in rows):
        raise ValueError(f"{path} comes from a rehearsal, and holds no measurement")
    return rows


def take_in(folder: Path, results: Path, shipped_tables: Path | None) -> None:
    runs = {path: _measured(path) for path in sorted(folder.glob("*.csv"))}
    if not runs:
        raise ValueError(f"{folder} holds no results CSV")
    for path, rows in runs.items():
        Results(results / path.name).add(rows)
        if shipped_tables is not None:
            tuned = path.with_suffix(".json")
            if not tuned.exists():
                raise ValueError(f"there is no tuning table {tuned}: the run searched no layer")
            shipped = shipped_tables / tuned.name
            merge_tuning_tables([shipped, tuned], shipped)


def draw_chart(rows: list[Row], path: Path) -> None:
    """Each case's speed-up over its best peer. Losses point left."""
    ratios = {}
    for (key, pass_), impls in targets.by_case(rows).items():
        if pass_ == targets.BOTH:
            with suppress(KeyError):
                ratios[str(key)] = targets.speedup(impls)
    figure = Figure(figsize=(8, 1.2 + 0.17 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [r - 1 for r in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, 1.1 * max([1, *ratios.values()])), ylim=(len(ratios), -1), title=rows[0].gpu)
    axes.set_xlabel("Speed-up over the best peer, forward + backward")
    axes.tick_params("y", labelsize=7)
    with rc_context({"svg.hashsalt": "actfuse", "svg.fonttype": "none"}):  # a small, stable file
        figure.savefig(path, metadata={"Date": None})


def _fill(page: Path, blocks: list[str]) -> None:
    text = page.read_text(encoding="utf-8")
    body = "\n\n".join(blocks or [NOT_MEASURED])
    write_text(page, _BLOCK.sub(lambda found: f"{found[1]}{body}\n{found[2]}", text))


def write_docs(root: Path) -> None:
    """Between the marks `results` and `/results`: the README gets only the targets' figures."""
    manual, readme = [], []
    for path in sorted((root / "benchmarks" / "results").glob("*.csv")):
        if rows := _measured(path):
            chart = f"benchmarks-{path.stem}.svg"
            draw_chart(rows, root / "docs" / chart)
            source, alt = tables.provenance(rows), "Speed-up of each case"
            manual += [source, tables.targets(rows), f"![{alt}]({chart})", tables.comparisons(rows)]
            readme += [source, tables.targets(rows, brief=True)]
    _fill(root / "docs" / "benchmarks.md", manual)
    _fill(root / "README.md", readme)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="the --out of gpu_check.py")
    parser.add_argument("--ship-table", action="store_true", help="also take its tuning table")
    options = parser.parse_args()
    if options.ship_table and not options.folder:
        parser.error("--ship-table needs a folder")
    try:
        if options.folder:
            shipped = SHIPPED if options.ship_table else None
            take_in(options.folder, ROOT / "benchmarks" / "results", shipped)
        write_docs(ROOT)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
