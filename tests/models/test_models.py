import copy

import pytest
import torch
from timm.models import cait

import actfuse
from actfuse.kernels.launch import record_launches
from actfuse_models import ARCHITECTURES, DinoHead, create_model, load_model, save_model, to_timm

ARCHS = list(ARCHITECTURES)


def tiny(arch, **options):
    torch.manual_seed(0)
    return create_model(arch, preset="tiny", **options)


def with_heavy_drops(model):
    for module in model.modules():
        if hasattr(module, "drop_prob"):
            module.drop_prob = 0.5
    return model


@pytest.mark.parametrize(
    "arch, count, mlps", [("vit", 2_697_610, 9), ("cait", 8_053_450, 26), ("swin", 7_048_612, 12)]
)
def test_full_size_models(arch, count, mlps):
    model = create_model(arch, act="mish", fused=True)
    assert sum(p.numel() for p in model.parameters()) == count
    fused = [m for m in model.modules() if isinstance(m, actfuse.FusedMlp)]
    assert [m.act.name for m in fused] == ["mish"] * mlps
    assert {m.eps for m in model.modules() if isinstance(m, torch.nn.LayerNorm)} == {1e-6}
    if arch != "swin":
        assert 0.015 < model.cls_token.std() < 0.025
    if arch == "cait":
        assert 0.019 < model.patch_embed.proj.weight.std() < 0.021


@pytest.mark.parametrize("arch, patch", [("vit", 8), ("swin", 4)])
def test_the_patch_doubles_at_64_pixels(arch, patch):
    model = create_model(arch, img_size=64, depth=3)
    assert model.patch_embed.patch_size == (patch, patch)
    assert model(torch.randn(1, 3, 32, 32)).shape == (1, 10)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("arch", ARCHS)
def test_timm_s_own_class_gives_the_same_outputs(arch, training):
    model = create_model(arch, act="mish", depth=4, init="fan-in")
    model = with_heavy_drops(model).train(training)
    stock = with_heavy_drops(to_timm(model))
    ours = {type(m) for m in stock.modules() if type(m).__module__.startswith("actfuse")}
    assert ours == {actfuse.ActivationLayer}
    for side in (32,) if arch == "cait" else (32, 16):  # timm's CaiT takes one size
        images = torch.randn(4, 3, side, side)
        torch.manual_seed(1)
        expected = stock(images)
        for forward in (model, model.logits):
            torch.manual_seed(1)
            torch.testing.assert_close(forward(images), expected, rtol=1e-4, atol=1e-5)


def average_pooling(model):
    torch.manual_seed(1)
    model.reset_classifier(3, "avg")


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda m, x, y: y.sin())


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "change", [average_pooling, hook("patch_embed"), hook("patch_embed.proj"), hook("head")]
)
def test_timm_s_options_and_hooks_act_as_in_timm(arch, change):
    model, images = tiny(arch, init="fan-in").eval(), torch.randn(2, 3, 32, 32)
    stock = to_timm(model)
    change(model), change(stock)
    torch.testing.assert_close(model(images), stock(images))


@pytest.mark.parametrize("method", ["forward", "logits"])
@pytest.mark.parametrize("arch, fused", [*((arch, False) for arch in ARCHS), ("vit", True)])
def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(arch, fused, method):
    model = with_heavy_drops(tiny(arch, fused=fused, depth=4, img_size=16))
    images, kept, gradients = torch.randn(4, 3, 16, 16), [], []

    def count(tensor):
        kept[-1] += tensor.nbytes
        return tensor

    for enabled in (False, True):
        model.set_grad_checkpointing(enabled)
        kept.append(0)
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = getattr(model, method)(images).square().sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert kept[1] < kept[0] / 2
    torch.testing.assert_close(gradients[1], gradients[0], rtol=0, atol=0)


def test_cait_resamples_its_positions_for_half_size_crops():
    model = tiny("cait").eval()
    arguments = model.spec.timm_arguments() | {"img_size": 16}
    stock, weights = cait.Cait(**arguments).eval(), model.state_dict()
    table = weights["pos_embed"].view(1, 4, 4, -1).permute(0, 3, 1, 2)
    table = torch.nn.functional.interpolate(table, (2, 2), mode="bicubic", antialias=True)
    stock.load_state_dict(weights | {"pos_embed": table.flatten(2).transpose(1, 2)})
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(model(images), stock(images))
    torch.testing.assert_close(model.forward_features(images), stock.forward_features(images))


@pytest.mark.parametrize("arch", ARCHS)
def test_fused_equals_eager_with_every_block_in_the_kernels(arch, device, monkeypatch):
    images = torch.randn(6, 3, 16, 16, device=device)
    residuals, residual = [], actfuse.FusedMlp.residual
    monkeypatch.setattr(
        actfuse.FusedMlp, "residual", lambda m, *a: residuals.append(m) or residual(m, *a)
    )
    outcomes = []
    for fused in (False, True):
        model = with_heavy_drops(tiny(arch, act="prelu", fused=fused, init="fan-in")).to(device)
        with record_launches() as launches:
            logits = model.logits(images)
            logits.square().sum().backward()
        assert bool(launches) == fused
        outcomes.append((logits, {name: p.grad for name, p in model.named_parameters()}))
    torch.testing.assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=2e-5)
    assert residuals == [m for name, m in model.named_modules() if name.endswith(".mlp")]


@pytest.mark.parametrize("arch", ARCHS)
def test_supplied_draws_decide_stochastic_depth_for_each_image(arch):
    model, images = tiny(arch), torch.randn(3, 3, 32, 32)
    uniforms = torch.zeros(3, model.draws_per_image)
    before = torch.get_rng_state()
    kept = model.features(images, model.keep_from(uniforms))
    uniforms[1, -1] = 0.999
    keep = model.keep_from(uniforms)
    changed = (model.features(images, keep) != kept).any(1)
    assert changed.tolist() == [False, True, False]
    assert keep[-1, 1].tolist() == pytest.approx([1 / 0.98, 0, 1 / 0.98])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_copy_of_a_fused_model_has_weights_of_its_own():
    model, images = tiny("vit", fused=True).eval(), torch.randn(2, 3, 32, 32)
    twin, expected = copy.deepcopy(model), model(images)
    torch.nn.init.normal_(model.blocks[0].mlp.fc2.weight)
    assert torch.equal(twin(images), expected)
    assert not torch.equal(model(images), expected)


def test_a_seed_gives_the_same_weights_under_any_activation():
    gelu, next_number = tiny("swin").state_dict(), torch.rand(1)
    prelu = tiny("swin", act="prelu", fused=True).state_dict()
    assert all(torch.equal(prelu[name], weight) for name, weight in gelu.items())
    assert torch.rand(1) == next_number  # DINO's head is drawn after the backbone


@pytest.mark.parametrize("init, bound", [("uniform", 1.0), ("fan-in", 64**-0.5)])
def test_classic_initialisations(init, bound):
    weight = tiny("vit", init=init).blocks[0].mlp.fc1.weight
    assert 0.99 * bound < weight.max() <= bound
    assert -bound <= weight.min() < -0.99 * bound


@pytest.mark.parametrize("depth, stages", [(3, [1, 1, 1]), (6, [1, 3, 2]), (12, [2, 6, 4])])
def test_swin_spreads_its_depth_over_its_stages(depth, stages):
    with torch.device("meta"):
        assert [len(stage.blocks) for stage in create_model("swin", depth=depth).layers] == stages


@pytest.mark.parametrize(
    "arch, options, message",
    [
        ("resnet", {}, "unknown architecture 'resnet'"),
        ("vit", {"act": "gleu"}, "gleu"),
        ("swin", {"img_size": 28}, "multiple of 16"),
        ("swin", {"depth": 2}, "3 stages"),
        ("vit", {"depth": 10**6}, "from 1 to 256"),
        ("vit", {"width": 100}, "multiple of the 12 heads"),
        ("vit", {"patch_size": 5}, "divide the side of 32 px into 2 to 64 patches"),
        ("swin", {"patch_size": 16}, "into 4 to 64 patches"),
        ("vit", {"window_size": 2}, "ViT has no window_size"),
    ],
)
def test_refusals(arch, options, message):
    with pytest.raises(ValueError, match=message):
        create_model(arch, **options)


def test_the_dino_head_is_weight_normalised_with_gain_one():
    head, features = DinoHead(192), torch.randn(5, 192)
    last = torch.nn.Linear(256, 1024, bias=False)
    last.weight.data.copy_(head.prototypes)
    last = torch.nn.utils.parametrizations.weight_norm(last)
    last.parametrizations.weight.original0.data.fill_(1)
    expected = last(torch.nn.functional.normalize(head.mlp(features)))
    torch.testing.assert_close(head(features), expected)


def test_the_dino_head_is_finite_on_zero_features_in_fp16():
    with torch.autocast("cpu", torch.float16):
        assert DinoHead(8)(torch.zeros(2, 8)).isfinite().all()


@pytest.mark.parametrize(
    "arch, own", [("vit", {}), ("cait", {"layer_scale": 0.25}), ("swin", {"window_size": 2})]
)
def test_a_model_s_settings_shape_it_and_survive_saving(arch, own, tmp_path):
    sizes = {"width": 24, "heads": 3, "patch_size": 4, "mlp_ratio": 4 / 3, "drop_path": 0.5}
    model = tiny(arch, img_size=28, depth=2, init="fan-in", gated=True, **sizes, **own).eval()
    block = model.layers[0].blocks[0] if arch == "swin" else model.blocks[0]
    assert (block.mlp.fc1.weight.shape, block.mlp.fc2.weight.shape) == ((64, 24), (24, 32))
    assert (block.attn.num_heads, model.patch_embed.grid_size) == (3, (7, 7))
    assert model.keep_probs[-1] == 0.5
    assert arch != "cait" or block.gamma_1[0] == 0.25
    assert arch != "swin" or block.window_size == (2, 2)
    x = torch.randn(5, 24)
    gate, up = block.mlp.fc1(x).chunk(2, -1)
    torch.testing.assert_close(block.mlp(x), block.mlp.fc2(torch.nn.functional.gelu(gate) * up))

    save_model(model, tmp_path / "model.safetensors")
    images, fused = torch.randn(2, 3, 28, 28), load_model(tmp_path, fused=True)
    assert fused.spec == model.spec
    assert all(type(m) is actfuse.FusedMlp for n, m in fused.named_modules() if n.endswith(".mlp"))
    for forward in (model.logits, fused, to_timm(fused)):
        torch.testing.assert_close(forward(images), model(images), rtol=1e-4, atol=1e-5)
