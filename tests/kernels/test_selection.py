"""Choosing a plan. Without a GPU, the search runs on the interpreter against a scripted clock."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources

import actfuse
from actfuse.dispatch import devices, search, selection, tables
from actfuse.dispatch.candidates import interpreter_candidates
from actfuse.dispatch.examples import example_spec
from actfuse.dispatch.plans import Plan
from actfuse.kernels import whole_backward, whole_forward
from actfuse.kernels.launch import INTERPRETED, record_launches
from cases import check, make, results


def too_large(*args, **options):
    raise OutOfResources(1, 0, "shared memory")


@pytest.fixture
def cold(monkeypatch, tmp_path):
    monkeypatch.setenv("ACTFUSE_CACHE", str(tmp_path))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(selection, "_chosen", {})


@pytest.fixture
def gpu(cold, monkeypatch):
    """The CPU in a GPU's place. `cost` gives each path's time; `timed` lists the timings."""
    if not INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    state = SimpleNamespace(cost={"whole": 1, "epilogue": 2}, timed=[], capturing=False)

    def time(work):
        state.timed.append(work.args[-1])
        return state.cost.get(work.args[-1].path, 3)

    def one_per_path(spec, arch):
        return interpreter_candidates(spec, 64)

    monkeypatch.setattr(selection, "INTERPRETED", False)
    monkeypatch.setattr(selection, "candidates", one_per_path)
    monkeypatch.setattr(devices, "architecture", lambda _: 90)
    monkeypatch.setattr(devices, "device_name", lambda _: "test")
    replaced = {"_time": time, "FEW_ROWS": 8, "MANY_ROWS": 16}
    replaced["is_capturing"] = lambda _: state.capturing
    replaced["_alone_on"] = lambda _: contextlib.nullcontext()
    for name, value in replaced.items():
        monkeypatch.setattr(search, name, value)
    return state


def paths_chosen():
    (found,) = actfuse.chosen_plans().values()
    return [step.path for step in Plan.parse(found["many rows"])[:2]]


def call_mlp(rows=21, **options):
    return make("mlp", "cpu", torch.float16, lead=(rows,), **options)


def test_searches_once_and_remembers_on_disk(gpu):
    gpu.cost = {"whole": 2, "epilogue": 1}
    call, generator = call_mlp(), torch.get_rng_state()
    first = results(actfuse.mlp, call)
    assert torch.equal(torch.get_rng_state(), generator)
    assert paths_chosen() == ["epilogue", "epilogue"] and gpu.timed
    gpu.timed.clear()
    gpu.cost = {"whole": 0}
    for rows in (1, 50):
        assert "epilogue_forward_kernel" in check("mlp", call_mlp(rows * 5))
    selection._chosen.clear()  # as in a new process
    torch.testing.assert_close(results(actfuse.mlp, call), first, rtol=0, atol=0)
    assert not gpu.timed


def test_a_search_can_start_inside_torch_compile(gpu):
    torch._dynamo.reset()
    call = make("linear_act", "cpu")
    compiled = torch.compile(actfuse.linear_act, backend="aot_eager", fullgraph=True)
    with record_launches() as launches:
        results(compiled, call, torch.bfloat16)
    assert gpu.timed and paths_chosen() == ["epilogue", "simple"]
    assert launches[-1].name == "sum_rows_kernel"


def test_a_candidate_that_is_wrong_or_too_large_is_dropped(gpu, monkeypatch):
    real = whole_forward.forward
    monkeypatch.setattr(whole_forward, "forward", lambda *args: real(*args) * 2)

    monkeypatch.setattr(search, "_compile_in_parallel", lambda *_: None)
    monkeypatch.setattr(whole_backward, "backward", too_large)
    with pytest.warns(UserWarning, match="will not use whole.*differ"):
        check("mlp", call_mlp())
    assert paths_chosen() == ["epilogue", "epilogue"]


@pytest.mark.parametrize("fault", [torch.nan, 3.0])
def test_one_bad_row_is_a_disagreement(fault):
    expected = torch.randn(4096, 64)
    expected[5] = torch.inf
    found = expected.bfloat16()
    assert search._agrees(found, expected)
    found[77] = fault
    assert not search._agrees(found, expected)


def test_a_search_that_runs_out_of_memory_is_not_stored(gpu, monkeypatch):
    def full(work):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(search, "_time", full)
    with pytest.warns(UserWarning, match="simple path.*no room"):
        check("mlp", call_mlp())
    assert paths_chosen() == ["simple", "simple"]
    assert not tables.table_path(torch.device("cpu")).exists()


def test_a_transposed_weight_goes_to_cublas_without_a_search(gpu):
    call = call_mlp()
    check("mlp", call | {"w2": call["w2"].detach().T.contiguous().T.requires_grad_()})
    assert paths_chosen() == ["simple", "simple"] and not gpu.timed


@pytest.mark.parametrize(
    "step",
    ["whole:0x64x96w4s2", "whole:100x64x96w4s2", "whole:64x64w4s2r8", "epilogue:64x64x24w4s2"],
)
def test_impossible_tiles_are_refused(step):
    with pytest.raises(ValueError, match="powers of two"):
        Plan.parse(f"{step} simple")


def test_a_capture_takes_the_simple_path_and_keeps_it(gpu):
    gpu.capturing = True
    check("mlp", call_mlp())
    gpu.capturing = False
    check("mlp", call_mlp())
    assert paths_chosen() == ["simple", "simple"] and not gpu.timed
    assert not tables.table_path(torch.device("cpu")).exists()


def test_fp32_goes_to_cublas_without_a_search(gpu):
    check("mlp", make("mlp", "cpu"))
    assert paths_chosen() == ["simple", "simple"] and not gpu.timed


LAYER = example_spec("mlp", "gelu", 24, 40, torch.float16)
STORED = ["simple simple", "epilogue:64x64x32w4s1 simple"]


def test_a_shipped_table_spares_the_search(gpu):
    tables.SHIPPED.mkdir()
    table = {"version": tables.VERSION, "plans": {"24x40x24 float16>float16 gelu": STORED}}
    (tables.SHIPPED / "test.json").write_text(json.dumps(table))
    assert "epilogue_forward_kernel" in check("mlp", call_mlp(21))
    assert "bias_act_forward_kernel" in check("mlp", call_mlp(8))
    assert not gpu.timed


@pytest.mark.parametrize(
    "content",
    [
        '{"version": 1, "pla',
        "[]",
        json.dumps({"version": 2, "plans": {"24x40x24 float16>float16 gelu": STORED}}),
        json.dumps({"version": 1, "plans": {"24x40x24 float16>float16 gelu": ["fast", "faster"]}}),
    ],
)
def test_an_unreadable_table_holds_no_plan(gpu, content):
    path = tables.table_path(torch.device("cpu"))
    path.parent.mkdir(parents=True)
    path.write_text(content)
    assert tables.stored_plans(LAYER, torch.device("cpu")) is None


def test_a_cache_that_cannot_be_written_costs_only_time(gpu, tmp_path):
    (tmp_path / "plans").touch()
    with pytest.warns(UserWarning, match="search again"):
        check("linear_act", make("linear_act", "cpu", torch.float16))


@pytest.mark.parametrize("too_large_in", [whole_forward, whole_backward])
def test_a_plan_that_does_not_fit_is_abandoned_by_name(gpu, too_large_in, monkeypatch):
    check("mlp", call_mlp())
    assert paths_chosen() == ["whole", "whole"]
    monkeypatch.setattr(too_large_in, "launch", too_large)
    with pytest.warns(UserWarning, match="simple path for 24x40x24.*shared memory"):
        names = check("mlp", call_mlp())
    assert any(name.startswith("bias_act") for name in names)
    forward_failed = too_large_in is whole_forward
    assert paths_chosen() == (["simple", "whole"] if forward_failed else ["whole", "simple"])


@pytest.mark.filterwarnings("ignore:actfuse takes the simple path")
@pytest.mark.parametrize("too_large_in", [whole_forward, whole_backward])
def test_the_simple_path_can_take_over_the_normalised_input(gpu, too_large_in, monkeypatch):
    call = make("norm_mlp", "cpu", lead=(5, 13))
    check("norm_mlp", call, autocast=torch.bfloat16)
    monkeypatch.setattr(too_large_in, "launch", too_large)
    assert "norm_forward_kernel" in check("norm_mlp", call, autocast=torch.bfloat16)


@pytest.mark.parametrize("too_large_in", [whole_forward, whole_backward])
def test_a_forced_plan_that_does_not_fit_raises(device, too_large_in, monkeypatch):
    monkeypatch.setattr(too_large_in, "launch", too_large)
    with pytest.raises(OutOfResources):
        with actfuse.force_path("whole"):
            y = actfuse.norm_mlp(**make("norm_mlp", device))
        y.sum().backward()


def test_a_stored_plan_that_is_no_longer_a_candidate_is_searched_again(gpu):
    tables.SHIPPED.mkdir()
    old = Plan.parse("epilogue:16x16x16w1s1 simple")
    tables.write_table(tables.SHIPPED / "test.json", {tables.layer_key(LAYER): (old, old)})
    check("mlp", call_mlp())
    assert gpu.timed and paths_chosen() == ["whole", "whole"]


@pytest.mark.parametrize(
    "source", ["activations/builtin.py", "dispatch/passes.py", "kernels/tiles.py"]
)
def test_stored_plans_do_not_outlive_a_change_in_the_code(source, tmp_path):
    package = shutil.copytree(Path(actfuse.__file__).parent, tmp_path / "actfuse")
    before = tables.source_digest(package)
    assert before in tables._build_name()
    with (package / source).open("a") as file:
        file.write("\n")
    assert tables.source_digest(package) != before


def test_a_forced_plan_gives_way_where_it_does_not_apply(device):
    with actfuse.force_path("whole:16x16w4s1 whole:16x16w4s1:16x16w4s1"):
        names = check("mlp", make("mlp", device, width=200))
    assert {"epilogue_forward_kernel", "epilogue_backward_kernel"} <= set(names)


def test_plans_as_version_0_1_0_wrote_them(device):
    plan = "whole:16x16x32w4s1 recompute:16x16x0w4s1:16x16x0w4s1"
    assert "weight_grads_kernel" in check("mlp", make("mlp", device), plan)


@pytest.mark.parametrize(("kernel_time", "path"), [(1, "whole"), (4, "simple")])
def test_the_search_chooses_between_the_attention_kernel_and_sdpa(gpu, kernel_time, path):
    gpu.cost = {"whole": kernel_time}
    qkv, bias = torch.randn(4, 5, 96).half(), torch.randn(2, 2, 5, 5, requires_grad=True)
    actfuse.attention(qkv, 2, bias=bias)
    assert paths_chosen() == [path, path] and {step.path for step in gpu.timed} == {
        "whole",
        "simple",
    }
    with record_launches() as launches:
        actfuse.attention(qkv, 2, bias=bias)
    assert bool(launches) == (path == "whole")


@pytest.mark.parametrize("path", ["fast", "whole:1x2 simple", "simple epilogue"])
def test_an_unknown_path_is_refused(path):
    with pytest.raises(ValueError, match="whole, epilogue, simple"), actfuse.force_path(path):
        pass


@pytest.mark.cuda
@pytest.mark.parametrize("op", ["linear_act", "mlp", "norm_mlp"])
@pytest.mark.filterwarnings("error:actfuse will")
def test_real_search_then_no_compilation_for_new_rows(cold, op, monkeypatch):
    call = make(op, "cuda", torch.bfloat16, lead=(64, 65), width=192, hidden=384)
    first = results(getattr(actfuse, op), call)
    assert tables.table_path(call["x"].device).exists()
    torch.testing.assert_close(results(getattr(actfuse, op), call), first, rtol=0, atol=0)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    monkeypatch.setattr(search, "fastest_plans", None)
    for lead in ((3, 65), (32, 16), (129, 17)):
        check(op, make(op, "cuda", torch.bfloat16, lead=lead, width=192, hidden=384))
    assert not compiled
