"""What a run sets up for a GPU, as far as a CPU can check it."""

import contextlib
import types

import pytest
import torch
import torch.nn.functional as F

from actfuse_training import step as step_module
from actfuse_training.memory import PeakMemory
from actfuse_training.run import run_phase
from actfuse_training.step import TrainingStep

GPU = torch.device("cuda", 0)


def test_no_attention_of_a_run_may_use_cudnn(either_phase, few_digits, tmp_path, monkeypatch):
    allowed, attention = [], F.scaled_dot_product_attention

    def spy(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    run_phase(either_phase.replace(max_steps=1), tmp_path, dataset=few_digits)
    assert set(allowed) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_s_attention_is_off_while_the_step_compiles(quick, few_digits, monkeypatch):
    allowed, compile_ = [], torch.compile

    def backend(graph, inputs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **kw: compile_(f, backend=backend, **kw))
    TrainingStep(quick.replace(compile=True, depth=1), few_digits).prepare()
    torch.compiler.reset()
    assert set(allowed) == {False}


class Allocator:
    """Stands in for torch's counters of GPU memory."""

    def __init__(self, monkeypatch):
        self.now = self.peak = 0
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: self.now)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: self.peak)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", self.reset)

    def reset(self, device):
        self.peak = self.now

    def use(self, *, kept=0, temporary=0):
        self.now += kept
        self.peak = max(self.peak, self.now + temporary)


def test_peak_memory_does_not_depend_on_earlier_runs(monkeypatch):
    gpu, peaks = Allocator(monkeypatch), []
    for new_workspaces in (128, 128, 0):
        memory = PeakMemory(GPU)
        gpu.use(kept=10)  # weights and data
        with memory.excluded():  # warm-up and tuning
            gpu.use(kept=new_workspaces, temporary=500)
        gpu.use(temporary=30)
        with memory.excluded():  # evaluation
            gpu.use(kept=new_workspaces, temporary=700)
        gpu.use(temporary=20)
        peaks.append(memory.read())
        gpu.use(kept=-10)
    assert peaks == [40, 40, 40]


def test_a_capture_stream_is_reused_but_never_shared(quick, few_digits, monkeypatch):
    captured_on = []

    def stream(device):
        return types.SimpleNamespace(wait_stream=lambda other: None)

    def graph(graph, stream, **options):
        captured_on.append(stream)
        return contextlib.nullcontext()

    steps = [TrainingStep(quick, few_digits) for _ in range(3)]
    monkeypatch.setitem(step_module._free_streams, GPU, [])
    for name, stand_in in {
        "Stream": stream,
        "current_stream": stream,
        "stream": contextlib.nullcontext,
        "CUDAGraph": lambda: types.SimpleNamespace(replay=print),
        "graph": graph,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(step_module.gc, "collect", lambda: None)
    for step in steps:
        step.device, step.captured, step.compute = GPU, True, lambda: None
    steps[0].prepare()
    steps[1].prepare()
    steps[0].release()
    steps[2].prepare()
    assert captured_on[2] is captured_on[0] is not captured_on[1]


@pytest.mark.cuda
def test_a_repeated_run_has_the_same_peak(quick, few_digits, tmp_path):
    config = quick.replace(device="cuda")
    first, second = (run_phase(config, tmp_path / name, dataset=few_digits) for name in "ab")
    assert abs(first["peak_memory_bytes"] - second["peak_memory_bytes"]) < 2**20
