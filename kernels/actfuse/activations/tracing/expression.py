"""A formula that was read from a module, with the paths of the module's tensors in it."""

import re
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.formula.names import can_name_param
from actfuse.activations.formula.syntax import parse
from actfuse.activations.formula.tree import FormulaError, Node, show, with_initial_values
from actfuse.activations.layer import ActivationModule
from actfuse.activations.lookup import stored_activation
from actfuse.activations.tracing.attributes import Setting
from actfuse.activations.tracing.introspection import Unfusable, child, joined, tensor_at

INPUT = "{}"
_TENSOR = re.compile(r"\{([^{}]+)\}")

# The path of an activation's only parameter, or of each of several by its name in the formula.
ParamPaths = str | dict[str, str] | None


class Expression(NamedTuple):
    text: str  # such as "{act.scale} * relu({})^2", with INPUT for x and tensors in braces
    bypassed: tuple[str, ...] = ()  # the modules that the text replaces
    settings: tuple[Setting, ...] = ()  # their attributes that the text assumes

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(_TENSOR.findall(self.text)))

    def under(self, path: str) -> "Expression":
        """The same, seen from the parent that holds its module at `path`."""
        return Expression(
            _TENSOR.sub(lambda found: f"{{{joined(path, found[1])}}}", self.text),
            tuple(joined(path, inner) for inner in self.bypassed),
            tuple(setting._replace(path=joined(path, setting.path)) for setting in self.settings),
        )

    def is_activation(self, owner: nn.Module) -> bool:
        """A bare scale or shift, such as LayerScale, is elementwise too, but is no activation."""
        is_nonlinear = re.search(r"\w\(|\^", self.text) or self.text.count(INPUT) > 1
        return bool(is_nonlinear or self.layers(owner))

    def layers(self, owner: nn.Module) -> list[str]:
        return [path for path in self.bypassed if is_layer(child(owner, path))]

    def formula(self, words: dict[str, str], initial: dict[str, float]) -> str:
        """The canonical text, or a built-in's name. `words` gives each tensor a name or a value."""
        text = _TENSOR.sub(lambda found: words[found[1]], self.text).replace(INPUT, "x")
        direct = re.fullmatch(r"\(*(\w+)\(x\)+", text)
        if direct and direct[1] in BUILT_IN:  # without importing sympy
            return direct[1]
        try:
            found = stored_activation(parse(with_initial_values(text, initial)).text)
        except FormulaError as error:
            raise Unfusable(f"it does not fit in a formula ({error.problem})") from error
        for name, built_in in BUILT_IN.items():
            same_params = not initial or initial == built_in.params
            if built_in.kernel is found.kernel and same_params:
                return name
        return found.name

    def with_live_tensors(self, owner: nn.Module) -> tuple[str, ParamPaths]:
        """`act` for the ops, with every tensor as a parameter, and where those tensors are."""
        for path in self.layers(owner):
            layer = child(owner, path)
            if self.text == of_layer(layer).under(path).text:
                keys = {name: joined(path, key) for name, key in layer.param_keys().items()}
                return layer.name, keys if len(keys) > 1 else next(iter(keys.values()), None)
        paths = self.tensors
        if len(paths) <= 1:
            return self.formula(dict.fromkeys(paths, "a"), {}), next(iter(paths), None)
        names = names_for(paths)  # the tensors give the values, so any initial ones will do
        act = self.formula(names, dict.fromkeys(names.values(), 1.0))
        return act, {name: path for path, name in names.items()}


def names_for(paths: list[str]) -> dict[str, str]:
    """A parameter's name in a formula for each path: scale for act.scale, and c_0 for c[0]."""
    names: dict[str, str] = {}
    for path in paths:
        name = re.sub(r"\W+", "_", path.rpartition(".")[2].rstrip("]"), flags=re.ASCII)
        name = name if name[0].isalpha() else "p" + name
        while not can_name_param(name) or name in names.values():
            name += "1"
        names[path] = name
    return names


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, ActivationModule) and type(module).forward is ActivationModule.forward


def of_layer(layer: ActivationModule) -> Expression:
    keys = layer.param_keys()

    def with_braces(node: Node) -> Node:
        if node.op in ("x", "param"):
            return Node("param", name=f"{{{keys[node.name]}}}" if node.name else INPUT)
        return replace(node, args=tuple(map(with_braces, node.args)))

    tree = parse(f"{layer.name}(x)" if layer.name in BUILT_IN else layer.name).tree
    return Expression(f"({show(with_braces(tree))})", ("",), (Setting("", ("name",), layer.name),))


def params_at(owner: nn.Module, paths: ParamPaths) -> Tensor | dict[str, Tensor] | None:
    """The tensors at `paths`, as the ops take them."""
    if isinstance(paths, dict):
        return {name: _vector_at(owner, path) for name, path in paths.items()}
    return None if paths is None else _vector_at(owner, paths)


def _vector_at(owner: nn.Module, path: str) -> Tensor:
    tensor = tensor_at(owner, path)
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)
