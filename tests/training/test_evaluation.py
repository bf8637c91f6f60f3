import dataclasses
import shutil

import pytest
import torch
from PIL import Image
from sklearn import metrics, neighbors

from actfuse_training import evaluation
from actfuse_training.data import Split
from actfuse_training.evaluation import class_balanced_scores, evaluate, knn_predict
from actfuse_training.run import run_phase
from actfuse_training.step import TrainingStep


def test_knn_matches_scikit_learn():
    bank, queries, labels = torch.randn(200, 8), torch.randn(50, 8), torch.randint(5, (200,))
    stock = neighbors.KNeighborsClassifier(
        20, metric="cosine", weights=lambda d: torch.tensor((1 - d) / 0.07).exp().numpy()
    )
    expected = stock.fit(bank.numpy(), labels.numpy()).predict(queries.numpy())
    assert knn_predict(bank, labels, queries, 5).tolist() == expected.tolist()


def test_knn_takes_its_neighbours_from_the_training_split(quick, few_digits):
    step = TrainingStep(quick.for_pretraining(), few_digits)
    test = few_digits.test
    mislabelled = dataclasses.replace(few_digits, train=Split(test.images, 0 * test.labels))
    evaluator = evaluation.Evaluator(mislabelled, step.normalise, step.world, "fp32")
    zeros = 100 * int((test.labels == 0).sum()) / len(test)
    assert evaluator.scores(step.objective.output_model) == {"knn_accuracy": zeros}


@pytest.mark.parametrize("classes", [2, 4])
def test_auc_and_balanced_accuracy(classes):
    labels = torch.randint(classes + 2, (90,)).clamp(max=classes - 1)
    logits = torch.randn(90, classes) + torch.eye(classes)[labels]
    probs = logits.double().softmax(1)
    auc = metrics.roc_auc_score(labels, probs[:, 1] if classes == 2 else probs, multi_class="ovr")
    recall = metrics.balanced_accuracy_score(labels, logits.argmax(1))
    assert class_balanced_scores(logits, labels) == pytest.approx(
        {"test_auc": auc, "test_balanced_accuracy": 100 * recall}
    )


def test_classes_absent_from_the_test_split_do_not_count():
    logits = torch.eye(3)[[0, 0, 2]]
    scores = class_balanced_scores(logits, torch.tensor([0, 2, 2]))
    assert scores == pytest.approx({"test_balanced_accuracy": 75, "test_auc": 0.75})
    assert class_balanced_scores(logits, torch.tensor([0, 0, 0]))["test_auc"] is None


def test_evaluate_rebuilds_the_model_and_repeats_the_result(
    either_phase, digits_file, tmp_path, monkeypatch
):
    config = either_phase.replace(
        data=digits_file, img_size=8, arch="swin", act="x * tanh(x)", input_scale="unit"
    )
    result = run_phase(config, tmp_path)
    monkeypatch.setitem(evaluation.BATCH_SIZE, "cpu", 30)  # leaves a last batch of one
    scores = evaluate(tmp_path, device="cpu")
    assert scores["test_images"] == 31
    assert scores == pytest.approx({name: result[name] for name in scores})


def test_classes_pair_by_name_on_other_data(quick, tmp_path):
    for split in ("train", "test"):
        for name, colour in (("blue", (0, 0, 255)), ("green", (0, 255, 0)), ("red", (255, 0, 0))):
            (folder := tmp_path / "all" / split / name).mkdir(parents=True)
            for number in range(6):
                Image.new("RGB", (8, 8), colour).save(folder / f"{number}.png")
    config = quick.replace(data=str(tmp_path / "all"), img_size=8, epochs=12)
    assert run_phase(config, tmp_path / "run")["test_accuracy"] == 100
    with pytest.raises(ValueError, match="is one split of a set"):
        evaluate(tmp_path / "run", data=str(tmp_path / "all" / "test"), device="cpu")

    shutil.copytree(tmp_path / "all", tmp_path / "some", ignore=shutil.ignore_patterns("blue"))
    scores = evaluate(tmp_path / "run", data=str(tmp_path / "some"), device="cpu")
    assert (scores["test_accuracy"], scores["test_images"]) == (100, 12)
    with pytest.raises(ValueError, match="has the class '0', unknown to"):
        evaluate(tmp_path / "run", data="digits", device="cpu")
