"""Random calls of the four ops, and the check of a call against float64 and eager."""

import contextlib

import torch

import actfuse
from actfuse import reference
from actfuse.accuracy import allowed_sum_error, relative_error
from actfuse.dispatch.examples import example_spec, example_tensors
from actfuse.kernels.launch import record_launches

OPS = ["bias_act", "linear_act", "mlp", "norm_mlp"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Every op on every path that it has.
ROUTES = [
    ("bias_act", "simple"),
    *(("linear_act", path) for path in ("epilogue", "simple")),
    *((op, path) for op in ("mlp", "norm_mlp") for path in ("whole", "epilogue", "simple")),
]
FORWARD_KERNEL = {
    "whole": "whole_forward_kernel",
    "epilogue": "epilogue_forward_kernel",
    "simple": "bias_act_forward_kernel",
}


def make(op, device, dtype=torch.float32, *, lead=(3, 7), width=24, hidden=40, **options):
    """Keyword arguments for `op`. Every tensor but `keep` is a leaf that requires grad."""
    act = options.pop("act", "gelu")
    options = {"per_unit": True, "scaled": op == "norm_mlp"} | options
    return call_for(example_spec(op, act, width, hidden, dtype, **options), lead, device)


def call_for(spec, lead, device):
    call = {"act": spec.act.name} | ({"gated": spec.gated} if spec.has_fc2 else {})
    call |= {"norm": spec.norm} if spec.norm else {}
    renamed = {} if spec.has_fc2 else {"w1": "weight", "b1": "bias"}
    for name, tensor in example_tensors(spec, lead, "cpu")._asdict().items():
        if tensor is not None:
            call[renamed.get(name, name)] = tensor.to(device).requires_grad_(name != "keep")
    return call


def leaves(call):
    """The tensors that get a gradient, by name."""
    found = {}
    for name, value in call.items():
        for index, tensor in enumerate(value if isinstance(value, tuple) else [value]):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                found[f"{name}[{index}]" if index else name] = tensor
    return found


def doubled(value):
    if isinstance(value, dict):
        return {name: doubled(item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(doubled, value))
    if isinstance(value, torch.Tensor):
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def results(function, call, autocast=None):
    """The output and every gradient. Backward runs outside autocast."""
    device = next(value.device for value in call.values() if torch.is_tensor(value))
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        y = function(**call)
    # Exact in every type, so that all three runs get the same gradient.
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().half()
    inputs = leaves(call)
    grads = torch.autograd.grad(y, list(inputs.values()), dy.to(y.device, y.dtype))
    return {"y": y.detach(), **dict(zip(inputs, grads, strict=True))}


def three_ways(op, call, path=None, autocast=None):
    """Results of the kernels, of eager and of float64, and the names of the kernels that ran."""
    forced = contextlib.nullcontext() if path is None else actfuse.force_path(path)
    with forced, record_launches() as launches:
        fused = results(getattr(actfuse, op), call, autocast)
    names = [launch.name for launch in launches]
    assert names, "no kernel ran"
    if path is not None:
        assert FORWARD_KERNEL[path.replace(":", " ").split()[0]] in names
    twin = getattr(reference, op)
    return fused, results(twin, call, autocast), results(twin, doubled(call)), names


def pooled(op, calls, path=None, autocast=None):
    """As `three_ways`, with the results of all calls stacked, and without the kernels' names."""
    runs = [three_ways(op, call, path, autocast)[:3] for call in calls]
    return [
        {name: torch.stack([found[name] for found in way]) for name in way[0]}
        for way in zip(*runs, strict=True)
    ]


def assert_as_accurate(fused, eager, truth):
    for name, expected in truth.items():
        assert (fused[name].dtype, fused[name].shape) == (eager[name].dtype, eager[name].shape)
        bound = allowed_sum_error(relative_error(eager[name], expected))
        assert relative_error(fused[name], expected) <= bound, name


def check(op, call, path=None, autocast=None):
    """Hold a call to the bound for sums. Returns the names of the kernels that ran."""
    *found, names = three_ways(op, call, path, autocast)
    assert_as_accurate(*found)
    return names
