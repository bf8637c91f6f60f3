"""What the reader of each format hands to the cache, and how it reports to the user."""

import hashlib
import os
import sys
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from actfuse_training.data.dataset import DataError

Chunks = Generator[np.ndarray, None, None]  # each (n, 3, S, S) uint8


class UnreadableImages(DataError):
    def __init__(self, problems: list[str]) -> None:
        heading = [f"{len(problems)} images cannot be used:"] if len(problems) > 1 else []
        super().__init__("\n  ".join(heading + problems))
        self.problems = problems

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return type(self), (self.problems,)


class BitDepth(NamedTuple):
    """Of a set's 16-bit files."""

    bits: int
    detected: bool  # False if it was given
    largest_value: int


class Part(NamedTuple):
    """One split, its images still to be decoded."""

    labels: np.ndarray
    chunks: Chunks


class Contents(NamedTuple):
    classes: list[str]
    parts: dict[str, Part]  # train, and perhaps test and val
    bit_depth: BitDepth | None = None


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str
    origin: str  # where it comes from: a name or an absolute path
    signature: str  # changes whenever the contents may have
    img_size: int
    style: str
    read: Callable[[Path], Contents]  # given a scratch folder; called only if nothing is cached
    bit_depth: int | None = None  # as given; None detects it
    held_out: bool = False
    drops_copies: bool = False  # of training images, from the other splits


def digest(lines: Iterable[str]) -> str:
    total = hashlib.sha256()
    for line in lines:
        total.update(os.fsencode(line) + b"\0")
    return total.hexdigest()[:16]


def file_state(path: str | Path) -> str:
    """Changes when the file does. The change time catches copies that restore the modified time."""
    try:
        state = os.stat(path)
    except OSError as error:
        return f"{path} {error.strerror}"  # reading it will report that
    return f"{path} {state.st_size} {state.st_mtime_ns} {state.st_ctime_ns}"


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def progress_bar() -> Progress:
    """Shown on a terminal only. It has no thread of its own, because the decoders are forked."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
