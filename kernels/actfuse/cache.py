"""Where actfuse keeps what it can always make again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`$ACTFUSE_CACHE`, or `actfuse` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("ACTFUSE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "actfuse"
