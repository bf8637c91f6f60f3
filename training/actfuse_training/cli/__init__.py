"""The `actfuse` command.

Its modules import torch, Triton and timm only inside a command: help stays instant, and Triton's
interpreter can still be switched on. To add a command, write its function and list it below.
"""

import sys
import warnings
from collections.abc import Sequence

import typer

from actfuse_training.cli import activations, compare, study, train

MISTAKE = 2  # the exit status for a refusal; a failed check or a diverged run gives 1

app = typer.Typer(
    help="Train vision transformers through fused MLP kernels, and compare activations.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    compare.compare,
    train.pretrain,
    train.finetune,
    train.evaluate,
    study.study,
    study.report,
    activations.activations,
):
    app.command()(_command)


def _explain(error: Exception) -> str | None:
    """One line for an error that the user can put right; None for a bug."""
    if isinstance(error, typer.TyperException):
        return error.format_message()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError):
        return str(error)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, torch.OutOfMemoryError):
        return "the GPU is out of memory: lower --batch-size"
    return None


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        return app(list(arguments) or ["--help"], prog_name="actfuse", standalone_mode=False) or 0
    except Exception as error:
        message = _explain(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return MISTAKE
