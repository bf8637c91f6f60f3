"""Decides, before Triton is imported, whether this process interprets kernels or compiles them."""

import os

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
EMULATED_ARCH = 0 if INTERPRETED else int(os.environ.get("ACTFUSE_EMULATED_ARCH", 0))

if EMULATED_ARCH:  # under `python tests/emulator`. Each of pytest's workers must install it again
    from ptx_emulator import gpu

    gpu.install(EMULATED_ARCH)
    torch.use_deterministic_algorithms(True, warn_only=True)  # so `torch.empty` gives NaN

if paths := os.environ.get("PYTHONPATH"):  # a bare checkout's, for subprocesses in other folders
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

pytest.register_assert_rewrite("cases")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow", False):
        pytest.skip("slow: run with --slow, or `make test-all`")
    if item.get_closest_marker("emulator") and not EMULATED_ARCH:
        pytest.skip("needs the emulator: run `python tests/emulator -m pytest`")
    if item.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        if INTERPRETED:
            pytest.skip("needs compiled kernels: run without TRITON_INTERPRET=1")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each device on which the kernels run. The CPU means Triton's interpreter, or the emulator."""
    if request.param == "cpu" and not (INTERPRETED or EMULATED_ARCH):
        pytest.skip("needs Triton's interpreter: run with TRITON_INTERPRET=1")
    return torch.device(request.param)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tuning results and decoded images out of the user's own cache."""
    os.environ["ACTFUSE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
