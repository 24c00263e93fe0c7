"""Checks of arguments that users pass."""

import copy
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any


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
    for name in kept.keys() & {"metrics", "transform"}:
        kept[name] = copy.copy(kept[name]) if isinstance(kept[name], list | dict) else kept[name]
    return kept
