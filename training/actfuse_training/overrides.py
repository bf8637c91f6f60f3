"""The keys of `--set KEY=VALUE`, which override single values of a preset. Loads no torch."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

Overrides = Mapping[str, Any]

# Where a command runs both phases, this prefix names DINO's value of a key that each phase has.
PRETRAIN = "pretrain_"


@dataclass(frozen=True)
class Key:
    help: str
    kind: type  # bool, int or float
    low: float = 0
    high: float = 1
    # The field that it sets, of ModelSpec, Recipe or Style: by default the one of its own name.
    owner: Literal["model", "recipe", "style"] = "recipe"
    field: str | None = None
    index: int | None = None  # within a field that is a tuple

    @property
    def values(self) -> str:
        if self.kind is bool:
            return "true or false"
        return f"{self.low:,} to {self.high:,}"


# The same in both phases, or the weights would not carry over.
MODEL_KEYS = {
    "width": Key("Channels of a token; in Swin, of the first stage", int, 4, 2048, "model"),
    "heads": Key("Attention heads; in Swin, of the first stage", int, 1, 64, "model"),
    "patch_size": Key("Side of a patch in pixels", int, 1, 128, "model"),
    "mlp_ratio": Key("An MLP's hidden units over the width", float, 0.25, 16, "model"),
    "gated": Key("MLPs compute act(gate) * up, as in SwiGLU", bool, owner="model"),
    "layer_scale": Key("CaiT: LayerScale's initial value", float, 1e-8, 1, "model"),
    "window_size": Key("Swin: side of a window in patches", int, 2, 16, "model"),
}
SHARED_KEYS = {
    "drop_path": Key("Stochastic depth's rate at the last block", float, 0, 0.9, "model"),
    "flip_p": Key("Probability of a left-right flip", float, owner="style"),
}
# Each phase has a value of its own.
OPTIMIZER_KEYS = {
    "weight_decay": Key("AdamW's weight decay; in DINO, at the start", float, 0, 10, index=0),
    "warmup_epochs": Key("Length of the learning rate's warm-up", float, 0, 10**6, field="warmup"),
    "start_lr": Key("Learning rate at the start of the warm-up", float),
    "final_lr": Key("Learning rate at the end", float),
    "clip": Key("Largest gradient norm; in DINO, of each tensor", float, 0.001, 10**6),
    "passes": Key("Passes over the data in an epoch", int, 1, 100),
}
FINETUNE_KEYS = {
    "label_smoothing": Key("Of the cross-entropy loss", float, 0, 0.9),
    "mixup_p": Key("Fraction of batches with Mixup", float, owner="style"),
    "cutmix_p": Key("Fraction of batches with CutMix", float, owner="style"),
    "autoaugment": Key("Apply the style's AutoAugment policy", bool, owner="style"),
    "erase_p": Key("Probability of random erasing", float, owner="style"),
    "shift_p": Key("Probability of a crop after padding", float, owner="style"),
    "padding": Key("Its pixels, up to an eighth of the image", int, 0, 32, "style"),
}
DINO_KEYS = {
    "final_weight_decay": Key("At the end", float, 0, 10, field="weight_decay", index=1),
    "head_hidden": Key("Width of the head's MLP", int, 1, 8192, field="head", index=0),
    "head_bottleneck": Key("Width of its output", int, 1, 8192, field="head", index=1),
    "prototypes": Key("Outputs of the head", int, 2, 65536, field="head", index=2),
    "freeze_epochs": Key("Epochs with the prototypes frozen", float, 0, 10**6, field="freeze"),
    "student_temperature": Key("Of the student's softmax", float, 0.001, 1),
    "start_teacher_temperature": Key(
        "Of the teacher's, at the start", float, 0.001, 1, field="teacher_temperature", index=0
    ),
    "teacher_temperature": Key("After its warm-up", float, 0.001, 1, index=1),
    "teacher_warmup_epochs": Key("Length of that warm-up", float, 0, 10**6, field="teacher_warmup"),
    "teacher_momentum": Key("Of the teacher's weights, at the start", float, field="momentum"),
    "centre_momentum": Key("Of the centre of the teacher's outputs", float),
    "local_views": Key("Half-size views of each image", int, 1, 32, "style"),
    "min_global_area": Key("Of a full-size view", float, 0.01, 1, "style", "global_area", 0),
    "min_local_area": Key("Of a half-size view", float, 0.01, 1, "style", "local_area", 0),
    "max_local_area": Key("Of a half-size view", float, 0.01, 1, "style", "local_area", 1),
    "jitter_p": Key("Probability of colour jitter", float, owner="style"),
    "grey_p": Key("Probability of greyscale", float, owner="style"),
    "blur": Key("Blur some views", bool, owner="style"),
    "solarise_p": Key("Probability of solarising the second view", float, owner="style"),
}
PHASE_KEYS = {
    "pretrain": MODEL_KEYS | SHARED_KEYS | OPTIMIZER_KEYS | DINO_KEYS,
    "finetune": MODEL_KEYS | SHARED_KEYS | OPTIMIZER_KEYS | FINETUNE_KEYS,
}
# Those of a fine-tuning run together with the DINO run before it.
KEYS = (
    PHASE_KEYS["finetune"]
    | {PRETRAIN + name: key for name, key in OPTIMIZER_KEYS.items()}
    | DINO_KEYS
)


def pretraining_name(name: str) -> str | None:
    """What one of `KEYS` is called in the DINO run. None if only fine-tuning has it."""
    if name in OPTIMIZER_KEYS or name in FINETUNE_KEYS:
        return None
    return name.removeprefix(PRETRAIN)


def for_pretraining(overrides: Overrides) -> dict[str, Any]:
    return {new: value for name, value in overrides.items() if (new := pretraining_name(name))}


def _find(name: str, keys: Mapping[str, Key]) -> Key:
    if name in keys:
        return keys[name]
    if name in KEYS:
        phase = "fine-tuning" if name in FINETUNE_KEYS else "DINO"
        own = name.removeprefix(PRETRAIN)
        hint = f": this phase's is {own}" if own in keys else ""
        raise ValueError(f"--set {name} is for a command that also runs {phase}{hint}")
    close = difflib.get_close_matches(name, keys, n=1)
    hint = f"did you mean {close[0]}?" if close else "--help lists the keys"
    raise ValueError(f"--set has no key {name!r}: {hint}")


def checked(name: str, value: Any, keys: Mapping[str, Key] = KEYS) -> Any:
    """`value` in the key's type. It may be text, in which a number may be a fraction, as 8/3."""
    key, text = _find(name, keys), str(value).strip().lower()
    if key.kind is bool:
        if text in ("true", "false"):
            return text == "true"
    elif key.low <= (number := _number(text)) <= key.high and key.kind(number) == number:
        return key.kind(number)
    kind = {bool: "", int: "an integer from ", float: "a number from "}[key.kind]
    raise ValueError(f"--set {name} is {value!r}, but must be {kind}{key.values}")


def _number(text: str) -> float:
    try:
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        return math.nan


def parse(assignments: Iterable[str], keys: Mapping[str, Key] = KEYS) -> dict[str, list[Any]]:
    """Each key's distinct values, from texts such as `mlp_ratio=4`. `default` gives None."""
    values: dict[str, list[Any]] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, not {assignment!r}")
        name = name.strip().replace("-", "_")
        _find(name, keys)
        value = None if text.strip() == "default" else checked(name, text, keys)
        values.setdefault(name, []).append(value)
    return {name: list(dict.fromkeys(found)) for name, found in values.items()}


def as_text(value: Any) -> str:
    """As `parse` reads it back."""
    return "default" if value is None else str(value).lower().removesuffix(".0")


def read(name: str, owner: Any) -> Any:
    """The key's value in a `Recipe` or a `Style`."""
    key = KEYS[name]
    value = getattr(owner, key.field or name)
    return value if key.index is None else value[key.index]


def changed_fields(overrides: Overrides, kind: str, owner: Any = None) -> dict[str, Any]:
    """The fields of `owner` that one phase's `overrides` change, with their new values."""
    fields: dict[str, Any] = {}
    for name, value in overrides.items():
        key = KEYS[name]
        if key.owner == kind:
            field = key.field or name
            if key.index is not None:
                old = fields.get(field) or getattr(owner, field)
                value = (*old[: key.index], value, *old[key.index + 1 :])
            fields[field] = value
    return fields
