"""Reads an activation from a command line. It alone imports a user's file."""

import importlib.util
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from actfuse.activations import lookup
from actfuse.activations.builtin import BUILT_IN
from actfuse.activations.definition import check_name, get_activation

_NAMED = re.compile(
    r"\s*(?P<name>[A-Za-z_]\w*)\s*(?P<of_x>\(\s*x\s*\))?\s*=(?!=)\s*(?P<rest>.*)", re.S
)
_IN_FILE = re.compile(r"(?P<path>.+\.py):(?P<attribute>\w*)\s*")


class NamedActivation(NamedTuple):
    name: str | None  # a word for folders, tables and figures; None for a formula without one
    act: str  # its identity: what models, checkpoints and other processes take


def parse_act_option(option: str) -> NamedActivation:
    """Reads "gelu", "x tanh(e^x)", "telu = x tanh(e^x)", "mine.py:Star" or "s = mine.py:Star".

    It runs the file that `option` names. So give it what the user typed, and never stored text.
    """
    named = _NAMED.fullmatch(option)
    name, text = (named["name"], named["rest"]) if named else (None, option)
    if name in ("y", "f"):  # as in "f(x) = ...", which names nothing
        name = None
    if in_file := _IN_FILE.fullmatch(text):
        name = name or in_file["attribute"]
        act = get_activation(_load(Path(in_file["path"]), in_file["attribute"])).name
    else:
        act = get_activation(text).name
    if name is None:
        return NamedActivation(
            text if text in lookup.defined else act if act in BUILT_IN else None, act
        )
    if name != act:
        check_name(name)
    return NamedActivation(name, act)


def _load(path: Path, attribute: str) -> Any:
    path = path.expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    spec = importlib.util.spec_from_file_location(f"_actfuse_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # as for a script, so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # the user's own code
        raise ValueError(f"importing {path} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    found = getattr(module, attribute, None)
    if not callable(found):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == spec.name]
        raise ValueError(
            f"{path} has no function or module named {attribute!r}; "
            f"it defines {', '.join(own) or 'none'}"
        )
    return found
