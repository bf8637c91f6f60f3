"""Results as Markdown tables, which also read well in a terminal."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from harness.results import OURS, REHEARSAL, Row
from harness.targets import best_peer, by_case, standings

REHEARSAL_BANNER = (
    "REHEARSAL: no GPU, tiny shapes, and every time is set to 1. Nothing was measured."
)


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = [list(map(str, line)) for line in (header, *lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{1 if value < 1000 else 0}f}"


def _rate(row: Row) -> str:
    if row.flops:
        return f"{row.flops / row.median_us / 1e6:.0f} TFLOP/s"
    return f"{row.bytes / row.median_us / 1e3:,.0f} GB/s" if row.bytes else ""


def provenance(rows: Sequence[Row]) -> str:
    if any(row.gpu == REHEARSAL for row in rows):
        return REHEARSAL_BANNER
    builds = sorted({(row.gpu, row.torch, row.triton, row.commit) for row in rows})
    return " ".join("On {} with torch {} and Triton {}, at {}.".format(*build) for build in builds)


def every_row(rows: Iterable[Row]) -> str:
    """`actfuse is` gives each implementation's time over that of the default choice."""
    header = ["case", "pass", "impl", "us", "p10-p90", "floor", "rate", "actfuse is", "wall us"]
    lines = []
    for (key, pass_), impls in by_case(rows).items():
        for row in sorted(impls.values(), key=lambda row: row.median_us):
            ratio = f"{row.median_us / impls[OURS].median_us:.2f}x" if OURS in impls else ""
            spread = f"{(row.p90_us - row.p10_us) / row.median_us:.0%}"
            times = _number(row.median_us), spread, _number(row.floor_us)
            lines.append([key, pass_, row.impl, *times, _rate(row), ratio, _number(row.wall_us)])
    return table(header, lines)


def comparisons(rows: Iterable[Row], pass_: str = "fwd_bwd") -> str:
    """One line for each case: the default choice against its best peer, won or lost."""
    header = ["Case", "actfuse, us", "Floor, us", "Rate", "Best peer", "Its time, us", "Speed-up"]
    lines = []
    for (key, found), impls in by_case(rows).items():
        if found == pass_ and (ours := impls.get(OURS)):
            against = ["not measured", "", ""]
            with suppress(KeyError):
                peer = best_peer(impls)
                ratio = peer.median_us / ours.median_us
                against = [
                    peer.impl,
                    _number(peer.median_us),
                    f"{ratio:.2f}x" + " (loss)" * (ratio < 1),
                ]
            times = _number(ours.median_us), _number(ours.floor_us)
            lines.append([key, *times, _rate(ours), *against])
    return table(header, lines)


def targets(rows: Iterable[Row], *, brief: bool = False) -> str:
    header = ["Target", "Goal", "Figure", "Verdict", "Cases", "Worst case", "Its us", "Floor, us"]
    lines = []
    for target, verdict, measured, figure, _, worst in standings(rows):
        goal = ("<= " if target.at_most else ">= ") + target.style.format(target.goal)
        found = "" if figure is None else target.style.format(figure)
        where = ["", "", ""]
        if worst is not None:
            where = [
                f"{worst.key} {worst.pass_}",
                _number(worst.median_us),
                _number(worst.floor_us),
            ]
        lines.append([target.name, goal, found, verdict, f"{measured}/{len(target.cases)}", *where])
    shown = slice(4 if brief else None)
    return table(header[shown], (line[shown] for line in lines))
