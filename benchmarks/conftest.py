"""Options and the closing report of `pytest benchmarks --benchmark-only`."""

import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))
_SECTIONS = pytest.StashKey[list]()


def pytest_addoption(parser):
    group = parser.getgroup("actfuse")
    group.addoption("--shape-seed", type=int, default=0, help="draws the untuned shapes")
    group.addoption("--rehearse", action="store_true", help="the GPU cases, tiny and untimed")


def pytest_configure(config):
    config.stash[_SECTIONS] = []
    if not config.getoption("benchmark_columns", True):
        config.option.benchmark_columns = ["median", "iqr", "rounds"]
    # Triton reads this on import. Beside tests/, whose conftest has set it, it stays as it is.
    os.environ.setdefault("TRITON_INTERPRET", "1" if config.getoption("rehearse", False) else "0")


def pytest_collection_modifyitems(config, items):
    """One of the two files applies, and a hundred skips would bury what it prints."""
    import torch

    timed = config.getoption("rehearse", False) or torch.cuda.is_available()
    unwanted = Path(__file__).with_name("test_without_gpu.py" if timed else "test_gpu.py")
    config.hook.pytest_deselected(items=[item for item in items if item.path == unwanted])
    items[:] = [item for item in items if item.path != unwanted]


@pytest.fixture(scope="session")
def show(pytestconfig):
    """Prints a title and a text at the end of the run."""
    return lambda title, text: pytestconfig.stash[_SECTIONS].append((title, text))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    for title, text in config.stash[_SECTIONS]:
        terminalreporter.section(title)
        terminalreporter.write_line(text)
