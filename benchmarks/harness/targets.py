"""The project's speed targets, and how a set of results stands against each."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import actfuse
from harness import catalogue
from harness.catalogue import ARCHITECTURES, CUSTOM, LARGE, PHASES, STUDY, WIDE
from harness.contest import PASSES
from harness.model_cases import COMPILED_TIMM, CONVENTIONAL
from harness.op_cases import BUILT_IN, COMPILE_MODES, OPERANDS, OpCase
from harness.results import OURS, REHEARSAL, Key, Row

Heat = tuple[Key, str]  # a case and a pass
Heats = dict[Heat, dict[str, Row]]
RECIPE_STEPS = {"pretrain": 39_000, "finetune": 58_500}
BOTH = "fwd_bwd"


def by_heat(rows: Iterable[Row]) -> Heats:
    heats: Heats = defaultdict(dict)
    for row in rows:
        heats[row.key, row.pass_][row.impl] = row
    return dict(heats)


def best_peer(heat: dict[str, Row]) -> Row:
    """KeyError if a peer that belongs in the case is missing: it might have been the best."""
    op = next(iter(heat.values())).op
    if op.startswith("formula_"):
        return heat[BUILT_IN]
    required = ["eager", *COMPILE_MODES] if op in OPERANDS else ["eager", "compile"]
    peers = [heat[name] for name in ([COMPILED_TIMM] if op.endswith("_step") else required)]
    peers += [row for row in heat.values() if not row.is_ours]
    return min(peers, key=lambda row: row.median_us)


def speedup(heat: dict[str, Row]) -> float:
    return best_peer(heat).median_us / heat[OURS].median_us


def _over(peer: str, column: str = "median_us") -> Callable[[dict[str, Row]], float]:
    return lambda heat: getattr(heat[peer], column) / getattr(heat[OURS], column)


def _over_simple(heat: dict[str, Row]) -> float:
    simple = f"{OURS}:simple"
    return 1.0 if heat[simple].plan == heat[OURS].plan else _over(simple)(heat)


class Target(NamedTuple):
    name: str
    goal: float
    style: str  # formats a figure
    heats: list[Heat]
    figure: Callable[..., Any]  # of one heat's rows, by contestant
    at_most: bool = False
    pooled: Callable[[list[float]], float] | None = None  # None: the worst heat counts


class Standing(NamedTuple):
    target: Target
    verdict: str
    measured: int = 0
    figure: float | None = None
    gap: float = 0.0  # how many times too slow or too large; at most 1 when met
    worst: Row | None = None


def _targets(heats: Heats) -> list[Target]:
    def of(keys: Iterable[Key], *passes: str) -> list[Heat]:
        return [(key, pass_) for key in keys for pass_ in passes]

    def study(op: str, act: str) -> list[Heat]:
        return of((OpCase(op, act, shape).key for shape in STUDY), BOTH)

    def phases(kind: str, archs: Iterable[str], pass_: str = BOTH) -> list[Heat]:
        return of((Key(f"{p}_{kind}", "gelu", "bf16", a) for a in archs for p in PHASES), pass_)

    def augment_share(heat: dict[str, Row]) -> float:
        row = heat[OURS]
        step = row.key._replace(op=row.op.replace("augment", "step"))
        return row.median_us / heats[step, BOTH][OURS].median_us

    def recipe_minutes(heat: dict[str, Row]) -> float:
        return RECIPE_STEPS[heat[OURS].op.removesuffix("_step")] * heat[OURS].median_us / 60e6

    stages = catalogue.stages(None)
    large = [OpCase("bias_act", act, LARGE).key for act in actfuse.list_activations()]
    keys = {case.key for cases in stages.values() for case in cases} | {key for key, _ in heats}
    others = sorted(key for key in keys - set(large) if key.op in OPERANDS)
    spelled = sorted(key for key in keys if key.op.startswith("formula_"))
    small = [case.key for case in stages["shapes"] if isinstance(case, OpCase) and case.wall_clock]
    mean, times = statistics.geometric_mean, "{:.2f}x"
    # fmt: off
    return [
        *(Target(f"{op}, study shapes: over the best peer", 2, times, study(op, "gelu"), speedup,
                 pooled=mean) for op in ("mlp", "norm_mlp")),
        *(Target(f"mlp with {act}: over eager", 3, times, study("mlp", act), _over("eager"),
                 pooled=mean) for act in CUSTOM),
        Target("bias_act, 256 MiB: share of copy bandwidth", 0.9, "{:.0%}", of(large, "fwd", "bwd"),
               lambda heat: heat[OURS].floor_us / heat[OURS].median_us),
        Target("bias_act, 256 MiB: over the best peer", 1, times, of(large, "fwd", "bwd"), speedup),
        Target(f"mlp, {WIDE[0]}: over the best peer", 1.15, times,
               of([OpCase("mlp", "gelu", WIDE[0]).key], BOTH), speedup),
        Target("every op, shape and dtype: over the best peer", 1, times, of(others, *PASSES),
               speedup),
        Target("the default choice: over the simple path", 1, times,
               of((key for key in others if key.op != "bias_act"), BOTH), _over_simple),
        Target("a formula: time over the built-in's", 1.1, times,
               of(spelled, *PASSES),
               lambda heat: 1 / speedup(heat), at_most=True),
        Target("whole-MLP path, width 192: bytes kept per token", 384, "{:.0f}",
               study("mlp", "gelu")[:1], lambda heat: heat[f"{OURS}:whole"].kept_bytes,
               at_most=True),
        Target("small shapes, wall clock: over eager", 1, times, of(small, "fwd", BOTH),
               _over("eager", "wall_us")),
        Target("training step: over compiled timm", 2, times, phases("step", ARCHITECTURES),
               _over(COMPILED_TIMM)),
        Target("training step: over the conventional pipeline", 10, times,
               phases("step", ARCHITECTURES), _over(CONVENTIONAL)),
        Target("augmentation: share of ViT's step", 0.1, "{:.0%}",
               phases("augment", ["vit"], "fwd"), augment_share, at_most=True),
        Target("ViT's whole recipe: its steps alone", 8, "{:.1f} min", phases("step", ["vit"]),
               recipe_minutes, at_most=True, pooled=sum),
        *(Target(f"start to first step, {caches} caches", goal, "{:.0f} s",
                 phases("start", ["vit"]),
                 lambda heat, impl=f"{OURS}:{caches}": heat[impl].median_us / 1e6, at_most=True)
          for caches, goal in (("cold", 60), ("warm", 10))),
    ]
    # fmt: on


def _standing(target: Target, heats: Heats) -> Standing:
    figures = {}
    for heat in target.heats:
        try:
            figures[heat] = float(target.figure(heats[heat]))
        except (KeyError, TypeError):  # a row or a column is missing
            continue
    if not figures:
        return Standing(target, "not measured")
    worst = (max if target.at_most else min)(figures, key=figures.__getitem__)
    figure = target.pooled(list(figures.values())) if target.pooled else figures[worst]
    gap = figure / target.goal if target.at_most else target.goal / figure
    complete = len(figures) == len(target.heats)
    if gap > 1 and (complete or not target.pooled):
        verdict = "missed"
    else:
        verdict = "met" if complete else "incomplete"
    row = heats[worst].get(OURS) or next(iter(heats[worst].values()))
    verdict = "rehearsed" if row.gpu == REHEARSAL else verdict
    return Standing(target, verdict, len(figures), figure, gap, row)


def standings(rows: Iterable[Row]) -> list[Standing]:
    """The worst gap first. A target is met only once every one of its cases has been measured."""
    heats = by_heat(rows)
    return sorted((_standing(t, heats) for t in _targets(heats)), key=lambda found: -found.gap)
