"""The `actfuse` command.

Its modules import torch, Triton and timm only inside a command: help stays instant, and Triton's
interpreter can still be switched on. To add a command, write its function and list it below.
"""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from actfuse_training.cli import activations, compare, predict, study, train
from actfuse_training.cli.shared import keys_of
from actfuse_training.cli.tables import print_keys

BAD_INPUT = 2  # the exit status; a failed check or a diverged run gives 1


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        super().format_help(ctx, formatter)
        if any("--set" in parameter.opts for parameter in self.params):
            print_keys(keys_of(str(self.name)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses two values for an option that takes one, where Typer would keep the last."""
        single = [p for p in self.params if isinstance(p, TyperOption) and not p.multiple]
        for option in single:  # parse once as if they could be repeated, to see every value
            option.multiple = True
        try:
            given = self.make_parser(ctx).parse_args(list(args))[0]
        finally:
            for option in single:
                option.multiple = False
        for option in single:
            values = list(dict.fromkeys(given.get(str(option.name), ())))
            if len(values) > 1:
                raise ValueError(
                    f"{option.opts[0]} takes one value, but got {values[0]!r} and {values[1]!r}"
                )
        return super().parse_args(ctx, args)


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
    predict.predict,
    study.study,
    study.report,
    activations.activations,
):
    app.command(cls=_Command)(_command)


def _explain(error: Exception) -> str | None:
    """One line for an error that the user can fix; None for a bug."""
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
        return BAD_INPUT
