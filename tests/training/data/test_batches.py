import pytest
import torch

from actfuse_training.data import BatchSource, Split, batches

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def numbered(n):
    return Split(torch.randint(256, (n, 3, 8, 8), dtype=torch.uint8), torch.arange(n))


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("resident", [True, False])
def test_batches_in_flight_hold_their_own_images(resident, place):
    split = numbered(50)
    source = BatchSource(split, place, resident=resident)
    orders = torch.randint(50, (20, 64))  # more than the set holds, so with repeats
    for indices, (images, labels) in [(order, source.batch(order)) for order in orders]:
        assert images.device.type == labels.device.type == place
        assert torch.equal(images.cpu(), split.images[indices])
        assert torch.equal(labels.cpu(), indices)


@pytest.mark.parametrize(("n", "world_size"), [(23, 1), (23, 4), (2, 3)])
def test_every_image_comes_exactly_once_over_all_ranks(n, world_size):
    source = BatchSource(numbered(n), "cpu")
    seen = [y for rank in range(world_size) for _, y in source.in_order(5, rank, world_size)]
    assert torch.cat(seen).tolist() == list(range(n))


def test_a_resident_gather_reads_no_value():
    images, _ = BatchSource(numbered(9), "meta").batch(torch.empty(4, dtype=int, device="meta"))
    assert images.shape == (4, 3, 8, 8)


@pytest.mark.cuda
def test_a_split_streams_only_when_it_is_too_large(monkeypatch):
    assert BatchSource(numbered(9), "cuda").images.is_cuda
    monkeypatch.setattr(batches, "RESIDENT_FRACTION", 1e-12)
    assert not BatchSource(numbered(9), "cuda").images.is_cuda


def test_a_subset_is_fixed_and_keeps_the_class_proportions():
    labels = torch.tensor([0] * 60 + [1] * 30 + [2] * 10)
    split = Split(torch.arange(100, dtype=torch.uint8).view(100, 1, 1, 1), labels)
    subset = split.subset(20)
    assert subset.labels.bincount().tolist() == [12, 6, 2]
    assert torch.equal(labels[subset.images.flatten().long()], subset.labels)
    assert len(subset.images.unique()) == 20
    assert torch.equal(split.subset(20).images, subset.images)
    assert split.subset(100) is split
