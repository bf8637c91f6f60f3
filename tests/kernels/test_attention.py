"""`attention` against float64, with SDPA's own error as the measure."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import actfuse
from actfuse import reference
from actfuse.dispatch import selection
from actfuse.dispatch.attention import attention_candidates
from actfuse.kernels import attention as kernels
from actfuse.kernels.launch import record_launches
from cases import DTYPES, assert_as_accurate, doubled, leaves, results

KERNELS = ["attention_forward_kernel", "attention_backward_kernel"]


def make(device, dtype=torch.float32, batch=4, tokens=17, heads=2, head_width=16, bias=None):
    qkv = torch.randn(batch, tokens, 3 * heads * head_width).to(device, dtype)
    call = {"qkv": qkv.requires_grad_(), "heads": heads}
    return call if bias is None else call | {"bias": torch.randn(bias).to(device).requires_grad_()}


def check(call, autocast=None):
    with actfuse.force_path("whole"), record_launches() as launches:
        fused = results(actfuse.attention, call, autocast)
    assert [launch.name for launch in launches][:2] == KERNELS
    truth = results(reference.attention, doubled(call))
    assert_as_accurate(fused, results(reference.attention, call, autocast), truth)
    return fused


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Has the interpreter run one sample in each program, with a GPU's tiles."""
    monkeypatch.setattr(kernels, "INTERPRETED", False)
    monkeypatch.setattr(
        selection, "attention_candidates", lambda s, _: attention_candidates(s, False)
    )


def test_the_reference_computes_what_the_docs_say():
    qkv, bias = torch.randn(6, 5, 48, dtype=torch.float64), torch.randn(3, 1, 5, 5).double()
    y = reference.attention(qkv, 2, bias=bias)
    for sample, head in ((0, 0), (4, 1)):
        q, k, v = (qkv[sample, :, 16 * part + 8 * head :][:, :8] for part in range(3))
        expected = F.softmax(q @ k.T / 8**0.5 + bias[sample % 3, 0], -1) @ v
        torch.testing.assert_close(y[sample, :, 8 * head :][:, :8], expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "head_width", "bias"),
    [
        (65, 16, None),
        (17, 16, None),
        (16, 32, (2, 2, 16, 16)),
        (49, 32, (2, 49, 49)),
        (128, 64, None),
    ],
)
def test_shapes(device, tokens, head_width, bias, dtype):
    if device.type == "cuda" and (tokens, dtype) == (128, torch.float32):
        pytest.skip("these tiles fit few GPUs, and no search would choose them for fp32")
    check(make(device, dtype, batch=6, tokens=tokens, head_width=head_width, bias=bias))


@pytest.mark.parametrize(
    ("tokens", "head_width", "bias"),
    [(65, 16, None), (16, 32, (2, 2, 16, 16)), (1, 16, None), (100, 64, None), (20, 16, (20, 20))],
)
def test_gpu_tiles(device, gpu_tiles, tokens, head_width, bias):
    """The bias is summed over more samples than there are programs."""
    batch = 36 if tokens == 16 else 2
    call = make(device, torch.bfloat16, batch, tokens, head_width=head_width, bias=bias)
    check(call)


@pytest.mark.parametrize("bias", [(4, 2, 17, 17), (4, 1, 1, 17), (17, 17), (2, 1, 17)])
def test_a_bias_that_broadcasts(device, bias):
    check(make(device, bias=bias))


def test_a_frozen_mask_with_infinities(device, gpu_tiles):
    call = make(device, torch.float16, batch=2, tokens=33)
    mask = torch.full((33, 33), -torch.inf, device=device).triu(1)
    mask[5] = -torch.inf  # attends to nothing
    assert (check(call | {"bias": mask})["y"][:, 5] == 0).all()


def test_large_scores(device):
    call = make(device, torch.bfloat16)
    check(call | {"qkv": (call["qkv"].detach() * 4).requires_grad_()})
    huge = (call["qkv"].detach() * 1e3).requires_grad_()
    with actfuse.force_path("whole"):
        assert all(
            t.isfinite().all() for t in results(actfuse.attention, call | {"qkv": huge}).values()
        )


def test_autocast(device):
    assert check(make(device, bias=(2, 17, 17)), torch.bfloat16)["y"].dtype == torch.bfloat16


def test_the_same_bits_on_every_call_and_only_qkv_is_kept(device):
    call, saved = make(device, torch.bfloat16, bias=(2, 17, 17)), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, actfuse.force_path("whole"):
        first, second = (results(actfuse.attention, call) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert {t.data_ptr() for t in saved} == {t.data_ptr() for t in leaves(call).values()}


@pytest.mark.parametrize(
    "options",
    [{"tokens": 129}, {"head_width": 24}, {"batch": 0}, {"dtype": torch.float64}],
    ids=str,
)
def test_other_shapes_take_sdpa(device, options):
    call = make(device, **options)
    with record_launches() as launches:
        assert torch.equal(actfuse.attention(**call), reference.attention(**call))
    assert not launches


def assert_as_reference(use):
    with actfuse.force_path("whole"), record_launches() as launches:
        fused = use(actfuse.attention)
    assert launches
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(fused, use(reference.attention), rtol=1e-4, atol=1e-4)


def test_strides_and_a_gradient_of_stride_zero(device):
    wide = torch.randn(17, 4, 97, device=device, requires_grad=True)
    qkv = wide.transpose(0, 1)[..., 1:]
    assert_as_reference(lambda function: torch.autograd.grad(function(qkv, 2).sum(), wide))


def test_second_derivatives(device):
    call = make(device, bias=(2, 17, 17))
    inputs = list(leaves(call).values())

    def use(function):
        first = torch.autograd.grad(function(**call).square().mean(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), inputs)

    assert_as_reference(use)


def test_one_compiled_graph_for_every_batch(device):
    torch._dynamo.reset()
    compiled = torch.compile(actfuse.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    with actfuse.force_path("whole"), torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (5, 7):
            call = make(device, batch=batch, bias=(2, 17, 17))
            with record_launches() as launches:
                found = results(compiled, call)
            assert [launch.name for launch in launches][:2] == KERNELS
            torch.testing.assert_close(found, results(actfuse.attention, call), rtol=0, atol=0)


def test_flop_counter(device):
    with actfuse.force_path("whole"), FlopCounterMode(display=False) as counter:
        results(actfuse.attention, make(device))
    assert counter.get_total_flops() == 7 * 2 * (4 * 17 * 17 * 32)


@pytest.mark.parametrize("module", [actfuse, reference])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"heads": 5}, ValueError, r"qkv .*5 heads.*\(4, 17, 96\)"),
        ({"heads": 0}, ValueError, "heads .*0"),
        ({"qkv": torch.ones(4, 96)}, ValueError, r"qkv .*\(4, 96\)"),
        ({"qkv": torch.ones(4, 17, 96).long()}, TypeError, "qkv .*int64"),
        ({"bias": torch.ones(17, 17).bool()}, TypeError, "bias .*bool"),
        ({"bias": torch.ones(3, 2, 17, 17)}, ValueError, r"bias .*batch of 4.*\(3, 2, 17, 17\)"),
        ({"bias": torch.ones(16, 17)}, ValueError, r"bias .*\(16, 17\)"),
    ],
)
def test_bad_arguments_are_named(module, change, error, message):
    with pytest.raises(error, match=message):
        module.attention(**make("cpu") | change)


@pytest.mark.parametrize(
    ("tokens", "head_width", "dtype", "path"),
    [
        (5, 16, torch.float32, "simple"),
        (130, 16, torch.float32, None),
        (5, 8, torch.float64, None),
    ],
)
def test_higher_derivatives_where_sdpa_runs(device, tokens, head_width, dtype, path):
    qkv = torch.randn(2, tokens, 3 * head_width, dtype=dtype, device=device, requires_grad=True)

    def textbook(qkv):
        q, k, v = qkv.chunk(3, -1)
        return (q @ k.mT / head_width**0.5).softmax(-1) @ v

    def derivatives(function):
        (plain,) = torch.autograd.grad(function(qkv).square().sum(), qkv)
        (first,) = torch.autograd.grad(function(qkv).square().sum(), qkv, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), qkv)
        return plain, first, second, torch.func.jvp(function, (qkv,), (qkv.cos(),))

    with actfuse.force_path(path):
        found = derivatives(lambda qkv: actfuse.attention(qkv, 1))
    torch.testing.assert_close(found, derivatives(textbook), rtol=1e-3, atol=1e-4)
