"""Every case, by stage, the most important first."""

import gc
import random
from typing import Protocol

import torch

import actfuse
from actfuse_training.config import Arch, Phase
from harness.attention_cases import AttentionCase
from harness.machine import Gpu
from harness.model_cases import FuseCase, ProfileCase, StartCase, StepCase
from harness.op_cases import FormulaCase, OpCase, Shape
from harness.peers import SERF
from harness.results import Key

STUDY = [
    Shape(16640, 192, 384),  # ViT
    Shape(33280, 192, 384),  # DINO's global views
    Shape(34816, 192, 384),  # and its local ones
    Shape(65536, 96, 192),  # Swin's three stages
    Shape(16384, 192, 384),
    Shape(4096, 384, 768),
]
ATTENTION = [
    AttentionCase(256, 65, 12, 16),  # ViT
    AttentionCase(512, 65, 12, 16),  # DINO's global views
    AttentionCase(2048, 17, 12, 16),  # and its local ones
    AttentionCase(4096, 16, 3, 32, bias_groups=16),  # Swin's three stages, shifted
    AttentionCase(1024, 16, 6, 32, bias_groups=4),
    AttentionCase(256, 16, 12, 32, bias_groups=1),
]
UNTUNED_ATTENTION = [AttentionCase(333, 49, 5, 32, bias_groups=1), AttentionCase(96, 128, 6, 64)]
WIDE = [Shape(50432, 384, 1536), Shape(25216, 768, 3072)]
WIDE_GATED = Shape(8192, 4096, 11008)
SMALL = [Shape(256, 192, 768), Shape(65, 192, 384)]
LARGE = Shape(131072, 1024, 1024)  # 256 MiB for bias_act
CUSTOM = ("x2_sigmoid", "expm1_rational")
FORMULAS = {
    "gelu": "0.5x * (1 + erf(x / sqrt(2)))",
    "mish": "x * tanh(softplus(x))",
    "x2_sigmoid": "x^2/(1+e^-x)",
    "expm1_rational": "(e^x-1)/(1+x^2)",
}
ARCHITECTURES: tuple[Arch, ...] = ("vit", "cait", "swin")
PHASES: tuple[Phase, ...] = ("finetune", "pretrain")


class Case(Protocol):
    @property
    def key(self) -> Key: ...

    def run(self, machine: Gpu) -> None: ...


def untuned(seed: int) -> list[Shape]:
    """Odd row counts, at one width within reach of each path."""
    rng = random.Random(seed)
    widths = [rng.choice(group) for group in ((72, 120, 160), (208, 264, 320), (520, 600, 1000))]
    return [Shape(rng.randrange(3001, 30000, 2), w, w * rng.choice((2, 3, 4))) for w in widths]


def _other_shapes(seed: int | None) -> list[OpCase]:
    vit, swept = STUDY[0], [*WIDE, *SMALL, *([] if seed is None else untuned(seed))]
    cases = [OpCase("mlp", "gelu", shape, wall_clock=shape in SMALL) for shape in swept]
    cases.append(OpCase("gated_mlp", "silu", WIDE_GATED))
    for op in ("norm_mlp", "linear_act", "gated_mlp", "bias_act"):
        act = "silu" if op == "gated_mlp" else "gelu"
        shapes = swept if op == "norm_mlp" else swept + STUDY
        cases += [OpCase(op, act, shape, wall_clock=shape in SMALL) for shape in shapes]
    return [
        *cases,
        OpCase("scaled_norm_mlp", "gelu", Shape(16384, 192, 384)),
        *(
            OpCase(op, "gelu", vit, dtype)
            for op in ("mlp", "bias_act")
            for dtype in ("fp16", "fp32")
        ),
        # A learnable one, and those for which cuBLAS or liger-kernel has a kernel.
        *(OpCase("mlp", act, vit) for act in ("swish_beta", "relu", "gelu_tanh", "relu2")),
        OpCase("linear_act", "gelu_tanh", WIDE[0]),
        OpCase("gated_mlp", "gelu_tanh", WIDE[0]),
    ]


def stages(seed: int | None) -> dict[str, list[Case]]:
    """`seed` draws the untuned shapes; None leaves them out."""
    headline = [("mlp", "gelu"), ("norm_mlp", "gelu"), *(("mlp", act) for act in CUSTOM)]
    formulas = [
        FormulaCase(op, act, shape, formula=formula)
        for op, shape in (("mlp", STUDY[0]), ("bias_act", LARGE))
        for act, formula in FORMULAS.items()
    ]
    runs = [(phase, arch) for arch in ARCHITECTURES for phase in PHASES]
    return {
        "study": [OpCase(op, act, shape) for op, act in headline for shape in STUDY],
        "attention": [*ATTENTION, *UNTUNED_ATTENTION],
        "training": [StepCase(*run) for run in runs],
        "bias_act": [OpCase("bias_act", act, LARGE) for act in actfuse.list_activations()],
        "formulas": [OpCase("mlp", SERF, STUDY[0]), OpCase("bias_act", SERF, LARGE), *formulas],
        "fuse": [FuseCase()],
        # Two shapes that differ only in width are one case for bias_act.
        "shapes": list({case.key: case for case in _other_shapes(seed)}.values()),
        "profile": [ProfileCase(*run) for run in runs],
        "start": [StartCase(phase, "vit") for phase in PHASES],
    }


def run_case(case: Case, machine: Gpu) -> None:
    torch.manual_seed(0)
    torch.compiler.reset()  # past its limit of recompilations, a compiled peer would not compile
    with machine.stream():
        case.run(machine)
    machine.synchronize()
    if not machine.rehearsal:
        gc.collect()
    machine.free_memory()
