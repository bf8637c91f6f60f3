"""Fused models, with built-in and formula activations, under the rest of PyTorch."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from timm import layers
from torch import nn
from torch.utils.checkpoint import checkpoint

import actfuse
from actfuse.fusing import find_mlps, record_preactivations
from actfuse.kernels.launch import record_launches

FORMULA = "x * erf(softplus(a * x))"


@pytest.fixture
def pair(device):
    """A fused model, its unfused copy and an input."""
    model = nn.Sequential(
        layers.Mlp(16, 24, act_layer=lambda: actfuse.ActivationLayer(FORMULA)),
        layers.GluMlp(16, 48, act_layer=nn.SiLU),
        nn.Sequential(
            nn.Linear(16, 24), nn.LeakyReLU(0.2, True), nn.LayerNorm(24), nn.Linear(24, 4)
        ),
    ).to(device)
    plain = copy.deepcopy(model)
    assert len(actfuse.fuse(model).fused) == 3
    return model, plain, torch.randn(6, 5, 16, device=device)


def results(model, x, call=None):
    y = (model if call is None else call)(x)
    return y, torch.autograd.grad(y.float().square().sum(), list(model.parameters()))


def assert_same(call, model, plain, x):
    with record_launches() as launches:
        found = results(model, x, call)
    assert len(launches) >= 6
    torch.testing.assert_close(found, results(plain, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate, pair):
    model, plain, x = pair
    twin = duplicate(model)
    for p in model.parameters():
        nn.init.zeros_(p)
    assert_same(twin, twin, plain, x)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.cuda)])
def test_compile_takes_the_whole_graph_at_any_batch_size(backend, pair):
    model, plain, x = pair
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    torch._dynamo.mark_dynamic(x, 0)
    assert_same(compiled, model, plain, x)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, model, plain, x[:4].clone())


def test_the_unfused_formula_compiles_too(pair):
    _, plain, x = pair
    compiled = torch.compile(plain[0], fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(plain[0], x, compiled), results(plain[0], x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_fused_ops(strict, pair):
    model, plain, x = pair
    exported = torch.export.export(model, (x,), strict=strict)
    assert str(exported.graph).count("actfuse.forward") == 3
    torch.testing.assert_close(exported.module()(x), plain(x), rtol=1e-4, atol=1e-5)


def test_autocast_is_as_accurate_as_eager(pair, device):
    model, plain, x = pair

    def flat(model, enabled):
        y, gradients = results(
            model, x, torch.autocast(device.type, torch.bfloat16, enabled)(model)
        )
        assert y.dtype == (torch.bfloat16 if enabled else torch.float32)
        assert all(g.dtype == torch.float32 for g in gradients)
        return torch.cat([t.flatten().float() for t in (y, *gradients)])

    with record_launches() as launches:
        fused = flat(model, True)
    truth = flat(plain, False)
    assert launches and (fused - truth).norm() <= 1.5 * (flat(plain, True) - truth).norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, pair):
    model, plain, x = pair
    with record_launches() as launches:
        checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    found = tuple(p.grad for p in model.parameters())
    assert launches
    torch.testing.assert_close(found, results(plain, x)[1], rtol=1e-4, atol=1e-4)


def test_functional_call_uses_the_given_parameters(pair):
    model, plain, x = pair
    given = {name: p * 2 for name, p in model.named_parameters()}
    found, expected = (torch.func.functional_call(each, given, x) for each in (model, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


RANK = """
import datetime, sys, torch, torch.distributed as dist

def step(rank, folder):
    model, x = torch.load(f"{folder}/job.pt", weights_only=False)
    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, 2, rank)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # DDP reports a parameter without a gradient in the next step
            wrapped.zero_grad()
            (wrapped(x.chunk(2)[rank]).square().sum() * 2).backward()
    finally:
        dist.destroy_process_group()
    return tuple(p.grad for p in model.parameters())

if __name__ == "__main__":
    step(1, sys.argv[1])
"""


def test_two_ranks_average_their_gradients(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    actfuse.define_activation("only_on_rank_0", FORMULA)
    act = actfuse.ActivationLayer("only_on_rank_0")
    model = nn.Sequential(nn.Linear(16, 24), act, nn.Linear(24, 4)).to(device)
    x = torch.randn(6, 16, device=device)
    _, expected = results(model, x)
    actfuse.fuse(model)
    torch.save((model, x), tmp_path / "job.pt")
    here = {"__name__": "rank_0"}
    exec(RANK, here)
    with subprocess.Popen([sys.executable, "-c", RANK, tmp_path]) as other:
        with record_launches() as launches:
            found = here["step"](0, tmp_path)
        assert other.wait() == 0 and launches
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_probe_sees_the_same_in_fused_and_unfused_models(pair):
    model, plain, x = pair
    for each in (plain, model):
        mlps = find_mlps(each)
        assert [m.name for m in mlps] == ["0", "1", "2"]
        assert [m.act for m in mlps[:2]] == [FORMULA + "; a = 1", "silu"]
        assert mlps[0].param is each[0].act.weight
        assert [len(m.parameters()) for m in mlps] == [5, 4, 4]
        with record_preactivations(each) as z:
            each(x)
        expected = plain[0].fc1(x), plain[1].fc1(plain[0](x))[..., 24:], plain[2][0](plain[:2](x))
        torch.testing.assert_close(list(z.values()), [t.flatten(0, 1) for t in expected])
    assert type(plain[0]) is layers.Mlp
    assert_same(model, model, plain, x)


def test_the_probe_sees_into_a_fused_mlp_built_directly(device):
    mlp, norm = actfuse.FusedMlp(16, 24, "prelu").to(device), nn.LayerNorm(16, device=device)
    x, attributes = torch.randn(5, 16, device=device), set(vars(mlp))
    with record_preactivations(mlp) as z:
        mlp(x)
        torch.testing.assert_close(z[""], mlp.fc1.forward(x))
        mlp.residual(x, norm)
        torch.testing.assert_close(z[""], mlp.fc1.forward(norm(x)))
    assert set(vars(mlp)) == attributes and not mlp.fc1._forward_hooks
