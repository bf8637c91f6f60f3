"""Locks between processes. The system releases a lock when its process dies."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def locked(path: Path, if_taken: Callable[[], None]) -> Iterator[None]:
    """Holds the lock file `path`. If it is taken, calls `if_taken`, which may raise, then waits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        held = None
    if held is None:
        if_taken()
        held = lock.acquire()
    with held:
        yield
