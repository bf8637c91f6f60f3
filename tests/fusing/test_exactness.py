"""Whatever a model does, it does the same after `fuse`."""

import copy
import random
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from timm import layers
from torch import nn

import actfuse


def features():
    return torch.randn(2, 5, 16) * 3


def sandwich(*middle, first=None, last=None):
    return nn.Sequential(first or nn.Linear(16, 24), *middle, last or nn.Linear(24, 8))


def written(forward):
    """A module with two layers and the given `forward`."""

    class Written(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)
            self.beta, self.kept, self.calls = nn.Parameter(torch.tensor(0.8)), [], 0

    Written.forward = forward
    return Written()


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a = base, nn.Linear(base.in_features, 2)
        self.b = nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Special(nn.Parameter):
    """Stands for a quantised or sharded weight."""


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g


class ReversedRelu(nn.Module):
    def forward(self, x):
        return Reverse.apply(x).relu()


@pytest.mark.parametrize(
    "act",
    [
        *(nn.ReLU(inplace=True), nn.GELU("tanh"), nn.LeakyReLU(0.2), nn.ELU(0.5), nn.CELU(2.0)),
        *(nn.Softplus(2.0, 3.0), nn.Hardtanh(-2, 0.5), nn.ReLU6(), nn.Hardswish(), nn.Mish()),
        *(nn.Hardsigmoid(), nn.LogSigmoid(), nn.Softsign(), nn.Tanhshrink(), nn.PReLU(), nn.SELU()),
        *(layers.activations.HardMish(), layers.activations.Sigmoid(inplace=True)),
        *(layers.create_act_layer("hard_mish"), nn.Softshrink(), nn.Threshold(0.5, -1.0)),
        nn.Sequential(nn.ReLU(), nn.Tanh()),
    ],
    ids=lambda act: type(act).__name__,
)
def test_activations_keep_their_constants(act, fuse_checked):
    assert fuse_checked(sandwich(copy.deepcopy(act)), features())[1] == ["mlp"]


@pytest.mark.parametrize("act", ["identity", "swish_beta", "0.5x", "x + a sin(x); a = 0.3"])
def test_activation_layers(act, fuse_checked):
    layer = actfuse.ActivationLayer(act)
    report, ran = fuse_checked(sandwich(layer), features()[0, 0])
    assert (report.fused[0].act, ran) == (layer.name, ["mlp"])


def learnable_swish(self, x):
    h = self.up(x)
    return x + self.down(h * torch.sigmoid(self.beta * h))


def kinked(self, x):
    h = self.up(x)
    return self.down(h.clamp(min=0) + torch.maximum(h, 0.5 * h))


def updates_its_input(self, x):
    x += self.down(F.silu(self.up(x.clone())))
    return x[:, 1:] * 2


def thresholded(self, x):
    h = self.up(x)
    return self.down(torch.where(h > self.beta, h, 0.0))


def test_a_threshold_that_gets_no_gradient_is_fused(fuse_checked):
    model = written(thresholded)
    model.beta.requires_grad_(False)
    assert fuse_checked(model, features())[1] == ["mlp"]


def positive_slope(self, x):
    slope = F.softplus(self.beta)
    h = self.up(x)
    return self.down(h * torch.sigmoid(slope * h))


def slope_with_another_use(self, x):
    h, slope = self.up(x), self.beta.exp()
    return self.down(torch.tanh(slope * h)) / slope


def one_element(self, x):
    h = self.up(x)
    return self.down(torch.tanh(self.down.bias[3] * h))


@pytest.mark.parametrize("forward", [positive_slope, slope_with_another_use, one_element])
def test_an_activation_may_compute_on_its_parameter(forward, fuse_checked):
    assert fuse_checked(written(forward), features())[1] == ["mlp"]


@pytest.mark.parametrize("forward", [learnable_swish, kinked, updates_its_input])
def test_written_out_code_is_fused_with_its_kinks(forward, fuse_checked):
    model = written(forward)
    with torch.no_grad():
        model.up.weight[:3] = model.up.bias[:3] = 0
    assert fuse_checked(model, features())[1] == ["mlp"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Mlp(16, 24, drop=0.3),
        lambda: layers.GluMlp(16, 48, drop=0.3),
        lambda: layers.SwiGLU(16, 24, drop=0.3),
        lambda: sandwich(nn.GELU(), nn.Dropout(0.3, inplace=True)),
        lambda: written(lambda m, x: m.down(F.dropout(m.up(x).tanh(), 0.3, m.training))),
    ],
)
def test_dropout_draws_the_same_masks(make, fuse_checked):
    model = make()
    report, ran = fuse_checked(model, features())
    assert ran == ["linear_act"] and "dropout" in report.fused[0].reason
    assert fuse_checked(make().eval(), features())[1] == ["mlp"]


def hooked(module):
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    return module


def special(layer):
    layer.weight = layer.weight.detach().as_subclass(Special).requires_grad_()
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: layers.Mlp(16, 24, norm_layer=nn.LayerNorm), "norm (LayerNorm) acts between"),
        (lambda: sandwich(nn.GELU(), last=Lora(nn.Linear(24, 8))), "2 (Lora) runs separately"),
        (lambda: sandwich(nn.GELU(), last=Doubled(24, 8)), "2 (Doubled) runs separately"),
        (lambda: sandwich(nn.GELU(), last=hooked(nn.Linear(24, 8))), "2 has hooks"),
        (lambda: sandwich(nn.GELU(), hooked(nn.Dropout(0))), "2 (Dropout) acts between"),
    ],
)
def test_the_safe_part_is_fused(make, reason, fuse_checked):
    report, ran = fuse_checked(make(), features())
    assert ran == ["linear_act"]
    assert [entry.op for entry in report.fused] == ["linear_act"]
    assert reason in report.fused[0].reason


def keeps_hidden(self, x):
    self.kept.append(h := F.gelu(self.up(x)))
    return self.down(h)


def counts(self, x):
    self.calls += 1
    return self.down(F.gelu(self.up(x))) * self.calls


def drops_layers(self, x):
    return self.down(F.gelu(self.up(x))) if random.random() < 2 else x


def branches(self, x):
    return self.down(F.gelu(self.up(x))) if x.shape[0] > 1 else x


def checks_type(self, x):
    return self.down(F.gelu(self.up(x))) * (2 if isinstance(x, torch.Tensor) else 1)


def in_full_precision(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return self.down(F.gelu(self.up(x)))


def checks_gradients(self, x):
    return self.down(F.gelu(self.up(x))) * (2 if torch.is_grad_enabled() else 1)


def reverse(x):
    return Reverse.apply(x)


def patched(module):
    module.forward = lambda x: x
    return nn.Sequential(module, nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sandwich(nn.GELU(), first=Lora(nn.Linear(16, 24))), "0 (Lora) is not a plain"),
        (lambda: sandwich(nn.GELU(), first=Doubled(16, 24)), "0 (Doubled) is not a plain"),
        (lambda: sandwich(nn.GELU(), first=special(nn.Linear(16, 24))), "quantised or sharded"),
        (
            lambda: sandwich(
                nn.GELU(), first=nn.utils.parametrizations.weight_norm(nn.Linear(16, 24))
            ),
            "(ParametrizedLinear) is not a plain",
        ),
        (lambda: sandwich(nn.GELU(), first=hooked(nn.Linear(16, 24))), "0 has hooks"),
        (lambda: sandwich(hooked(nn.GELU())), "1 has hooks"),
        (lambda: sandwich(nn.LayerNorm(24), nn.GELU()), "1 (LayerNorm) after 0"),
        (lambda: sandwich(nn.Softmax(-1)), "1 (Softmax) after 0"),
        (lambda: sandwich(nn.RReLU()), "1 (RReLU) after 0"),
        (lambda: sandwich(nn.PReLU(5)), "1 (PReLU) after 0"),
        (lambda: sandwich(ReversedRelu()), "1 (ReversedRelu) after 0"),
        (lambda: written(keeps_hidden), "stores values"),
        (lambda: written(counts), "stores values"),
        (lambda: written(drops_layers), "random numbers"),
        (lambda: written(branches), "cannot be traced"),
        (lambda: written(checks_type), "does not do what its trace says"),
        (lambda: written(lambda m, x: m.down(m.up(reverse(x)).relu())), "autograd function"),
        (lambda: written(lambda m, x: OrderedDict(y=m.down(m.up(x).relu()))), "does not do what"),
        (lambda: written(in_full_precision), "`with`"),
        (lambda: written(checks_gradients), "whether gradients"),
        (lambda: written(lambda m, x, k=1: m.down(F.gelu(m.up(x))) * k), "optional arguments"),
        (lambda: patched(layers.Mlp(16, 24)), "replaced on the instance"),
    ],
)
def test_the_rest_is_left_with_a_reason(make, reason, fuse_checked):
    report, ran = fuse_checked(make(), features())
    assert (ran, report.fused) == ([], [])
    assert len(report.left) == 1 and reason in report.left[0].reason


def test_a_pre_activation_with_another_use_is_not_fused_away(fuse_checked):
    def forward(self, x):
        h = self.up(x)
        return self.down(F.gelu(h)) + h.mean()

    assert fuse_checked(written(forward), features())[1] == []


def test_a_long_sequential_keeps_its_statistics_and_its_slices(fuse_checked, device):
    model = nn.Sequential(
        *(nn.Flatten(), nn.BatchNorm1d(80), nn.Linear(80, 16), nn.ReLU()),
        *sandwich(nn.SiLU()),
        nn.Sigmoid(),
    )
    report, ran = fuse_checked(model, features())
    assert ran == ["linear_act", "mlp"] and [entry.name for entry in report.fused] == ["2", "4"]
    assert type(model[1:]) is nn.Sequential
    assert model[:3](features().to(device)).shape == (2, 16)


@pytest.mark.parametrize(
    ("change", "again"),
    [
        (lambda m: setattr(m[1], "negative_slope", 0.5), ["mlp"]),
        (lambda m: m.__setitem__(1, nn.Tanh()), ["mlp"]),
        (lambda m: m.append(nn.Softmax(-1)), ["mlp"]),
        (lambda m: m.__setitem__(0, Lora(m[0])), []),
        (lambda m: special(m[0]), []),
    ],
)
def test_a_change_after_fusing_takes_effect(change, again, agree, device):
    model = sandwich(nn.LeakyReLU()).to(device)
    plain, x = copy.deepcopy(model), features().to(device)
    actfuse.fuse(model)
    for each in (model, plain):
        torch.manual_seed(2)
        change(each)
        each.to(device)
    with pytest.warns(UserWarning, match="runs unfused.*fuse again"):
        assert agree(model, plain, x) == []
    actfuse.fuse(model)
    assert agree(model, plain, x) == again


def test_hooks_added_after_fusing_fire_until_removed(agree, device):
    model = hooked(layers.Mlp(16, 24)).to(device)
    plain, x, seen = copy.deepcopy(model), features().to(device), []
    actfuse.fuse(model)
    with model.act.register_forward_hook(lambda *_: seen.append("act")):
        assert agree(model, plain, x) == []
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert agree(model, plain, x) == []
    assert agree(model, plain, x) == ["mlp"] and seen == ["act"]


@pytest.mark.parametrize("drop", [0.0, 0.3])
def test_residual_equals_the_block_that_it_stands_for(drop, agree, device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = nn.LayerNorm(16), layers.Mlp(16, 24, drop=(0.0, drop))
            self.scale = nn.Parameter(torch.randn(16))

        def forward(self, x, keep):
            if isinstance(self.mlp, actfuse.FusedMlp):
                return self.mlp.residual(x, self.norm, self.scale, keep)
            return x + keep[:, None, None] * self.scale * self.mlp(self.norm(x))

    model = Block().to(device)
    plain = copy.deepcopy(model)
    actfuse.fuse(model)
    assert isinstance(model.mlp, actfuse.FusedMlp) and isinstance(model.mlp, layers.Mlp)
    keep = torch.tensor([0.0, 1.25], device=device)
    assert agree(model, plain, features().to(device), keep) == ["mlp" if drop else "norm_mlp"]


def test_fusing_needs_no_values_and_no_gradients():
    with torch.device("meta"):
        assert actfuse.fuse(layers.Mlp(16, 24)).fused
    with torch.inference_mode():
        assert actfuse.fuse(layers.Mlp(16, 24).bfloat16()).fused
    lazy = nn.Sequential(nn.LazyConv1d(4, 1), *sandwich(nn.GELU(), first=nn.LazyLinear(24)))
    assert "(LazyLinear) is not a plain" in actfuse.fuse(lazy).left[0].reason
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, found dict"):
        actfuse.fuse({})
