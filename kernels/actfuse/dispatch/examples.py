"""Example layers and random inputs, for the search, offline compilation, benchmarks and tests."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from actfuse.activations import Act, activation_of, initial_param
from actfuse.spec import WEIGHTS, Spec, Tensors

_MLP = ("x", "w1", "b1", "w2", "b2")
OP_TENSORS = {
    "bias_act": ("x", "b1"),
    "linear_act": ("x", "w1", "b1"),
    "mlp": _MLP,
    "norm_mlp": (*_MLP, "norm_weight", "norm_bias", "keep"),
}
# Mean and standard deviation. No value is 0 or 1, where a kernel that ignored it would still pass.
_DISTRIBUTIONS = {
    "b1": (0.0, 0.5),
    "b_up": (0.0, 0.5),
    "norm_weight": (1.0, 0.2),
    "norm_bias": (0.0, 0.2),
    "scale": (1.0, 0.3),
}


def example_spec(
    op: str,
    act: Act,
    width: int,
    hidden: int,
    dtype: torch.dtype,
    *,
    storage_dtype: torch.dtype | None = None,
    out_width: int | None = None,
    scaled: bool = False,
    names: Collection[str] | None = None,
    **settings: Any,
) -> Spec:
    """A layer with biases. `storage_dtype` is its tensors' type if autocast casts them to `dtype`.

    `names` replaces the op's usual tensors, and `settings` are other fields of `Spec`.
    """
    activation = activation_of(act)
    present = {*(names or OP_TENSORS[op]), *(["scale"] if scaled else [])}
    if activation.params:
        present.add("param")
    if op == "norm_mlp":
        settings = {"norm": "layer", "eps": 1e-5, "residual": True} | settings
    return Spec(
        act=activation,
        dtype=dtype,
        dtypes=Tensors(**dict.fromkeys(present, storage_dtype or dtype)),
        width=width if "w1" in present else hidden,
        hidden=hidden,
        out_width=(out_width or width) if "w2" in present else hidden,
        **settings,
    )


def example_tensors(
    spec: Spec,
    leading: tuple[int, ...],
    device: torch.device | str,
    generator: torch.Generator | None = None,
) -> Tensors:
    """Random tensors for a layer. `leading` are the axes of x before the last."""

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        if name == "keep":  # drops every third sample, and never the only one
            return (torch.arange(shape[0], device=device) % 3 != 1) * 1.25
        mean, std = _DISTRIBUTIONS.get(name, (0.0, 1.0))
        if name in WEIGHTS:
            std = shape[1] ** -0.5
        elif name == "param":
            noise = torch.randn(shape, device=device, generator=generator)
            return initial_param(spec.act, noise) * (1 + 0.1 * noise)
        return torch.randn(shape, device=device, generator=generator).mul_(std).add_(mean)

    fields = zip(Tensors._fields, spec.shapes(leading), spec.dtypes, strict=True)
    return Tensors(
        **{name: draw(name, shape).to(dtype) for name, shape, dtype in fields if dtype is not None}
    )
