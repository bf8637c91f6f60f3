"""The layers that the tests in this folder compile, and run in the emulator.

Both kinds of test take them from here, so that they share their binaries in Triton's cache.
"""

import itertools

import torch

from actfuse.dispatch.candidates import candidates
from actfuse.dispatch.examples import example_spec
from actfuse.dispatch.plans import Plan
from actfuse.spec import AttentionSpec

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def block(width, act="gelu", dtype=BF16, **options):
    """Half a transformer block under autocast, as the pipeline trains it."""
    return example_spec("norm_mlp", act, width, 2 * width, dtype, storage_dtype=FP32, **options)


def bare(width, act="gelu", dtype=BF16, hidden=None, **options):
    return example_spec("mlp", act, width, hidden or 2 * width, dtype, **options)


STUDY = {"vit": block(192), "swin96": block(96), "swin384": block(384)}
VARIANTS = {
    "mlp192": bare(192),
    "mlp96": bare(96),
    "mlp768": bare(768, hidden=256),
    "cait": block(192, "swish_beta", scaled=True),
    "bf16 block": example_spec("norm_mlp", "mish", 192, 384, BF16),
    "gated fp16": bare(192, "silu", FP16, gated=True),
    "gated wide": bare(384, "silu", FP16, gated=True),
    "gated rms": block(96, "prelu", FP16, gated=True, norm="rms", per_unit=True, scaled=True),
}
RAGGED = {
    "odd": example_spec("norm_mlp", "swish_beta", 75, 151, BF16, storage_dtype=FP32, per_unit=True),
    "odd width": bare(33),
    "even": bare(70, hidden=150, out_width=40),
    "fp32": example_spec("norm_mlp", "relu", 24, 40, FP32, scaled=True),
}
ATTENTION = {
    "vit": AttentionSpec(65, 12, 16, BF16),
    "vit crop": AttentionSpec(17, 12, 16, BF16),
    "swin": AttentionSpec(16, 3, 32, BF16, FP32, bias_groups=2, trains_bias=True),
}
LARGE_ATTENTION = {
    "49 with bias": AttentionSpec(49, 2, 32, FP16, FP32, trains_bias=True),
    "100 with mask": AttentionSpec(100, 1, 32, BF16, BF16),
    "128": AttentionSpec(128, 1, 64, BF16),
    "1": AttentionSpec(1, 2, 64, FP16),
}


def candidate_plans(spec, arch):
    """Each forward and each backward candidate at least once."""
    forward, backward = candidates(spec, arch)
    pairs = zip(itertools.cycle(forward), itertools.cycle(backward))
    return [Plan(*pair) for pair in itertools.islice(pairs, max(len(forward), len(backward)))]
