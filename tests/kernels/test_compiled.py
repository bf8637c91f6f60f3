"""What the compiler makes of the kernels, with their launchers' real arguments. Needs no GPU.

With ACTFUSE_COMPILE_ALL=1 the candidates are compiled for every activation, which takes an hour.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import actfuse
from actfuse.offline import SHARED_MEMORY

OLDEST_TRITON = Path(sys.prefix) / "triton-3.6"  # `make test` puts it there
STUDY = [(65536, 96, 192), (16640, 192, 384), (4096, 384, 768)]
ACTS = actfuse.list_activations() if os.environ.get("ACTFUSE_COMPILE_ALL") else ["gelu"]
PRODUCTS = ("whole_", "epilogue_", "stored_weight_grads", "recomputed_weight_grads")
BARE = {"dtype": "bfloat16", "x_dtype": "bfloat16"}
BLOCK = {"dtype": "bfloat16", "x_dtype": "float32", "op": "norm_mlp"}  # as under autocast


def compile_all(jobs, version="installed"):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    if version == "3.6":
        if not OLDEST_TRITON.exists():
            pytest.skip("needs Triton 3.6 beside the installed one: run `make test`")
        env["PYTHONPATH"] = os.pathsep.join([str(OLDEST_TRITON), env.get("PYTHONPATH", "")])
    script = Path(__file__).with_name("compile_report.py")
    done = subprocess.run([sys.executable, script, json.dumps(jobs)], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    report = json.loads(done.stdout)
    assert report["kernels"] and (version == "installed" or report["triton"].startswith(version))
    for kernel in report["kernels"]:
        assert kernel["shared_bytes"] <= SHARED_MEMORY[kernel["arch"]], describe(kernel)
    return report["kernels"]


def describe(kernel):
    return {key: value for key, value in kernel.items() if key != "opcodes"}


def count(kernel, pattern):
    return sum(n for opcode, n in kernel["opcodes"].items() if re.match(pattern, opcode))


def assert_no_spills(kernels):
    assert [describe(kernel) for kernel in kernels if kernel["spill_bytes"]] == []


@pytest.mark.parametrize("version", ["installed", "3.6"])
def test_bias_act_is_lean_for_every_activation(version):
    acts = actfuse.list_activations()
    kernels = compile_all(
        [{"kind": "bias_act", "arch": 90, "acts": acts, "dtype": "bfloat16"}], version
    )
    assert_no_spills(kernels)
    for name, limit, inputs in (("bias_act_forward", 24, 1), ("bias_act_backward", 40, 2)):
        found = [kernel for kernel in kernels if kernel["name"].startswith(name)]
        assert [kernel["label"] for kernel in found] == acts
        for kernel in found:
            assert kernel["per_element"] <= limit, describe(kernel)
            vectors = kernel["elements"] / 8
            assert count(kernel, r"STG.*\.128") >= vectors
            # identity's slope does not read z.
            assert count(kernel, r"LDG.*\.128") >= vectors * (
                1 if kernel["label"] == "identity" else inputs
            )


@pytest.mark.parametrize("arch", [80, 89])
def test_bias_act_on_older_gpus(arch):
    """Between them, the two targets take every activation, and fp32 and fp16 each."""
    acts = actfuse.list_activations()[arch == 89 :: 2]
    groups = {"bfloat16": acts[:3], "float16": acts[3:6], "float32": acts[6:]}
    jobs = [{"kind": "bias_act", "arch": arch, "acts": a, "dtype": d} for d, a in groups.items()]
    assert_no_spills(compile_all(jobs))


def assert_on_tensor_cores(kernels):
    assert_no_spills(kernels)
    products = [kernel for kernel in kernels if kernel["name"].startswith(PRODUCTS)]
    assert products
    for kernel in products:
        assert count(kernel, "HGMMA") and not count(kernel, "HMMA"), describe(kernel)
        # When ptxas gives up on overlapping them, it waits after each one.
        assert count(kernel, "WARPGROUP.DEPBAR") < count(kernel, "HGMMA"), describe(kernel)


@pytest.mark.parametrize("version", ["installed", "3.6"])
@pytest.mark.parametrize("shape", STUDY, ids=lambda shape: f"width{shape[1]}")
@pytest.mark.parametrize("act", ACTS)
def test_every_candidate_for_the_study_on_sm90(act, shape, version):
    job = {"kind": "layer", "arch": 90, "act": act, "shape": shape, "only": PRODUCTS}
    # LayerNorm is outside the epilogue kernels.
    block = job | BLOCK | {"paths": ["whole", "recompute"]}
    assert_on_tensor_cores(compile_all([job | BARE, block], version))


def test_fp16_gates_parameters_and_layer_scale_on_sm90():
    job = {"kind": "layer", "arch": 90, "dtype": "float16", "x_dtype": "float16"}
    cait = BLOCK | {"dtype": "float16", "scaled": True, "paths": ["whole"]}
    jobs = [
        job | cait | {"act": "swish_beta", "shape": STUDY[1]},
        job | {"act": "silu", "shape": STUDY[1], "gated": True, "paths": ["whole"]},
        job | {"act": "silu", "shape": (8192, 4096, 11008), "gated": True},
    ]
    assert_on_tensor_cores(compile_all(jobs))


@pytest.mark.parametrize("arch", [80, 89])
def test_each_path_fits_older_gpus(arch):
    job = {"kind": "layer", "arch": arch, "act": "gelu"}
    jobs = [job | BARE | {"shape": s, "paths": ["whole"], "only": PRODUCTS} for s in STUDY[::2]]
    kernels = compile_all([*jobs, job | BLOCK | {"shape": STUDY[1], "scaled": True}])
    products = [kernel for kernel in kernels if kernel["name"].startswith(PRODUCTS)]
    assert len({kernel["name"] for kernel in products}) == 5
    assert all(count(kernel, "HMMA") for kernel in products)


def test_fp32_products_never_use_tf32():
    job = {"kind": "layer", "arch": 90, "act": "prelu", "shape": (100, 20, 16), "only": PRODUCTS}
    kernels = compile_all([job | {"dtype": "float32", "x_dtype": "float32"}])
    assert sum(kernel["name"].startswith(PRODUCTS) for kernel in kernels) >= 6
    assert not any(count(kernel, "HG?MMA") for kernel in kernels)
