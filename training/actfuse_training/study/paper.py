"""The table that a paper prints: activations by architecture, with and without DINO."""

from actfuse_training.study import best
from actfuse_training.study.drawing import DISPLAY_NAMES
from actfuse_training.study.grid import Condition
from actfuse_training.study.results import Entrants, Results, level_name, place
from actfuse_training.study.statistics import ALPHA, Estimate
from actfuse_training.study.tables import ABSENT, Bold, Row, Section, Table, interval

_DIFFERS, _DIVERGED = "*", "\N{DAGGER}"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "\n": " ",
        ABSENT: "--",
    }
)


def _column(results: Results, entrants: Entrants) -> list[str]:
    ranked, differences = results.ranking(entrants), results.against_baseline(entrants)
    top = next(iter(ranked.values()), None)

    def cell(act: str, e: Estimate) -> str:
        if e.mean is None:
            return "diverged"
        p = differences[act].p if act in differences else None
        text = interval(e) + _DIFFERS * (p is not None and p < ALPHA) + _DIVERGED * bool(e.diverged)
        return Bold(text) if top and len(ranked) > 1 and place(e) == place(top) else text

    return [cell(act, ranked[act]) if act in ranked else ABSENT for act in results.acts]


def _sections(results: Results, dino_levels: list[bool]) -> list[Section]:
    """One for each combination of the axes that are neither in the table nor chosen."""
    study, chosen = results.study, best.choices(results)
    inside = ["act", "seed", "arch", "dino", *(study.tuned if chosen else [])]
    outside = [axis for axis, levels in study.axes.items() if axis not in inside and levels[1:]]
    sections: dict[tuple[Condition, ...], Section] = {}
    for point in study.points({axis: study.axes[axis][:1] for axis in inside}):
        conditions = tuple(
            study.condition({**point, "arch": arch, "dino": dino})
            for arch in study.axes["arch"]
            for dino in dino_levels
        )
        columns = [
            _column(results, best.entrants(chosen.get(best.group_of(c), {})) if chosen else c)
            for c in conditions
        ]
        if any(cell != ABSENT for column in columns for cell in column):
            names = [DISPLAY_NAMES.get(act, act) for act in results.acts]
            rows = [list(row) for row in zip(names, *columns, strict=True)]
            heading = ", ".join(level_name(axis, point[axis]) for axis in outside)
            sections.setdefault(conditions, (heading, rows))
    return list(sections.values())


def _note(results: Results, sections: list[Section]) -> str:
    counts = sorted(
        {len(results.ended(c, a)) for c in results.conditions for a in results.acts} - {0}
    )
    seeds = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    note = "One seed." if counts == [1] else f"Mean ± half the 95% t interval over {seeds} seeds."
    if best.can_choose(results):
        note += (
            f" Each entry is at its best {best.tuned_names(results)}, chosen on validation images."
        )
    cells = [cell for _, rows in sections for row in rows for cell in row[1:]]
    if any(isinstance(cell, Bold) for cell in cells):
        note += " Bold: ranks first."
    if counts != [1] and len(results.acts) > 1:
        baseline = DISPLAY_NAMES.get(results.baseline, results.baseline)
        note += f" {_DIFFERS}: differs from {baseline} (paired t test at 5%, Holm's correction)."
    if any(_DIVERGED in cell for cell in cells):
        note += f" {_DIVERGED}: without the seeds that diverged."
    return note


def table(results: Results) -> Table:
    study, dino_levels = results.study, sorted(results.study.axes["dino"])
    columns = [
        f"{level_name('arch', arch)}, {'DINO' if dino else 'scratch'}"
        for arch in study.axes["arch"]
        for dino in dino_levels
    ]
    sections = _sections(results, dino_levels)
    title = f"Test accuracy (%) on {study.data['name']}"
    align = "l" + "r" * len(columns)
    return Table(title, _note(results, sections), ["activation", *columns], align, sections)


def _escaped(text: str) -> str:
    return text.translate(_LATEX)


def _with_marks(text: str) -> str:
    marked = _escaped(text).replace(_DIFFERS, "$^*$").replace(_DIVERGED, r"$^\dagger$")
    return rf"\textbf{{{marked}}}" if isinstance(text, Bold) else marked


def _latex_row(cells: Row) -> str:
    return " & ".join(cells) + r" \\"


def as_latex(paper: Table) -> str:
    archs, starts = zip(*(column.split(", ") for column in paper.columns[1:]), strict=True)
    span, width = len(set(starts)), len(paper.columns)
    lines = [
        "% Written by actfuse report, which replaces it each time.",
        r"% Needs \usepackage{booktabs, graphicx}.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escaped(paper.title)}. {_with_marks(paper.note)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'c' * (width - 1)}}}",
        r"\toprule",
        _latex_row(["", *(rf"\multicolumn{{{span}}}{{c}}{{{arch}}}" for arch in archs[::span])]),
        " ".join(rf"\cmidrule(lr){{{i}-{i + span - 1}}}" for i in range(2, width + 1, span)),
        _latex_row(["Activation", *(start[0].upper() + start[1:] for start in starts)]),
    ]
    for heading, rows in paper.sections:
        lines.append(r"\midrule")
        if heading:
            lines.append(rf"\multicolumn{{{width}}}{{l}}{{\textit{{{_escaped(heading)}}}}} \\")
        for name, *cells in rows:
            label = name if name.isalnum() else rf"\texttt{{{_escaped(name)}}}"
            lines.append(_latex_row([label, *map(_with_marks, cells)]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])
