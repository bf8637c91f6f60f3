"""How a study was run: its command, its settings and its machines."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from actfuse_training.config import RunConfig, option
from actfuse_training.overrides import as_text
from actfuse_training.schedules import Plan
from actfuse_training.study.grid import Cell, Study
from actfuse_training.study.results import Results

_LINE_LENGTH = 96


def command(study: Study) -> str:
    """The command that repeats this study, with the data in the working directory."""
    data = Path(study.settings["data"])
    settings = study.settings | {"data": f"./{data.name}" if data.is_absolute() else str(data)}
    if settings["labels"]:
        labels = Path(settings["labels"])
        settings["labels"] = (
            f"./{labels.relative_to(data.parent) if labels.is_relative_to(data) else labels.name}"
        )
    del settings["data_version"]  # it has no option
    pairs = [(name, value) for name, value in settings.items() if value != getattr(RunConfig, name)]
    if study.tuned and not study.data["has_validation"]:
        pairs.append(("val_fraction", 0))
    if True in study.axes["dino"]:
        pairs += [(f"pretrain_{name}", value) for name, value in study.pretraining.items()]
    for name, levels in study.axes.items():
        if name in study.keys:
            pairs += [("set", f"{name}={as_text(level)}") for level in levels]
        elif name not in ("seed", "dino") and (
            name == "act" or levels != [getattr(RunConfig, name)]
        ):
            pairs += [(name, level) for level in levels if None not in levels]
    seeds = study.axes["seed"]
    if seeds == list(range(seeds[0], seeds[0] + len(seeds))):
        pairs += [("seed", seeds[0] or None), ("seeds", len(seeds))]
    else:
        pairs += [("seed", seed) for seed in seeds]
    pairs += [
        ("no_dino" if d else "no_scratch", True) for d in {False, True} - {*study.axes["dino"]}
    ]
    commands = [[*pairs, ("baseline", study.baseline)]]
    # No value of --depth means "the preset's", so depths beside that one take a second command.
    if None in study.axes["depth"] and any(study.axes["depth"]):
        out = ("out", "runs/again")
        commands = [[*commands[0], out], [out, *(("depth", d) for d in study.axes["depth"])]]
    return "\n".join(map(_command_line, commands))


def _command_line(pairs: Iterable[tuple[str, object]]) -> str:
    lines = ["actfuse study"]
    for name, value in pairs:
        if value is not None:
            words = option(name) + ("" if value is True else f" {shlex.quote(str(value))}")
            if len(lines[-1]) + len(words) > _LINE_LENGTH:
                lines.append(" ")
            lines[-1] += f" {words}"
    return " \\\n".join(lines)


def _distinct(values: Iterable[object]) -> str:
    return "; ".join(dict.fromkeys(str(value) for value in values if value is not None))


def facts(results: Results) -> dict[str, str]:
    study, data, settings = results.study, results.study.data, results.study.settings
    ran = [phase.result for o in results.outcomes for phase in (o.dino, o.tuning) if phase]
    rates = {"pretrain": [study.pretraining["lr"]], "finetune": study.axes["lr"]}
    plans: dict[str, dict[Plan, None]] = {}
    for condition in results.conditions:
        for run in study.runs(Cell(condition, results.baseline, 0)):
            plans.setdefault(run.config.phase, {})[study.plan(run)] = None
    lengths = {
        name: " or ".join(
            f"{plan.steps:,} steps ({plan.steps / plan.steps_per_epoch:.3g} epochs)"
            for plan in plans[phase]
        )
        + f" of {settings['batch_size']} images, peak learning rate "
        + " or ".join(f"{lr:g}" for lr in rates[phase])
        for name, phase in (("DINO", "pretrain"), ("Fine-tuning", "finetune"))
        if phase in plans
    }
    sizes = {
        results.model_name(o.cell.condition): o.tuning.result["parameters"]
        for o in results.outcomes[::-1]
        if o.tuning
    }
    values = "; ".join(f"{k} {' or '.join(map(as_text, study.axes[k]))}" for k in study.keys)
    held_out = f" (after {settings['val_fraction']:.0%} for validation)" * bool(
        settings["val_fraction"]
    )
    tested = f", {results.test_images:,} test images" if results.test_images else ""
    epoch = "the best on the validation split" if data["has_validation"] else "the last"
    return {
        "Data": f"{data['name']}: {data['classes']} classes, {data['train_images']:,} training "
        f"images{held_out}{tested}, {settings['img_size']} px, {settings['augment']} augmentation",
        "Data fingerprint": data["fingerprint"][:16],
        "Models": f"{settings['preset']} preset: "
        + "; ".join(f"{name} ({count:,} parameters)" for name, count in sorted(sizes.items())),
        **({"Set": values} if values else {}),
        **lengths,
        "Epoch reported": epoch,
        "Seeds": ", ".join(map(str, study.axes["seed"])),
        "Backend": _distinct(
            ", ".join(
                [r["backend"], r["precision"], *(k for k in ("compiled", "captured") if r[k])]
            )
            for r in ran
        ),
        "Hardware": _distinct([*(r["device"] for r in ran), *(r.get("host") for r in ran)]),
        "Software": _distinct(", ".join(map(" ".join, r["versions"].items())) for r in ran),
    }


def environment_warnings(results: Results) -> list[str]:
    """Differences between the runs' hardware and software, which no setting records."""
    ran = [phase.result for o in results.outcomes for phase in (o.dino, o.tuning) if phase]
    kinds = {"backend": "backends", "device": "devices", "versions": "library versions"}
    return [
        f"The runs were made with different {name}, which may be part of their differences."
        for key, name in kinds.items()
        if len({str(result[key]) for result in ran}) > 1
    ]
