"""Checks of arguments that users pass."""

import math
from numbers import Integral, Real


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
