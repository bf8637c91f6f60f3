import csv
import io

import numpy as np
import pytest
import torch
from PIL import Image

from actfuse_models import create_model, load_model, save_model
from actfuse_training.cli import main
from actfuse_training.config import RunConfig
from actfuse_training.data import decode
from actfuse_training.prediction import Prediction, predict, write_csv
from actfuse_training.run import run_phase

NOISE = np.random.default_rng(0).integers(0, 200, (36, 12, 20, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run's folder, its result, and its test images, which are not square."""
    root = tmp_path_factory.mktemp("predict")
    for number, pixels in enumerate(NOISE):
        folder = root / "set" / ("train" if number < 24 else "test") / "abc"[number % 3]
        folder.mkdir(parents=True, exist_ok=True)
        brighter = pixels + 50 * np.eye(3, dtype=np.uint8)[number % 3]
        Image.fromarray(brighter).save(folder / f"{number}.png")
    config = RunConfig(data=str(root / "set"), preset="tiny", img_size=8, batch_size=8, epochs=4)
    result = run_phase(config.replace(device="cpu", input_scale="unit"), root / "run")
    return root / "run", result, root / "set/test"


def test_predictions_are_those_that_the_run_scored(trained, monkeypatch):
    run, result, images = trained
    monkeypatch.setattr(decode, "CHUNK", 5)
    found = list(predict(run, [images, images / "a/24.png"], device="cpu"))
    assert [p.path for p in found] == sorted(map(str, images.rglob("*.png")))
    truth = [p.path.split("/")[-2] for p in found]
    hits = sum(p.label == name for p, name in zip(found, truth, strict=True))
    assert 100 * hits / 12 == result["test_accuracy"] > 50

    model = load_model(run)
    logits = model(torch.stack([model.preprocess(p.path) for p in found]))
    labels = torch.tensor([model.classes.index(name) for name in truth])
    loss = torch.nn.functional.cross_entropy(logits, labels)
    assert loss.item() == pytest.approx(result["test_loss"], rel=1e-4)
    expected = logits.softmax(1).amax(1).tolist()
    assert [p.probability for p in found] == pytest.approx(expected, rel=1e-4)


def test_a_bad_file_costs_only_its_own_row_and_no_file_is_replaced(trained, tmp_path, capsys):
    run, _, images = trained
    (tmp_path / "bad.png").touch()
    out, good = tmp_path / "out.csv", images / "b/25.png"
    words = ["predict", str(run), str(tmp_path / "bad.png"), str(good), "--device", "cpu"]
    assert main([*words, "--out", str(out)]) == 2
    assert "bad.png: it is damaged" in capsys.readouterr().err
    (expected,) = predict(run, good, device="cpu")
    header, bad, row = csv.reader(out.read_text().splitlines())
    assert (header, bad[1:]) == (["path", "label", "probability"], ["", ""])
    assert (*row[:2], float(row[2])) == pytest.approx(expected[:3], abs=1e-5)

    del words[2]
    out.write_text("mine")
    assert main([*words, "--out", str(out)]) == 2
    assert main([*words, "nowhere", "--out", str(out), "--overwrite"]) == 2
    assert out.read_text() == "mine" and len(list(tmp_path.iterdir())) == 2
    assert main([*words, "--out", str(out), "--overwrite"]) == 0
    assert str(good) in out.read_text()
    assert main(words) == 0
    shown = capsys.readouterr().out.splitlines()[-1].split()
    assert shown == [expected.label, f"{expected.probability:.3f}", str(good)]


def test_12_bit_files_get_the_labels_of_their_8_bit_twins(trained, tmp_path):
    grey = NOISE[0, ..., 0]
    Image.fromarray(grey).save(tmp_path / "8.png")
    Image.fromarray(grey.astype("u2") << 4).save(tmp_path / "12.png")
    deep, plain = predict(trained[0], tmp_path, device="cpu")
    assert deep[1:3] == pytest.approx(plain[1:3])


@pytest.mark.parametrize(("classes", "message"), [(0, "has no classifier"), (3, "lacks the notes")])
def test_a_model_that_cannot_label_is_refused(classes, message, tmp_path):
    save_model(create_model("vit", preset="tiny", num_classes=classes), tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        next(predict(tmp_path / "model", tmp_path))


def test_names_stay_text_in_a_spreadsheet():
    write_csv(
        [Prediction("=a,b.png", "=1+1", 1), Prediction("c.png", "-1", 1)], file := io.StringIO()
    )
    rows = [row[:2] for row in csv.reader(file.getvalue().splitlines())]
    assert rows[1:] == [["./=a,b.png", "'=1+1"], ["c.png", "-1"]]
