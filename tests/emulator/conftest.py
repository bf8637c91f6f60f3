import os

import pytest

import actfuse
from actfuse.dispatch import devices, selection


@pytest.fixture
def gpu(request, monkeypatch):
    """The emulated GPU, with no plan chosen yet. It is sm_90, unless parametrised indirectly."""
    from ptx_emulator import gpu

    emulated = gpu.install(int(os.environ[gpu.ARCH_VARIABLE]))
    monkeypatch.setattr(emulated, "arch", getattr(request, "param", 90))
    monkeypatch.setattr(emulated, "launches", [])
    monkeypatch.setattr(selection, "_chosen", {})
    assert actfuse.backend("cpu") == "triton-emulator"
    yield emulated
    devices._backend.cache_clear()
