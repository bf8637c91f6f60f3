"""Whole runs in a folder: what they write, and that nothing is lost."""

import dataclasses
import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from actfuse_models import SavedModel, storage
from actfuse_training import loop
from actfuse_training.evaluation import Evaluator
from actfuse_training.interrupts import Interrupted, deferred_signals
from actfuse_training.monitor import Monitor
from actfuse_training.run import run_phase
from actfuse_training.run_folder import CHECKPOINT, read_config, read_metrics, read_result
from actfuse_training.step import TrainingStep


class At(Monitor):
    """Does something once the run has reached a step, and keeps its notes."""

    def __init__(self, step=None, action=None):
        self.step, self.action, self.notes = step, action, []

    def note(self, text):
        self.notes.append(text)

    def advance(self, done, loss):
        if done == self.step:
            self.action()


def signal_at(step, number=signal.SIGTERM):
    return At(step, lambda: signal.raise_signal(number))


def assert_same_run(folder, expected):
    assert (folder / "model.safetensors").read_bytes() == (
        expected / "model.safetensors"
    ).read_bytes()
    states = [storage.load_tensors(path / CHECKPOINT)[0] for path in (folder, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=0, equal_nan=True)
    logs = [[record | {"time": 0} for record in read_metrics(path)] for path in (folder, expected)]
    assert logs[0] == logs[1]
    assert read_result(folder)["test_accuracy"] == read_result(expected)["test_accuracy"]


@pytest.fixture
def run(few_digits, tmp_path):
    def in_folder(config, name="run", dataset=few_digits, **options):
        return run_phase(config, tmp_path / name, dataset=dataset, **options)

    return in_folder


@pytest.fixture(autouse=True)
def checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_TIME_FRACTION", 1e9)


def test_what_a_run_leaves(either_phase, run, tmp_path):
    result, folder = run(either_phase), tmp_path / "run"
    assert result == read_result(folder)
    expected = {"status": "completed", "backend": "eager", "steps": 6, "test_images": 31}
    assert result.items() >= (expected | {"compiled": False, "captured": False}).items()
    assert read_config(folder).batch_size == 16

    records = read_metrics(folder)
    key = "knn_accuracy" if either_phase.phase == "pretrain" else "test_accuracy"
    assert [(r["epoch"], r["step"], len(r["step_losses"])) for r in records] == [
        (1, 3, 3),
        (2, 6, 3),
    ]
    assert result["test_accuracy"] == records[-1][key]
    scalars = EventAccumulator(str(folder)).Reload().Scalars(key)
    assert [s.value for s in scalars] == pytest.approx([r[key] for r in records])

    # The final save is a file of its own, beside the resumable one.
    state, saved = storage.load_tensors(folder / CHECKPOINT)[0], SavedModel.read(folder)
    prefix = "teacher.backbone." if either_phase.phase == "pretrain" else "model."
    assert state["step"] == 6
    assert all(torch.equal(state[prefix + name], w) for name, w in saved.tensors.items())


@pytest.mark.parametrize("number, precision", [(signal.SIGINT, "fp32"), (signal.SIGTERM, "fp16")])
def test_a_signal_saves_and_resuming_gives_the_same_bits(
    either_phase, number, precision, run, tmp_path, monkeypatch
):
    monkeypatch.setattr("actfuse_training.step.INITIAL_LOSS_SCALE", 2.0**24)
    config, handler = either_phase.replace(precision=precision), signal.getsignal(number)
    run(config, "whole")
    with pytest.raises(Interrupted, match="step 4 of 6"):
        run(config, monitor=signal_at(4, number))
    assert signal.getsignal(number) is handler and read_result(tmp_path / "run") is None
    state = storage.load_tensors(tmp_path / "run" / CHECKPOINT)[0]
    assert state["step"] == 4 and state["loss_scale"] < 2.0**24
    assert config.phase == "finetune" or state["centre"].any()
    run(config, resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_a_signal_during_the_last_save_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt), deferred_signals():
        signal.raise_signal(signal.SIGINT)


def test_a_crash_in_any_write_loses_nothing(quick, run, tmp_path, monkeypatch):
    class Crash(BaseException):
        pass

    config, replace = quick.for_pretraining(), Path.replace
    run(config, "whole")
    for survived in itertools.count():
        writes, folder = itertools.count(), tmp_path / str(survived)

        def crashing(partial, path, writes=writes, survived=survived):
            if next(writes) == survived:
                partial.write_bytes(partial.read_bytes()[:5])
                raise Crash
            return replace(partial, path)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", crashing)
            try:
                run(config, folder.name)
                break
            except Crash:
                pass
        if (folder / "metrics.jsonl").exists():
            with (folder / "metrics.jsonl").open("a") as log:
                log.write('{"epoch": ')
        run(config, folder.name, resume=True)
        assert_same_run(folder, tmp_path / "whole")
    assert survived == 7  # settings, logs, three checkpoints, weights, result


def test_a_full_disk_leaves_the_last_checkpoint(quick, run, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(quick, "whole")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        run(quick, monitor=At(4, lambda: patch.setattr(os, "fsync", full)))
    assert storage.load_tensors(tmp_path / "run" / CHECKPOINT)[0]["step"] == 3
    run(quick, resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_the_best_validation_epoch_is_reported_and_survives_a_resume(
    quick, run, few_digits, tmp_path, monkeypatch
):
    dataset, scores = dataclasses.replace(few_digits, val=few_digits.train), Evaluator.scores
    planned, weights = iter([50.0, 90.0, 70.0, 0.0]), []

    def staged(evaluator, model, **options):
        weights.append(model.pos_embed.clone())
        return scores(evaluator, model, **options) | {"val_accuracy": next(planned)}

    monkeypatch.setattr(Evaluator, "scores", staged)
    config = quick.replace(epochs=3)
    with pytest.raises(Interrupted):
        run(config, dataset=dataset, monitor=signal_at(7))
    result, records = run(config, dataset=dataset, resume=True), read_metrics(tmp_path / "run")
    assert result["reported_epoch"] == 2
    assert result["test_loss"] == records[1]["test_loss"] != records[2]["test_loss"]
    assert result["optimistic_best_test_accuracy"] == max(r["test_accuracy"] for r in records)
    assert torch.equal(SavedModel.read(tmp_path / "run").tensors["pos_embed"], weights[1])


def test_a_run_is_replaced_only_when_asked(quick, run, tmp_path):
    first, folder = run(quick), tmp_path / "run"
    (folder / "notes.txt").write_text("mine")
    files = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match="already holds a run"):
        run(quick)
    with pytest.raises(ValueError, match="no weights at"):
        run(quick.replace(pretrained="nowhere"), overwrite=True)
    with pytest.raises(ValueError, match="holds the pretrained weights"):
        run(quick.replace(pretrained=str(folder)), overwrite=True)
    assert run(quick, resume=True) == first
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
    assert run(quick.replace(epochs=1), overwrite=True)["steps"] == 3
    assert len(read_metrics(folder)) == 1 and (folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "result.json"])
def test_another_program_s_files_are_never_replaced(name, quick, run, tmp_path):
    (theirs := tmp_path / name).write_text('{"version": 1}')
    for options in ({}, {"overwrite": True}, {"resume": True}):
        with pytest.raises(ValueError, match=f"{name} is not part of an actfuse run"):
            run(quick, ".", **options)
    assert theirs.read_text() == '{"version": 1}'


def test_resuming_with_other_settings_names_them(quick, run, few_digits):
    run(quick)
    with pytest.raises(ValueError, match="--act was 'gelu', now 'relu'; --seed was 0, now 1"):
        run(quick.replace(seed=1, act="relu"), resume=True)
    with pytest.raises(ValueError, match="the data has changed"):
        run(quick, dataset=dataclasses.replace(few_digits, fingerprint="other"), resume=True)


def test_fine_tuning_starts_from_the_teacher(quick, run, tmp_path):
    run(quick.for_pretraining(), "dino")
    config = quick.replace(pretrained=str(tmp_path / "dino"), lr=1e-12, max_steps=1)
    run(config)
    teacher, tuned = (SavedModel.read(tmp_path / name).tensors for name in ("dino", "run"))
    torch.testing.assert_close({name: tuned[name] for name in teacher}, teacher, rtol=0, atol=1e-9)
    for change, message in [
        ({"pretrained": str(tmp_path / "dnio")}, "no weights at"),
        ({"pretrained": str(tmp_path / "dino" / CHECKPOINT)}, "is for resuming"),
        ({"act": "relu"}, "--allow-act-change"),
        ({"depth": 3}, "has depth 2"),
        ({"input_scale": "raw"}, "--input-scale standard"),
    ]:
        for resume in (False, True):
            with pytest.raises(ValueError, match=message):
                run(config.replace(**change), "refused", resume=resume)
    assert not (tmp_path / "refused").exists()


def test_divergence_stops_the_run_and_keeps_a_good_checkpoint(quick, run, tmp_path):
    config = quick.replace(act="expm1_rational", lr=3.0, epochs=10)
    result = run(config)
    assert result["status"] == "diverged" and result["test_accuracy"] is None
    assert 1 < result["diverged_step"] == result["steps"] < 30
    state = storage.load_tensors(tmp_path / "run" / CHECKPOINT)[0]
    assert state["step"] < result["steps"] and all(t.isfinite().all() for t in state.values())
    assert not (tmp_path / "run" / "model.safetensors").exists()
    assert run(config, resume=True) == result


def test_divergence_is_dated_exactly_between_reads(quick, run, monkeypatch):
    feed = TrainingStep.feed

    def spoil(step):
        feed(step)
        if step.done == 4:
            step.objective.model.pos_embed.data[0, 0, 0] = torch.inf

    monkeypatch.setitem(loop.READ_INTERVAL, "cpu", 50)
    monkeypatch.setattr(TrainingStep, "feed", spoil)
    assert run(quick)["diverged_step"] == 5


@pytest.mark.parametrize("blank", [False, True])
def test_dino_says_when_it_collapses(blank, quick, run, monkeypatch):
    if blank:  # a teacher that gives every image the same output
        monkeypatch.setattr("actfuse_training.augment.Normalise.forward", lambda _, x: x * 0.0)
    result = run(quick.for_pretraining(), monitor=(monitor := At()))
    assert result["collapsed"] == blank and 0 < result["teacher_entropy"] < 5.55  # ln 256
    # Not in epoch 1, which is the warm-up.
    assert [note[:29] for note in monitor.notes if "collapsed" in note] == [
        "DINO has collapsed in epoch 2"
    ] * blank


def test_a_copied_run_resumes_in_its_new_folder(quick, run, tmp_path):
    run(quick)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert run(quick, "copy", resume=True)["folder"] == str(tmp_path / "copy")


def test_a_finished_run_without_its_model_says_how_to_get_it_back(quick, run, tmp_path):
    run(quick)
    model = tmp_path / "run" / "model.safetensors"
    weights = model.read_bytes()
    model.unlink()
    with pytest.raises(ValueError, match=r"model\.safetensors is missing.*delete result\.json"):
        run(quick, resume=True)
    (tmp_path / "run" / "result.json").unlink()
    run(quick, resume=True)
    assert model.read_bytes() == weights


def test_a_checkpoint_that_ends_in_zeros_is_refused(quick, run, tmp_path):
    with pytest.raises(Interrupted):
        run(quick, monitor=signal_at(2))
    path = tmp_path / "run" / CHECKPOINT
    path.write_bytes(path.read_bytes()[:-400_000] + bytes(400_000))
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is damaged"):
        run(quick, resume=True)
    assert read_result(tmp_path / "run") is None
