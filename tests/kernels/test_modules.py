"""`FusedMlp` computes what its children say, as timm's `Mlp` does."""

import copy
import functools
import io
import pickle

import pytest
import timm.layers
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import actfuse
from actfuse.dispatch import devices
from actfuse.kernels.launch import record_launches

pytestmark = pytest.mark.filterwarnings("ignore:FusedMlp runs unfused")


@pytest.mark.parametrize(("act", "layer"), [("gelu", torch.nn.GELU), ("prelu", torch.nn.PReLU)])
def test_fused_mlp_trades_weights_with_timm(device, act, layer):
    stock = timm.layers.Mlp(24, 40, act_layer=layer).to(device)
    fused, x = actfuse.FusedMlp(24, 40, act).to(device), torch.randn(5, 24, device=device)
    fused.load_state_dict(stock.state_dict())
    stock.load_state_dict(fused.state_dict())
    norm = torch.nn.LayerNorm(24, eps=0.1).to(device)
    for model in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        with record_launches() as launches:
            torch.testing.assert_close(model(x), stock(x))
        assert launches
    torch.testing.assert_close(fused.residual(x, norm), x + stock(norm(x)))


def output_and_gradients(function, module, x):
    y = function(x)
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    grads = torch.autograd.grad(y.square().sum(), list(trained.values()))
    return y, dict(zip(trained, grads, strict=True))


def add_lora(mlp, target):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
    peft.inject_adapter_in_model(config, mlp)


def offload(layer):
    """As accelerate does: the weight is real only inside a `forward` set on the instance."""
    weight, layer.weight = layer.weight.detach(), nn.Parameter(layer.weight * 0, False)
    layer.forward = lambda x: nn.functional.linear(x, weight, layer.bias)


def double(module, inputs, output):
    return 2 * output


CHANGES = {
    "LoRA on fc1": lambda mlp: add_lora(mlp, "fc1"),
    "LoRA on fc2": lambda mlp: add_lora(mlp, "fc2"),
    "hook on fc1": lambda mlp: mlp.fc1.register_forward_hook(double),
    "hook on act": lambda mlp: mlp.act.register_forward_hook(double),
    "hook on fc2": lambda mlp: mlp.fc2.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "hook on the MLP": lambda mlp: mlp.register_forward_hook(double),
    "backward hook": lambda mlp: mlp.fc2.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "parametrisation": lambda mlp: parametrizations.spectral_norm(mlp.fc1),
    "pruning": lambda mlp: prune.l1_unstructured(mlp.fc2, "weight", 0.5),
    "offloading": lambda mlp: offload(mlp.fc1),
    "other activation": lambda mlp: setattr(mlp, "act", nn.Tanhshrink()),
    "wrapped fc2": lambda mlp: setattr(mlp, "fc2", nn.Sequential(mlp.fc2, nn.Tanh())),
    "added norm": lambda mlp: setattr(mlp, "norm", nn.LayerNorm(32, elementwise_affine=False)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_child_takes_effect(device, change):
    x, norm = torch.randn(5, 16, device=device), nn.LayerNorm(16, device=device)
    found = []
    for kind in (actfuse.FusedMlp, timm.layers.Mlp):
        torch.manual_seed(0)
        mlp = kind(16, 32).to(device)
        change(mlp)
        half_block = getattr(mlp, "residual", lambda x, norm, mlp=mlp: x + mlp(norm(x)))
        calls = mlp, functools.partial(half_block, norm=norm)
        found.append([output_and_gradients(call, mlp, x) for call in calls])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_running_unfused_is_announced():
    mlp = actfuse.FusedMlp(16, 32, gated=True)
    x, expected = torch.randn(5, 16), copy.deepcopy(mlp)
    mlp.act = nn.GELU()
    with pytest.warns(UserWarning, match="FusedMlp runs unfused: act has been replaced"):
        torch.testing.assert_close(mlp(x), expected(x))


class WeightPlusOne(nn.LayerNorm):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.normalized_shape, self.weight + 1, self.bias)


def hooked_norm(width):
    norm = nn.LayerNorm(width)
    norm.register_forward_hook(double)
    return norm


@pytest.mark.parametrize(
    ("make_norm", "fused"),
    [
        (nn.LayerNorm, True),
        (timm.layers.LayerNorm, True),
        (functools.partial(nn.LayerNorm, elementwise_affine=False), True),
        (nn.RMSNorm, True),
        (functools.partial(nn.RMSNorm, eps=0.1, elementwise_affine=False), True),
        (WeightPlusOne, False),
        (hooked_norm, False),
        (lambda width: nn.LayerNorm((5, width)), False),
        (nn.Identity, False),
    ],
)
def test_residual_with_any_norm(device, make_norm, fused):
    mlp, norm = actfuse.FusedMlp(16, 32, device=device), make_norm(16).to(device)
    x, scale = torch.randn(2, 5, 16, device=device), torch.randn(16, device=device)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    with record_launches() as launches:
        y = mlp.residual(x, norm, scale)
    torch.testing.assert_close(y, x + scale * mlp(norm(x)), rtol=1e-4, atol=1e-5)
    assert any(launch.arguments.get("NORM") for launch in launches) == fused


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rms_norms_default_eps(device, dtype):
    """Rows this small are as much eps as signal."""
    placement = {"device": device, "dtype": dtype}
    mlp, norm = actfuse.FusedMlp(16, 32, **placement), nn.RMSNorm(16, **placement)
    x = torch.randn(5, 16, **placement) * 3e-4
    torch.testing.assert_close(mlp.residual(x, norm), x + mlp(norm(x)), rtol=0.02, atol=0.01)


def test_residual_runs_a_subclasss_own_forward():
    class Negated(actfuse.FusedMlp):
        def forward(self, x):
            return -super().forward(x)

    mlp, norm, x = Negated(16, 32), nn.LayerNorm(16), torch.randn(5, 16)
    torch.testing.assert_close(mlp.residual(x, norm), x + mlp(norm(x)))


def test_materialising_from_the_meta_device():
    mlp = actfuse.FusedMlp(16, 32, "prelu", device="meta", dtype=torch.bfloat16)
    assert {(p.device.type, p.dtype) for p in mlp.parameters()} == {("meta", torch.bfloat16)}
    mlp.to_empty(device="cpu").act.weight.data.fill_(torch.nan)
    for module in mlp.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    assert mlp.act.weight.item() == 0.25


def test_flop_counter_gives_eagers_count(device):
    def flops(mlp):
        with FlopCounterMode(display=False) as counter:
            mlp.to(device)(torch.randn(5, 16, device=device)).sum().backward()
        return counter.get_total_flops()

    assert flops(actfuse.FusedMlp(16, 32)) == flops(timm.layers.Mlp(16, 32)) > 0


@pytest.mark.parametrize(
    "options",
    [{}, {"act_layer": "quick_gelu"}, {"scale_mlp_norm": True}, {"proj_drop_rate": 0.5}],
    ids=str,
)
def test_as_timms_mlp_layer(device, options):
    size = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
    images, outputs = torch.randn(2, 3, 8, 8, device=device), []
    with record_launches() as launches:
        for layer in (timm.layers.Mlp, actfuse.FusedMlp):
            torch.manual_seed(0)
            model = VisionTransformer(**size, **options, mlp_layer=layer).to(device)
            outputs.append((model(images), model.state_dict()))
    assert launches
    torch.testing.assert_close(*outputs)


def test_act_overrides_act_layer_and_either_may_be_code():
    assert actfuse.FusedMlp(4, 8, "mish", act_layer=nn.GELU).act.name == "mish"
    assert actfuse.FusedMlp(4, 8, act_layer=nn.PReLU).act.name == "prelu"
    assert actfuse.FusedMlp(4, 8, act_layer=nn.ReLU6).act.name == "hardtanh(x, 0, 6)"
    with pytest.raises(ValueError, match="Softmax cannot be an activation"):
        actfuse.FusedMlp(4, 8, act_layer=nn.Softmax)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_is_refused_in_one_line():
    converted = timm.layers.Mlp(4, 8)
    actfuse.fuse(converted)
    for module in (actfuse.FusedMlp(4, 8), converted, actfuse.ActivationLayer()):
        with pytest.raises(TypeError, match=r"^torch.jit cannot .*torch.export$"):
            torch.jit.script(nn.Sequential(module))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_jit_trace_is_refused_in_one_line_where_the_kernels_run(device, monkeypatch):
    converted, mlp = timm.layers.Mlp(4, 8).to(device), actfuse.FusedMlp(4, 8, device=device)
    actfuse.fuse(converted)
    x, norm = torch.randn(3, 4, device=device), nn.LayerNorm(4, device=device)
    nn.ModuleList([mlp, norm]).requires_grad_(False)  # or no function may capture them
    for function in (mlp, converted, lambda x: mlp.residual(x, norm)):
        with pytest.raises(TypeError, match=r"^torch.jit cannot .*torch.export$"):
            torch.jit.trace(function, x)
    monkeypatch.setattr(devices, "_backend", lambda device: "eager")
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(converted, x), file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(2 * x), converted(2 * x))
