"""The ops under torch.compile, torch.export and CUDA graphs, and with other tools of PyTorch."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import actfuse
from actfuse.kernels.launch import record_launches
from actfuse.ops import operators
from cases import OPS, leaves, make, results


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize(
    ("op", "path", "backend"),
    [
        ("bias_act", None, "aot_eager"),
        ("linear_act", "simple", "aot_eager"),
        ("mlp", "epilogue:32x32x32w4s2 epilogue:32x32x32w4s2", "aot_eager"),
        ("norm_mlp", "whole:64x32x96w4s2 whole:64x32x0w4s2:64x64x0w4s3", "inductor"),
    ],
)
def test_one_graph_for_every_row_count(device, op, path, backend):
    compiled = torch.compile(getattr(actfuse, op), backend=backend, fullgraph=True, dynamic=True)
    with actfuse.force_path(path), torch._dynamo.config.patch(error_on_recompile=True):
        for lead in ((3, 7), (5, 9)):
            call = make(op, device, lead=lead, act="prelu")
            with record_launches() as launches:
                found = results(compiled, call, torch.bfloat16)
            assert any("backward" in launch.name for launch in launches)
            expected = results(getattr(actfuse, op), call, torch.bfloat16)
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_batch(device, strict, tmp_path):
    model, x = actfuse.FusedMlp(24, 40, "swish_beta").to(device), torch.randn(3, 24, device=device)
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict), tmp_path / "mlp.pt2"
    )
    loaded = torch.export.load(tmp_path / "mlp.pt2").module()
    x = torch.randn(9, 24, device=device, requires_grad=True)
    with record_launches() as launches:
        y = loaded(x)
    assert launches
    found, expected = ((out, torch.autograd.grad(out.sum(), x)) for out in (y, model(x)))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("op", OPS)
def test_opcheck(device, op, monkeypatch):
    seen = []
    monkeypatch.setattr(operators, "is_watched", lambda _: True)
    for name in ("forward_op", "backward_op"):
        real = getattr(operators, name)
        monkeypatch.setattr(
            operators, name, lambda *a, real=real: seen.append((real, a)) or real(*a)
        )
    results(getattr(actfuse, op), make(op, device, lead=(2, 3)))
    monkeypatch.undo()
    (forward, args), (backward, backward_args) = seen
    torch.library.opcheck(forward, args)
    detached = [a.detach() if torch.is_tensor(a) else a for a in backward_args]
    torch.library.opcheck(backward, detached, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.cuda
@pytest.mark.parametrize("warm", [True, False], ids=["searched", "first seen in capture"])
@pytest.mark.parametrize("op", OPS)
def test_cuda_graph(op, warm):
    call = make(op, "cuda", torch.bfloat16, lead=(8, 65), width=96, hidden=160 + 32 * warm)

    def step():
        y = getattr(actfuse, op)(**call)
        return y.detach(), torch.autograd.grad(y.square().sum(), list(leaves(call).values()))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), actfuse.force_path(None if warm else "simple"):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    with torch.no_grad():
        call["x"].normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.parametrize("trained", ["x w1 b1 w2 b2", "x", "w2", "b1 w1"])
@pytest.mark.parametrize("gated", [False, True])
def test_flop_counter_gives_eagers_count(device, gated, trained):
    call = make("mlp", device, gated=gated)
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name in trained.split())

    def flops(function):
        with FlopCounterMode(display=False) as counter:
            results(function, call)
        return counter.get_total_flops()

    with record_launches() as launches:
        assert flops(actfuse.mlp) == flops(actfuse.reference.mlp) > 0
    assert launches


@pytest.mark.parametrize("trained", ["x", "w1"])
def test_compiling_with_frozen_tensors(device, trained):
    call = make("mlp", device)
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name == trained)
    compiled = torch.compile(actfuse.mlp, backend="aot_eager", fullgraph=True)
    with actfuse.force_path("epilogue"):
        found, expected = (results(f, call, torch.bfloat16) for f in (compiled, actfuse.mlp))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def mesh(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_dtensors_are_computed_as_in_eager_mode(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    for op in OPS:
        call = make(op, "cpu")
        placements = {"x": Shard(0), "keep": Shard(0)}
        sharded = call | {
            name: distribute_tensor(value, mesh, [placements.get(name, Replicate())])
            for name, value in call.items()
            if torch.is_tensor(value)
        }
        y, expected = getattr(actfuse, op)(**sharded), getattr(actfuse.reference, op)(**call)
        (dx,) = torch.autograd.grad(y.sum(), sharded["x"])
        torch.testing.assert_close(y.full_tensor(), expected)
        torch.testing.assert_close(
            (dx.full_tensor(),), torch.autograd.grad(expected.sum(), call["x"])
        )


def test_the_interpreter_that_cannot_loop_is_named(monkeypatch):
    if actfuse.backend("cpu") == "eager":
        pytest.skip("needs Triton's interpreter")
    monkeypatch.setattr("triton.__version__", "3.6.0")
    monkeypatch.setattr("numpy.__version__", "2.4.1")
    with pytest.raises(ValueError, match=r"numpy<2\.4"):
        actfuse.bias_act(torch.ones(2), None, "gelu")


def test_import_is_light_and_the_cpu_takes_the_reference(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    script = """
import sys, torch, actfuse
heavy = {"sympy", "timm", "torchvision", "torch._dynamo", "scipy", "typer"} & sys.modules.keys()
assert not heavy, heavy
assert actfuse.backend("cpu") == "eager" and actfuse.backend("cuda") == "triton"
x, b = torch.randn(3, 8), torch.randn(8)
assert torch.equal(actfuse.bias_act(x, b, "gelu"), torch.nn.functional.gelu(x + b))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
