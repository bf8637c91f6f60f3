"""Writing a file so that readers see the old contents or the new, never a part."""

import contextlib
import glob
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` when the block ends.

    After an exception, a crash or a full disk, `path` holds what it held before. Several processes
    may write the same path at once: the last to finish wins. Its folder must exist.
    """
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise  # it is about something other than this file
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def remove_partial_writes(path: Path) -> None:
    """Removes the temporary files of writers that were killed. No other writer may be active."""
    for temporary in path.parent.glob(f".{glob.escape(path.name)}.*partial"):
        temporary.unlink()
