"""What the compiler makes of the kernels, with their launchers' real arguments. No timings."""

import re

import pytest
import torch

import actfuse
from actfuse import offline
from actfuse.dispatch.attention import attention_candidates
from actfuse.dispatch.candidates import candidates
from actfuse.kernels.launch import dry_run
from actfuse.offline import SHARED_MEMORY, Instruction
from cases import call_for
from example_layers import ATTENTION, LARGE_ATTENTION, RAGGED, STUDY, VARIANTS, bare, block
from sass_lint import lint

pytestmark = [pytest.mark.emulator, pytest.mark.oldest_triton]
slow = pytest.mark.slow
MATMUL_KERNELS = ("whole_", "epilogue_", "weight_grads")
MAX_SPILL = 64  # bytes


def matmul_kernels(spec, arch, first_only=False):
    """Each candidate's matmul kernels, compiled, with the launch."""
    for backward, steps in enumerate(candidates(spec, arch)):
        for step in steps[: 1 if first_only else -1]:
            options = {"backward": bool(backward), "keeps_z": step.path != "whole"}
            for launch in offline.layer_launches(spec, 4096, step, **options):
                if launch.name.startswith(MATMUL_KERNELS):
                    found = offline.resources(launch, arch)
                    assert found.shared_bytes <= SHARED_MEMORY[arch], (step, found.name)
                    yield found, launch


def assert_sound_on_sm90(spec, first_only=False):
    for kernel, launch in matmul_kernels(spec, 90, first_only):
        label = kernel.name, launch.arguments["BLOCK_M"], launch.arguments["BLOCK_N"]
        assert lint(kernel.instructions) == [], label
        assert kernel.count_of("HGMMA") and not kernel.count_of("HMMA"), label
        # When ptxas gives up on overlapping them, it waits after each one.
        assert kernel.count_of("WARPGROUP.DEPBAR") < kernel.count_of("HGMMA"), label
        # A small spill is welcome if it lets a second program share the SM.
        assert kernel.spill_bytes <= (MAX_SPILL if kernel.blocks_per_sm >= 2 else 0), label
        assert kernel.blocks_per_sm >= 2 or "maxnreg" not in launch.arguments, label


@pytest.mark.parametrize("name", STUDY)
def test_the_first_candidates_for_the_study(name):
    assert_sound_on_sm90(STUDY[name], first_only=True)


@slow
@pytest.mark.parametrize("name", STUDY | VARIANTS)
def test_every_candidate(name):
    assert_sound_on_sm90((STUDY | VARIANTS)[name])


@slow
@pytest.mark.parametrize("act", actfuse.list_activations())
def test_every_activation(act):
    assert_sound_on_sm90(block(192, act, per_unit=True), first_only=True)


def test_what_the_vit_block_runs_outside_its_main_loops():
    once = {k.name: k.outside_main_loop() for k, _ in matmul_kernels(STUDY["vit"], 90, True)}
    for name, instructions, barriers in (("forward", 1900, 25), ("backward", 2000, 35)):
        kernel = once[f"whole_{name}_kernel"]
        assert (
            1000 < len(kernel.instructions) <= instructions and kernel.count_of("BAR") <= barriers
        )


def launched_for(spec, offset=()):
    """What a real call would launch, with the named tensors one element past an aligned address."""
    call = call_for(spec, (3, 47), "cpu")
    for name in call.keys() & set(offset):
        padded = torch.cat([call[name].new_zeros(1), call[name].detach().flatten()])
        call[name] = padded[1:].view(call[name].shape).requires_grad_()

    def run():
        y = actfuse.mlp(**call)
        y.backward(y.new_empty(y.numel() + 1)[int("dy" in offset) :][: y.numel()].view(y.shape))

    with actfuse.force_path("whole"):
        return [launch for launch in dry_run(run) if launch.name.startswith(MATMUL_KERNELS)]


@pytest.mark.parametrize(
    ("spec", "offset"),
    [
        (bare(75), ()),
        (bare(96), ("x", "dy")),
        pytest.param(bare(33), (), marks=slow),
        pytest.param(bare(96, hidden=431), (), marks=slow),
        pytest.param(RAGGED["even"], (), marks=slow),
        pytest.param(bare(96), ("w1", "w2", "b1", "b2"), marks=slow),
    ],
    ids=["75", "unaligned x", "33", "hidden 431", "70", "unaligned weights"],
)
def test_ptxas_gets_odd_and_unaligned_layers_right(gpu, spec, offset):
    launches = launched_for(spec, offset)
    for launch in launches:
        assert lint(offline.resources(launch).instructions) == [], launch.name
        rows = [launch.arguments.get(name) for name in ("x_ptr", "dy_ptr")]
        assert not any(tensor is not None and tensor.data_ptr() % 16 for tensor in rows)
    is_odd = spec.width % 2 or spec.hidden % 2
    assert ("weight_grads_kernel" in [launch.name for launch in launches]) != bool(is_odd)


def test_the_lint_finds_planted_faults():
    (kernel, _), *_ = matmul_kernels(STUDY["vit"], 90, first_only=True)
    code = list(kernel.instructions)
    at = next(
        i
        for i, line in enumerate(code)
        if line.opcode[:5] == "HGMMA" and line.operands[1][0] == "R"
    )
    clobber = Instruction(code[at + 1].address, "", "MOV", (code[at].operands[1], "RZ"))
    assert "overwrites A" in lint([*code[: at + 1], clobber, *code[at + 1 :]])[0]

    descriptor = f"UR{int(re.findall(r'UR([0-9]+)', code[at].operands[2])[0]) + 2}"
    unwritten = [
        i._replace(opcode="YIELD", operands=("",)) if i.operands[0] == descriptor else i
        for i in code
    ]
    assert any(f"reads {descriptor}" in problem for problem in lint(unwritten))


def assert_lean(act):
    forward, backward = (offline.resources(launch) for launch in offline.bias_act_launches(act)[:2])
    # identity's slope does not read z.
    for kernel, limit, inputs in ((forward, 24, 1), (backward, 40, 1 if act == "identity" else 2)):
        assert kernel.instructions_per_element <= limit and not kernel.spill_bytes
        wide = [line.opcode[:3] for line in kernel.instructions if ".128" in line.opcode]
        assert wide.count("STG") >= kernel.elements / 8
        assert wide.count("LDG") >= inputs * kernel.elements / 8


USUAL_AND_HEAVIEST = ("gelu", "gelu_tanh", "expm1_rational")


@pytest.mark.parametrize(
    "act",
    [
        a if a in USUAL_AND_HEAVIEST else pytest.param(a, marks=slow)
        for a in actfuse.list_activations()
    ],
)
def test_bias_act_is_lean(act):
    assert_lean(act)


@pytest.mark.parametrize(
    "name", [*ATTENTION, *(pytest.param(n, marks=slow) for n in LARGE_ATTENTION)]
)
def test_attention(name):
    spec = (ATTENTION | LARGE_ATTENTION)[name]
    for step in attention_candidates(spec, interpreted=False).forward[:-1]:
        for launch in offline.attention_launches(spec, 256, step)[:2]:
            kernel = offline.resources(launch)
            assert lint(kernel.instructions) == []
            assert kernel.count_of("HMMA") or kernel.count_of("HGMMA")
            if name in ATTENTION:
                assert not kernel.spill_bytes and kernel.blocks_per_sm * kernel.warps >= 8


@slow
@pytest.mark.parametrize("arch", [80, 89, 100, 120])
def test_other_architectures_compile_and_fit(arch):
    for spec in (*STUDY.values(), VARIANTS["gated fp16"], VARIANTS["cait"]):
        kernels = [kernel for kernel, _ in matmul_kernels(spec, arch)]
        assert kernels and all(k.count_of("HMMA") or k.count_of("UTCHMMA") for k in kernels)
    launches = offline.bias_act_launches("gelu")
    for spec in ATTENTION.values():
        launches += offline.attention_launches(
            spec, 256, attention_candidates(spec, False).forward[0]
        )
    assert all(offline.resources(run, arch).shared_bytes <= SHARED_MEMORY[arch] for run in launches)


@slow
def test_fp32_matmuls_never_use_tf32():
    kernels = [kernel for kernel, _ in matmul_kernels(RAGGED["fp32"], 90)]
    assert len(kernels) == 5
    assert not any(kernel.count_of("HMMA") or kernel.count_of("HGMMA") for kernel in kernels)
