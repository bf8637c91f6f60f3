"""Turning the options of one `actfuse study` command into a new or extended study."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actfuse.activations import get_activation
from actfuse_models import create_model
from actfuse_training.augment import get_style
from actfuse_training.config import DATA_ACCESS, DEFAULT_AXES, EXECUTION, RunConfig, option
from actfuse_training.data import Dataset
from actfuse_training.devices import choose_device
from actfuse_training.resolve import dataset_for, resolve
from actfuse_training.run_folder import Record
from actfuse_training.study.grid import Axes, Cell, Study, choose_baseline

MAX_RUNS = 10_000
_SHARED = [
    field.name
    for field in dataclasses.fields(RunConfig)
    if field.name not in (*DEFAULT_AXES, *EXECUTION, "phase", "pretrained", "allow_act_change")
]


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
            RunConfig(**{name: level})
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
        axes = {n: list(dict.fromkeys(old + asked.get(n, []))) for n, old in saved.axes.items()}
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
    resolved = resolve(config, dataset, device)
    axes["lr"] = [lr or resolved.lr for lr in axes["lr"]]
    if saved:
        checks = {
            f"the data has changed (--data was {saved.settings['data']!r})": (
                saved.data["fingerprint"] != dataset.fingerprint
            ),
            f"they ran on {saved.device_type}, which draws other random numbers than "
            f"{device_type}": saved.device_type != device_type,
            f"the {config.preset} preset has changed": saved.recipes != _recipes(config),
        }
        _refuse([change for change, found in checks.items() if found])

    default_depths = {}
    for arch, depth in itertools.product(axes["arch"], axes["depth"]):
        model = create_model(
            arch, preset=config.preset_name, img_size=dataset.img_size, depth=depth
        )
        if depth is None:
            default_depths[arch] = model.spec.depth
    study = Study(
        settings={name: getattr(resolved, name) for name in _SHARED},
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
    cells = study.cells(asked)
    get_style(study.settings["augment"], light=False)
    for run in study.runs(cells[-1]):
        study.plan(run)
    return study, cells, dataset
