"""Checks of the arguments that the callbacks share."""

import math
from collections.abc import Sequence
from numbers import Integral, Real


def checked_layers(head: object, layers: Sequence[str]) -> tuple[str, ...]:
    """`layers` as a tuple, given that they and `head` are names."""
    layers = (layers,) if isinstance(layers, str) else tuple(layers)
    names = layers if head is None or head is False else (head, *layers)
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(
                f"`head` and `layers` take names from `named_modules()`, but got {name!r}. "
                "Pass a string such as 'model.fc'."
            )
    if head is False and not layers:
        raise ValueError("With `head=False` there is nothing to watch. Name modules in `layers=`.")
    return layers


def check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, but got {value!r}.")


def is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
