"""The order of the modules in each package, as docs/contributing.md draws it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the bottom up. A module may import from its own subpackage, and from earlier lines only.
LAYERS = {
    "kernels/actfuse": """
        _private cache files spec
        kernels
        activations
        arguments dispatch
        children reference
        ops
        modules
        fusing
        accuracy layer_check offline saturation
        __init__""",
    "models/actfuse_models": """
        architectures attention blocks dino_head pixels storage
        preprocess spec
        backbones
        factory
        verify
        weights
        __init__""",
    "training/actfuse_training": """
        __init__ interrupts locks memory monitor overrides workers
        config
        augment data devices run_folder schedules
        distributed model_data resolve sampling
        optimizer
        objectives
        step
        evaluation gradient_check probe
        loop prediction
        run
        comparison study
        cli
        __main__""",
}
LEVELS = {
    f"{Path(folder).name}.{name}": (number, level)
    for number, (folder, lines) in enumerate(LAYERS.items())
    for level, line in enumerate(lines.splitlines())
    for name in line.split()
}


@pytest.fixture(scope="module")
def sources():
    return {
        ".".join(path.relative_to((ROOT / folder).parent).with_suffix("").parts): path.read_text()
        for folder in LAYERS
        for path in (ROOT / folder).rglob("*.py")
    }


def imported_names(source):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def import_graph(sources):
    def defining_module(name):
        owner = name.rpartition(".")[0]
        found = (name, f"{name}.__init__", owner, f"{owner}.__init__")
        return next((module for module in found if module in sources), None)

    return {
        module: {defining_module(name) for name in imported_names(source)} - {None, module}
        for module, source in sources.items()
    }


def layer_of(module):
    return ".".join(module.split(".")[:2])


def upward_imports(sources):
    return [
        f"{module} imports {other}"
        for module, others in import_graph(sources).items()
        for other in others
        if layer_of(other) != layer_of(module)
        and LEVELS[layer_of(other)] >= LEVELS[layer_of(module)]
    ]


def test_every_module_has_a_layer_and_imports_only_from_below(sources):
    assert {layer_of(module) for module in sources} == LEVELS.keys()
    assert upward_imports(sources) == []


def test_there_is_no_cycle(sources):
    order = graphlib.TopologicalSorter(import_graph(sources)).static_order()
    assert len(list(order)) == len(sources)


def test_a_local_import_hides_neither_fault(sources):
    planted = sources | {"actfuse.spec": "def late():\n    from actfuse import reference"}
    assert upward_imports(planted) == ["actfuse.spec imports actfuse.reference"]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(planted)).prepare()


def private_names(source):
    """Those of torch and Triton: by their full path, or one of nn.Module's own attributes."""
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    pattern = (
        r"^(torch|triton|tl|nn|F)\b[\w.]*\._(?!_)"
        r"|\._(modules|parameters|buffers|(for|back)ward_\w*hooks)$"
    )
    names = [*imported_names(source), *map(ast.unparse, attributes)]
    return [name for name in names if re.search(pattern, name)]


def test_private_names_of_torch_and_triton_are_in_one_file(sources):
    users = [module for module, source in sources.items() if private_names(source)]
    assert users == ["actfuse._private"]
