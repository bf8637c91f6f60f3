"""What each path keeps for backward, and how many kernels it launches."""

import itertools
import pickle

import pytest
import torch

import actfuse
from actfuse import reference
from actfuse.dispatch.plans import PATHS
from actfuse.kernels.launch import dry_run, record_launches
from cases import OPS, leaves, make, results

ROWS = 64
WEIGHTS = ("weight", "w1", "w2")
VIT = {"lead": (ROWS,), "width": 192, "hidden": 384}


def bytes_kept_per_token(function, call):
    """Of all saved storage but the parameters themselves."""
    own = {
        v.untyped_storage().data_ptr() for k, v in call.items() if torch.is_tensor(v) and k != "x"
    }
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = function(**call)
    assert y.requires_grad
    return sum(size for address, size in saved.items() if address not in own) / ROWS


@pytest.mark.parametrize("op", ["mlp", "norm_mlp"])
@pytest.mark.parametrize(("path", "kept"), [("whole", 384), ("epilogue", 1152), ("simple", 1152)])
def test_bytes_kept(device, op, path, kept):
    call = make(op, device, torch.bfloat16, **VIT)
    with actfuse.force_path(path):
        assert bytes_kept_per_token(getattr(actfuse, op), call) == kept


def test_eager_keeps_five_times_the_input():
    assert bytes_kept_per_token(reference.mlp, make("mlp", "cpu", torch.bfloat16, **VIT)) == 1920


def test_a_frozen_mlp_keeps_only_the_pre_activation(device):
    call = make("mlp", device, torch.bfloat16, lead=(ROWS,), width=400, hidden=1600)
    for name, tensor in leaves(call).items():
        tensor.requires_grad_(name == "x")
    assert bytes_kept_per_token(actfuse.mlp, call) == 2 * 1600


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("op", OPS)
def test_never_more_than_eager_whichever_tensors_are_frozen(device, op, path, autocast):
    """ReLU keeps the least of any real activation in eager mode, and `identity` keeps nothing."""
    shapes = [{"width": 16, "hidden": 64}, {"width": 48, "hidden": 16}]
    for act, shape in itertools.product(["relu", "identity"], shapes):
        call = make(op, device, lead=(ROWS,), act=act, **shape)
        # Eager also keeps its 16-bit copies of the weights, which must not hide our excess.
        call |= {k: v.detach().bfloat16() for k, v in call.items() if autocast and k in WEIGHTS}
        call.pop("keep", None)
        names = [name for name, value in call.items() if torch.is_tensor(value)]
        subsets = [names, *itertools.combinations(names, 1), *itertools.combinations(names, 2)]
        for trained in subsets:
            for name in names:
                call[name].requires_grad_(name in trained)
            with (
                actfuse.force_path(path),
                torch.autocast(device.type, torch.bfloat16, enabled=autocast),
            ):
                eager, kept = bytes_kept_per_token(getattr(reference, op), call), []
                dry_run(lambda: kept.append(bytes_kept_per_token(getattr(actfuse, op), call)))  # noqa: B023
            assert kept[0] <= eager, (act, shape, trained)


def test_autocast_keeps_the_normalised_input_and_one_copy_of_each_weight(device):
    call = make("norm_mlp", device, **VIT)
    copies = 2 * (call["w1"].numel() + call["w2"].numel()) / ROWS  # which eager keeps too
    with actfuse.force_path("whole"), torch.autocast(device.type, torch.bfloat16):
        assert bytes_kept_per_token(actfuse.norm_mlp, call) - copies == 384 + 4


WHOLE = ["whole_forward_kernel", "whole_backward_kernel", "weight_grads_kernel", "sum_rows_kernel"]


@pytest.mark.parametrize("op", ["mlp", "norm_mlp"])
def test_launches_on_the_whole_path(device, op):
    """LayerScale and a scalar parameter add none, and fp32 weights add one."""
    call = make(op, device, act="prelu", per_unit=False)
    for autocast, casts in ((None, []), (torch.bfloat16, ["sum_rows_kernel"])):
        with actfuse.force_path("whole"), record_launches() as launches:
            results(getattr(actfuse, op), call, autocast)
        assert [launch.name for launch in launches] == casts + WHOLE


@pytest.mark.parametrize("compiled", [False, True])
def test_weights_cast_once_for_many_calls(device, compiled):
    torch._dynamo.reset()
    layers = [actfuse.FusedMlp(24, 40, device=device) for _ in range(3)]
    x = torch.randn(5, 24, device=device, dtype=torch.bfloat16, requires_grad=True)

    def run(layer, x):
        return layer(x)

    if compiled:
        run = torch.compile(run, backend="aot_eager", fullgraph=True)
    weights = [layer.weight for mlp in layers for layer in (mlp.fc1, mlp.fc2)]

    def step():
        with actfuse.force_path("whole"), torch.autocast(device.type, torch.bfloat16):
            y = run(layers[2], run(layers[1], run(layers[0], x)))
        return y, torch.autograd.grad(y.sum(), weights)

    for _ in range(2):  # the second step must see the new weights, and compile nothing
        with (
            torch._dynamo.config.patch(error_on_recompile=True),
            actfuse.cast_weights_once(weights, torch.bfloat16),
            record_launches() as launches,
        ):
            found = step()
            copies = {vars(weight)["_actfuse_copy"].tensor.data_ptr() for weight in weights}
        assert len(launches) == 3 * len(WHOLE)
        assert {launch.arguments["w1_ptr"].data_ptr() for launch in launches[:3]} <= copies
        with torch.compiler.set_stance("force_eager"):
            torch.testing.assert_close(found, step(), rtol=0, atol=0)
        weights[0].detach().mul_(2)


def test_a_weights_copy_never_goes_stale_unnoticed(device):
    mlp, x = actfuse.FusedMlp(24, 40, device=device), torch.randn(5, 24, device=device)
    with actfuse.cast_weights_once([mlp.fc2.weight], torch.bfloat16):
        loaded = pickle.loads(pickle.dumps(mlp))
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        loaded.fc2.weight.zero_()
        assert torch.equal(loaded(x)[0], loaded.fc2.bias.bfloat16())
    block = actfuse.cast_weights_once([mlp.fc2.weight], torch.bfloat16)
    with pytest.raises(RuntimeError, match="a weight changed inside"), block:
        mlp.fc2.weight.detach().zero_()


@pytest.mark.parametrize("path", ["whole", "epilogue"])
@pytest.mark.parametrize("packed", [True, False])
def test_gated_weights_are_read_where_they_are(device, path, packed):
    call = make("mlp", device, gated=True)
    halves = call["w1"].chunk(2) if packed else tuple(h.clone() for h in call["w1"].chunk(2))
    with actfuse.force_path(path), record_launches() as launches:
        actfuse.mlp(**call if packed else call | {"w1": halves})
    read = {arg.data_ptr() for arg in launches[0].arguments.values() if torch.is_tensor(arg)}
    assert {half.data_ptr() for half in halves} <= read
