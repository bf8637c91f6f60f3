"""The report's tables as plain text cells, which the page and the terminal both show."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from actfuse_training.study.functions import REACH, properties
from actfuse_training.study.grid import Condition
from actfuse_training.study.results import EndedRun, Results, accuracy, changed_axes, level_name
from actfuse_training.study.statistics import Estimate, holm

ABSENT = "\N{EN DASH}"
Row = list[str]
Section = tuple[str, list[Row]]  # under a heading


class Bold(str):
    """A cell that stands out."""

    bold = True


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    columns: Row
    align: str  # l or r for each column
    sections: list[Section]


def number(value: float | None, form: str) -> str:
    return ABSENT if value is None else format(value, form).replace("-", "\N{MINUS SIGN}")


def interval(e: Estimate, form: str = ".2f") -> str:
    margin = "" if e.margin is None else f" ± {e.margin:{form.lstrip('+')}}"
    return number(e.mean, form) + margin


def test_cells(e: Estimate, *words: str) -> Row:
    p = "<0.001" if e.p is not None and e.p < 0.001 else number(e.p, ".3f")
    return [interval(e, "+.2f"), p, e.verdict(*words)]


def seed_count(e: Estimate) -> str:
    return f"{len(e.values)}" + (f" (+{e.diverged} diverged)" if e.diverged else "")


def _mean(values: Iterable[float | None], form: str) -> str:
    known = [value for value in values if value is not None and np.isfinite(value)]
    return number(statistics.fmean(known) if known else None, form)


def _by_condition(results: Results, rows: Callable[[Condition], Iterable[Row]]) -> list[Section]:
    return [(results.name(condition), list(rows(condition))) for condition in results.conditions]


def ranking(results: Results) -> Table:
    def rows(condition: Condition) -> Iterator[Row]:
        differences = results.against_baseline(condition)
        for act, e in results.ranking(condition).items():
            test = test_cells(differences[act]) if act in differences else ["", "", "baseline"]
            yield [act, seed_count(e), interval(e), *test]

    return Table(
        "Ranking by test accuracy",
        f"Percent, as mean ± half the 95% t interval over seeds. Differences from "
        f"{results.baseline} are paired by seed, and p is Holm-adjusted within each block. A tie "
        "is a difference within the noise; it does not show that two activations are equal.",
        ["activation", "seeds", "accuracy", "difference", "p", "verdict"],
        "lrrrrl",
        _by_condition(results, rows),
    )


def effect_name(results: Results, axis: str, condition: Condition, control: Condition) -> str:
    if axis == "dino":
        return results.name(condition, without=[axis])
    changed = changed_axes(condition, control)
    sides = (", ".join(level_name(a, c.levels[a]) for a in changed) for c in (condition, control))
    rest = results.name(condition, without=changed)
    return " vs ".join(sides) + (f" ({rest})" if rest else "")


def effect(results: Results, axis: str) -> Table | None:
    """What changing one setting does to each activation."""
    sections = []
    for condition, control, family in results.effects(axis):
        rows = []
        for act, e in family.items():
            # Only the paired seeds, so that the two means differ by the reported difference.
            runs = [results.completed(side, act) for side in (control, condition)]
            seeds = runs[0].keys() & runs[1].keys()
            sides = [_mean((accuracy(side[seed]) for seed in seeds), ".2f") for side in runs]
            if axis == "dino":
                paired = [o for o in results.ended(condition, act) if o.cell.seed in seeds]
                ran = [o.dino.result for o in paired if o.dino]
                sides.insert(0, _mean((result.get("knn_accuracy") for result in ran), ".2f"))
            rows.append([act, seed_count(e), *sides, *test_cells(e)])
        if axis == "dino" and len(family) > 1:
            e = results.pooled([(condition, a) for a in family], [(control, a) for a in family])
            rows.append(["(mean of all)", seed_count(e), "", "", "", *test_cells(e)])
        sections.append((effect_name(results, axis, condition, control), rows))
    names = {
        "arch": "the architecture",
        "init": "the initial weights",
        "input_scale": "input scale",
        "loss": "the loss",
        "lr": "the learning rate",
    }
    title = f"Effect of {names.get(axis, axis)}"
    note = "Points of test accuracy, paired by seed; p is Holm-adjusted over a block's activations."
    sides = ["control", "changed"]
    if axis == "dino":
        title, sides = "Gain from DINO", ["k-NN", "scratch", "DINO"]
        note += " Both sides fine-tune equally long, so DINO's steps are extra."
        note += " k-NN is the accuracy of DINO's features before fine-tuning."
        note += " The mean of all is a test of its own."
    columns = ["activation", "seeds", *sides, "difference", "p", "verdict"]
    align = "l" + "r" * (len(columns) - 2) + "l"
    return Table(title, note, columns, align, sections) if sections else None


def monotonicity(results: Results) -> Table | None:
    monotonic = [act for act in results.acts if properties(act).monotonic]
    others = [act for act in results.acts if act not in monotonic]
    if not monotonic or not others:
        return None
    family = holm(
        {
            c: results.pooled([(c, act) for act in others], [(c, act) for act in monotonic])
            for c in results.conditions
        }
    )
    return Table(
        "Non-monotonic against monotonic",
        f"Mean test accuracy of {', '.join(others)} minus that of {', '.join(monotonic)}, "
        "paired by seed; p is Holm-adjusted over the rows. It holds for these functions only: "
        "a single weak one can decide it.",
        ["condition", "seeds", "difference", "p", "verdict"],
        "lrrrl",
        [("", [[results.name(c), seed_count(e), *test_cells(e)] for c, e in family.items()])],
    )


def smoothed(losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the mean loss over a window of 5% of the run around each."""
    window = max(1, len(losses) // 20)
    sums = np.concatenate([[0.0], losses.cumsum()])
    means = (sums[window:] - sums[:-window]) / window
    return np.arange(len(means)) + (window + 1) / 2, means


def _steps_to_halfway(runs: dict[int, EndedRun], baseline: dict[int, EndedRun]) -> str:
    steps = []
    for seed in runs.keys() & baseline.keys():
        goal = smoothed(baseline[seed].losses)[1][[0, -1]].mean()
        at, losses = smoothed(runs[seed].losses)
        steps.append(at[(losses <= goal).argmax()] if (losses <= goal).any() else None)
    missed = steps.count(None)
    return f"never in {missed} of {len(steps)}" if missed else _mean(steps, ",.0f")


def convergence(results: Results) -> Table:
    measures = (
        (lambda phase: phase.mean_loss, ("slower", "faster")),
        (lambda phase: phase.roughness, ("less even", "more even")),
    )

    def rows(condition: Condition) -> Iterator[Row]:
        baseline = results.completed(condition, results.baseline)
        tests = [results.against_baseline(condition, measure) for measure, _ in measures]
        for act in results.ranking(condition):
            runs = results.completed(condition, act)
            row = [act, _steps_to_halfway(runs, baseline)]
            for (measure, words), test in zip(measures, tests, strict=True):
                row.append(_mean(map(measure, runs.values()), ".4f"))
                e = test.get(act)
                row += [interval(e, "+.4f"), e.verdict(*words)] if e else ["", "baseline"]
            yield row

    versus = ["difference", "verdict"]
    return Table(
        "How fast and how evenly the training loss falls",
        "Halfway is the step at which the smoothed loss has fallen half as far as "
        f"{results.baseline}'s does in all. Mean loss is over all steps. Roughness is the root "
        "mean square change from step to step; much of it comes from the batches, which paired "
        "runs share, and it grows as a model learns to tell easy batches from hard ones. "
        "Differences and verdicts are as in the ranking.",
        ["activation", "halfway", "mean loss", *versus, "roughness", *versus],
        "lrrrlrrl",
        _by_condition(results, rows),
    )


def saturation(results: Results) -> Table:
    forms = {"flat": ".1%", "dead": ".1%", "spread": ".2f", "grad_norm": "#.2g"}

    def rows(condition: Condition) -> Iterator[Row]:
        for act in results.ranking(condition):
            runs = results.completed(condition, act).values()
            means = [
                _mean((value for run in runs for value in run.saturation(key)[-1]), form)
                for key, form in forms.items()
            ]
            ended = results.ended(condition, act)
            stalled = sum(any(p and p.stalled_layers for p in (o.dino, o.tuning)) for o in ended)
            yield [act, *means, f"{stalled} of {len(ended)}"]

    return Table(
        "Saturation at the end of training",
        "Means over layers and seeds, on the probe batch. Flat: pre-activations whose derivative "
        "is under 0.01 in size. Dead: units that are flat on the whole batch. Spread: the standard "
        "deviation of the pre-activations. Stalled: runs in which a layer stopped learning.",
        ["activation", "flat", "dead", "spread", "gradient norm", "stalled"],
        "lrrrrr",
        _by_condition(results, rows),
    )


def _speed(phases: Sequence[EndedRun]) -> Row:
    results = [phase.result for phase in phases if phase.result["status"] == "completed"]
    if not results:
        return [ABSENT, ABSENT]
    speeds = [r["images_per_second"] for r in results if r["backend"] in ("triton", "eager")]
    peaks = [r["peak_memory_bytes"] / 2**20 for r in results if r["peak_memory_bytes"]]
    return [
        f"{statistics.median(speeds):,.0f}" if speeds else "interpreted",
        f"{max(peaks):,.0f}" if peaks else "not measured",
    ]


def speed(results: Results) -> Table:
    with_dino = any(condition.dino for condition in results.conditions)
    sections = []
    for model in dict.fromkeys(map(results.model_name, results.conditions)):
        rows = []
        alike = [c for c in results.conditions if results.model_name(c) == model]
        for act in results.acts:
            ended = [outcome for c in alike for outcome in results.ended(c, act)]
            row = [act, *_speed([o.tuning for o in ended if o.tuning])]
            rows.append(row + (_speed([o.dino for o in ended if o.dino]) if with_dino else []))
        sections.append((model, rows))
    columns = ["activation", "images/s", "peak MiB"]
    columns += ["DINO images/s", "DINO peak MiB"] if with_dino else []
    return Table(
        "Speed and memory",
        "The median over runs of the training steps' throughput, and the largest peak of GPU "
        "memory. They include whatever else loaded the machine, so they are not a benchmark.",
        columns,
        "l".ljust(len(columns), "r"),
        sections,
    )


def incidents(results: Results) -> Table | None:
    rows = []
    for outcome in results.outcomes:
        condition, act, seed = outcome.cell
        events = []
        for name, phase in (("DINO", outcome.dino), ("fine-tuning", outcome.tuning)):
            if phase and phase.result["status"] == "diverged":
                events.append(f"{name} diverged at step {phase.result['diverged_step']}")
            if phase and phase.result.get("collapsed"):
                events.append(f"{name} collapsed")
            if phase and (layers := phase.stalled_layers):
                more = f" and {len(layers) - 1} more" if len(layers) > 1 else ""
                events.append(f"{layers[0]}{more} stalled in {name}")
        if events:
            rows.append([act, results.name(condition), str(seed), "; ".join(events)])
    note = "A diverged run has no accuracy. The others count like any run."
    columns = ["activation", "condition", "seed", "what happened"]
    return Table("Runs that went wrong", note, columns, "llrl", [("", rows)]) if rows else None


def functions(acts: Iterable[str], *, formulas: bool = True) -> Table:
    def row(act: str) -> Row:
        found = properties(act)
        left, right = found.flat_tails
        least = found.minimum
        return [
            found.name + ("" if found.defined else " (not finite everywhere)"),
            *([found.formula] if formulas else []),
            *("yes" if flag else "no" for flag in (found.monotonic, found.smooth, found.learnable)),
            "both" if left and right else "left" if left else "right" if right else "none",
            f"{number(least[1], '.3f')} at {number(least[0], '.2f')}" if least else ABSENT,
        ]

    columns = ["activation", *(["formula"] if formulas else [])]
    columns += ["monotonic", "smooth", "learnable", "flat tails", "minimum"]
    return Table(
        "Properties of the functions",
        f"From their values for x from \N{MINUS SIGN}{REACH} to {REACH}. Smooth: the derivative "
        "has no jump. A tail is flat if the derivative at that end is under 0.01 in size.",
        columns,
        "r".rjust(len(columns), "l"),
        [("", [row(act) for act in acts])],
    )
