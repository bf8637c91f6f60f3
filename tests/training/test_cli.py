import dataclasses
import functools
import json
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from PIL import Image

from actfuse_training import devices
from actfuse_training.cli import main
from actfuse_training.cli.shared import SETTINGS
from actfuse_training.config import RunConfig
from actfuse_training.monitor import ProgressBar
from actfuse_training.run_folder import read_config, read_result


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_help_loads_neither_torch_nor_triton():
    code = (
        "import sys; from actfuse_training.cli import main; main([]); main(['finetune', '--help']);"
        "assert not {'torch', 'triton', 'timm'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "compare" in shown.stdout and "Activation" in shown.stdout


def test_every_setting_has_an_option():
    assert {"phase", "data_version", *SETTINGS} == {
        field.name for field in dataclasses.fields(RunConfig)
    }


def test_pretrain_finetune_evaluate(quick_options, tmp_path, capsys):
    shared = [*quick_options, "--epochs", "1", "--arch", "cait", "--act", "swish", "--depth", "2"]
    assert main(["pretrain", *shared]) == 0
    classic = ["--loss", "sigmoid", "--init", "fan-in", "--repeats-in-batch", "--restarts", "1"]
    for _ in range(2):  # without --out, each run gets a new folder
        assert main(["finetune", *shared, *classic, "--pretrained", "runs/pretrain"]) == 0
    config = read_config(tmp_path / "runs/finetune-2")
    assert (config.act, config.loss, config.repeats_in_batch) == ("silu", "sigmoid", True)
    capsys.readouterr()
    assert main(["evaluate", "runs/finetune", "--device", "cpu"]) == 0
    scores, result = json.loads(capsys.readouterr().out), read_result(tmp_path / "runs/finetune")
    assert scores["test_accuracy"] == result["test_accuracy"] and scores["arch"] == "cait"


def test_sigterm_saves_and_resume_needs_no_settings(quick_options, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(ProgressBar, "epoch", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert main(["finetune", *quick_options, "--epochs", "2", "--out", "[red]run"]) == 143
    assert "continue with --resume" in capsys.readouterr().err
    assert main(["pretrain", "--resume", "--out", "[red]run"]) == 2
    assert main(["finetune", "--resume", "--device", "cpu", "--out", "[red]run"]) == 0
    assert "Resuming [red]run from step 3" in capsys.readouterr().err
    assert read_result(tmp_path / "[red]run")["steps"] == 6


def test_a_run_inside_its_data_folder_is_no_class(tmp_path, capsys):
    for name in ("blue", "red"):
        (tmp_path / name).mkdir()
        for number in range(3):
            Image.new("RGB", (8, 8), name).save(tmp_path / name / f"{number}.png")
    options = "--data . --preset tiny --img-size 8 --batch-size 4 --epochs 1 --device cpu"
    assert main(["finetune", *options.split()]) == 0
    assert main(["finetune", "--resume", "--device", "cpu", "--out", "runs/finetune"]) == 0
    assert main(["evaluate", "runs/finetune", "--device", "cpu"]) == 0
    assert '"test_images": 2' in capsys.readouterr().out
    assert main(["finetune", "--data", "runs"]) == 2
    assert "has no class folders" in capsys.readouterr().err


def test_digits_get_their_preset_in_any_spelling():
    assert RunConfig(data="Digits").preset_name == "tiny"


def test_a_diverged_run_fails(quick_options, capsys):
    assert main(["finetune", *quick_options, "--act", "expm1_rational", "--lr", "3"]) == 1
    assert "Diverged at step" in capsys.readouterr().out


@pytest.mark.parametrize(
    "command, cause",
    [
        ("train", "train"),
        ("finetune --epoch 3", "--epoch"),
        ("finetune --arch resnet", "resnet"),
        ("finetune --epochs 0", "--epochs is 0"),
        ("finetune --epochs many", "--epochs"),
        ("finetune --epochs 999999999", "the limit is"),
        ("finetune --lr nan", "--lr is nan"),
        ("finetune --data nowhere", "nowhere"),
        ("finetune --augment wild", "wild"),
        ("finetune --pretrained nowhere", "no weights at"),
        ("finetune --pretrained=", "--pretrained is empty"),
        ("finetune --device cuda:99", "cuda:99"),
        ("finetune --device tpu", "tpu"),
        ("finetune --device cpu --cuda-graph", "needs a GPU"),
        ("finetune --resume", "needs --out"),
        ("finetune --resume --overwrite --out run", "contradict"),
        ("finetune --out /dev/null/run", "/dev/null/run"),
        ("pretrain --preset paper --img-size 12", "img_size is 12"),
        ("pretrain --pretrained x", "--pretrained"),
        ("evaluate", "name one model"),
        ("evaluate .", "holds no model.safetensors"),
        ("evaluate . --eval-images -1", "--eval-images is -1"),
        ("finetune --act gelu --act relu", "--act takes one value, but got 'gelu' and 'relu'"),
        ("pretrain --out a --out=b", "--out takes one value"),
        ("finetune --compile --no-compile", "--compile takes one value"),
        ("study --epochs 1 --epochs 2", "--epochs takes one value"),
        ("study --seed 1 --seed 5 --seeds 2", "either --seeds N"),
        ("evaluate --out a --pretrained b", "--out takes one value"),
        ("report . --baseline gelu --baseline relu", "--baseline takes one value"),
        ("finetune --bit-depth 7", "--bit-depth is 7"),
        ("compare --batch-size -1", "--batch-size is -1"),
        ("finetune --set width", "takes KEY=VALUE"),
        ("finetune --set mixup=0.2", "did you mean mixup_p?"),
        ("finetune --set width=1.5", "must be an integer from 4 to 2,048"),
        ("finetune --set clip=nan", "--set clip is 'nan'"),
        ("finetune --set gated=maybe", "true or false"),
        ("finetune --set heads=2 --set heads=4", "--set heads takes one value"),
        ("finetune --set heads=5", "multiple of the 5 heads"),
        ("finetune --set window_size=2", "no effect on a ViT"),
        ("finetune --set local_views=2", "a command that also runs DINO"),
        ("pretrain --set pretrain_clip=2", "this phase's is clip"),
        ("finetune --set warmup_epochs=15", "the whole run has 15 epochs"),
        ("finetune --set mixup_p=0.6 --set cutmix_p=0.6", "more than 1"),
        ("finetune --set padding=2", "at most 1 at 8 px"),
        ("finetune --labels none", "pretraining only"),
        ("finetune --labels a.csv", "digits has its own labels"),
        ("finetune --val-fraction 0.9", "from 0 to 0.5"),
        ("study --no-dino --set local_views=3", "no effect on any run"),
        ("predict nowhere .", "no weights at"),
        ("predict run . --out .", "is a folder"),
        ("predict run . --out a/b.csv", "there is no folder a"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, cause, tmp_path, capsys):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
    assert not list(tmp_path.iterdir())


def test_a_process_prints_the_classes_and_counts_once(quick_options, capsys):
    for phase in ("pretrain", "finetune"):
        assert main([phase, *quick_options, "--max-steps", "1", "--max-steps", "1"]) == 0
    shown = capsys.readouterr().err
    assert shown.count("10 classes") == 1 and shown.count("the tiny preset at 8 px") == 2
    assert (
        "few: 48 train, 21 val, 31 test images. 10 classes (train/val/test): 0 (5/3/4), " in shown
    )


@pytest.mark.filterwarnings("ignore::actfuse.FormulaWarning")
def test_a_formula_with_nan_values_diverges_fused_as_it_does_eagerly(quick_options, capsys):
    for more in ([], ["--fused-act"]):
        assert main(["finetune", *quick_options, "--depth", "1", "--act", "sqrt(x)", *more]) == 1
        assert "Diverged at step 1" in capsys.readouterr().out


def test_an_old_driver_is_named(monkeypatch, capsys):
    too_old = ["CUDA initialization: The NVIDIA driver on your system is too old (found\n11040)."]

    def is_available():
        if too_old:  # as torch does, on the first call only
            warnings.warn(too_old.pop(), stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # NVML still counts the GPU
    monkeypatch.setattr(
        devices, "_cuda_failure", functools.cache(devices._cuda_failure.__wrapped__)
    )
    with pytest.warns(match="running on the CPU.* driver on your system is too old") as caught:
        assert devices.choose_device(None) == devices.choose_device(None) == torch.device("cpu")
    assert len(caught) == 1
    assert main(["finetune", "--device", "cuda"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "too old (found 11040)" in line
