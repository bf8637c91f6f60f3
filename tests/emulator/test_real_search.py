"""The real search, with its threads and its compilation, on stand-ins for streams and graphs."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.errors import PTXASError

import actfuse
from actfuse.dispatch import devices, search, tables
from cases import call_for, check, results
from example_layers import block

pytestmark = [pytest.mark.emulator, pytest.mark.filterwarnings("error:actfuse")]
LAYER = block(32)


@pytest.fixture
def searching(gpu, monkeypatch, tmp_path):
    """A graph's replay takes one tick for each launch in it, so the most fused plan wins."""
    from ptx_emulator.gpu import real_search

    clock = SimpleNamespace(now=0, graphs=0)

    class Graph:
        def capture_begin(self, capture_error_mode):
            gpu.is_capturing, gpu.captured_launches = True, 0

        def capture_end(self):
            gpu.is_capturing, self.launches = False, gpu.captured_launches
            clock.graphs += 1

        def replay(self):
            clock.now += self.launches or 100  # what takes none is PyTorch's

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = clock.now

        def elapsed_time(self, end):
            return end.time - self.time

    def nothing(*_, **__):
        return contextlib.nullcontext()

    stream = SimpleNamespace(synchronize=nothing)
    stand_ins = {"CUDAGraph": Graph, "Event": Event, "current_stream": lambda: stream}
    stand_ins |= dict.fromkeys(
        ("Stream", "stream", "device", "synchronize", "empty_cache"), nothing
    )
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(search, "fastest_plans", real_search)
    monkeypatch.setattr(search, "FEW_ROWS", 16)
    monkeypatch.setenv("ACTFUSE_CACHE", str(tmp_path))
    return clock


def test_a_search_survives_a_failed_compilation_and_serves_new_row_counts(searching, monkeypatch):
    failed, compiled = [], []

    def fail_once(fn, **_):  # as when Ctrl-C or the OOM killer ends one ptxas
        compiled.append(fn.name)
        if fn.name == "bias_act_backward_kernel" and not failed:
            failed.append(fn.name)
            raise PTXASError("killed")

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", fail_once)
    check("norm_mlp", call_for(LAYER, (3, 23), "cpu"), autocast=torch.bfloat16)
    assert failed and searching.graphs > 20
    (chosen,) = actfuse.chosen_plans().values()
    assert [[word[:5] for word in plan.split()] for plan in chosen.values()] == [["whole"] * 2] * 2
    assert tables.stored_plans(LAYER, torch.device("cpu")) is not None

    compiled.clear()
    for lead in ((1, 1), (2, 8), (5, 29)):
        results(actfuse.norm_mlp, call_for(LAYER, lead, "cpu"), torch.bfloat16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        actfuse.norm_mlp(**call_for(LAYER, (4, 4), "cpu"))
    assert compiled == []


def test_a_search_for_attention(searching, gpu):
    qkv, bias = torch.randn(4, 16, 288).bfloat16(), torch.randn(2, 3, 16, 16, requires_grad=True)
    actfuse.attention(qkv, 3, bias=bias)
    assert searching.graphs == 4 and gpu.launches[-1].kernel == "attention_forward_kernel"


def test_a_gpu_before_ampere_runs_eager_and_says_why(gpu):
    devices._backend.cache_clear()
    gpu.arch, call = 75, call_for(LAYER, (3, 5), "cpu")
    with pytest.warns(UserWarning, match="eager PyTorch.*sm_80.*this GPU is sm_75"):
        y = actfuse.norm_mlp(**call)
    assert torch.equal(y, actfuse.reference.norm_mlp(**call)) and not gpu.launches


@pytest.mark.parametrize(("missing", "message"), [("gcc", "C compiler"), ("headers", "Python.h")])
def test_a_missing_c_toolchain_is_named(gpu, monkeypatch, tmp_path, missing, message):
    devices._backend.cache_clear()
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    if missing == "gcc":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(devices.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(OSError, match=f"^Triton needs (a )?{message}[^\n]*$"):
        actfuse.bias_act(torch.ones(4), None, "gelu")
