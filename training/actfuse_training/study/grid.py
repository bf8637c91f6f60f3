"""A study's grid: the settings that all its runs share, and the axes on which they differ."""

import dataclasses
import functools
import hashlib
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from actfuse.activations import get_activation, list_activations
from actfuse_models import storage
from actfuse_training import overrides
from actfuse_training.config import (
    ADDED_SETTINGS,
    DATA_ACCESS,
    DEFAULT_AXES,
    EXECUTION,
    PRETRAINED_WEIGHTS,
    RunConfig,
    flattened,
)
from actfuse_training.resolve import preset_values
from actfuse_training.run_folder import CONFIG, FINGERPRINT, Record, holds_run, read_result
from actfuse_training.schedules import Plan

STUDY = "study.json"
STUDY_VERSION = 2
RUNS = "runs"
CSV, PAGE, FIGURES = "results.csv", "report.html", "figures"
LATEX = f"{FIGURES}/table.tex"
SHARED = [
    field.name
    for field in dataclasses.fields(RunConfig)
    if field.name not in (*DEFAULT_AXES, *EXECUTION, *PRETRAINED_WEIGHTS, "phase", "overrides")
]

Axes = dict[str, list[Any]]  # those of DEFAULT_AXES, and any keys of --set; None is the preset's
Point = Mapping[str, Any]  # a level of each axis


class Condition(NamedTuple):
    """Everything but the activation and the seed. Activations are compared within a condition."""

    arch: str
    depth: int
    init: str
    input_scale: str
    loss: str
    lr: float  # of fine-tuning
    dino: bool
    overrides: tuple[tuple[str, Any], ...] = ()  # the grid's --set keys that have an effect here

    @property
    def levels(self) -> dict[str, Any]:
        return flattened(self._asdict())


class Cell(NamedTuple):
    """One fine-tuning run, and one row of the results."""

    condition: Condition
    act: str
    seed: int


class Run(NamedTuple):
    config: RunConfig  # without `pretrained`, which depends on where the study's folder is
    folder: Path  # within the study


def activation_problem(act: str) -> str | None:
    """Why `act` cannot be trained. A stored study can list a formula that is now refused."""
    try:
        get_activation(act)
    except ValueError as error:
        return str(error)
    return None


def act_folder(act: str) -> str:
    """A formula can contain any character, so its folder gets its letters and a hash."""
    if act in list_activations():
        return act
    words = "-".join(re.findall(r"[a-z0-9]+", act.lower()))[:32].strip("-")
    return f"{words}.{hashlib.sha256(act.encode()).hexdigest()[:12]}"


@dataclass(frozen=True, kw_only=True)
class Study:
    """What study.json holds. Only the axes can grow, so all of a study's runs are comparable."""

    settings: Record  # fields of RunConfig
    pretraining: Record  # the settings that differ in DINO
    axes: Axes
    default_depths: dict[str, int]
    baseline: str | None
    data: Record
    device_type: str
    recipes: list[Record]  # the preset's values, in case a later version changes them

    @classmethod
    def read(cls, path: Path) -> "Study":
        if not (path / STUDY).is_file():
            raise ValueError(f"{path} holds no study: it has no {STUDY}")
        saved = storage.load_json(path / STUDY, STUDY_VERSION)
        names = [field.name for field in dataclasses.fields(cls)]
        if missing := [name for name in names if name not in saved]:
            raise ValueError(f"{path / STUDY} is not a study's settings: it lacks {missing[0]!r}")
        if saved["version"] == 1:  # in which all runs shared one learning rate
            axes = saved["axes"] | {"lr": [saved["settings"].pop("lr")]}
            saved["axes"] = {name: axes[name] for name in DEFAULT_AXES}
        added = {name: value for name, value in ADDED_SETTINGS.items() if name in SHARED}
        saved["settings"] = added | saved["settings"]
        return cls(**{name: saved[name] for name in names})

    def write(self, path: Path) -> None:
        storage.save_json(path / STUDY, dataclasses.asdict(self), STUDY_VERSION)

    @property
    def keys(self) -> list[str]:
        """The axes that are keys of --set."""
        return [name for name in self.axes if name not in DEFAULT_AXES]

    @property
    def tuned(self) -> list[str]:
        """The axes along which each activation may take its own best level."""
        return [name for name in ("lr", *self.keys) if len(self.axes[name]) > 1]

    @functools.cached_property
    def _preset_values(self) -> dict[tuple[str, str, bool], Record]:
        """For each architecture, loss and use of DINO: the keys that have an effect."""
        found = {}
        for arch, loss in itertools.product(self.axes["arch"], self.axes["loss"]):
            config = RunConfig(**self.settings, arch=arch, loss=loss).with_preset()
            found[arch, loss, False] = tuning = preset_values(config)
            dino = preset_values(config.for_pretraining())
            names = {name: overrides.pretraining_name(name) for name in overrides.KEYS}
            found[arch, loss, True] = tuning | {k: dino[n] for k, n in names.items() if n in dino}
        return found

    def points(self, axes: Axes | None = None) -> Iterator[Point]:
        """Those of the whole study, or of the part that `axes` spans."""
        chosen = self.axes | (axes or {})
        names = [*(name for name in chosen if name not in ("act", "dino")), "act", "dino"]
        for levels in itertools.product(*(chosen[name] for name in names)):
            yield dict(zip(names, levels, strict=True))

    def condition(self, point: Point) -> Condition:
        """With the preset's values filled in, so that points that mean the same are one."""
        preset = self._preset_values[point["arch"], point["loss"], point["dino"]]
        keys = sorted(name for name in self.keys if name in preset)
        filled = {
            "depth": point["depth"] or self.default_depths[point["arch"]],
            "overrides": tuple((k, preset[k] if point[k] is None else point[k]) for k in keys),
        }
        return Condition(*({**point, **filled}[name] for name in Condition._fields))

    def cells(self, axes: Axes | None = None) -> list[Cell]:
        cells = (Cell(self.condition(p), p["act"], p["seed"]) for p in self.points(axes))
        return list(dict.fromkeys(cells))

    def runs(self, cell: Cell) -> list[Run]:
        """DINO, if the cell has it, and then fine-tuning."""
        arch, depth, init, scale, loss, lr, dino, keys = cell.condition
        preset = self._preset_values[arch, loss, dino]
        varied = cell.condition._asdict()
        varied["overrides"] = {key: value for key, value in keys if value != preset[key]}
        del varied["dino"]
        both = RunConfig(**self.settings, **varied, act=cell.act, seed=cell.seed)
        config = both.replace(overrides=both.own_overrides)

        # Only what differs from the first level is named, so a growing grid renames nothing.
        firsts = {key: self.axes[key][0] for key, _ in keys}
        named = {
            key: f"-{key}={overrides.as_text(value)}"
            for key, value in keys
            if value != (preset[key] if firsts[key] is None else firsts[key])
        }
        home = Path(RUNS, f"{arch}{depth}_{init}_{scale}", act_folder(cell.act), f"seed{cell.seed}")
        suffix = "" if loss == RunConfig.loss else f"-{loss}"
        suffix += "" if lr == self.axes["lr"][0] else f"-lr{lr}"
        suffix += "".join(named.values())
        if not dino:
            return [Run(config, home / f"scratch{suffix}")]
        pretraining = both.for_pretraining().replace(**self.pretraining)
        dino_suffix = "".join(overrides.for_pretraining(named).values())
        return [
            Run(pretraining, home / f"dino{dino_suffix}"),
            Run(config, home / f"finetuned{suffix}"),
        ]

    def shared_part(self, config: RunConfig) -> RunConfig:
        """A run's settings without the overrides that vary over the grid."""
        varied = dict.fromkeys(self.tuned)
        if config.phase == "pretrain":
            varied = overrides.for_pretraining(varied)
        return config.replace(overrides={**config.overrides, **varied})

    def plan(self, run: Run) -> Plan:
        return Plan.of(run.config, self.data["train_images"])

    def result(self, path: Path, run: Run) -> Record | None:
        """The run's result, if it has ended. A run made with other settings is refused."""
        folder = path / run.folder
        if not holds_run(folder):
            return None
        found = ADDED_SETTINGS | storage.load_json(folder / CONFIG)
        needed = vars(run.config) | {FINGERPRINT: self.data["fingerprint"]}
        for name, value in needed.items():
            if name not in (*EXECUTION, *DATA_ACCESS, "pretrained") and found.get(name) != value:
                raise ValueError(
                    f"{folder} does not belong to this study: its {name} is "
                    f"{found.get(name)!r}, not {value!r}. Move it away to have it run again."
                )
        return read_result(folder)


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


def choose_baseline(acts: Sequence[str], wanted: str | None) -> str:
    """The activation that the others are compared with: GELU, or without it the first."""
    if wanted is None:
        return "gelu" if "gelu" in acts else acts[0]
    name = get_activation(wanted).name
    if name not in acts:
        raise ValueError(f"--baseline is {wanted!r}, but the study has only {', '.join(acts)}")
    return name
