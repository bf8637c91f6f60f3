"""Runs, models and studies that actfuse 0.1.0 stored still open, resume and extend."""

import csv
import io
import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch

from actfuse_models import SavedModel, load_model, save_model
from actfuse_training.cli import main
from actfuse_training.evaluation import evaluate
from actfuse_training.run_folder import read_config, read_metrics, read_result

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "finished/result.json").read_text())


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copytree(HERE / name, tmp_path / name)


def resume(folder):
    return main(["finetune", "--resume", "--device", "cpu", "--out", str(folder)])


def test_a_finished_run_evaluates_and_is_left_as_it_is(sample, capsys):
    run = sample("finished")
    scores = evaluate(run, device="cpu")
    for name in ("test_images", "test_accuracy", "test_loss", "test_auc"):
        assert scores[name] == pytest.approx(EXPECTED[name], rel=1e-4)
    model = load_model(run)
    assert model.classes == list("0123456789") and model.preprocess.size == 8
    assert resume(run) == 0
    assert f"Saved in {run}." in capsys.readouterr().out
    for path in (HERE / "finished").iterdir():
        assert (run / path.name).read_bytes() == path.read_bytes()


def test_a_model_file_is_fine_tuned_and_saved_again(tmp_path):
    old, new = HERE / "finished/model.safetensors", tmp_path / "model.safetensors"
    save_model(load_model(old, fused=True), new)
    assert evaluate(new, device="cpu") == evaluate(old, device="cpu")
    options = f"--act prelu --depth 1 --max-steps 1 --lr 1e-9 --device cpu --out {tmp_path}/run"
    assert main(["finetune", "--pretrained", str(old), *options.split()]) == 0
    weights = [SavedModel.read(path).tensors["pos_embed"] for path in (old, tmp_path / "run")]
    torch.testing.assert_close(*weights)


def test_an_interrupted_run_ends_as_the_finished_one_did(sample):
    run = sample("interrupted")
    assert resume(run) == 0
    ours, theirs = (read_metrics(path)[1]["step_losses"] for path in (run, HERE / "finished"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert read_result(run)["test_loss"] == pytest.approx(EXPECTED["test_loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["interrupted/checkpoint", "finished/model"])
def test_a_file_without_a_checksum_is_refused_if_it_ends_in_zeros(name, sample, capsys):
    run = sample(name.split("/")[0])
    path = run.parent / f"{name}.safetensors"
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    assert (main(["evaluate", str(run)]) if run.name == "finished" else resume(run)) == 2
    assert f"{path} is damaged" in capsys.readouterr().err


def test_a_study_extends_and_reports(sample):
    study = sample("study")
    stored = {path: path.read_bytes() for path in study.glob("runs/**/*.json*")}
    options = "--act gelu --lr 6e-3 --lr 1e-3 --no-dino --device cpu"
    assert main(["study", *options.split(), "--out", str(study)]) == 0
    assert all(path.read_bytes() == content for path, content in stored.items())
    with (study / "results.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["status"] == "completed"]
    assert [row["lr"] for row in rows] == ["0.006"] * 4 + ["0.001"]
    for row in rows:
        assert float(row["test_accuracy"]) == read_result(study / row["folder"])["test_accuracy"]
        assert float(row["lr"]) == read_config(study / row["folder"]).lr
    assert "Effect of the learning rate" in (study / "report.html").read_text("utf-8")
    assert "lr 0.001" in (study / "figures/table.tex").read_text("utf-8")


def test_pickled_models_run_and_save(tmp_path):
    file = io.BytesIO(lzma.decompress((HERE / "models.pt.xz").read_bytes()))
    pickled = torch.load(file, weights_only=False)
    images = pickled["images"]
    assert [model.spec.arch for model, _ in pickled["models"]] == ["vit", "cait", "swin", "vit"]
    for model, expected in pickled["models"]:
        save_model(model, tmp_path / "model.safetensors")
        for forward in (model, model.logits, load_model(tmp_path)):
            torch.testing.assert_close(forward(images), expected)
        if model.spec.arch == "cait":
            half = images[..., :4, :4]
            torch.testing.assert_close(model(half), model.logits(half))
