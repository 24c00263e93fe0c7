"""Checks of arguments that users pass."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, but got {value!r}.")


def is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_writer(writer: object) -> None:
    if writer is not None and not hasattr(writer, "add_histogram"):
        raise TypeError(
            f"`writer` must be a SummaryWriter, but got {type(writer).__name__}. Pass "
            "`torch.utils.tensorboard.SummaryWriter(folder)`, or a logger's `experiment`."
        )


def kept_arguments(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments among a constructor's `variables`, apart from the caller's own containers."""
    kept = {name: variables[name] for name in variables if name not in ("self", "__class__")}
    if not isinstance(kept.get("layers"), str | None):
        kept["layers"] = tuple(kept["layers"])
    return {
        name: value if name == "probe" and not isinstance(value, np.generic) else plain(value)
        for name, value in kept.items()
    }


def plain(value: Any) -> Any:
    """`value` in Python's own types, which `torch.load(weights_only=True)` can read."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)  # of an Enum too, whose `str` is its name
    if isinstance(value, Mapping):
        return {plain(key): plain(part) for key, part in value.items()}
    if isinstance(value, Sequence) and not callable(value):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value
