"""How a run reports its progress."""

import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_SECONDS = 10
_announced: set[str] = set()


class Monitor:
    """Prints notes and nothing else. Subclass it to follow a run; only rank 0 calls it."""

    def note(self, text: str) -> None:
        print(text, file=sys.stderr)

    def announce(self, text: str) -> None:
        """A note on the data or the settings, unless this process has already given it."""
        if text not in _announced:
            _announced.add(text)
            self.note(text)

    def begin(self, label: str, done: int, total: int) -> None:
        """Training starts, at step `done` of `total`."""

    def advance(self, done: int, loss: float) -> None:
        """The host has read the metrics up to step `done`."""

    def epoch(self, record: dict[str, Any]) -> None:
        """An epoch's record has been written."""

    def end(self) -> None:
        """Training has stopped, for whatever reason. It follows every `begin`."""


class ProgressBar(Monitor):
    """A bar on a terminal; in a log file, a line every few seconds."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)

    def note(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def begin(self, label: str, done: int, total: int) -> None:
        self._label, self._total, self._accuracy = label, total, ""
        self._logged = time.monotonic()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self.console,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )
        self._task = self._progress.add_task(label, total=total, completed=done, figures="")
        self._progress.start()

    def advance(self, done: int, loss: float) -> None:
        self._loss = f"loss {loss:.3f}"
        figures = self._loss + self._accuracy
        self._progress.update(self._task, completed=done, figures=figures)
        due = time.monotonic() - self._logged >= _LOG_SECONDS or done == self._total
        if due and self._progress.disable:
            self._logged = time.monotonic()
            self.note(f"{self._label}: step {done}/{self._total}, {self._loss}")

    def epoch(self, record: dict[str, Any]) -> None:
        for key, name in (("test_accuracy", "test"), ("knn_accuracy", "k-NN")):
            if key in record:
                self._accuracy = f", {name} {record[key]:.1f}%"
                self._progress.update(self._task, figures=self._loss + self._accuracy)

    def end(self) -> None:
        if not self._progress.disable:
            self._progress.stop()


class Silence(Monitor):
    def note(self, text: str) -> None:
        pass

    def announce(self, text: str) -> None:
        pass
