"""Each activation at its own best setting, chosen on validation images and never on test images."""

from collections.abc import Iterator
from typing import NamedTuple

from actfuse_training.study import tables
from actfuse_training.study.grid import Condition
from actfuse_training.study.results import EndedRun, Measure, Results, level_name, place
from actfuse_training.study.statistics import Estimate, estimate


class Choice(NamedTuple):
    condition: Condition
    validation: Estimate
    tried: int  # settings


def can_choose(results: Results) -> bool:
    return bool(results.study.tuned) and results.study.data["has_validation"]


def group_of(condition: Condition) -> Condition:
    """What remains of it without the learning rate and the keys of --set."""
    return condition._replace(lr=0.0, overrides=())


def _val_accuracy(run: EndedRun) -> float:
    return run.result["val_accuracy"]


def _val_loss(run: EndedRun) -> float:
    return run.result["val_loss"]


def _choose(results: Results, settings: list[Condition], act: str) -> Choice:
    """In an unfinished study, on the seeds that all settings have, if there are any."""
    seeds = set.intersection(*(set(results.by_seed(c, act)) for c in settings))

    def mean(condition: Condition, measure: Measure) -> Estimate:
        values = results.by_seed(condition, act, measure)
        return estimate({seed: values[seed] for seed in seeds or values})

    best = min(
        settings, key=lambda c: (place(mean(c, _val_accuracy)), mean(c, _val_loss).mean or 0)
    )
    return Choice(best, mean(best, _val_accuracy), len(settings))


def choices(results: Results) -> dict[Condition, dict[str, Choice]]:
    """For each group, the best setting of each activation that has runs in it."""
    tried: dict[Condition, dict[str, list[Condition]]] = {}
    for condition in results.conditions if can_choose(results) else ():
        for act in results.acts:
            if results.ended(condition, act):
                tried.setdefault(group_of(condition), {}).setdefault(act, []).append(condition)
    return {
        group: {act: _choose(results, settings, act) for act, settings in by_act.items()}
        for group, by_act in tried.items()
    }


def entrants(chosen: dict[str, Choice]) -> dict[str, Condition]:
    return {act: choice.condition for act, choice in chosen.items()}


def tuned_names(results: Results) -> str:
    *first, last = ("learning rate" if axis == "lr" else axis for axis in results.study.tuned)
    return f"{', '.join(first)} and {last}" if first else last


def ranking(results: Results) -> tables.Table | None:
    tuned = results.study.tuned

    def rows(chosen: dict[str, Choice]) -> Iterator[tables.Row]:
        differences = results.against_baseline(entrants(chosen))
        for act, e in results.ranking(entrants(chosen)).items():
            levels, validation = chosen[act].condition.levels, chosen[act].validation
            yield [
                act,
                ", ".join(level_name(axis, levels[axis]) for axis in tuned if axis in levels),
                tables.number(validation.mean, ".2f"),
                tables.seed_count(e),
                tables.interval(e),
                *(
                    tables.test_cells(differences[act])
                    if act in differences
                    else ["", "", "baseline"]
                ),
            ]

    if not (groups := choices(results)):
        return None
    return tables.Table(
        "Ranking at each activation's best setting",
        f"Each activation has the {tuned_names(results)} with its highest mean accuracy on the "
        "validation images; test images play no part in that choice. Test accuracy is in percent, "
        f"and differences are from {results.baseline} at its own best setting.",
        ["activation", "setting", "val", "seeds", "test", "difference", "p", "verdict"],
        "llrrrrrl",
        [(results.name(group, without=["lr"]), list(rows(c))) for group, c in groups.items()],
    )


def caveats(results: Results) -> list[str]:
    """Why there is no such ranking, or why it is not yet fair."""
    if results.study.tuned and not can_choose(results):
        return [
            "This study has no validation images, so no best setting is chosen. "
            "For that, start a new one with --val-fraction 0.1."
        ]
    behind = [
        act
        for chosen in choices(results).values()
        for act, choice in chosen.items()
        if choice.tried < max(other.tried for other in chosen.values())
    ]
    if not behind:
        return []
    return [f"Tried at fewer settings than the others so far: {', '.join(dict.fromkeys(behind))}."]
