"""`actfuse study` and `actfuse report`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from actfuse_training import overrides
from actfuse_training.cli.shared import (
    Out,
    Settings,
    announce_backend,
    interpret_without_gpu,
    say,
    setting_help,
    settings_except,
    takes_settings,
)
from actfuse_training.cli.tables import print_study_table
from actfuse_training.config import DEFAULT_AXES, EXECUTION, PRETRAINED_WEIGHTS, RunConfig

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


def _seed_axis(given: list[int], count: int | None, before: list[int]) -> list[int]:
    if len(given) > 1:
        if count is not None:
            raise ValueError("give either --seeds N, or one --seed for each seed")
        return given
    first = (given or before)[0]
    return list(range(first, first + (count or len(before))))


def _dino_axis(dino: bool | None, scratch: bool | None, before: list[bool]) -> list[bool]:
    """False stands for training from scratch, and True for fine-tuning after DINO."""
    if dino is False and scratch is False:
        raise ValueError("--no-dino and --no-scratch leave nothing to run")
    if dino is False or scratch is False:  # leaving one out asks for the other
        return [scratch is False]
    return [level for level, asked in ((False, scratch), (True, dino)) if asked or level in before]


@takes_settings(*settings_except(*DEFAULT_AXES, *PRETRAINED_WEIGHTS, "overrides"))
def study(
    settings: Settings,
    out: Out = None,
    act: Annotated[
        list[str] | None, _grid(f"Name or formula. Default: {', '.join(DEFAULT_AXES['act'])}.")
    ] = None,
    arch: Annotated[list[str] | None, _grid(setting_help("arch"))] = None,
    depth: Annotated[list[int] | None, _grid(setting_help("depth"))] = None,
    init: Annotated[list[str] | None, _grid(setting_help("init"))] = None,
    input_scale: Annotated[list[str] | None, _grid(setting_help("input_scale"))] = None,
    loss: Annotated[list[str] | None, _grid(setting_help("loss"))] = None,
    lr: Annotated[list[float] | None, _grid(f"For fine-tuning. {setting_help('lr')}")] = None,
    assignments: Annotated[
        list[str] | None,
        _grid("A value of the preset. The keys are below.", "--set", metavar="KEY=VALUE"),
    ] = None,
    seeds: Annotated[
        int | None,
        _grid(f"Number of seeds. Default: {len(DEFAULT_AXES['seed'])}.", min=1, max=_MAX_SEEDS),
    ] = None,
    seed: Annotated[
        list[int] | None, _grid("The first seed or, if repeated, each seed. Default: 0.")
    ] = None,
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
    keys = overrides.parse(assignments or [])
    interpret_without_gpu(settings.get("device"))

    from actfuse_training.distributed import launched_ranks
    from actfuse_training.monitor import Monitor
    from actfuse_training.resolve import describe
    from actfuse_training.run import RUNS
    from actfuse_training.run_folder import check_request, fresh_folder, locked_folder
    from actfuse_training.study.definition import Request, define
    from actfuse_training.study.grid import activation_problem, saved_study
    from actfuse_training.study.running import pending_jobs, run_jobs

    if launched_ranks() > 1:
        raise ValueError("start study without torchrun: it gives each GPU runs of its own")
    check_request(out, resume=resume, overwrite=False)
    saved = saved_study(out) if out else None
    if resume and not saved:
        say(f"{out} holds no study to resume: starting one.")
    before = saved.axes if saved else DEFAULT_AXES
    axes = _given(
        act=act,
        arch=arch,
        depth=depth,
        init=init,
        input_scale=input_scale,
        loss=loss,
        lr=lr,
        **keys,
    )
    if seed or seeds is not None:
        axes["seed"] = _seed_axis(seed or [], seeds, before["seed"])
    if dino is not None or scratch is not None:
        axes["dino"] = _dino_axis(dino, scratch, before["dino"])
    pretraining = _given(epochs=pretrain_epochs, max_steps=pretrain_max_steps, lr=pretrain_lr)
    request = Request(settings=settings, pretraining=pretraining, axes=axes, baseline=baseline)
    defined, cells, dataset = define(request, saved)
    for name in defined.axes["act"]:
        if problem := activation_problem(name):
            say(f"Skipping {name}: {problem}")
            cells = [cell for cell in cells if cell.act != name]

    out = out or fresh_folder(RUNS, "study")
    with locked_folder(out):
        if saved_study(out) != saved:
            raise ValueError(f"another process has just changed {out}: try again")
        jobs = pending_jobs(defined, out, cells)
        defined.write(out)
        count = sum(len(job.runs) for job in jobs)
        what = "Continuing, with its saved settings, the" if saved else "Starting a"
        say(f"{what} study in {out}: {count} run{'s' * (count != 1)} to do.")
        if jobs:
            Monitor().announce(dataset.summary())
            for run in defined.runs(cells[-1]):
                Monitor().announce(describe(defined.shared_part(run.config)))
            if defined.settings["fused_act"]:
                announce_backend(settings.get("device"))
            execution = {name: settings.get(name) for name in EXECUTION}
            run_jobs(defined, out, jobs, dataset, execution, workers)
        report(out)


def report(
    folder: Annotated[
        Path | None, typer.Argument(help="The study's folder.", show_default=False)
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The same, as an option.")] = None,
    baseline: Baseline = None,
) -> None:
    """Write a study's report.html, results.csv and LaTeX table, and print its ranking."""
    path = folder or out
    if path is None or (folder and out):
        raise ValueError("name one study: actfuse report STUDY_FOLDER")

    from actfuse_training.study import best, paper, tables
    from actfuse_training.study.grid import CSV, LATEX, PAGE, resume_command
    from actfuse_training.study.method import environment_warnings
    from actfuse_training.study.report import tally, write_report

    results = write_report(path, baseline)
    ranking = best.ranking(results) or tables.ranking(results)
    for table in (ranking, tables.incidents(results), paper.table(results)):
        if table:
            print_study_table(table)
    print("", tally(results), *environment_warnings(results), *best.caveats(results), sep="\n")
    if any(outcome.status == "unfinished" for outcome in results.outcomes):
        print(f"To finish them: {resume_command(path)}")
    print(f"Wrote {path / PAGE}, {path / CSV} and {path / LATEX}.")
