"""Checking that a model is still one that `create_model` can build."""

import dataclasses
from typing import Any

import torch
from torch import nn

from actfuse import ActivationLayer
from actfuse_models.backbones import Backbone
from actfuse_models.factory import create_model, use_kernels
from actfuse_models.spec import ModelSpec
from actfuse_models.storage import layout_differences

# Attributes that do not change the output in eval mode, or that the weights' shapes already show.
_IGNORED = {"training", "grad_checkpointing", "drop_prob", "p", "fused_attn", "num_classes"}

_Description = dict[str, Any]  # a module's class and settings


def current_spec(model: Backbone) -> ModelSpec:
    """The spec that rebuilds `model` as it is now, with a new classifier or activation included.

    Raises `ValueError`, naming the layer, after any change that a spec cannot record.
    """
    acts = [module.name for module in model.modules() if isinstance(module, ActivationLayer)]
    spec = dataclasses.replace(
        model.spec,
        act=acts[0] if len(set(acts)) == 1 else model.spec.act,
        num_classes=getattr(model.classifier, "out_features", 0),
    )
    if difference := _first_difference(model, spec):
        raise ValueError(
            f"this model could not be rebuilt from its settings: {difference}. Only the classifier "
            "may be replaced, or the activation of every block by one actfuse.ActivationLayer; "
            "to keep other changes, save model.state_dict() yourself"
        )
    return spec


def _first_difference(model: Backbone, spec: ModelSpec) -> str | None:
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        rebuilt = create_model(**dataclasses.asdict(spec))
    eager = _describe(rebuilt)
    use_kernels(rebuilt)
    fused, found = _describe(rebuilt), _describe(model)

    for name, module in found.items():
        if name not in eager:
            return f"{name} was added"
        is_fused = name in fused and module["class"] == fused[name]["class"]
        expected = fused[name] if is_fused else eager[name]
        for key, value in expected.items():
            if module.get(key, value) != value:
                return f"the {key} of {name or 'the model'} is {module[key]}, not {value}"
    if removed := [name for name in fused if name not in found]:
        return f"{removed[0]} was removed"
    return next(iter(layout_differences(model.state_dict(), rebuilt.state_dict())), None)


def _describe(model: nn.Module) -> dict[str, _Description]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: _describe_module(module) for name, module in modules}


def _describe_module(module: nn.Module) -> _Description:
    settings = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, bool | int | float | str | tuple)
        and not key.startswith("_")
        and key not in _IGNORED
    }
    return {
        # By name, because `actfuse.fuse` gives a module an equivalent subclass of the same name.
        "class": f"{type(module).__module__}.{type(module).__name__}",
        "forward method": "patched" if "forward" in vars(module) else "its class's",
        **settings,
    }
