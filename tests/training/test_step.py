"""The step can be captured: a replay of one recorded step stands in for the whole run."""

import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from actfuse.kernels.launch import record_launches
from actfuse_training import step as step_module
from actfuse_training.augment import get_style
from actfuse_training.step import TrainingStep

STEPS = 5  # of six, in epochs of three


def snapshot(step):
    return {name: tensor.clone() for name, tensor in step.state().items()}


def trained(step, steps=STEPS):
    for _ in range(steps):
        step()
    return snapshot(step)


@pytest.fixture
def full_recipe(monkeypatch):
    """Tiny models under every augmentation of the paper's."""
    monkeypatch.setattr(step_module, "style_for", lambda config: get_style("cifar"))


def test_a_traced_step_replays_across_an_epoch_boundary(either_phase, few_digits, full_recipe):
    config = either_phase.replace(fused_act=True, depth=1)
    expected = trained(TrainingStep(config, few_digits))

    step = TrainingStep(config, few_digits)
    graph = make_fx(lambda: step.compute())()  # tracing runs the first step
    has_our_ops = any("actfuse" in str(node.target) for node in graph.graph.nodes)
    assert has_our_ops == (step.backend != "eager")
    for step.done in range(1, STEPS):
        step.feed()
        with torch.no_grad():  # the trace holds the backward pass already
            graph()
    torch.testing.assert_close(step.state(), expected, rtol=0, atol=0)


class NoSynchronisingOps(TorchDispatchMode):
    TAGS = (
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
        torch.Tag.nondeterministic_seeded,
    )

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.index.Tensor:  # its shape depends on data only with a mask
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        elif op is torch.ops.aten.lift_fresh.default:  # a host tensor: only a scalar needs no copy
            assert args[0].ndim == 0
        elif "scaled_dot_product" not in op.name():  # tagged for its dropout, which is off
            assert not set(op.tags) & set(self.TAGS), op
        return op(*args, **(kwargs or {}))


class NoHostReads(TorchFunctionMode):
    """On the CPU these never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "cpu", "numpy", "item", "__array__"), function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_a_step_reads_nothing_and_draws_nothing(either_phase, arch, few_digits, full_recipe):
    step = TrainingStep(either_phase.replace(arch=arch, precision="fp16", batch_size=4), few_digits)
    with NoHostReads(), NoSynchronisingOps():
        step.compute()
    assert step.history[0, 0] > 0


@pytest.mark.parametrize(
    "fault", [lambda t: float(t[0]), lambda t: t[t > 0], torch.Tensor.tolist, torch.rand_like]
)
def test_the_guards_catch_what_they_should(fault):
    tensor = torch.ones(3)
    with pytest.raises(AssertionError), NoHostReads(), NoSynchronisingOps():
        fault(tensor)


def test_fused_and_eager_get_the_same_batches_and_draws(either_phase, few_digits, device):
    losses = {}
    for fused in (False, True):
        config = either_phase.replace(fused_act=fused, device=device.type, precision="fp32")
        with record_launches() as launches:
            trained(step := TrainingStep(config, few_digits), 3)
        assert bool(launches) == fused == (step.backend != "eager")
        losses[fused] = step.read()["loss"]
    torch.testing.assert_close(losses[True], losses[False], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "arch, phase", [("vit", "pretrain"), ("cait", "finetune"), ("swin", "finetune")]
)
def test_the_regions_compile_whole_and_once(arch, phase, quick, few_digits, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile_(f, backend=backend, **kw))
    config = quick.replace(arch=arch, phase=phase, fused_act=True, batch_size=4, depth=3)
    step = TrainingStep(config.replace(compile=True), few_digits)
    step.prepare()
    compiled = len(graphs)
    expected = trained(TrainingStep(config, few_digits), 2)
    torch.testing.assert_close(trained(step, 2), expected, rtol=0, atol=0)
    if arch == "cait":  # more blocks of the same shape need no more graphs
        TrainingStep(config.replace(compile=True, depth=5), few_digits).prepare()
    assert len(graphs) == compiled > 0
    torch.compiler.reset()


def test_fp16_skips_a_step_that_overflows_and_lowers_its_scale(
    either_phase, few_digits, monkeypatch
):
    monkeypatch.setattr(step_module, "LOSS_SCALE_PATIENCE", 2)
    step = TrainingStep(either_phase.replace(precision="fp16", lr=1e-3), few_digits)
    weights = step.objective.optimizer.weights
    before = weights.clone()
    step.loss_scale.fill_(2.0**24)
    step()
    assert torch.equal(weights, before) and step.loss_scale == 2.0**23
    step.loss_scale.fill_(16)
    trained(step, 2)
    assert not torch.equal(weights, before) and step.loss_scale == 32
    assert step.read()["loss"].isfinite().all() and not step.read()["diverged"].any()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_a_cuda_graph_replays_across_an_epoch_boundary(
    either_phase, arch, precision, few_digits, full_recipe
):
    config = either_phase.replace(device="cuda", arch=arch, precision=precision, fused_act=True)
    plain, captured = (
        TrainingStep(config.replace(cuda_graph=graph), few_digits) for graph in (False, None)
    )
    assert captured.captured and not plain.captured
    trained(plain), trained(captured)
    # Not the same bits: attention's backward pass may sum in any order.
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    ours, theirs = captured.read(), plain.read()
    assert torch.equal(ours["lr"], theirs["lr"]) and captured.state()["step"] == STEPS
    torch.testing.assert_close(ours["loss"], theirs["loss"], rtol=tolerance, atol=0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        captured()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
def test_a_dead_step_s_graph_is_freed_before_the_next_capture(quick, few_digits):
    dead, step = (TrainingStep(quick.replace(device="cuda"), few_digits) for _ in range(2))
    dead()
    dead.cycle, alive = dead, weakref.ref(dead)  # as the traceback of a failure holds it
    del dead
    compute, seen = step.compute, []
    step.compute = lambda: seen.append(alive()) or compute()
    step()
    assert seen and not any(seen)


@pytest.mark.cuda
@pytest.mark.parametrize("arch", ["vit", "cait", "swin"])
def test_inductor_inside_the_graph_keeps_the_draws(either_phase, arch, few_digits, full_recipe):
    config = either_phase.replace(device="cuda", arch=arch, fused_act=True)
    plain, compiled = (TrainingStep(config.replace(compile=on), few_digits) for on in (False, True))
    trained(plain), trained(compiled)
    assert compiled.captured and compiled.backend == "triton"
    torch.testing.assert_close(compiled.read()["loss"], plain.read()["loss"], rtol=3e-2, atol=0)
