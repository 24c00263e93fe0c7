"""Find modules by name or by pattern."""

import difflib
import re
from collections.abc import Iterable

from torch import nn

# Stands for the model itself, whose own name is empty.
WHOLE_MODEL = "<model>"


def named_module(model: nn.Module, name: str, argument: str) -> nn.Module:
    """The submodule called `name`, which the user gave as `argument`."""
    modules = _submodules(model)
    if name in modules or name == WHOLE_MODEL:
        return modules.get(name, model)
    near = [other for other in modules if other.endswith(f".{name}")]
    near = list(dict.fromkeys(near + difflib.get_close_matches(name, modules)))[:5]
    hint = f"Did you mean {_listed(near)}?" if near else f"It has {_listed(list(modules))}."
    raise ValueError(
        f"{type(model).__name__} has no module {name!r}, given in `{argument}=`. {hint} "
        "Use a name from `named_modules()`."
    )


def named_layers(model: nn.Module, patterns: Iterable[str]) -> dict[str, nn.Module]:
    """The submodules that `patterns` name, each of which must name at least one."""
    layers: dict[str, nn.Module] = {}
    for pattern in patterns:
        found = {
            name: module
            for name, module in _submodules(model).items()
            if matches(pattern, name) and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        }
        layers |= found or {pattern: named_module(model, pattern, "layers")}
    return layers


def matches(pattern: str, name: str) -> bool:
    """In `pattern`, * stands for any text without a dot, and ** for any text."""
    expression = re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", r"[^.]*")
    return re.fullmatch(expression, name) is not None


def _submodules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if name}


def _listed(names: list[str], most: int = 12) -> str:
    shown = ", ".join(map(repr, names[:most])) or "no submodules"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
