"""A study's runs as read back from its folder, the comparisons between them, and results.csv."""

import csv
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from actfuse_models import ARCHITECTURES
from actfuse_training.overrides import MODEL_KEYS, as_text
from actfuse_training.run_folder import Record, read_metrics
from actfuse_training.study.functions import properties
from actfuse_training.study.grid import (
    Cell,
    Condition,
    Point,
    Run,
    Study,
    activation_problem,
    choose_baseline,
)
from actfuse_training.study.statistics import BySeed, Estimate, difference, estimate, holm

CSV_VERSION = 1

_WORDING = {
    "depth": "depth {}",
    "init": "{} init",
    "input_scale": "{} input",
    "loss": "{} loss",
    "lr": "lr {:g}",
}


def level_name(axis: str, level: Any) -> str:
    if axis == "dino":
        return "after DINO" if level else "from scratch"
    if axis == "arch":
        return ARCHITECTURES[level].title
    if level is None:
        return f"default {axis}"
    return _WORDING[axis].format(level) if axis in _WORDING else f"{axis} {as_text(level)}"


@dataclass(frozen=True)
class EndedRun:
    """A run that has ended."""

    result: Record
    records: list[Record]

    @functools.cached_property
    def losses(self) -> np.ndarray:
        """The loss at every step of the finished epochs."""
        return np.array([loss for record in self.records for loss in record["step_losses"]])

    @property
    def mean_loss(self) -> float:
        """The area under the curve: the sooner the loss falls, the lower."""
        return float(self.losses.mean())

    @property
    def roughness(self) -> float:
        """The root mean square of the change from one step to the next."""
        return float(np.sqrt(np.mean(np.diff(self.losses) ** 2))) if len(self.losses) > 1 else 0.0

    def saturation(self, key: str) -> np.ndarray:
        """(epochs, layers), with NaN for what was not finite."""
        rows = [[layer[key] for layer in record["saturation"]] for record in self.records]
        return np.array(rows, dtype=float)

    @property
    def stalled_layers(self) -> list[str]:
        """The layers that had stopped learning at the end of any epoch."""
        return list(dict.fromkeys(name for r in self.records for name in r["stalled_layers"]))


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    folder: Path
    dino: EndedRun | None
    tuning: EndedRun | None

    @property
    def status(self) -> str:
        for phase in (self.dino, self.tuning):
            if phase and phase.result["status"] == "diverged":
                return "diverged"
        return "completed" if self.tuning else "unfinished"


Measure = Callable[[EndedRun], float]
Entrants = Condition | Mapping[str, Condition]  # one for all activations, or one for each


def accuracy(phase: EndedRun) -> float:
    return phase.result["test_accuracy"]


def place(e: Estimate) -> tuple[float, float]:
    """Sorts accuracies: fewest diverged seeds first, and then the highest mean."""
    return e.diverged / (e.diverged + len(e.values)), -(e.mean or 0)


def changed_axes(a: Condition, b: Condition) -> list[str]:
    return [axis for axis, level in a.levels.items() if b.levels.get(axis, level) != level]


class Results:
    def __init__(self, path: Path, baseline: str | None = None) -> None:
        self.study = study = Study.read(path)
        self.baseline = choose_baseline(study.axes["act"], baseline or study.baseline)
        self.outcomes = [_read(study, path, cell) for cell in study.cells()]
        self._groups: dict[tuple[Condition, str], list[Outcome]] = {}
        for outcome in self.outcomes:
            if outcome.status != "unfinished":
                self._groups.setdefault(outcome.cell[:2], []).append(outcome)
        if not self._groups:
            raise ValueError(f"no run of the study in {path} has ended yet")
        with_runs = {act for _, act in self._groups}
        self.acts: list[str] = [act for act in study.axes["act"] if act in with_runs]
        self._points: dict[Condition, list[Point]] = {}
        for point in study.points({"act": [None], "seed": [None]}):
            self._points.setdefault(study.condition(point), []).append(point)
        planned = list(self._points)
        self.conditions = [c for c in planned if any((c, a) in self._groups for a in self.acts)]
        self.levels = {
            axis: list(dict.fromkeys(c.levels[axis] for c in planned if axis in c.levels))
            for axis in ("arch", "depth", "init", "input_scale", "loss", "lr", *study.keys, "dino")
        }
        sizes = [o.tuning.result.get("test_images") for o in self.outcomes if o.tuning]
        self.test_images: int | None = next(filter(None, sizes), None)
        self.resolution = 100 / self.test_images if self.test_images else 0.0

    def name(self, condition: Condition, *, without: Sequence[str] = ()) -> str:
        """Names it by the axes on which the study's conditions differ, or else by its model."""
        varied = [axis for axis, levels in self.levels.items() if len(levels) > 1]
        axes = [axis for axis in varied if axis not in without and axis in condition.levels]
        axes = axes or [axis for axis in ("arch", "depth") if axis not in without]
        return ", ".join(level_name(axis, condition.levels[axis]) for axis in axes)

    def model_name(self, condition: Condition) -> str:
        axes = [axis for axis in condition.levels if axis in ("arch", "depth", *MODEL_KEYS)]
        return ", ".join(level_name(axis, condition.levels[axis]) for axis in axes)

    def ended(self, entrants: Entrants, act: str) -> list[Outcome]:
        condition = entrants if isinstance(entrants, Condition) else entrants.get(act)
        return self._groups.get((condition, act), []) if condition else []

    def completed(self, entrants: Entrants, act: str) -> dict[int, EndedRun]:
        ended = self.ended(entrants, act)
        return {o.cell.seed: o.tuning for o in ended if o.tuning and o.status == "completed"}

    def by_seed(self, entrants: Entrants, act: str, measure: Measure = accuracy) -> BySeed:
        values = {seed: measure(phase) for seed, phase in self.completed(entrants, act).items()}
        return {o.cell.seed: values.get(o.cell.seed) for o in self.ended(entrants, act)}

    def ranking(self, entrants: Entrants) -> dict[str, Estimate]:
        """Best first: by the fraction of seeds that diverged, and then by accuracy."""
        found = {
            act: estimate(self.by_seed(entrants, act), self.resolution)
            for act in self.acts
            if self.ended(entrants, act)
        }
        return {act: found[act] for act in sorted(found, key=lambda act: place(found[act]))}

    def against_baseline(
        self, entrants: Entrants, measure: Measure = accuracy
    ) -> dict[str, Estimate]:
        base = self.by_seed(entrants, self.baseline, measure)
        resolution = self.resolution if measure is accuracy else 0.0
        return holm(
            {
                act: difference([self.by_seed(entrants, act, measure)], [base], resolution)
                for act in self.ranking(entrants)
                if act != self.baseline
            }
        )

    def effects(self, axis: str) -> Iterator[tuple[Condition, Condition, dict[str, Estimate]]]:
        """Each condition against the one that differs only in having the first level of `axis`."""
        first = False if axis == "dino" else self.study.axes[axis][0]
        for condition in self.conditions:
            control = self._control(condition, axis, first)
            if control != condition and control in self.conditions:
                family = {
                    act: difference(
                        [self.by_seed(condition, act)],
                        [self.by_seed(control, act)],
                        self.resolution,
                    )
                    for act in self.acts
                }
                yield condition, control, holm(family)

    def _control(self, condition: Condition, axis: str, first: Any) -> Condition:
        """It may differ in more: each architecture has its own default depth and sizes."""
        controls = [self.study.condition({**p, axis: first}) for p in self._points[condition]]
        return min(controls, key=lambda control: len(changed_axes(condition, control)))

    def pooled(
        self, these: list[tuple[Condition, str]], those: list[tuple[Condition, str]]
    ) -> Estimate:
        """One group's mean accuracy minus another's, with one sample for each seed."""
        a, b = ([self.by_seed(*key) for key in side] for side in (these, those))
        return difference(a, b, self.resolution)


def _read_run(study: Study, path: Path, run: Run) -> EndedRun | None:
    result = study.result(path, run)
    if result is None:
        return None
    plan = study.plan(run)
    completed = result["status"] == "completed"
    epochs = plan.epochs if completed else (result["diverged_step"] - 1) // plan.steps_per_epoch
    return EndedRun(result, read_metrics(path / run.folder, epochs=epochs))


def _read(study: Study, path: Path, cell: Cell) -> Outcome:
    runs = study.runs(cell)
    ended = [_read_run(study, path, run) for run in runs]
    return Outcome(cell, runs[-1].folder, ended[0] if cell.condition.dino else None, ended[-1])


_SCORE_COLUMNS = ("test_accuracy", "test_balanced_accuracy", "test_auc", "test_loss", "train_loss")
_COST_COLUMNS = ("steps", "images_per_second", "peak_memory_bytes", "backend", "device")


def _row(outcome: Outcome, keys: list[str]) -> Record:
    condition, act, seed = outcome.cell
    tuning = outcome.tuning.result if outcome.tuning else {}
    dino = outcome.dino.result if outcome.dino else {}
    failed = next((r for r in (dino, tuning) if r.get("status") == "diverged"), {})
    done = outcome.tuning if outcome.status == "completed" else None
    return {
        # A spreadsheet would evaluate a leading minus sign. --act accepts this prefix.
        "act": act if act[0].isalnum() else f"f(x) = {act}",
        **{
            axis: level
            for axis, level in condition._asdict().items()
            if axis not in ("lr", "overrides")
        },
        "seed": seed,
        "status": outcome.status,
        **{key: tuning.get(key) for key in _SCORE_COLUMNS},
        "mean_loss": done and done.mean_loss,
        "loss_roughness": done and done.roughness,
        "flat_share": done and float(done.saturation("flat")[-1].mean()),
        "dead_share": done and float(done.saturation("dead")[-1].mean()),
        "stalled_layers": outcome.tuning and len(outcome.tuning.stalled_layers),
        "monotonic": None if activation_problem(act) else properties(act).monotonic,
        "dino_knn_accuracy": dino.get("knn_accuracy"),
        "dino_collapsed": dino.get("collapsed"),
        "diverged_phase": failed.get("phase"),
        "diverged_step": failed.get("diverged_step"),
        **{key: tuning.get(key) for key in _COST_COLUMNS},
        "folder": outcome.folder.as_posix(),
        "version": CSV_VERSION,
        "lr": condition.lr,  # new columns go last, so that no other moves
        "val_accuracy": tuning.get("val_accuracy"),
        **{key: condition.levels.get(key) for key in keys},
    }


def as_csv(results: Results) -> str:
    """A row for every cell, finished or not."""
    rows = [_row(outcome, results.study.keys) for outcome in results.outcomes]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
