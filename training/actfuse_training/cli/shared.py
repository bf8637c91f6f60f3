"""What commands have in common: the options for a run's settings, and the choice of backend."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from actfuse_training import overrides
from actfuse_training.config import RunConfig, choices, option
from actfuse_training.interrupts import Interrupted

Settings = dict[str, Any]  # the fields of RunConfig that the user gave

_HELP = {
    "Model": {
        "arch": "Architecture.",
        "act": "Activation of every block's MLP: a name or a formula in x.",
        "fused_act": "Run the MLPs through the Triton kernels.",
        "depth": "Number of blocks. Default: the preset's.",
        "init": "Initial weights: timm's, U(-1, 1), or U(-1, 1) / sqrt(fan-in).",
        "pretrained": "Run folder or model.safetensors to take the backbone from.",
        "allow_act_change": "Accept pretrained weights of another activation.",
        "allow_seen_images": "Also score the test images that DINO was pretrained on.",
    },
    "Data": {
        "data": "A data set's name, a folder of images or a .npz file.",
        "labels": "CSV file of the folder's labels, or for DINO, none. Default: found there.",
        "label_column": "Its column of labels. Needed only if that is unclear.",
        "val_fraction": "Part of the training images to hold out for validation, up to 0.5.",
        "img_size": "Side in pixels, up to 256, that images are resized to. Default: 8, 16, 32 or "
        "64, whichever is nearest the data's own, and at least 32 with the paper preset.",
        "input_scale": "Pixels standardised, scaled to 0.01-1, or left at 0-255.",
        "augment": "Style: cifar, imagenet, unflipped, digits or none. Default: to suit the data.",
        "eval_images": "Evaluate on a fixed subset of this many images. Default: all.",
        "bit_depth": "Bits in use in 16-bit image files. Default: detected, or the model's own.",
        "class_level": "How many folders down the classes are. Needed only if that is unclear.",
    },
    "Training": {
        "preset": "Model size and recipe. Default: tiny for digits, else paper.",
        "epochs": "Length; the schedules shrink with it. Default: the preset's.",
        "max_steps": "Shorten the run, and its schedules, to this many steps.",
        "batch_size": "Images in a step, over all ranks. Default: the preset's.",
        "lr": "Peak learning rate. Default: the preset's.",
        "seed": "Decides the initial weights, the batches and the augmentation.",
        "loss": "sigmoid is the squared error of sigmoid outputs against 0.01 and 0.99.",
        "restarts": "Warm restarts of the learning rate.",
        "repeats_in_batch": "Put each image in its batch three times, augmented differently.",
        "overrides": "Change a value of the preset; repeat it for several. The keys are below.",
    },
    "Execution": {
        "device": "cpu, cuda or cuda:N. Default: a GPU if there is one.",
        "precision": "Default: bf16 on a GPU, fp32 on the CPU.",
        "compile": "Use torch.compile. Default: on a GPU with the paper preset.",
        "cuda_graph": "Replay each step as a CUDA graph. Default: on a GPU.",
    },
}
SETTINGS = tuple(name for panel in _HELP.values() for name in panel)

Out = Annotated[
    Path | None, typer.Option(help="Folder to write to. Default: a new one under runs/.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")]


def setting_help(name: str) -> str:
    """Its description, with the choices and the default that `RunConfig` has for it."""
    text = next(entries[name] for entries in _HELP.values() if name in entries)
    if allowed := choices(name):
        text += f" One of: {', '.join(map(str, allowed))}."
    default = getattr(RunConfig, name, None)
    return text if default is None or default is False else f"{text} Default: {default}."


def _parameter(name: str) -> inspect.Parameter:
    kind = get_type_hints(RunConfig)[name]
    panel = next(title for title, entries in _HELP.items() if name in entries)
    flag = option(name)
    metavar = None
    if name == "overrides":
        kind, flag, metavar = list[str], "--set", "KEY=VALUE"
    if kind == bool | None:
        flag += f"/--no-{flag[2:]}"
    if allowed := choices(name):
        kind = type(allowed[0])  # RunConfig checks the value
    details = typer.Option(
        flag, help=setting_help(name), metavar=metavar, rich_help_panel=panel, show_default=False
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, details],
    )


def keys_of(command: str) -> dict[str, overrides.Key]:
    """A command that is not named after one phase runs both."""
    return overrides.PHASE_KEYS.get(command, overrides.KEYS)


def _single_overrides(assignments: list[str], command: str) -> Settings:
    parsed = overrides.parse(assignments, keys_of(command))
    for name, values in parsed.items():
        if len(values) > 1:
            raise ValueError(f"--set {name} takes one value, but got {values[0]} and {values[1]}")
    return {name: values[0] for name, values in parsed.items()}


def takes_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command an option for each of these fields of `RunConfig`.

    The options that the user sets arrive in its first parameter, as a dict. If a signal stops a run
    inside the command, it exits with that signal's status.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in names}
            if given.get("overrides"):
                given["overrides"] = _single_overrides(given["overrides"], function.__name__)
            try:
                function({k: v for k, v in given.items() if v is not None}, **arguments)
            except Interrupted as stop:
                say(str(stop))
                raise typer.Exit(128 + stop.signal_number) from None

        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [*own, *map(_parameter, names)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def settings_except(*names: str) -> list[str]:
    return [name for name in SETTINGS if name not in names]


def say(text: str) -> None:
    """Prints to stderr, on the first rank only."""
    from actfuse_training.distributed import is_first_rank

    if is_first_rank():
        print(text, file=sys.stderr)


def interpret_without_gpu(device: str | None) -> None:
    """Makes the kernels run in Triton's interpreter on the CPU, unless TRITON_INTERPRET is set.

    Call it before importing anything that imports Triton: actfuse, timm or torchvision.
    """
    from actfuse_training.devices import choose_device

    if choose_device(device).type == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")


def announce_backend(device: str | None) -> None:
    """Says how a fused run will execute, unless that is through compiled kernels."""
    import actfuse
    from actfuse_training.devices import choose_device

    chosen = choose_device(device)
    backend = actfuse.backend(chosen)
    if backend == "triton-interpreter":
        why = "On the CPU" if chosen.type == "cpu" else "With TRITON_INTERPRET set"
        say(f"{why}, the kernels run in Triton's interpreter, which is correct but slow.")
    elif backend == "triton-emulator":
        say("The compiled kernels run in the emulator, which gives values and no speed.")
    elif backend == "eager" and chosen.type == "cpu":  # on an old GPU, `backend` has warned
        say("On the CPU with TRITON_INTERPRET off, no kernel runs: the backend is eager.")
