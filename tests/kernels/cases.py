"""Random calls of the four ops, and the check of a call against float64 and eager."""

import torch

import actfuse
from actfuse import reference
from actfuse.accuracy import allowed_sum_error, relative_error
from actfuse.activations import get_activation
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


def make(op, device, dtype=torch.float32, *, lead=(3, 7), width=24, hidden=40, out=None, **options):
    """Keyword arguments for `op`. Every tensor but `keep` is a leaf that requires grad."""
    act, gated = options.get("act", "gelu"), options.get("gated", False)

    def leaf(*shape, std=1.0, mean=0.0):
        return (torch.randn(shape) * std + mean).to(device, dtype).requires_grad_()

    call = {"x": leaf(*lead, hidden if op == "bias_act" else width), "act": act}
    if (init := get_activation(act).param_init) is not None:
        call["param"] = leaf(options.get("params", hidden), std=0.1, mean=init)
    if op == "bias_act":
        return call | {"bias": leaf(hidden)}
    if op == "linear_act":
        return call | {"weight": leaf(hidden, width, std=width**-0.5), "bias": leaf(hidden)}
    first, out = 2 * hidden if gated else hidden, out or width
    call |= {"w1": leaf(first, width, std=width**-0.5), "b1": leaf(first, std=0.5)}
    call |= {"w2": leaf(out, hidden, std=hidden**-0.5), "b2": leaf(out), "gated": gated}
    if op == "norm_mlp":
        call |= {"norm_weight": leaf(width, std=0.2, mean=1), "norm_bias": leaf(width, std=0.2)}
        call["scale"] = leaf(width, std=0.3, mean=1) if options.get("scaled", True) else None
        call["keep"] = (torch.arange(lead[0], device=device) % 3 != 1) * 1.25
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
    with torch.autocast(call["x"].device.type, autocast, enabled=autocast is not None):
        y = function(**call)
    # Exact in every type, so that all three runs get the same gradient.
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().half()
    inputs = leaves(call)
    grads = torch.autograd.grad(y, list(inputs.values()), dy.to(y.device, y.dtype))
    return {"y": y.detach(), **dict(zip(inputs, grads, strict=True))}


def three_ways(op, call, path=None, autocast=None):
    """Results of the kernels, of eager and of float64, and the names of the kernels that ran."""
    with actfuse.force_path(path), record_launches() as launches:
        fused = results(getattr(actfuse, op), call, autocast)
    names = [launch.name for launch in launches]
    assert names, "no kernel ran"
    if path is not None:
        assert FORWARD_KERNEL[path.replace(":", " ").split()[0]] in names
    twin = getattr(reference, op)
    return fused, results(twin, call, autocast), results(twin, doubled(call)), names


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
