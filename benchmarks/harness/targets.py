"""The project's speed targets, and how a set of results stands against each."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import actfuse
from harness import catalogue
from harness.catalogue import ARCHITECTURES, ATTENTION, CUSTOM, LARGE, PHASES, STUDY, WIDE
from harness.comparison import PASSES
from harness.model_cases import COMPILED_TIMM, CONVENTIONAL, MLP_ONLY
from harness.op_cases import BUILT_IN, COMPILE_MODES, OPERANDS, OpCase
from harness.results import OURS, REHEARSAL, Key, Row

CasePass = tuple[Key, str]  # a case and a pass
Cases = dict[CasePass, dict[str, Row]]
RECIPE_STEPS = {"pretrain": 39_000, "finetune": 58_500}
BOTH = "fwd_bwd"


def by_case(rows: Iterable[Row]) -> Cases:
    cases: Cases = defaultdict(dict)
    for row in rows:
        cases[row.key, row.pass_][row.impl] = row
    return dict(cases)


def best_peer(case: dict[str, Row]) -> Row:
    """KeyError if a peer that belongs in the case is missing: it might have been the best."""
    op = next(iter(case.values())).op
    if op.startswith("formula_"):
        return case[BUILT_IN]
    required = ["eager", *COMPILE_MODES] if op in OPERANDS else ["eager", "compile"]
    peers = [case[name] for name in ([COMPILED_TIMM] if op.endswith("_step") else required)]
    peers += [row for row in case.values() if not row.is_ours]
    return min(peers, key=lambda row: row.median_us)


def speedup(case: dict[str, Row]) -> float:
    return best_peer(case).median_us / case[OURS].median_us


def _over(peer: str, column: str = "median_us") -> Callable[[dict[str, Row]], float]:
    return lambda case: getattr(case[peer], column) / getattr(case[OURS], column)


def _over_simple(case: dict[str, Row]) -> float:
    simple = f"{OURS}:simple"
    return 1.0 if case[simple].plan == case[OURS].plan else _over(simple)(case)


class Target(NamedTuple):
    name: str
    goal: float
    style: str  # formats a figure
    cases: list[CasePass]
    figure: Callable[..., Any]  # of one case's rows, by implementation
    at_most: bool = False
    pooled: Callable[[list[float]], float] | None = None  # None: the worst case counts


class Standing(NamedTuple):
    target: Target
    verdict: str
    measured: int = 0
    figure: float | None = None
    gap: float = 0.0  # how many times too slow or too large; at most 1 when met
    worst: Row | None = None


def _targets(cases: Cases) -> list[Target]:
    def of(keys: Iterable[Key], *passes: str) -> list[CasePass]:
        return [(key, pass_) for key in keys for pass_ in passes]

    def study(op: str, act: str) -> list[CasePass]:
        return of((OpCase(op, act, shape).key for shape in STUDY), BOTH)

    def phases(kind: str, archs: Iterable[str], pass_: str = BOTH) -> list[CasePass]:
        return of((Key(f"{p}_{kind}", "gelu", "bf16", a) for a in archs for p in PHASES), pass_)

    def augment_share(case: dict[str, Row]) -> float:
        row = case[OURS]
        step = row.key._replace(op=row.op.replace("augment", "step"))
        return row.median_us / cases[step, BOTH][OURS].median_us

    def recipe_minutes(case: dict[str, Row]) -> float:
        return RECIPE_STEPS[case[OURS].op.removesuffix("_step")] * case[OURS].median_us / 60e6

    stages = catalogue.stages(None)
    large = [OpCase("bias_act", act, LARGE).key for act in actfuse.list_activations()]
    keys = {case.key for stage in stages.values() for case in stage} | {key for key, _ in cases}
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
        Target("attention, the models' shapes: over the fastest SDPA", 2, times,
               of((case.key for case in ATTENTION), BOTH), speedup, pooled=mean),
        Target("bias_act, 256 MiB: share of copy bandwidth", 0.9, "{:.0%}", of(large, "fwd", "bwd"),
               lambda case: case[OURS].floor_us / case[OURS].median_us),
        Target("bias_act, 256 MiB: over the best peer", 1, times, of(large, "fwd", "bwd"), speedup),
        Target(f"mlp, {WIDE[0]}: over the best peer", 1.15, times,
               of([OpCase("mlp", "gelu", WIDE[0]).key], BOTH), speedup),
        Target("every op, shape and dtype: over the best peer", 1, times,
               of([*others, *sorted(key for key in keys if key.op == "attention")], *PASSES),
               speedup),
        Target("the default choice: over the simple path", 1, times,
               of((key for key in others if key.op != "bias_act"), BOTH), _over_simple),
        Target("a formula: time over the built-in's", 1.1, times,
               of(spelled, *PASSES),
               lambda case: 1 / speedup(case), at_most=True),
        Target("whole-MLP path, width 192: bytes kept per token", 384, "{:.0f}",
               study("mlp", "gelu")[:1], lambda case: case[f"{OURS}:whole"].kept_bytes,
               at_most=True),
        Target("small shapes, wall clock: over eager", 1, times, of(small, "fwd", BOTH),
               _over("eager", "wall_us")),
        Target("training step: over compiled timm", 2, times, phases("step", ARCHITECTURES),
               _over(COMPILED_TIMM)),
        Target("training step: over the same with only the MLP fused", 1, times,
               phases("step", ("vit", "swin")), _over(MLP_ONLY)),
        Target("training step: over the conventional pipeline", 10, times,
               phases("step", ARCHITECTURES), _over(CONVENTIONAL)),
        Target("augmentation: share of ViT's step", 0.1, "{:.0%}",
               phases("augment", ["vit"], "fwd"), augment_share, at_most=True),
        Target("ViT's whole recipe: its steps alone", 8, "{:.1f} min", phases("step", ["vit"]),
               recipe_minutes, at_most=True, pooled=sum),
        *(Target(f"start to first step, {caches} caches", goal, "{:.0f} s",
                 phases("start", ["vit"]),
                 lambda case, impl=f"{OURS}:{caches}": case[impl].median_us / 1e6, at_most=True)
          for caches, goal in (("cold", 60), ("warm", 10))),
    ]
    # fmt: on


def _standing(target: Target, cases: Cases) -> Standing:
    figures = {}
    for case in target.cases:
        try:
            figures[case] = float(target.figure(cases[case]))
        except (KeyError, TypeError):  # a row or a column is missing
            continue
    if not figures:
        return Standing(target, "not measured")
    worst = (max if target.at_most else min)(figures, key=figures.__getitem__)
    figure = target.pooled(list(figures.values())) if target.pooled else figures[worst]
    gap = figure / target.goal if target.at_most else target.goal / figure
    complete = len(figures) == len(target.cases)
    if gap > 1 and (complete or not target.pooled):
        verdict = "missed"
    else:
        verdict = "met" if complete else "incomplete"
    row = cases[worst].get(OURS) or next(iter(cases[worst].values()))
    verdict = "rehearsed" if row.gpu == REHEARSAL else verdict
    return Standing(target, verdict, len(figures), figure, gap, row)


def standings(rows: Iterable[Row]) -> list[Standing]:
    """The worst gap first. A target is met only once every one of its cases has been measured."""
    cases = by_case(rows)
    return sorted((_standing(t, cases) for t in _targets(cases)), key=lambda found: -found.gap)
