"""`actfuse pretrain`, `finetune` and `evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from actfuse_training.cli.shared import (
    SETTINGS,
    Out,
    Overwrite,
    Resume,
    Settings,
    announce_backend,
    interpret_without_gpu,
    say,
    settings_except,
    takes_settings,
)
from actfuse_training.config import FINETUNE_ONLY, Phase, RunConfig


def _summary(result: dict[str, Any]) -> str:
    if result["status"] == "diverged":
        return (
            f"Diverged at step {result['diverged_step']}: the loss or its gradient is not finite. "
            f"The last good checkpoint is in {result['folder']}."
        )
    kind = "k-NN accuracy" if result["phase"] == "pretrain" else "Test accuracy"
    if result["test_accuracy"] is None:  # DINO without labels
        score = f"Loss {result['train_loss']:.3f}"
    else:
        score = f"{kind} {result['test_accuracy']:.2f}%"
    return (
        f"{score} after {result['steps']} steps "
        f"(backend: {result['backend']}). Saved in {result['folder']}."
    )


def _train(
    phase: Phase, settings: Settings, out: Path | None, resume: bool, overwrite: bool
) -> None:
    config = RunConfig(phase=phase, **settings)
    interpret_without_gpu(config.device)

    from actfuse_training.distributed import is_first_rank
    from actfuse_training.monitor import ProgressBar
    from actfuse_training.run import run_phase
    from actfuse_training.run_folder import holds_run, read_config

    if resume and out is not None and holds_run(out):
        saved = read_config(out)
        if saved.phase != phase:
            raise ValueError(f"{out} holds a {saved.phase} run: resume it with that command")
        overrides = {**saved.overrides, **settings.get("overrides", {})}
        config = saved.replace(**{"device": None, **settings, "overrides": overrides})
    elif resume and out is not None and not overwrite:
        say(f"{out} holds no run to resume: starting one.")
    if config.fused_act:
        announce_backend(config.device)
    result = run_phase(config, out, resume=resume, overwrite=overwrite, monitor=ProgressBar())
    if is_first_rank():
        print(_summary(result))
    if result["status"] != "completed":
        raise typer.Exit(1)


@takes_settings(*settings_except(*FINETUNE_ONLY))
def pretrain(
    settings: Settings, out: Out = None, resume: Resume = False, overwrite: Overwrite = False
) -> None:
    """Pretrain a backbone with DINO. Any folder of images will do: it needs no labels."""
    _train("pretrain", settings, out, resume, overwrite)


@takes_settings(*SETTINGS)
def finetune(
    settings: Settings, out: Out = None, resume: Resume = False, overwrite: Overwrite = False
) -> None:
    """Train a classifier, from scratch or from --pretrained weights."""
    _train("finetune", settings, out, resume, overwrite)


@takes_settings(
    "fused_act",
    "data",
    "labels",
    "label_column",
    "eval_images",
    "bit_depth",
    "class_level",
    "device",
    "precision",
)
def evaluate(
    settings: Settings,
    model: Annotated[
        Path | None, typer.Argument(help="Run folder or model.safetensors.", show_default=False)
    ] = None,
    named: Annotated[
        Path | None, typer.Option("--out", "--pretrained", help="The same, as an option.")
    ] = None,
) -> None:
    """Score a saved model on a test split, by default that of its own data, and print JSON."""
    path = model or named
    if path is None or (model and named):
        raise ValueError("name one model: actfuse evaluate RUN_FOLDER")
    interpret_without_gpu(settings.get("device"))
    if settings.get("fused_act"):
        announce_backend(settings.get("device"))

    from actfuse_training import evaluation
    from actfuse_training.distributed import is_first_rank

    scores = evaluation.evaluate(path, **settings)
    if is_first_rank():
        print(json.dumps(scores, indent=2))
