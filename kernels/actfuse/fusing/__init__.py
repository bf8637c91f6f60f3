"""`fuse`: finds a model's MLPs by tracing, checks each by running it, and fuses it in place."""

from collections.abc import Iterator

from torch import nn

from actfuse.activations.tracing.introspection import child, hooked, original_class
from actfuse.children import Mlp, Obstacle
from actfuse.fusing.fused import install, uninstall
from actfuse.fusing.matching import Match
from actfuse.fusing.probe import FoundMlp, find_mlps, record_preactivations
from actfuse.fusing.recognition import Recognised, recognise
from actfuse.fusing.report import Entry, Report

__all__ = ["Entry", "FoundMlp", "Report", "find_mlps", "fuse", "record_preactivations"]


def fuse(model: nn.Module) -> Report:
    """Makes the MLPs of `model` run on the fused ops, and reports what it fused and what it left.

    Modules, parameters, state_dict keys and outputs stay the same. Calling it again is harmless,
    and picks up any changes made to the model since.
    """
    recognised = list(recognise(model))
    for module in model.modules():
        uninstall(module)
    report = Report()
    for name, found in recognised:
        programs = [program for pair in found.programs.values() for program in pair]
        obstacle = next(filter(None, (p.obstacle(found.module) for p in programs)), None)
        if programs and not obstacle:
            install(found.module, found.programs)
        for entry in _entries(name, found, obstacle):
            (report.fused if entry.op else report.left).append(entry)
    return report


def _entries(name: str, found: Recognised, obstacle: Obstacle | None) -> Iterator[Entry]:
    for match in found.matches:
        label = found.name_of(name, match.mlp.first.path)
        if obstacle:
            yield Entry(label, None, match.mlp.act, str(obstacle))
        else:
            op, reason = _op_and_reason(found, match)
            yield Entry(label, op, match.mlp.act, reason)
    for path, reason in found.reasons.items():
        yield Entry(found.name_of(name, path), reason=reason)


def _op_and_reason(found: Recognised, match: Match) -> tuple[str, str | None]:
    """The op that runs the MLP and, if it covers only a part, why."""
    module, mlp = found.module, match.mlp
    if mlp.last is None:
        if match.second_layer is None:
            return "linear_act", "no second layer follows in the same module"
        kind = original_class(child(module, match.second_layer)).__name__
        return "linear_act", f"{match.second_layer} ({kind}) runs separately"
    dropping = [mlp.last is None for mlp in _in_training(found, mlp)]
    for path in mlp.between:
        part = child(module, path)
        if type(part) not in (nn.Dropout, nn.Identity) or hooked(part):
            return "linear_act", f"{path} ({type(part).__name__}) acts between the layers"
        dropping.append(type(part) is nn.Dropout and part.p > 0)
    if obstacle := mlp.last.obstacle(module):
        return "linear_act", str(obstacle)
    return "mlp", "linear_act in training, for the dropout between" if any(dropping) else None


def _in_training(found: Recognised, mlp: Mlp) -> list[Mlp]:
    programs = [training for _, training in found.programs.values()]
    return [other for program in programs for other in program.mlps if other.first == mlp.first]
