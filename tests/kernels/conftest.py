import pytest

from actfuse.kernels import bias_act, norm, sums

pytest.register_assert_rewrite("cases")


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Have the interpreter run the passes over memory with the tiles that a GPU gets."""
    for module in (bias_act, norm, sums):
        monkeypatch.setattr(module, "INTERPRETED", False)
