import json
import os
import re
import shutil
import signal

import numpy as np
import pytest
import torch

from actfuse_models import storage
from actfuse_training.cli import main
from actfuse_training.config import RECIPES, RunConfig
from actfuse_training.run import run_phase
from actfuse_training.run_folder import locked_folder, read_config, read_metrics, read_result
from actfuse_training.study import definition, grid, method, progress, running, tables
from actfuse_training.study.definition import Request, define
from actfuse_training.study.results import Results, as_csv


def results_in(out):
    return {path: path.stat().st_mtime_ns for path in out.rglob("result.json")}


def losses(folder):
    return [record["step_losses"] for record in read_metrics(folder)]


GELU = "runs/vit2_default_standard/gelu"


def test_the_default_grid():
    study, cells, _ = define(Request(settings={"device": "cpu"}), None)
    assert len(cells) == 7 * 3 * 2
    acts = {"gelu", "silu", "relu", "mish", "tanh", "x2_sigmoid", "expm1_rational"}
    assert {cell.act for cell in cells[:14]} == acts  # the first seed comes first
    dino, tuning = study.runs(cells[1])
    assert (dino.config.epochs, tuning.config.epochs) == tuple(
        RECIPES["tiny", phase].epochs for phase in ("pretrain", "finetune")
    )


def test_other_spellings_of_a_level_are_one_level_and_losses_share_their_dino(tmp_path):
    axes = {
        "act": ["swish", "silu", "x*x", "x  *  x"],
        "depth": [None, 2],
        "loss": ["cross-entropy", "sigmoid"],
        "seed": [0],
        "dino": [True],
    }
    request = Request(settings={"device": "cpu"}, axes=axes | {"lr": [0.5]})
    study, cells, _ = define(request, None)
    jobs = running.pending_jobs(study, tmp_path, cells)
    assert [[run.folder.name for run in job.runs] for job in jobs] == 2 * [
        ["dino", "finetuned", "finetuned-sigmoid"]
    ]
    assert [run.config.lr == 0.5 for run in jobs[0].runs] == [False, True, True]


def test_folder_names_are_safe_and_distinct():
    acts = ["x / 2", "x * 2", "x + 2", "x / 2 " + "+ 1" * 300, "x / 2 " + "+ 1" * 301]
    names = {grid.act_folder(act) for act in acts}
    assert len(names) == len(acts)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9.-]{,50}", name) for name in names)


def test_a_cell_is_the_run_that_finetune_would_make(finished, data_file, tmp_path):
    config = RunConfig(
        data=str(data_file), preset="tiny", batch_size=16, img_size=8, seed=1, device="cpu"
    )
    run_phase(config.replace(phase="pretrain", epochs=1), tmp_path / "dino")
    run_phase(config.replace(epochs=2, pretrained=str(tmp_path / "dino")), tmp_path / "tuned")
    assert losses(finished / GELU / "seed1/finetuned") == losses(tmp_path / "tuned")
    assert losses(finished / GELU / "seed1/scratch") != losses(tmp_path / "tuned")


def test_a_study_grows_without_redoing_a_run(own_copy, run_study, quick_options):
    before = results_in(own_copy)
    assert run_study(own_copy, *quick_options) == 0
    assert results_in(own_copy) == before

    assert run_study(own_copy, "--act", "relu", "--seeds", 3, "--no-dino") == 0
    added = results_in(own_copy).keys() - before.keys()
    assert [path.parts[-4::2] for path in added] == 3 * [("relu", "scratch")]
    assert {read_config(path.parent).epochs for path in added} == {2}
    assert before.items() <= results_in(own_copy).items()
    statuses = [outcome.status for outcome in Results(own_copy).outcomes]
    assert (statuses.count("completed"), statuses.count("unfinished")) == (11, 7)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--epochs 3", "--epochs was 2, now 3"),
        ("--max-steps 3", "--max-steps was not set, now 3"),
        ("--pretrain-epochs 2", "--pretrain-epochs was 1, now 2"),
        ("--pretrain-lr 0.5", "--pretrain-lr was"),
        ("--fused-act", "--fused-act was False, now True"),
        ("--precision bf16", "--precision was 'fp32', now 'bf16'"),
        ("--data digits", "the data has changed"),
        ("--act gleu", "unknown activation 'gleu'"),
        ("--init big", "--init is 'big'"),
        ("--arch swin --depth 1", "this Swin needs a block in 2 stages"),
        ("--baseline mish", "the study has only gelu"),
        ("--no-dino --no-scratch", "nothing to run"),
        ("--seeds 1000 --depth 1 --depth 3", "12,000 runs"),
    ],
)
def test_a_refusal_leaves_the_study_as_it_was(options, words, finished, run_study, capsys):
    before = (finished / grid.STUDY).read_bytes(), results_in(finished)
    assert run_study(finished, *options.split()) == 2
    assert words in capsys.readouterr().err
    assert ((finished / grid.STUDY).read_bytes(), results_in(finished)) == before


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (grid.STUDY, {"device_type": "cuda"}, "they ran on cuda"),
        (grid.STUDY, {"recipes": []}, "the tiny preset has changed"),
        (grid.STUDY, {"version": 99}, "format version 99"),
        (f"{GELU}/seed0/scratch/config.json", {"epochs": 9}, "its epochs is 9, not 2"),
        (f"{GELU}/seed0/dino/config.json", {"data_fingerprint": ""}, "does not belong"),
    ],
)
def test_runs_made_otherwise_are_refused(file, change, words, own_copy, run_study, capsys):
    (own_copy / file).write_text(json.dumps(json.loads((own_copy / file).read_text()) | change))
    assert run_study(own_copy) == 2
    assert words in capsys.readouterr().err


def test_folders_that_are_not_free_are_refused(own_copy, run_study, capsys, tmp_path):
    with locked_folder(own_copy):
        assert run_study(own_copy) == 2
    assert "another process" in capsys.readouterr().err
    (own_copy / grid.STUDY).unlink()
    assert run_study(own_copy) == 2
    assert "holds runs, but no study.json" in capsys.readouterr().err
    assert run_study(tmp_path / "new", "--augment", "wild") == 2
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["results.csv", "report.html", "figures/loss.pdf"])
def test_a_new_study_never_writes_over_other_files(name, run_study, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert run_study(tmp_path, "--act", "gelu", "--max-steps", 1) == 2
    assert f"would write over {tmp_path / name.split('/')[0]}" in capsys.readouterr().err
    assert not (tmp_path / grid.STUDY).exists()


def test_dino_can_join_a_study_with_settings_of_its_own():
    saved, *_ = define(Request(settings={"device": "cpu"}, axes={"dino": [False]}), None)

    def extended(**pretraining):
        request = Request(
            settings={"device": "cpu"}, pretraining=pretraining, axes={"dino": [True]}
        )
        return define(request, saved)[0]

    assert extended(epochs=9).pretraining == saved.pretraining | {"epochs": 9}
    with pytest.raises(ValueError, match="--pretrain-lr is 0"):
        extended(lr=0)


def test_a_stopped_study_continues_after_a_move(
    finished, run_study, quick_options, tmp_path, monkeypatch, capsys
):
    advance = progress.StudyProgress.advance

    def stop_in_fine_tuning(self, run, done):
        advance(self, run, done)
        if run.folder.name == "finetuned" and done == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(progress.StudyProgress, "advance", stop_in_fine_tuning)
    options = [*quick_options, "--act", "gelu", "--seeds", 1, "--no-scratch"]
    assert run_study(tmp_path / "a", *options) == 128 + signal.SIGTERM
    assert "actfuse study --resume --out" in capsys.readouterr().err

    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert run_study(moved, "--resume") == 0
    assert "from step 4" in capsys.readouterr().err
    assert losses(moved / GELU / "seed0/finetuned") == losses(finished / GELU / "seed0/finetuned")


@pytest.mark.filterwarnings("ignore::actfuse.FormulaWarning")
def test_divergence_is_a_result_and_the_study_goes_on(run_study, quick_options, tmp_path, capsys):
    options = [*quick_options, "--act", "log(x)", "--act", "gelu", "--seeds", 1]
    assert run_study(tmp_path, *options) == 0
    assert "not run, since DINO diverged" in capsys.readouterr().err
    statuses = [outcome.status for outcome in Results(tmp_path).outcomes]
    assert statuses == ["diverged", "diverged", "completed", "completed"]
    assert run_study(tmp_path) == 0
    assert "0 runs to do" in capsys.readouterr().err


def test_workers_give_the_results_of_one_process(finished, run_study, quick_options, tmp_path):
    assert run_study(tmp_path, *quick_options, "--act", "gelu", "--seeds", 1, "--workers", 2) == 0
    for name in ("scratch", "dino", "finetuned"):
        ours, theirs = (out / GELU / "seed0" / name for out in (tmp_path, finished))
        assert read_result(ours)["status"] == "completed"
        np.testing.assert_allclose(losses(ours), losses(theirs), rtol=1e-4)  # fewer threads each


@pytest.mark.cuda
def test_workers_on_the_gpus(run_study, tmp_path):
    options = ["--act", "gelu", "--epochs", 1, "--fused-act", "--device", "cuda", "--workers", 2]
    assert run_study(tmp_path, *options) == 0
    assert {o.tuning.result["backend"] for o in Results(tmp_path).outcomes} == {"triton"}


@pytest.mark.parametrize(
    ("device", "workers", "expected"),
    [
        (None, None, "cuda:0 cuda:1"),
        ("cuda", 3, "cuda:0 cuda:1 cuda:0"),
        ("cuda:1", None, "cuda:1"),
        ("cpu", 2, "cpu cpu"),
    ],
)
def test_workers_spread_over_the_visible_gpus(device, workers, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert running.worker_devices(device, workers) == expected.split()


def test_the_time_left_learns_each_phases_pace():
    tuning, dino = (grid.Run(RunConfig(phase=phase), None) for phase in ("finetune", "pretrain"))
    forecast = progress.Forecast({tuning: 100, dino: 10}, workers=1)
    assert forecast.seconds_left() is None
    forecast.start(tuning, now=0)
    forecast.resume(tuning, 50)  # steps of an earlier invocation took no time in this one
    forecast.advance(tuning, 60, now=20)
    assert forecast.seconds_left() == 40 * 2 + 10 * 6
    forecast.start(dino, now=20)
    forecast.advance(dino, 5, now=70)
    assert forecast.seconds_left() == 40 * 2 + 5 * 10


def test_learning_rates_and_seeds_form_a_grid(run_study, quick_options, tmp_path):
    options = "--act gelu --lr 1e-3 --lr 3e-3 --seed 1 --seed 5 --no-scratch --max-steps 2"
    assert run_study(tmp_path, *quick_options, *options.split()) == 0
    results = Results(tmp_path)
    configs = [read_config(tmp_path / outcome.folder) for outcome in results.outcomes]
    assert [(c.seed, c.lr) for c in configs] == [(1, 1e-3), (1, 3e-3), (5, 1e-3), (5, 3e-3)]
    assert len({config.pretrained for config in configs}) == 2  # one DINO run for each seed
    assert tables.effect(results, "lr").sections[0][0] == "lr 0.003 vs lr 0.001 (ViT, depth 2)"
    words = " ".join(method.command(results.study).replace("\\", "").split())
    assert "--lr 0.001 --lr 0.003" in words and "--seed 1 --seed 5" in words


def test_a_study_killed_in_any_write_continues_after_a_move(
    run_study, quick_options, tmp_path, monkeypatch
):
    options = [
        *quick_options,
        *["--act", "gelu", "--seeds", "1", "--no-scratch", "--max-steps", "1"],
    ]
    save_bytes, snapshots = storage.save_bytes, []

    def copying(path, content):
        if path.parent.name == "finetuned":
            snapshots.append(shutil.copytree(tmp_path / "a", tmp_path / str(len(snapshots))))
        save_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "save_bytes", copying)
        assert run_study(tmp_path / "a", *options) == 0
    expected = losses(tmp_path / "a" / GELU / "seed0/finetuned")
    shutil.rmtree(tmp_path / "a")
    assert len(snapshots) == 6  # settings, logs, two checkpoints, weights, result
    for moved in snapshots:
        assert run_study(moved) == 0
        assert losses(moved / GELU / "seed0/finetuned") == expected


def test_missing_dino_weights_stop_a_study_before_it_trains(own_copy, run_study, capsys):
    before = results_in(own_copy)
    assert run_study(own_copy, "--loss", "sigmoid") == 2
    assert "dino/model.safetensors is missing" in capsys.readouterr().err
    assert results_in(own_copy) == before


def test_an_unusable_formula_is_refused_up_front_and_skipped_if_stored(
    own_copy, run_study, tmp_path, monkeypatch, capsys
):
    def refusing(act, get_activation=definition.get_activation):
        if act == "x + a":
            raise ValueError("its parameter has no gradient")
        return get_activation(act)

    for module in (definition, grid):
        monkeypatch.setattr(module, "get_activation", refusing)
    assert run_study(tmp_path / "new", "--act", "gelu", "--act", "x + a") == 2
    assert capsys.readouterr().err == "error: its parameter has no gradient\n"
    assert not (tmp_path / "new").exists()

    stored = grid.Study.read(own_copy)
    stored.axes["act"].append("x + a")
    stored.write(own_copy)
    assert run_study(own_copy) == 0
    assert "Skipping x + a" in capsys.readouterr().err
    assert as_csv(Results(own_copy)).count("unfinished") == 4


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "has 0 of the run's 2 epochs"),
        (lambda text: text[:-40], "has 1 of the run's 2 epochs"),
        (lambda text: text[40:], "is damaged"),
        (lambda text: text.split("\n", 1)[1], "is damaged"),
    ],
)
def test_a_damaged_log_is_one_line_from_report(damage, words, own_copy, capsys):
    log = own_copy / GELU / "seed1/scratch/metrics.jsonl"
    log.write_text(damage(log.read_text()))
    assert main(["report", str(own_copy)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {log} {words}")
