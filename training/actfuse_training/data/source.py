"""What the readers of all formats hand to the cache, and how they talk to the user."""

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


class Part(NamedTuple):
    """One split, its images still to be decoded."""

    labels: np.ndarray
    chunks: Chunks


class Contents(NamedTuple):
    classes: list[str]
    parts: dict[str, Part]  # train, test and perhaps val


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str
    origin: str  # where it comes from: a name or an absolute path
    signature: str  # changes whenever the contents may have
    img_size: int
    style: str
    read: Callable[[Path], Contents]  # given a scratch folder; called only if nothing is cached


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
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    return f"{path} {state.st_size} {state.st_mtime_ns} {state.st_ctime_ns}"


def default_size(side: float) -> int:
    """Of the two sizes that suit all three architectures, the nearer."""
    return 32 if side <= 48 else 64


def note(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)


def progress_bar() -> Progress:
    """Shown on a terminal only. It has no thread of its own, since decoders fork beneath it."""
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
