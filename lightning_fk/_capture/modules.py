"""Find modules by name, find the head, and read its weights."""

import difflib
from contextlib import suppress

import torch
from torch import nn

from lightning_fk._capture.isolation import eval_mode, fixed_randomness
from lightning_fk._math.head import Head

# How timm and transformers models name their own head.
_HEAD_GETTERS = ("get_classifier", "get_output_embeddings")


def named_module(model: nn.Module, name: str, argument: str) -> nn.Module:
    """The submodule called `name`, which the user gave as `argument`."""
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    if name in modules:
        return modules[name]
    near = [other for other in modules if other.endswith(f".{name}")]
    near = list(dict.fromkeys(near + difflib.get_close_matches(name, modules)))[:5]
    hint = f"Did you mean {_listed(near)}?" if near else f"It has {_listed(list(modules))}."
    raise ValueError(
        f"{type(model).__name__} has no module {name!r}, given in `{argument}=`. {hint} "
        "Use a name from `named_modules()`."
    )


def named_head(model: nn.Module, name: str) -> nn.Linear:
    module = named_module(model, name, "head")
    if isinstance(module, nn.Linear):
        return module
    inside = [n for n, child in module.named_modules(prefix=name) if isinstance(child, nn.Linear)]
    example = f", such as {inside[-1]!r}" if inside else ""
    raise ValueError(
        f"The head {name!r} is a {type(module).__name__}, but must be an nn.Linear. Name the last "
        f"linear layer{example}, or watch this module's output with `layers=[{name!r}]`."
    )


def guess_head(model: nn.Module, device: torch.device) -> str:
    """The name of the head that a submodule declares, else of the last nn.Linear defined.

    A model in which nothing trains is likely a teacher, so its head comes after any that trains.
    """
    names: dict[nn.Linear, str] = {
        module: n for n, module in model.named_modules() if isinstance(module, nn.Linear)
    }
    # A model's `get_classifier` may turn out to build a layer, and so draw random numbers.
    with fixed_randomness(device):
        declared = [(owner, head) for owner in model.modules() for head in _declared_heads(owner)]
    for candidates in (
        [head for owner, head in declared if _trains(owner)],
        [linear for linear in names if _trains(linear)],
        [head for _, head in declared],
        list(names),
    ):
        if found := [names[module] for module in candidates if module in names]:
            return found[-1]
    raise ValueError(
        f"No head found: {type(model).__name__} has no nn.Linear. To watch features without a "
        "head, pass `head=False` and name the modules that output them in `layers=`."
    )


def attached_head(linear: nn.Linear) -> Head:
    """The head's weights, with their gradients."""
    # In training mode, merely reading a spectrally normalised weight advances its power iteration.
    with eval_mode(linear):
        return Head(linear.weight, linear.bias)


def snapshot_head(linear: nn.Linear) -> Head:
    with torch.no_grad():
        return attached_head(linear).snapshot()


def _declared_heads(module: nn.Module) -> list[nn.Linear]:
    heads = []
    for getter in _HEAD_GETTERS:
        # A backbone may inherit the method and have no head to return.
        with suppress(AttributeError, NotImplementedError, TypeError):
            heads.append(getattr(module, getter)())
    return [head for head in heads if isinstance(head, nn.Linear)]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _listed(names: list[str], most: int = 12) -> str:
    shown = ", ".join(map(repr, names[:most])) or "no submodules"
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
