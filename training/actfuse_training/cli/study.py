"""`actfuse study` and `actfuse report`."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from actfuse_training.cli.shared import (
    Out,
    Settings,
    announce_backend,
    interpret_without_gpu,
    say,
    settings_except,
    takes_settings,
)
from actfuse_training.cli.tables import print_study_table
from actfuse_training.config import RunConfig

_AXES = ("act", "arch", "depth", "init", "input_scale", "loss")
_MAX_SEEDS = 1000


def _grid(text: str, *flags: str, **limits: Any) -> Any:
    return typer.Option(*flags, help=text, rich_help_panel="Grid", show_default=False, **limits)


def _dino(text: str, **limits: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Training", show_default=False, **limits)


Baseline = Annotated[
    str | None,
    typer.Option(help="Activation to compare the others with. Default: gelu, or else the first."),
]


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, [])}


@takes_settings(*settings_except(*_AXES, "seed", "pretrained", "allow_act_change"))
def study(
    settings: Settings,
    out: Out = None,
    act: Annotated[
        list[str] | None,
        _grid(
            "Name or formula. Default: gelu, silu, relu, mish, tanh, x2_sigmoid, expm1_rational."
        ),
    ] = None,
    arch: Annotated[list[str] | None, _grid("vit, cait or swin. Default: vit.")] = None,
    depth: Annotated[list[int] | None, _grid("Number of blocks. Default: the preset's.")] = None,
    init: Annotated[list[str] | None, _grid("default, uniform or fan-in.")] = None,
    input_scale: Annotated[list[str] | None, _grid("standard, unit or raw.")] = None,
    loss: Annotated[list[str] | None, _grid("cross-entropy or sigmoid.")] = None,
    seeds: Annotated[
        int | None, _grid("Number of seeds. Default: 3.", min=1, max=_MAX_SEEDS)
    ] = None,
    seed: Annotated[int | None, _grid("The first seed. Default: 0.", min=0)] = None,
    dino: Annotated[
        bool | None, _grid("Fine-tune after DINO. Default: yes.", "--dino/--no-dino")
    ] = None,
    scratch: Annotated[
        bool | None, _grid("Train without DINO. Default: yes.", "--scratch/--no-scratch")
    ] = None,
    pretrain_epochs: Annotated[
        int | None, _dino("DINO's --epochs. Default: the same.", min=1)
    ] = None,
    pretrain_max_steps: Annotated[
        int | None, _dino("DINO's --max-steps. Default: the same.", min=1)
    ] = None,
    pretrain_lr: Annotated[float | None, _dino("DINO's --lr. Default: the preset's.")] = None,
    baseline: Baseline = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Runs at a time. Default: one for each GPU.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the study in --out, as it does anyway.")
    ] = False,
) -> None:
    """Train a grid of activations, then report on it. Repeat a grid option to give several values.

    If --out holds a study, this continues or extends it, with its saved settings.
    """
    RunConfig(**settings)
    interpret_without_gpu(settings.get("device"))

    from actfuse_training.distributed import launched_ranks
    from actfuse_training.run import RUNS
    from actfuse_training.run_folder import RunFolder, check_request, fresh_folder
    from actfuse_training.study import grid
    from actfuse_training.study.running import pending_jobs, run_jobs

    if launched_ranks() > 1:
        raise ValueError("start study without torchrun: it gives each GPU runs of its own")
    check_request(out, resume=resume, overwrite=False)
    saved = grid.saved_study(out) if out else None
    if resume and not saved:
        say(f"{out} holds no study to resume: starting one.")
    before = saved.axes if saved else grid.DEFAULT_AXES
    axes = _given(act=act, arch=arch, depth=depth, init=init, input_scale=input_scale, loss=loss)
    if seeds is not None or seed is not None:
        first = before["seed"][0] if seed is None else seed
        axes["seed"] = list(range(first, first + (seeds or len(before["seed"]))))
    if dino is False and scratch is False:
        raise ValueError("--no-dino and --no-scratch leave nothing to run")
    if dino is not None or scratch is not None:
        # Leaving one out asks for the other.
        wanted = {False: scratch or dino is False, True: dino or scratch is False}
        refused = {False: scratch is False, True: dino is False}
        axes["dino"] = [k for k in wanted if wanted[k] or (k in before["dino"] and not refused[k])]
    pretraining = _given(epochs=pretrain_epochs, max_steps=pretrain_max_steps, lr=pretrain_lr)
    request = grid.Request(settings=settings, pretraining=pretraining, axes=axes, baseline=baseline)
    defined, cells, dataset = grid.define(request, saved)

    out = out or fresh_folder(RUNS, "study")
    with contextlib.closing(RunFolder(out)) as folder:
        folder.claim({}, resume=False, overwrite=False)
        if grid.saved_study(out) != saved:
            raise ValueError(f"another process has just changed {out}: try again")
        jobs = pending_jobs(defined, out, cells)
        defined.write(out)
        count = sum(len(job.runs) for job in jobs)
        what = "Continuing, with its saved settings, the" if saved else "Starting a"
        say(f"{what} study in {out}: {count} run{'s' * (count != 1)} to do.")
        if jobs:
            if defined.settings["fused_act"]:
                announce_backend(settings.get("device"))
            execution = {name: settings.get(name) for name in grid.EXECUTION}
            run_jobs(defined, out, jobs, dataset, execution, workers)
        report(out)


def report(
    folder: Annotated[
        Path | None, typer.Argument(help="The study's folder.", show_default=False)
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The same, as an option.")] = None,
    baseline: Baseline = None,
) -> None:
    """Write a study's results.csv and report.html, and print its ranking. It trains nothing."""
    path = folder or out
    if path is None or (folder and out):
        raise ValueError("name one study: actfuse report STUDY_FOLDER")

    from actfuse_training.study import tables
    from actfuse_training.study.grid import CSV, PAGE, resume_command
    from actfuse_training.study.report import mixtures, tally, write_report

    results = write_report(path, baseline)
    for table in (tables.ranking(results), tables.incidents(results)):
        if table:
            print_study_table(table)
    print("", tally(results), *mixtures(results), sep="\n")
    if any(outcome.status == "unfinished" for outcome in results.outcomes):
        print(f"To finish them: {resume_command(path)}")
    print(f"Wrote {path / PAGE} and {path / CSV}.")
