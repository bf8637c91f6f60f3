import pytest
import torch

from actfuse_training.augment import Normalise


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Augmentation runs no Triton kernel of ours, so the CPU needs no interpreter."""
    return torch.device(request.param)


@pytest.fixture
def make_images():
    """Noise over a different range in each image and channel, so no histogram is flat or full."""

    def make(n, size=32):
        low, span = torch.rand(2, n, 3, 1, 1)
        return (100 * low + (30 + 125 * span) * torch.rand(n, 3, size, size) ** 2).to(torch.uint8)

    return make


@pytest.fixture
def raw():
    return Normalise((0.5, 0.4, 0.3), (0.2, 0.25, 0.3), "raw")
