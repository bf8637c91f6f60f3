"""The benchmarks are no package: their folder goes on the path, here and in worker processes."""

import os
import sys
from pathlib import Path

import pytest

FOLDERS = [str(Path(__file__).parents[2] / "benchmarks"), str(Path(__file__).parent)]
sys.path.extend(FOLDERS)


@pytest.fixture
def own_environment(monkeypatch):
    """For workers to inherit, and for `gpu_check` to change."""
    before = dict(os.environ)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.getenv("PYTHONPATH")]))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    os.environ.clear()
    os.environ.update(before)
