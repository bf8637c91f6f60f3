import dataclasses
import os

import numpy as np
import pytest
import torch

from actfuse_training import monitor
from actfuse_training.config import RunConfig
from actfuse_training.data import load_dataset


@pytest.fixture(scope="session")
def few_digits():
    """48 training images: three steps of `quick` make an epoch."""
    digits = load_dataset("digits")
    return dataclasses.replace(digits, train=digits.train.subset(48), test=digits.test.subset(31))


@pytest.fixture(scope="session")
def digits_file(few_digits, tmp_path_factory):
    """The same as a file that the command line can read, with a validation split."""
    splits = {"train": few_digits.train, "test": few_digits.test}
    splits["val"] = load_dataset("digits").test.subset(21)
    arrays = {}
    for name, split in splits.items():
        arrays[f"{name}_images"] = split.images[:, 0].numpy()
        arrays[f"{name}_labels"] = split.labels[:, None].numpy()
    path = tmp_path_factory.mktemp("data") / "few.npz"
    np.savez(path, **arrays)
    return str(path)


@pytest.fixture(autouse=True)
def nothing_announced(monkeypatch):
    monkeypatch.setattr(monitor, "_announced", set())


@pytest.fixture
def quick():
    return RunConfig(preset="tiny", batch_size=16, epochs=2, device="cpu")


@pytest.fixture(params=["pretrain", "finetune"])
def either_phase(request, quick):
    return quick.replace(phase=request.param)


@pytest.fixture
def quick_options(digits_file):
    options = "--preset tiny --batch-size 16 --img-size 8 --device cpu"
    return ["--data", digits_file, *options.split()]


@pytest.fixture
def child_env():
    """Sums depend on the number of threads, so a child process gets this one's."""
    return os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
