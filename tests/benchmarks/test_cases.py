"""The cases, rehearsed in the interpreter, and run for real where there is a GPU."""

from types import SimpleNamespace

import pytest
import torch
from harness import catalogue, our_step, peers
from harness.attention_cases import AttentionCase
from harness.comparison import PASSES, Comparison, Impl
from harness.machine import Gpu, Rehearsal, Timed
from harness.model_cases import StepCase
from harness.op_cases import OPERANDS, OpCase, Shape

import actfuse
from actfuse.activations import get_activation
from actfuse.kernels.launch import record_launches

SHAPE = Shape(20, 16, 32)


@pytest.fixture
def events():
    return []


@pytest.fixture
def machine(device, events):
    return (Gpu if device.type == "cuda" else Rehearsal)(events.append)


@pytest.mark.parametrize("act", actfuse.list_activations())
def test_each_textbook_formula_is_its_activation(act):
    z, a = torch.linspace(-6, 6, 99).view(3, -1), torch.tensor([0.7])
    torch.testing.assert_close(peers.TEXTBOOK[act](z, a), get_activation(act).reference(z, a))


@pytest.mark.parametrize("op", OPERANDS)
def test_the_eager_peer_of_each_op_is_that_op(op):
    case = OpCase(op, "swish_beta", SHAPE, "fp32")
    inputs = case.draw("cpu")
    torch.testing.assert_close(
        peers.eager(case.act)(inputs.argument), case.truth(inputs)[0].float()
    )


def test_a_comparison_times_only_what_is_right_and_really_fused(machine, events):
    case = OpCase("mlp", "gelu", SHAPE)
    eager = case.eager().call

    def doubled_gradient(o):
        return eager(o._replace(b1=2 * o.b1 - o.b1.detach()))

    impls = {
        "eager": case.eager(),
        "actfuse": case.fused("gelu", "whole"),
        "another activation": case.fused("silu", "simple"),
        "doubled gradient": Impl(doubled_gradient),
        "NaN": Impl(lambda o: eager(o) * torch.nan),
        "eager in disguise": Impl(eager, fused=True),
        "forward only": Impl(eager, forward_only=True),
    }
    comparison = Comparison(
        *(case.key, lambda: case.draw(machine.device), case.truth, impls, case.work()),
        dtype=torch.bfloat16,
        counts_kept=("eager", "actfuse"),
        wall_clock=True,
    )
    with machine.stream():
        comparison.run(machine)
    *failures, rows = events
    reasons = {f.text.partition(":")[0]: f.text.splitlines()[-1] for f in failures}
    assert len(reasons) == 4
    assert "the output is off" in reasons["another activation"]
    assert "the output is off by nan" in reasons["NaN"]
    assert "gradient 2 is off" in reasons["doubled gradient"]
    assert "none of actfuse's kernels ran" in reasons["eager in disguise"]
    timed = {(row.impl, row.pass_): row for row in rows}
    everything = {(impl, pass_) for impl in ("eager", "actfuse") for pass_ in PASSES}
    assert set(timed) == everything | {("forward only", "fwd")}
    assert all(row.median_us > 0 and bool(row.wall_us) == (row.pass_ != "bwd") for row in rows)
    assert [timed[impl, "fwd"].kept_bytes for impl in ("eager", "actfuse")] == [160, 32]
    assert timed["actfuse", "fwd"].plan.startswith("whole")


def test_the_floor_counts_each_tensor_once():
    x, weights = 16640 * 192 * 2, (2 * 192 * 384 + 384 + 192) * 2
    work = OpCase("mlp", "gelu", catalogue.STUDY[0]).work()
    assert work["fwd"] == {"bytes": 2 * x + weights, "flops": 4 * 16640 * 192 * 384}
    assert work["fwd_bwd"] == {"bytes": 5 * x + 3 * weights, "flops": 12 * 16640 * 192 * 384}


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_training_case_reports_after_each_implementation(machine, events, monkeypatch):
    monkeypatch.setattr(machine, "compile", lambda function: function)
    StepCase("pretrain", "cait").run(machine)
    everyone = ["actfuse", "compiled-timm", "conventional"]
    assert [[row.impl for row in rows] for rows in events] == [everyone[:n] for n in (1, 2, 3)]
    assert events[-1][0].flops > 0 and events[-1][0].error < 1e-4


@pytest.mark.parametrize("attention", [True, False])
def test_the_step_with_and_without_fused_attention(attention):
    step = our_step.build("pretrain", "swin", our_step.noise(True), True, attention=attention)
    with record_launches() as launches:
        step()
    names = {launch.name for launch in launches}
    assert names and ("attention_forward_kernel" in names) == attention


def test_attention_meets_each_backend_that_takes_it(machine, events):
    with machine.stream():
        AttentionCase(8, 16, 3, 32, bias_groups=4).run(machine)
    (rows,) = events
    timed = {row.impl: row for row in rows if row.pass_ == "fwd_bwd"}
    assert {"eager", "compile", "sdpa-math", "actfuse"} < timed.keys()
    assert "sdpa-flash" not in timed  # it has no gradient for a bias
    assert timed["actfuse:whole"].plan.startswith("whole") and timed["actfuse:whole"].error < 1e-2


def test_event_times_are_per_call_interleaved_and_leave_out_what_comes_before():
    order, clock = [], SimpleNamespace(ms=0.0)

    class Scripted(Gpu):
        def synchronize(self):
            pass

        def _mark(self):
            now = clock.ms
            return SimpleNamespace(ms=now, elapsed_time=lambda end: end.ms - now)

    def taking(name, ms):
        def work():
            order.append(name)
            clock.ms += ms

        return work

    works = {"a": Timed(taking("a", 2), 4), "b": Timed(taking("b", 3), before=taking("", 50))}
    times = Scripted(print).device_times(works, seconds=0.05)
    assert times == {"a": [500] * 10, "b": [3000] * 10}
    assert "".join(order).endswith("abba" * 5)


def test_wall_times_repeat_a_short_call(monkeypatch):
    calls = []
    monkeypatch.setattr("harness.machine.time", SimpleNamespace(perf_counter=calls.__len__))
    monkeypatch.setattr(Gpu, "synchronize", lambda self: None)
    times = Gpu(print).wall_times({"a": Timed(lambda: calls.append(1), 2)}, seconds=5, rounds=3)
    assert times == {"a": [0.5e6] * 3}
    assert len(calls) == 2 + 3 * 5


def test_the_catalogue_has_each_case_once_and_draws_from_the_seed():
    keys = [case.key for cases in catalogue.stages(1).values() for case in cases]
    assert len(keys) == len(set(keys))
    assert catalogue.untuned(1) == catalogue.untuned(1) != catalogue.untuned(2)
    for shape in catalogue.untuned(1):
        assert shape.rows % 2
        assert OpCase("mlp", "gelu", shape).key in keys
