"""A read-only view of the MLPs that `fuse` recognises, whether or not they have been fused."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from actfuse.activations.tracing.introspection import child
from actfuse.fusing.matching import Match
from actfuse.fusing.recognition import recognise


@dataclass(frozen=True)
class FoundMlp:
    name: str
    module: nn.Module  # the module whose code runs the MLP
    _match: Match

    @property
    def act(self) -> str:
        """The activation, as the ops and `get_activation` take it."""
        return self._match.mlp.act

    @property
    def param(self) -> Tensor | dict[str, Tensor] | None:
        """The activation's learnable tensor, or several by name, as the ops take them."""
        return self._match.mlp.learnable(self.module)

    def parameters(self) -> list[nn.Parameter]:
        """Those of the two or three layers and of the activation."""
        mlp = self._match.mlp
        paths = [mlp.first.path, mlp.up and mlp.up.path, self._match.second_layer]
        found = [p for path in paths if path for p in child(self.module, path).parameters()]
        own = mlp.param.values() if isinstance(mlp.param, dict) else [mlp.param or ""]
        names = {path.partition("[")[0] for path in own}
        return found + [p for name, p in self.module.named_parameters() if name in names]


def find_mlps(model: nn.Module) -> list[FoundMlp]:
    """The MLPs of `model`, in the order of its modules and under the names that `fuse` reports."""
    return [
        FoundMlp(found.name_of(name, match.mlp.first.path), found.module, match)
        for name, found in recognise(model)
        for match in found.matches
    ]


@contextmanager
def record_preactivations(
    model: nn.Module, mlps: list[FoundMlp] | None = None
) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that each MLP, when it runs, fills with its (rows, hidden) pre-activations.

    A fused MLP runs layer by layer inside the block. Passing `mlps` saves finding them again.
    """
    recorded: dict[str, Tensor] = {}
    with ExitStack() as stack:
        for mlp in find_mlps(model) if mlps is None else mlps:
            first = child(mlp.module, mlp._match.mlp.first.path)
            stack.enter_context(first.register_forward_hook(_recorder(mlp, recorded)))
        yield recorded


def _recorder(mlp: FoundMlp, recorded: dict[str, Tensor]) -> Callable[..., None]:
    half = mlp._match.mlp.half

    def record(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        z = output.detach().reshape(-1, output.shape[-1])
        # A copy, because the activation may work in place.
        recorded[mlp.name] = (z if half is None else z.chunk(2, -1)[half]).clone()

    return record
