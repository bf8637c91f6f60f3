"""A study's definition: the settings that all its runs share, and the axes on which they differ."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from actfuse.activations import get_activation, list_activations
from actfuse_models import create_model, storage
from actfuse_training.augment import get_style
from actfuse_training.config import RunConfig, option
from actfuse_training.data import DATASET_NAMES, Dataset
from actfuse_training.distributed import choose_device
from actfuse_training.run import dataset_for
from actfuse_training.run_folder import CONFIG, FINGERPRINT, Record, holds_run, read_result
from actfuse_training.schedules import Plan
from actfuse_training.step import default_precision

STUDY = "study.json"
RUNS = "runs"
CSV, PAGE, FIGURES = "results.csv", "report.html", "figures"
MAX_RUNS = 10_000

Axes = dict[str, list[Any]]
# Seeds vary slowest, so that a study that is cut short has compared everything on its first seeds.
DEFAULT_AXES: Axes = {
    "seed": [0, 1, 2],
    "arch": ["vit"],
    "depth": [None],
    "init": ["default"],
    "input_scale": ["standard"],
    "loss": ["cross-entropy"],
    "act": ["gelu", "silu", "relu", "mish", "tanh", "x2_sigmoid", "expm1_rational"],
    "dino": [False, True],
}
# They change where and how fast a step runs, so each invocation chooses them afresh.
EXECUTION = ("device", "compile", "cuda_graph")
_SHARED = [
    field.name
    for field in dataclasses.fields(RunConfig)
    if field.name not in (*DEFAULT_AXES, *EXECUTION, "phase", "pretrained", "allow_act_change")
]


class Condition(NamedTuple):
    """Everything but the activation and the seed: activations are compared within one."""

    arch: str
    depth: int
    init: str
    input_scale: str
    loss: str
    dino: bool


class Cell(NamedTuple):
    """One fine-tuning run, and one row of the results."""

    condition: Condition
    act: str
    seed: int


class Run(NamedTuple):
    config: RunConfig  # without `pretrained`, which depends on where the study lies
    folder: Path  # within the study


def act_folder(act: str) -> str:
    """A formula may hold anything, so its folder is named by its letters and a digest."""
    if act in list_activations():
        return act
    words = "-".join(re.findall(r"[a-z0-9]+", act.lower()))[:32].strip("-")
    return f"{words}.{hashlib.sha256(act.encode()).hexdigest()[:12]}"


@dataclass(frozen=True, kw_only=True)
class Study:
    """What study.json holds. Only the axes can grow, so all of a study's runs are comparable."""

    settings: Record  # fields of RunConfig
    pretraining: Record  # those that differ in DINO
    axes: Axes
    default_depths: dict[str, int]
    baseline: str | None
    data: Record
    device_type: str
    recipes: list[Record]  # the preset as it was, should another version of actfuse change it

    @classmethod
    def read(cls, path: Path) -> "Study":
        if not (path / STUDY).is_file():
            raise ValueError(f"{path} holds no study: it has no {STUDY}")
        saved = storage.load_json(path / STUDY)
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if name not in saved]:
            raise ValueError(f"{path / STUDY} is not a study's settings: it lacks {missing[0]!r}")
        return cls(**{name: saved[name] for name in names})

    def write(self, path: Path) -> None:
        storage.save_json(path / STUDY, dataclasses.asdict(self))

    def cells(self, axes: Axes | None = None) -> list[Cell]:
        """Those of the whole study, or of the part that `axes` spans."""
        chosen = self.axes | (axes or {})
        points = itertools.product(*(chosen[name] for name in DEFAULT_AXES))
        cells = (
            Cell(Condition(arch, depth or self.default_depths[arch], *rest, dino), act, seed)  # type: ignore[call-arg]
            for seed, arch, depth, *rest, act, dino in points
        )
        return list(dict.fromkeys(cells))

    def runs(self, cell: Cell) -> list[Run]:
        """DINO, if the cell has it, and then fine-tuning."""
        arch, depth, init, scale, loss, dino = cell.condition
        varied = {name: value for name, value in cell.condition._asdict().items() if name != "dino"}
        config = RunConfig(**self.settings, **varied, act=cell.act, seed=cell.seed)
        home = Path(RUNS, f"{arch}{depth}_{init}_{scale}", act_folder(cell.act), f"seed{cell.seed}")
        suffix = "" if loss == RunConfig.loss else f"-{loss}"
        if not dino:
            return [Run(config, home / f"scratch{suffix}")]
        pretraining = config.for_pretraining().replace(**self.pretraining)
        return [Run(pretraining, home / "dino"), Run(config, home / f"finetuned{suffix}")]

    def plan(self, run: Run) -> Plan:
        return Plan.of(run.config, self.data["train_images"])

    def result(self, path: Path, run: Run) -> Record | None:
        """The run's result, if it has ended. A run made with other settings is refused."""
        folder = path / run.folder
        if not holds_run(folder):
            return None
        found = storage.load_json(folder / CONFIG)
        needed = dataclasses.asdict(run.config) | {FINGERPRINT: self.data["fingerprint"]}
        for name, value in needed.items():
            left_open = value is None and name in (*EXECUTION, "pretrained")
            if not left_open and name != "data" and found.get(name) != value:
                raise ValueError(
                    f"{folder} does not belong to this study: its {name} is "
                    f"{found.get(name)!r}, not {value!r}. Move it away to have it run again."
                )
        return read_result(folder)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What one invocation gives. Anything left out is the saved study's, or else the default."""

    settings: Record = dataclasses.field(default_factory=dict)
    pretraining: Record = dataclasses.field(default_factory=dict)  # epochs, max_steps, lr
    axes: Axes = dataclasses.field(default_factory=dict)
    baseline: str | None = None


def resume_command(path: Path) -> str:
    return f"actfuse study --resume --out {shlex.quote(str(path))}"


def saved_study(path: Path) -> Study | None:
    if path.is_file():
        raise ValueError(f"--out {path} is a file, not a folder")
    if (path / STUDY).exists():
        return Study.read(path)
    if holds_run(path) or (path / RUNS).exists():
        raise ValueError(f"{path} holds runs, but no {STUDY}: choose another --out")
    for name in (CSV, PAGE, FIGURES):
        if (path / name).exists():
            raise ValueError(f"a new study would write over {path / name}: choose another --out")
    return None


def _checked(axes: Axes) -> Axes:
    """Each level once, and each activation under its one name."""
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
            if name not in (*EXECUTION, "data") and old.get(name) != value:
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
    return json.loads(json.dumps(recipes))  # as they are once saved


def _filled_in(config: RunConfig, dataset: Dataset) -> Record:
    """The shared settings with nothing left to the machine, or to the data's name."""
    is_named = config.data.lower() in DATASET_NAMES
    config = config.replace(
        data=config.data if is_named else str(Path(config.data).expanduser().absolute()),
        preset=config.preset_name,
        img_size=dataset.img_size,
        augment=config.augment or dataset.style,
        epochs=config.epochs or config.recipe.epochs,
        batch_size=config.batch_size or config.recipe.batch_size,
        lr=config.peak_lr,
        precision=config.precision or default_precision(choose_device(config.device)),
    )
    return {name: getattr(config, name) for name in _SHARED}


def _pretraining(config: RunConfig, given: Mapping[str, Any]) -> Record:
    """DINO takes the length that fine-tuning was given, but never its learning rate."""
    if not 0 < given.get("lr", 1) < math.inf:
        raise ValueError(f"--pretrain-lr is {given['lr']}, but must be a positive number")
    dino = config.for_pretraining().replace(**{"lr": None, **given})
    epochs = dino.epochs or dino.recipe.epochs
    return {"epochs": epochs, "max_steps": dino.max_steps, "lr": dino.peak_lr}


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
    device_type = choose_device(config.device).type
    dataset = dataset_for(config)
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
        settings=_filled_in(config, dataset),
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


def choose_baseline(acts: Sequence[str], wanted: str | None) -> str:
    """The activation that the others are compared with: GELU, or without it the first."""
    if wanted is None:
        return "gelu" if "gelu" in acts else acts[0]
    name = get_activation(wanted).name
    if name not in acts:
        raise ValueError(f"--baseline is {wanted!r}, but the study has only {', '.join(acts)}")
    return name
