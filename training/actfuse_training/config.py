"""The settings of a run, and the recipes that supply their defaults. Loads no torch."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_args, get_origin

from actfuse_models.architectures import ARCHITECTURES, Init, Preset
from actfuse_training import overrides as keys

Phase = Literal["pretrain", "finetune"]
Arch = str  # a key of ARCHITECTURES
Precision = Literal["bf16", "fp16", "fp32"]
InputScale = Literal["standard", "unit", "raw"]
Loss = Literal["cross-entropy", "sigmoid"]

MAX_STEPS = 10_000_000  # schedules and per-step metrics are tables on the device
DATA_VERSION = 2  # of the rules for reading image folders: see data.ReadOptions


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """One phase of a preset. Lengths are in epochs; pairs are a schedule's start and end."""

    epochs: int
    batch_size: int
    passes: int = 1  # over the data in one epoch
    lr: float  # the peak; DINO's is for a batch of 256 and scales with the batch
    warmup: float
    start_lr: float
    final_lr: float = 1e-6
    weight_decay: tuple[float, float]
    clip: float = 3.0
    label_smoothing: float = 0.1  # fine-tuning only
    # DINO only
    head: tuple[int, int, int] = (512, 256, 1024)  # hidden, bottleneck, outputs
    teacher_temperature: tuple[float, float] = (0.04, 0.07)
    teacher_warmup: float = 10
    momentum: float = 0.996
    student_temperature: float = 0.1
    centre_momentum: float = 0.9
    freeze: float = 1  # of the head's last layer


RECIPES: dict[tuple[Preset, Phase], Recipe] = {
    ("paper", "pretrain"): Recipe(
        epochs=200, batch_size=256, lr=1e-4, warmup=30, start_lr=0.0, weight_decay=(0.04, 0.4)
    ),
    ("paper", "finetune"): Recipe(
        epochs=100,
        batch_size=256,
        passes=3,
        lr=1e-3,
        warmup=10,
        start_lr=1e-6,
        weight_decay=(0.04, 0.04),
    ),
    # Few, large steps: in Triton's interpreter a step costs much the same up to 1,024 tokens.
    ("tiny", "pretrain"): Recipe(
        epochs=2,
        batch_size=192,
        lr=1e-3,
        warmup=1,
        start_lr=0.0,
        weight_decay=(0.04, 0.4),
        head=(128, 64, 256),
        teacher_temperature=(0.02, 0.02),  # so short a run collapses at the paper's values
        momentum=0.99,
    ),
    ("tiny", "finetune"): Recipe(
        epochs=15, batch_size=192, lr=6e-3, warmup=2, start_lr=1e-6, weight_decay=(0.04, 0.04)
    ),
}

_AT_LEAST = {"restarts": 0, "seed": 0} | dict.fromkeys(
    ("epochs", "batch_size", "max_steps", "depth", "img_size", "eval_images"), 1
)
PRETRAINED_WEIGHTS = ("pretrained", "allow_act_change", "allow_seen_images")
FINETUNE_ONLY = (*PRETRAINED_WEIGHTS, "loss", "restarts", "repeats_in_batch")
# These change where and how fast a step runs, not what it computes.
EXECUTION = ("device", "compile", "cuda_graph")
# These say where the data is and how to read it. Its fingerprint shows whether the result changed.
READ_OPTIONS = ("labels", "label_column", "bit_depth", "class_level", "data_version")
DATA_ACCESS = ("data", *READ_OPTIONS)
NO_LABELS = "none"  # as the value of `labels`
# What a run or study stored by 0.1.0 had in effect for the settings that it lacks.
ADDED_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(READ_OPTIONS),
    "data_version": 1,
    "val_fraction": 0.0,
    "overrides": {},
    "allow_seen_images": False,
}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """One phase of training. `None` takes a setting from the preset, the data or the machine.

    `overrides` holds the values of `--set`. A fine-tuning run's may include DINO's keys, which it
    ignores and `for_pretraining` passes on.
    """

    phase: Phase = "finetune"
    arch: Arch = "vit"
    act: str = "gelu"
    fused_act: bool = False
    depth: int | None = None
    init: Init = "default"

    data: str = "digits"
    labels: str | None = None
    label_column: str | None = None
    val_fraction: float = 0.0
    img_size: int | None = None
    input_scale: InputScale = "standard"
    augment: str | None = None
    eval_images: int | None = None
    bit_depth: int | None = None
    class_level: int | None = None
    data_version: int = DATA_VERSION

    preset: Preset | None = None
    epochs: int | None = None
    max_steps: int | None = None
    batch_size: int | None = None  # over all ranks
    lr: float | None = None
    seed: int = 0
    overrides: keys.Overrides = dataclasses.field(default_factory=dict, hash=False)

    pretrained: str | None = None
    allow_act_change: bool = False
    allow_seen_images: bool = False
    loss: Loss = "cross-entropy"
    restarts: int = 0
    repeats_in_batch: bool = False

    device: str | None = None
    precision: Precision | None = None
    compile: bool | None = None
    cuda_graph: bool | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None:
                continue
            if (allowed := choices(field.name)) and value not in allowed:
                raise ValueError(
                    f"{option(field.name)} is {value!r}: choose from {', '.join(map(str, allowed))}"
                )
            if field.name in _AT_LEAST and value < _AT_LEAST[field.name]:
                raise ValueError(
                    f"{option(field.name)} is {value}, but must be {_AT_LEAST[field.name]} or more"
                )
            if self.phase == "pretrain" and field.name in FINETUNE_ONLY and value != field.default:
                raise ValueError(f"{option(field.name)} applies to fine-tuning only")
        if self.seed >= 2**63:
            raise ValueError(f"--seed is {self.seed}, but must be under 2^63")
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise ValueError(f"--lr is {self.lr}, but must be a positive number")
        if not 0 <= self.val_fraction <= 0.5:
            raise ValueError(f"--val-fraction is {self.val_fraction}, but must be from 0 to 0.5")
        known = keys.KEYS if self.phase == "finetune" else keys.PHASE_KEYS["pretrain"]
        overrides = {
            name: keys.checked(name, value, known)
            for name, value in self.overrides.items()
            if value is not None
        }
        object.__setattr__(self, "overrides", overrides)
        if self.labels == NO_LABELS and self.phase == "finetune":
            raise ValueError(f"--labels {NO_LABELS} applies to pretraining only")
        if self.pretrained is not None:
            if not self.pretrained:  # an unset shell variable must not mean "from scratch"
                raise ValueError("--pretrained is empty: give a run folder or a weights file")
            object.__setattr__(self, "pretrained", str(Path(self.pretrained).resolve()))

    def replace(self, **changes: Any) -> "RunConfig":
        return dataclasses.replace(self, **changes)

    def for_pretraining(self) -> "RunConfig":
        """The DINO run that goes before this one."""
        if self.phase == "pretrain":
            return self
        defaults = {name: getattr(RunConfig, name) for name in FINETUNE_ONLY}
        overrides = keys.for_pretraining(self.overrides)
        return self.replace(phase="pretrain", overrides=overrides, **defaults)

    @property
    def own_overrides(self) -> dict[str, Any]:
        """Those that apply to this phase."""
        own = keys.PHASE_KEYS[self.phase]
        return {name: value for name, value in self.overrides.items() if name in own}

    @property
    def on_digits(self) -> bool:
        return self.data.lower() == "digits"

    @property
    def preset_name(self) -> Preset:
        return self.preset or ("tiny" if self.on_digits else "paper")

    @property
    def recipe(self) -> Recipe:
        """The preset's values with `overrides`, whatever `epochs`, `batch_size` and `lr` are."""
        recipe = RECIPES[self.preset_name, self.phase]
        fields = keys.changed_fields(self.own_overrides, "recipe", recipe)
        if self.phase == "finetune" and "weight_decay" in fields:  # which keeps it constant
            fields["weight_decay"] = (self.overrides["weight_decay"],) * 2
        return dataclasses.replace(recipe, **fields)

    @property
    def peak_lr(self) -> float:
        return cast(float, self.with_preset().lr)

    def with_preset(self) -> "RunConfig":
        """With the preset's values for the settings that were left to it."""
        recipe = self.recipe
        batch_size = self.batch_size or recipe.batch_size
        return self.replace(
            preset=self.preset_name,
            depth=self.depth or ARCHITECTURES[self.arch].sizes[self.preset_name].depth,
            epochs=self.epochs or recipe.epochs,
            batch_size=batch_size,
            lr=self.lr or recipe.lr * (batch_size / 256 if self.phase == "pretrain" else 1),
        )


# A study's grid. Seeds vary slowest, so that a study that is cut short has compared everything on
# its first seeds.
DEFAULT_AXES: dict[str, list[Any]] = {
    "seed": [0, 1, 2],
    **{
        name: [getattr(RunConfig, name)]
        for name in ("arch", "depth", "init", "input_scale", "loss", "lr")
    },
    "act": ["gelu", "silu", "relu", "mish", "tanh", "x2_sigmoid", "expm1_rational"],
    "dino": [False, True],
}


def choices(setting: str) -> list[Any]:
    """The values that a field of `RunConfig` may take; empty if they are not a short list."""
    listed: dict[str, Iterable[Any]] = {
        "arch": ARCHITECTURES,
        "bit_depth": range(8, 17),
        "class_level": (1, 2),
    }
    annotation = RunConfig.__annotations__[setting]
    literals = [kind for kind in (annotation, *get_args(annotation)) if get_origin(kind) is Literal]
    return list(get_args(literals[0]) if literals else listed.get(setting, ()))


def option(setting: str) -> str:
    """A setting's name on the command line."""
    if setting in keys.KEYS:
        return f"--set {setting}"
    return "--" + setting.replace("_", "-")


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """With each override as a setting of its own, to compare them one by one."""
    plain = {name: value for name, value in settings.items() if name != "overrides"}
    return plain | dict(settings.get("overrides", {}))
