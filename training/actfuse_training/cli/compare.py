"""`actfuse compare`, and the tables that it prints."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from actfuse_training.cli.shared import (
    Out,
    Overwrite,
    Resume,
    Settings,
    announce_backend,
    interpret_without_gpu,
    settings_except,
    takes_settings,
)
from actfuse_training.cli.tables import print_table
from actfuse_training.config import PRETRAINED_WEIGHTS, RunConfig

if TYPE_CHECKING:
    from actfuse_training.comparison import Comparison, Side

_PHASES = {"pretrain": "DINO", "finetune": "Fine-tuning"}


def _verdict(passed: bool) -> str:
    return "ok" if passed else "FAILED"


def _judged(error: float, bound: float) -> list[str]:
    return [f"{error:.1e}", f"{bound:.1e}", _verdict(error <= bound)]


def _check_activations(comparison: "Comparison") -> list[str]:
    """Prints the table, and returns what is out of bounds."""
    errors = comparison.activation_errors()
    passed = {act: all(e.in_bounds for e in found.values()) for act, found in errors.items()}
    types = errors[comparison.act]
    print_table(
        "Worst error of value or derivative against float64, as a fraction of the kernels' bound",
        ["activation", *(f"{name} {side}" for name in types for side in ("kernel", "eager")), ""],
        (
            [
                act,
                *(f"{max(side):.2f}" for e in found.values() for side in e),
                _verdict(passed[act]),
            ]
            for act, found in errors.items()
        ),
    )
    if any(max(e.eager) > 1 for found in errors.values() for e in found.values()):
        print(
            "Eager may exceed 1 without being at fault: it rounds after each operation, where a\n"
            "kernel computes in fp32 and rounds once. Only the kernel columns count."
        )
    return [f"the activation {act}" for act, ok in passed.items() if not ok]


def _check_gradients(comparison: "Comparison") -> list[str]:
    """Prints two tables, and returns what is out of bounds."""
    checks, layers = comparison.gradient_checks()
    print_table(
        "Each layer on every plan that it could take, against float64 (relative L2 error)",
        ["layer", "plans", "worst", "error", "bound", ""],
        ([c.layer, str(c.plans), c.result, *_judged(c.error, c.bound)] for c in layers),
    )
    names = [f"{_PHASES[check.phase]} {check.precision}" for check in checks]
    print_table(
        "Every parameter's gradient on one batch, fused against eager (relative L2 error)",
        ["phase", "worst parameter", "error", "bound", ""],
        (
            [name, c.parameter, *_judged(c.error, c.bound)]
            for name, c in zip(names, checks, strict=True)
        ),
    )
    return [
        *(f"{c.result} of {c.layer} on plan '{c.plan}'" for c in layers if not c.passed),
        *(f"{name} gradients" for name, c in zip(names, checks, strict=True) if not c.passed),
    ]


def _check_losses(comparison: "Comparison", fused: "Side", eager: "Side") -> list[str]:
    """Prints the table, and returns what is out of bounds."""
    checks = comparison.loss_checks(fused, eager)
    print_table(
        "Largest difference between the two runs' losses",
        ["phase", "compared", "difference", "bound", ""],
        ([_PHASES[c.phase], c.compared, *_judged(c.difference, c.bound)] for c in checks),
    )
    return [f"{_PHASES[c.phase]} loss ({c.compared})" for c in checks if not c.passed]


def _show_runs(comparison: "Comparison", fused: "Side", eager: "Side") -> None:
    def row(label: str, phase: str, key: str, form: Callable[[Any], str] = str) -> list[str]:
        values = [side.results.get(phase, {}).get(key) for side in (fused, eager)]
        return [label, *("-" if value is None else form(value) for value in values)]

    phases = [config.phase for config in comparison.configs]
    rows = [row("Backend", phases[0], "backend")]
    for phase in phases:
        name, score = _PHASES[phase], "k-NN" if phase == "pretrain" else "test"
        rows.append(row(f"{name}: steps", phase, "steps"))
        rows.append(row(f"{name}: diverged at step", phase, "diverged_step"))
        rows.append(row(f"{name}: last epoch's loss", phase, "train_loss", "{:.4f}".format))
        rows.append(row(f"{name}: {score} accuracy", phase, "test_accuracy", "{:.2f}%".format))
        if fused.results[phases[0]]["backend"] == "triton":
            rows.append(row(f"{name}: images/s", phase, "images_per_second", "{:,.0f}".format))
            memory = f"{name}: peak memory"
            rows.append(row(memory, phase, "peak_memory_bytes", lambda n: f"{n / 2**20:,.0f} MiB"))
    config = comparison.configs[-1]
    print_table(
        f"The {config.preset_name} {config.arch} with {config.act} on {comparison.dataset.name}, "
        f"in {comparison.precision}, from the same weights, batches and draws",
        ["", "fused", "eager"],
        (cells for cells in rows if cells[1:] != ["-", "-"]),
    )


@takes_settings(*settings_except("compile", *PRETRAINED_WEIGHTS))
def compare(
    settings: Settings,
    out: Out = None,
    pretrain_epochs: Annotated[
        int | None, typer.Option(min=0, help="DINO's length; 0 leaves it out. Default: --epochs.")
    ] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Check the kernels against eager mode, then train with each and compare the two runs."""
    config = RunConfig(**settings)
    interpret_without_gpu(config.device)

    from actfuse_training.comparison import SIDES, Comparison, holds_comparison
    from actfuse_training.monitor import ProgressBar
    from actfuse_training.run import RUNS
    from actfuse_training.run_folder import check_request, fresh_folder, occupied

    check_request(out, resume=resume, overwrite=overwrite)
    if out is not None and holds_comparison(out) and not (resume or overwrite):
        raise occupied(out)
    comparison = Comparison(config, pretrain_epochs=pretrain_epochs)
    announce_backend(config.device)
    failures = _check_activations(comparison) + _check_gradients(comparison)
    print(flush=True)

    out = out or fresh_folder(RUNS, "compare")
    sides = [
        comparison.train(side, out, resume=resume, overwrite=overwrite, monitor=ProgressBar())
        for side in SIDES
    ]
    _show_runs(comparison, *sides)
    failures += _check_losses(comparison, *sides)
    print(f"\nThe runs are in {out}.")
    if failures:
        print(f"FAILED: out of bounds are {', '.join(failures)}.")
        raise typer.Exit(1)
    print("Passed: activations, layers, gradients and losses are within their bounds.")
