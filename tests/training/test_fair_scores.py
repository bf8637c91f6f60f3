"""A model is never scored on images that it was trained on, and reads images as in training."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

from actfuse_models import SavedModel, load_model, save_model, storage
from actfuse_training.config import ADDED_SETTINGS, RunConfig
from actfuse_training.evaluation import evaluate
from actfuse_training.run import run_phase
from actfuse_training.run_folder import read_metrics

NOISE = np.random.default_rng(0).integers(0, 256, (80, 8, 8), dtype=np.uint8)
SCORES = ("test_images", "test_accuracy", "test_loss", "knn_accuracy")


def write(root, numbers=range(40), convert=lambda image: image):
    for number in numbers:
        path = root / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(convert(NOISE[number])).save(path)
    return root


def rename_all(root):
    for path in list(root.rglob("*.png")):
        path.rename(path.with_name(f"new {path.name}"))


def train(data, out, resume=False, **settings):
    config = RunConfig(data=str(data), preset="tiny", img_size=8, depth=1, device="cpu")
    return run_phase(config.replace(batch_size=8, max_steps=2, **settings), out, resume=resume)


def assert_scores(model, result, **options):
    scores = evaluate(model, device="cpu", **options)
    found = {name: scores[name] for name in SCORES if name in scores}
    assert found == pytest.approx({name: result[name] for name in found})


def as_stored_by_0_1_0(run):
    """Removes what that version did not record."""
    added = {*ADDED_SETTINGS, "seen_images"}
    tensors, header = storage.load_tensors(run / "model.safetensors")
    header["notes"] = {name: v for name, v in header["notes"].items() if name not in added}
    safetensors.torch.save_file(tensors, run / "model.safetensors", {"actfuse": json.dumps(header)})
    config = storage.load_json(run / "config.json")
    storage.save_json(run / "config.json", {k: v for k, v in config.items() if k not in added})


@pytest.mark.parametrize("phase", ["pretrain", "finetune"])
def test_renaming_adding_and_moving_files_changes_no_score(phase, tmp_path):
    data, run = write(tmp_path / "set"), tmp_path / "run"
    result = train(data, run, phase=phase)
    rename_all(data)
    assert_scores(run, result)
    if phase == "finetune":  # k-NN would gain neighbours
        write(data, range(40, 60))
    save_model(load_model(run), tmp_path / "saved again")
    assert_scores(tmp_path / "saved again", result, data=str(data.rename(tmp_path / "moved")))


def test_a_folder_whose_images_were_all_altered_is_refused(tmp_path):
    train(write(tmp_path / "set"), tmp_path / "run")
    rename_all(write(tmp_path / "set", convert=lambda image: image ^ 1))
    with pytest.raises(ValueError, match="no longer holds the test images"):
        evaluate(tmp_path / "run", device="cpu")


@pytest.mark.parametrize("old", [False, True])
def test_training_images_in_other_data_are_not_scored(old, tmp_path):
    data, run = tmp_path / "set", tmp_path / "run"
    write(data / "train", range(30)), write(data / "test", range(30, 40))
    result = train(data, run)
    if old:
        as_stored_by_0_1_0(run)
    with pytest.raises(ValueError, match="was trained on all the test images"):
        evaluate(run, data=str(data / "train"), device="cpu")
    write(tmp_path / "mixed/train", range(60, 80)), write(tmp_path / "mixed/test", range(20, 40))
    assert_scores(run, result, data=str(tmp_path / "mixed"))
    unrelated = write(tmp_path / "unrelated", range(40, 80))
    assert evaluate(run, data=str(unrelated), device="cpu")["test_images"] == 8


def test_an_old_model_is_not_scored_on_a_hold_out_that_has_changed(tmp_path):
    data, run = write(tmp_path / "set"), tmp_path / "run"
    result = train(data, run, data_version=1)
    as_stored_by_0_1_0(run)
    assert_scores(run, result, data=str(data.rename(tmp_path / "moved")))
    rename_all((tmp_path / "moved").rename(data))
    with pytest.raises(ValueError, match="does not record its training images"):
        evaluate(run, device="cpu")


def test_what_the_pretrained_weights_saw_is_not_scored(tmp_path):
    for name, trained, tested in (
        ("first", range(20), range(70, 80)),
        ("second", range(40, 60), range(16, 26)),
        ("third", range(40, 60), range(10)),
    ):
        write(tmp_path / name / "train", trained), write(tmp_path / name / "test", tested)
    train(tmp_path / "first", tmp_path / "base")
    run, options = tmp_path / "run", {"pretrained": str(tmp_path / "base")}
    with pytest.raises(ValueError, match="was trained on all the test images"):
        train(tmp_path / "third", run, **options)
    assert not run.exists()
    result = train(tmp_path / "second", run, **options)
    assert result["test_images"] == 6
    assert_scores(run, result)
    shutil.rmtree(tmp_path / "base")
    (run / "result.json").unlink()
    assert train(tmp_path / "second", run, resume=True, **options)["test_images"] == 6


def in_bits(bits):
    return lambda image: np.rint(image * ((2**bits - 1) / 255)).astype(np.uint16)


def test_12_bit_images_train_like_8_bit_ones_and_the_model_keeps_the_scale(tmp_path):
    plain, deep = tmp_path / "run8", tmp_path / "run12"
    result = train(write(tmp_path / "8"), plain)
    train(write(tmp_path / "12", convert=in_bits(12)), deep)
    assert read_metrics(deep)[0]["step_losses"] == read_metrics(plain)[0]["step_losses"]
    assert SavedModel.read(deep).notes["bit_depth"] == 12
    assert_scores(plain, result, data=str(tmp_path / "12"))

    # Dim images stay dim, though on their own they would be taken for 10-bit.
    write(tmp_path / "dim8", range(40, 80), lambda image: image // 4)
    write(tmp_path / "dim12", range(40, 80), lambda image: in_bits(12)(image // 4))
    dim = evaluate(deep, data=str(tmp_path / "dim8"), device="cpu")
    assert_scores(deep, dim, data=str(tmp_path / "dim12"))

    full = str(write(tmp_path / "16", convert=in_bits(16)))
    with pytest.raises(ValueError, match="does not fit in 12 bits"):
        evaluate(deep, data=full, device="cpu")
    assert_scores(deep, result, data=full, bit_depth=16)
    train(full, tmp_path / "run16")
    with pytest.raises(ValueError, match="use only 12 bits: give --bit-depth"):
        evaluate(tmp_path / "run16", data=str(tmp_path / "12"), device="cpu")


def test_an_old_run_resumes_with_the_size_and_style_that_were_its_defaults(tmp_path):
    data, run = write(tmp_path / "set"), tmp_path / "run"
    result = train(data, run, img_size=32, augment="cifar")
    as_stored_by_0_1_0(run)
    (run / "result.json").unlink()
    assert train(data, run, resume=True, img_size=None)["test_loss"] == result["test_loss"]


def test_an_old_run_reads_its_folder_as_it_did(tmp_path):
    data, run = write(tmp_path / "set", convert=in_bits(12)), tmp_path / "run"
    (data / "a").rename(data / "part_1")
    result = train(data, run, bit_depth=16, class_level=1)
    as_stored_by_0_1_0(run)
    assert_scores(run, result)
    (run / "result.json").unlink()
    assert train(data, run, resume=True)["test_loss"] == result["test_loss"]
    assert_scores(run, result)


def test_dino_without_labels_and_then_labels_for_the_same_images(tmp_path):
    data, dino, run = write(tmp_path / "set"), tmp_path / "dino", tmp_path / "run"
    result = train(data, dino, phase="pretrain", labels="none", img_size=16)
    assert (result["status"], result["knn_accuracy"]) == ("completed", None)
    with pytest.raises(ValueError, match="trained without labels"):
        evaluate(dino, device="cpu")
    assert evaluate(dino, data=str(write(tmp_path / "new", range(40, 80))))["test_images"] == 8

    options = {"pretrained": str(dino), "img_size": None}
    with pytest.raises(ValueError, match=r"all the test images.*--allow-seen-images"):
        train(data, run, **options)
    result = train(data, run, allow_seen_images=True, **options)
    assert result["test_images"] == 8 and load_model(run).spec.img_size == 16
    assert_scores(run, result)
    with pytest.raises(ValueError, match="saw labels"):
        train(data, tmp_path / "again", allow_seen_images=True, pretrained=str(run), img_size=16)


def test_both_phases_on_a_table_that_labels_some_images(tmp_path):
    data, table = write(tmp_path / "set"), tmp_path / "elsewhere.csv"
    table.write_text("id,label\n" + "".join(f"{i},{'xyz'[i % 3]}\n" for i in range(30)))
    options = {"labels": str(table), "val_fraction": 0.25}
    dino = train(data, tmp_path / "dino", phase="pretrain", **options)
    tuned = train(data, tmp_path / "run", pretrained=str(tmp_path / "dino"), **options)
    assert dino["test_images"] == tuned["test_images"] == 6 and "val_accuracy" in tuned
    assert_scores(tmp_path / "dino", dino), assert_scores(tmp_path / "run", tuned)
