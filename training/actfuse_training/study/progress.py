"""Progress over a whole study, and the time that is left."""

import datetime
import time
from collections.abc import Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from actfuse_training.overrides import MODEL_KEYS
from actfuse_training.run_folder import Record
from actfuse_training.study.grid import RUNS, Run

_DINO_STEP = 3  # a DINO step's cost in fine-tuning steps, assumed until one is timed
_LOG_SECONDS = 30

Kind = tuple[str, str, int | None, str]  # runs whose steps take about the same time


def _kind(run: Run) -> Kind:
    config = run.config
    sizes = [pair for pair in config.overrides.items() if pair[0] in MODEL_KEYS]
    return config.phase, config.arch, config.depth, str(sizes)


def _relative_cost(kind: Kind) -> float:
    return (kind[2] or 1) * (_DINO_STEP if kind[0] == "pretrain" else 1)


class Forecast:
    """Times each kind of run as it goes, with its start-up and evaluation."""

    def __init__(self, steps: Mapping[Run, int], workers: int) -> None:
        self.left, self._steps, self._workers = dict(steps), dict(steps), workers
        self._seen: dict[Run, float] = {}
        self._timed: dict[Kind, tuple[float, int]] = {}  # seconds and steps

    def start(self, run: Run, now: float) -> None:
        self._seen[run] = now

    def resume(self, run: Run, done: int) -> None:
        self.left[run] = self._steps[run] - done

    def advance(self, run: Run, done: int, now: float) -> None:
        seconds, steps = self._timed.get(_kind(run), (0.0, 0))
        made = self.left[run] - (self._steps[run] - done)
        self._timed[_kind(run)] = seconds + now - self._seen[run], steps + made
        self._seen[run] = now
        self.left[run] -= made

    def seconds_left(self) -> float | None:
        rates = {kind: seconds / steps for kind, (seconds, steps) in self._timed.items() if steps}
        if not rates:
            return None
        scale = sum(rate / _relative_cost(kind) for kind, rate in rates.items()) / len(rates)
        work = sum(
            steps * rates.get(_kind(run), scale * _relative_cost(_kind(run)))
            for run, steps in self.left.items()
        )
        return work / max(1, min(self._workers, len(self.left)))


def label(folder: Path) -> str:
    return folder.relative_to(RUNS).as_posix()


class StudyProgress:
    """A line for each finished run, above a bar on a terminal."""

    def __init__(self, steps: Mapping[Run, int], workers: int) -> None:
        self._forecast, self._steps = Forecast(steps, workers), steps
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=2,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=sum(steps.values()))
        self._shown = self._logged = time.monotonic()

    def __enter__(self) -> "StudyProgress":
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def _status(self) -> str:
        seconds, left = self._forecast.seconds_left(), self._forecast.left
        status = f"{len(self._steps) - len(left)}/{len(self._steps)} runs"
        if seconds is None or not left:
            return status
        return f"{status}, {datetime.timedelta(seconds=round(seconds))} left"

    def note(self, run: Run, text: str) -> None:
        self._console.print(f"{label(run.folder)}: {text}", soft_wrap=True)
        self._logged = time.monotonic()

    def start(self, run: Run) -> None:
        self._forecast.start(run, time.monotonic())

    def begin(self, run: Run, done: int) -> None:
        self._forecast.resume(run, done)

    def advance(self, run: Run, done: int) -> None:
        now = time.monotonic()
        self._forecast.advance(run, done, now)
        if self._bar.disable:
            if now - self._logged >= _LOG_SECONDS:
                self.note(run, f"step {done}/{self._steps[run]} ({self._status()})")
        elif now - self._shown >= 0.5:
            self._shown = now
            completed = sum(self._steps.values()) - sum(self._forecast.left.values())
            text = f"{self._status()}: {label(run.folder)}"
            self._bar.update(self._task, completed=completed, description=text)

    def finish(self, run: Run, result: Record | None) -> None:
        """`result` is None for a run that was skipped because its DINO run diverged."""
        del self._forecast.left[run]
        if result is None:
            outcome = "not run, since DINO diverged"
        elif result["status"] == "diverged":
            outcome = f"diverged at step {result['diverged_step']}"
        else:
            score = "k-NN" if run.config.phase == "pretrain" else "test"
            outcome = f"{score} accuracy {result['test_accuracy']:.2f}%"
        self.note(run, f"{outcome} ({self._status()})")
