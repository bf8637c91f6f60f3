"""Turning the options of one `actfuse study` command into a new or extended study."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actfuse.activations import get_activation
from actfuse_models import ARCHITECTURES, create_model
from actfuse_training.config import DATA_ACCESS, DEFAULT_AXES, EXECUTION, RunConfig, option
from actfuse_training.data import Dataset
from actfuse_training.data.source import note
from actfuse_training.data.validation import with_validation
from actfuse_training.devices import choose_device
from actfuse_training.resolve import dataset_for, model_spec, resolve, style_for
from actfuse_training.run_folder import Record
from actfuse_training.study.grid import SHARED, Axes, Cell, Study, choose_baseline

MAX_RUNS = 10_000
VAL_FRACTION = 0.1  # for a study that compares settings on data without a validation split


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of one command. Any left out keep the saved study's value, or the default."""

    settings: Record = dataclasses.field(default_factory=dict)
    pretraining: Record = dataclasses.field(default_factory=dict)  # epochs, max_steps, lr
    axes: Axes = dataclasses.field(default_factory=dict)
    baseline: str | None = None


def _checked(axes: Axes) -> Axes:
    """Validated, without repeats, and with each activation under its canonical name."""
    for name, levels in axes.items():
        for level in levels if name != "dino" else ():
            RunConfig(**{name: level} if name in DEFAULT_AXES else {"overrides": {name: level}})
    named = {"act": [get_activation(act).name for act in axes["act"]]} if "act" in axes else {}
    return {name: list(dict.fromkeys(levels)) for name, levels in (axes | named).items()}


def _changes(saved: Study, request: Request) -> Iterator[str]:
    for prefix, old, new in (
        ("", saved.settings, request.settings),
        # DINO's settings are free until the study has DINO.
        ("pretrain_", saved.pretraining, request.pretraining if any(saved.axes["dino"]) else {}),
    ):
        for name, value in new.items():
            if name not in (*EXECUTION, *DATA_ACCESS) and old.get(name) != value:
                was = "not set" if old.get(name) is None else repr(old[name])
                yield f"{option(prefix + name)} was {was}, now {value!r}"


def _refuse(changes: Sequence[str]) -> None:
    if changes:
        raise ValueError(
            f"new runs could not be compared with those in --out: {'; '.join(changes)}. "
            "Choose another --out."
        )


def _recipes(config: RunConfig) -> list[Record]:
    recipes = [dataclasses.asdict(c.recipe) for c in (config.for_pretraining(), config)]
    return json.loads(json.dumps(recipes))  # tuples become lists, as in study.json


def _has_same_recipes(saved: Study, config: RunConfig) -> bool:
    """A stored recipe lacks the fields that were constants in its day."""
    recipes = _recipes(config)
    pairs = zip(saved.recipes, recipes, strict=False)
    return len(saved.recipes) == len(recipes) and all(new | old == new for old, new in pairs)


def _check_runs(study: Study, asked: Axes) -> None:
    """Raises what any run of the grid would raise when it starts."""
    cells = study.cells({name: study.axes[name][:1] for name in ("act", "seed")})
    for key in asked.keys() - DEFAULT_AXES.keys():
        if not any(key in cell.condition.levels for cell in cells):
            raise ValueError(f"--set {key} has no effect on any run of this study")
    runs = [run for cell in cells for run in study.runs(cell)]
    for spec in dict.fromkeys(model_spec(run.config.replace(act="gelu")) for run in runs):
        create_model(**vars(spec))
    for run in runs:
        style_for(run.config)
        study.plan(run)


def _pretraining(config: RunConfig, given: Mapping[str, Any]) -> Record:
    """DINO's settings. Its length defaults to the one that fine-tuning was given."""
    if not 0 < given.get("lr", 1) < math.inf:
        raise ValueError(f"--pretrain-lr is {given['lr']}, but must be a positive number")
    dino = config.for_pretraining().replace(**{"lr": None, **given}).with_preset()
    return {"epochs": dino.epochs, "max_steps": dino.max_steps, "lr": dino.lr}


def define(request: Request, saved: Study | None) -> tuple[Study, list[Cell], Dataset]:
    """The study with the request added, the cells that the request asks for, and the data.

    Writes nothing. Whatever would make a run fail or be incomparable raises `ValueError` here.
    """
    asked = _checked(request.axes)
    axes = DEFAULT_AXES | asked
    if saved:
        _refuse(list(_changes(saved, request)))
        # The earlier runs had the preset's value of a key that is new.
        axes = {
            name: list(dict.fromkeys(saved.axes.get(name, [None]) + asked.get(name, [])))
            for name in saved.axes | asked
        }
    size = math.prod(map(len, axes.values()))
    if not 1 <= size <= MAX_RUNS:
        raise ValueError(f"the grid has {size:,} runs, but must have from 1 to {MAX_RUNS:,}")
    baseline = saved.baseline if saved else None
    if request.baseline is not None:
        baseline = choose_baseline(axes["act"], request.baseline)

    config = RunConfig(**(saved.settings if saved else {}) | request.settings)
    device = choose_device(config.device)
    device_type = device.type
    dataset = dataset_for(config)
    tunes = any(len(axes[name]) > 1 for name in ("lr", *axes.keys() - DEFAULT_AXES.keys()))
    if tunes and not saved and dataset.val is None and "val_fraction" not in request.settings:
        config = config.replace(val_fraction=VAL_FRACTION)
        dataset = with_validation(dataset, VAL_FRACTION)
        note(f"holding out {VAL_FRACTION:.0%} of the training images, to choose settings on them")
    resolved = resolve(config, dataset, device)
    axes["lr"] = [lr or resolved.lr for lr in axes["lr"]]
    if saved:
        checks = {
            f"the data has changed (--data was {saved.settings['data']!r})": (
                saved.data["fingerprint"] != dataset.fingerprint
            ),
            f"they ran on {saved.device_type}, which draws other random numbers than "
            f"{device_type}": saved.device_type != device_type,
            f"the {config.preset} preset has changed": not _has_same_recipes(saved, config),
        }
        _refuse([change for change, found in checks.items() if found])

    default_depths = {
        arch: ARCHITECTURES[arch].sizes[config.preset_name].depth
        for arch in axes["arch"]
        if None in axes["depth"]
    }
    study = Study(
        settings={name: getattr(resolved, name) for name in SHARED},
        pretraining=_pretraining(
            config, (saved.pretraining if saved else {}) | request.pretraining
        ),
        axes=axes,
        default_depths=default_depths,
        baseline=baseline,
        data={
            "name": dataset.name,
            "fingerprint": dataset.fingerprint,
            "classes": dataset.num_classes,
            "train_images": len(dataset.train),
            "has_validation": dataset.val is not None,
        },
        device_type=device_type,
        recipes=_recipes(config),
    )
    _check_runs(study, asked)
    return study, study.cells(asked), dataset
