import pytest

from actfuse.kernels import config, norm, partial_sums, residual


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Have the interpreter run the memory-bound kernels with the tiles that a GPU gets."""
    for module in (config, norm, partial_sums, residual):
        monkeypatch.setattr(module, "INTERPRETED", False)
