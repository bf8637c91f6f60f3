"""What lets augmentation be compiled, captured and spread over ranks."""

from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from actfuse_training.augment import FinetuneAugment, MultiCrop, Normalise, get_style


@pytest.fixture(params=["pretrain", "finetune"])
def case(request, make_images):
    """A transform, and a maker of its arguments."""
    style, normalise = get_style("cifar"), Normalise((0.5, 0.4, 0.3), (0.2, 0.25, 0.3))
    finetune = request.param == "finetune"
    augment = (
        FinetuneAugment(style, 32, normalise, 5) if finetune else MultiCrop(style, 32, normalise)
    )

    def arguments(n=8, device="cpu"):
        labels = [torch.randint(5, (n,))] if finetune else []
        tensors = (make_images(n), *labels, torch.rand(n, augment.n_draws))
        return [tensor.to(device) for tensor in tensors]

    return augment, arguments


def test_it_is_a_pure_function_even_under_autocast(case):
    augment, arguments = case
    inputs = arguments()
    copies, state = [tensor.clone() for tensor in inputs], torch.get_rng_state()
    first = augment(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(augment(*inputs), first, atol=0, rtol=0)
    torch.testing.assert_close(inputs, copies, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert not augment.state_dict()


def test_two_ranks_match_one_process(case):
    augment, arguments = case
    inputs = arguments(24)
    ranks = [augment(*(tensor.chunk(2)[rank] for tensor in inputs)) for rank in range(2)]
    for whole, *halves in zip(augment(*inputs), *ranks, strict=True):
        joined = torch.cat([half.unflatten(0, (-1, 12)) for half in halves], dim=1)
        torch.testing.assert_close(joined.flatten(0, 1), whole)


def test_it_reads_no_value_and_makes_no_tensor_on_the_host(case, monkeypatch):
    augment, arguments = case
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it has no meta device
    # Meta tensors have no values to read, and any tensor that is made on the CPU stands out.
    graph = make_fx(augment.to("meta"))(*arguments(device="meta")).graph
    values = [node.meta.get("val") for node in graph.nodes]
    assert {value.device.type for value in values if isinstance(value, torch.Tensor)} == {"meta"}
    assert not [node for node in graph.nodes if "lift_fresh" in str(node.target)]


def test_it_compiles_as_one_graph_that_serves_any_draws(case):
    augment, arguments = case
    compiled = torch.compile(augment, fullgraph=True, backend="eager")
    compiled(*arguments())
    inputs = arguments()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(*inputs), augment(*inputs), atol=0, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_a_cuda_graph_replays_new_draws(case, compiled):
    augment, arguments = case
    augment.cuda()
    function = torch.compile(augment, fullgraph=True) if compiled else augment
    static, inputs = arguments(256, "cuda"), arguments(256, "cuda")
    function(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function(*static)
    for buffer, tensor in zip(static, inputs, strict=True):
        buffer.copy_(tensor)
    graph.replay()
    torch.testing.assert_close(outputs, function(*inputs), atol=0, rtol=0)
    for output, eager in zip(outputs, augment(*inputs), strict=True):
        # Fused arithmetic may round a tie to the next level or pixel.
        assert ((output - eager).abs() > 0.05).float().mean() < 0.01


def test_wrong_arguments_are_named(case):
    augment, arguments = case
    images, *labels, draws = arguments()
    with pytest.raises(ValueError, match="uint8 images"):
        augment(images / 255, *labels, draws)
    with pytest.raises(ValueError, match="draws per image"):
        augment(images, *labels, draws[:4])
    with pytest.raises(ValueError, match="unknown augmentation style 'heavy'"):
        get_style("heavy")
