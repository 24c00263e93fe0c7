"""Find modules by name, by pattern, or as the repeated blocks of a model."""

import difflib
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

from lightning_fk._features.layers import has_matrix
from lightning_fk._messages import listed

# Stands for the model itself, whose own name is empty.
WHOLE_MODEL = "<model>"
_KEYED = re.compile(r"(.+)\[(.+)\]")
_LISTS = (nn.ModuleList, nn.ModuleDict)


class Place(NamedTuple):
    """What a name such as "body", "body.encode" or "body[embedding]" stands for."""

    module: nn.Module
    path: str  # the module's own name
    method: str = ""  # if it is not the module itself that is called
    key: str = ""  # of an entry in its output


def find_place(model: nn.Module, name: str) -> Place | None:
    if (module := module_at(model, name)) is not None:
        # DDP calls the model itself to run a `training_step`, whose result a hook would get too.
        return Place(module, name, "forward" if module is model else "")
    if keyed := _KEYED.fullmatch(name):
        place = find_place(model, keyed[1])
        return place and place._replace(key=keyed[2])
    path, _, method = name.rpartition(".")
    module = module_at(model, path)
    is_method = module is not None and inspect.isfunction(getattr(type(module), method, None))
    return Place(module, path, method) if module is not None and is_method else None


def module_at(model: nn.Module, path: str) -> nn.Module | None:
    """Quick enough to ask for each batch."""
    module: nn.Module | None = model
    for part in () if path == WHOLE_MODEL else path.split("."):
        # The table of a scripted module has no `get`.
        children = {} if module is None else module._modules
        module = children[part] if part in children else None  # noqa: SIM401
    return module


def named_place(model: nn.Module, name: str, argument: str) -> Place:
    """The place called `name`, which the user gave as `argument`."""
    if place := find_place(model, name):
        return place
    modules = _submodules(model)
    near = [other for other in modules if other.endswith(f".{name}")]
    near = list(dict.fromkeys(near + difflib.get_close_matches(name, modules)))[:5]
    hint = f"Did you mean {listed(near)}?" if near else f"It has {listed(list(modules))}."
    raise ValueError(
        f"{type(model).__name__} has no module {name!r}, given in `{argument}=`. {hint} "
        "Use a name from `named_modules()`."
    )


def layer_names(model: nn.Module, patterns: Iterable[str]) -> list[str]:
    """The names that fit `patterns`, each of which must name at least one place."""
    names: list[str] = []
    for pattern in patterns:
        modules = _submodules(model).items()
        found = [
            name for name, m in modules if matches(pattern, name) and not isinstance(m, _LISTS)
        ]
        if not found:
            named_place(model, pattern, "layers")
        names += found or [pattern]
    return list(dict.fromkeys(names))


def repeated_blocks(model: nn.Module) -> list[str]:
    """The outermost blocks that have numbered siblings of their class, or else such layers."""
    blocks = list(_repeated(model, "", are_layers=False))
    blocks = blocks or list(_repeated(model, "", are_layers=True))
    first_names = dict(model.named_modules())  # A module that two others hold has two names.
    return [name for name in blocks if name in first_names]


def matches(pattern: str, name: str) -> bool:
    """In `pattern`, * stands for any text without a dot, and ** for any text."""
    expression = re.escape(pattern).replace(r"\*\*", ".*").replace(r"\*", r"[^.]*")
    return re.fullmatch(expression, name) is not None


def is_within(name: str, outer: str) -> bool:
    return outer in (name, WHOLE_MODEL) or name.startswith(f"{outer}.")


def is_copy_of(model: nn.Module, name: str, original: str) -> bool:
    """Whether two modules of `model` have the same last name, and the same layers and sizes."""
    is_namesake = name.rpartition(".")[2] == original.rpartition(".")[2]
    return is_namesake and repr(module_at(model, name)) == repr(module_at(model, original))


def _repeated(parent: nn.Module, prefix: str, *, are_layers: bool) -> Iterator[str]:
    kinds = defaultdict(list)
    for name, child in parent.named_children():
        is_block = any(map(has_matrix, child.children()))
        if has_matrix(child) and is_block != are_layers and not isinstance(child, _LISTS):
            kinds[re.sub(r"\d+", "", name), type(child)].append(name)
    repeated = {name for names in kinds.values() if len(names) > 1 for name in names}
    for name, child in parent.named_children():
        if name in repeated:
            yield prefix + name
        else:
            yield from _repeated(child, f"{prefix}{name}.", are_layers=are_layers)


def _submodules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
