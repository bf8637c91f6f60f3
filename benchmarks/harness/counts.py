"""What the compiler makes of each case's kernels for an H100. These are counts, and never speed."""

from collections.abc import Iterator

import torch

import actfuse
from actfuse import offline
from actfuse.dispatch.attention import attention_candidates
from actfuse.dispatch.candidates import candidates
from actfuse.kernels.launch import Launch
from harness import catalogue
from harness.op_cases import OpCase

HEADER = (
    "case", "launches", "kernel", "registers", "spill", "shared KiB", "blocks/SM",
    "instructions", "barriers", "per element",
)  # fmt: skip
LEGEND = """\
launches: of our kernels, forward + backward, with the weights already cast. cuBLAS is not counted.
spill: bytes for each thread.
instructions and barriers: outside the loops that hold matmuls.
per element: bias_act's instructions for each element."""


def _launches_by_case() -> Iterator[tuple[str, list[Launch]]]:
    """On each layer's first candidates."""
    for shape in catalogue.STUDY[0], catalogue.STUDY[3], catalogue.STUDY[5]:  # one of each width
        for op in ("norm_mlp", "mlp") if shape == catalogue.STUDY[0] else ("norm_mlp",):
            spec = OpCase(op, "gelu", shape).spec
            forward, backward, _ = candidates(spec, 90).first_plan("whole")
            options = {"backward": True, "keeps_z": forward.makes_z}
            launches = offline.layer_launches(spec, shape.rows, forward)
            yield (
                f"{op} {shape}",
                launches + offline.layer_launches(spec, shape.rows, backward, **options),
            )
    for case in catalogue.ATTENTION[0], catalogue.ATTENTION[2], catalogue.ATTENTION[3]:
        step = attention_candidates(case.spec, interpreted=False).forward[0]
        yield f"attention {case.key.shape}", offline.attention_launches(case.spec, case.batch, step)
    for act in actfuse.list_activations():
        yield f"bias_act {act}", offline.bias_act_launches(act, torch.bfloat16)


def lines() -> Iterator[list[object]]:
    """One for each kernel, except for the small one that adds up partial sums."""
    for name, launches in _launches_by_case():
        first: list[object] = [name, len(launches)]
        for launch in launches:
            if not launch.name.startswith("sum_"):
                kernel = offline.resources(launch, 90)
                once, is_bias_act = kernel.outside_main_loop(), name.startswith("bias_act")
                yield [
                    *first,
                    kernel.name.removesuffix("_kernel"),
                    kernel.registers,
                    kernel.spill_bytes,
                    round(kernel.shared_bytes / 1024),
                    kernel.blocks_per_sm,
                    f"{len(once.instructions):,}",
                    once.count_of("BAR"),
                    f"{kernel.instructions_per_element:.1f}" if is_bias_act else "",
                ]
                first = ["", ""]
