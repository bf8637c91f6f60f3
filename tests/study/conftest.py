import dataclasses
import shutil

import numpy as np
import pytest

from actfuse_training.cli import main, study
from actfuse_training.data import load_dataset

# A leading minus for spreadsheets, < for HTML, and / for paths.
FORMULA = "-where(x < 0, x / 2, x)"


@pytest.fixture(scope="session")
def few_digits():
    digits = load_dataset("digits")
    return dataclasses.replace(digits, train=digits.train.subset(48), test=digits.test.subset(40))


@pytest.fixture(scope="session")
def data_file(few_digits, tmp_path_factory):
    arrays = {}
    for name in ("train", "test"):
        split = getattr(few_digits, name)
        arrays[f"{name}_images"] = split.images[:, 0].numpy()
        arrays[f"{name}_labels"] = split.labels[:, None].numpy()
    path = tmp_path_factory.mktemp("data") / "<b>few&.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def run_study():
    """`actfuse study` without its report, which costs more than a dozen runs."""

    def run(out, *options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(study, "report", lambda path: None)
            defaults = {"--device": "cpu", "--out": out}.items()
            words = [word for pair in defaults if pair[0] not in options for word in pair]
            return main(["study", *map(str, [*words, *options])])

    return run


@pytest.fixture(scope="session")
def quick_options(data_file):
    options = "--preset tiny --batch-size 16 --img-size 8 --epochs 2 --pretrain-epochs 1"
    return ["--data", data_file, *options.split()]


@pytest.fixture(scope="session")
def formula():
    return FORMULA


@pytest.fixture(scope="session")
def finished(run_study, quick_options, tmp_path_factory):
    """Two activations and two seeds, with and without DINO. Tests that write take `own_copy`."""
    out = tmp_path_factory.mktemp("study")
    assert run_study(out, *quick_options, "--act", "gelu", "--act", FORMULA, "--seeds", 2) == 0
    return out


@pytest.fixture
def own_copy(finished, tmp_path):
    weights = shutil.ignore_patterns("*.safetensors")
    return shutil.copytree(finished, tmp_path / "moved", ignore=weights)
