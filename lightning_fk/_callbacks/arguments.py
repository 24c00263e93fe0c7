"""Checks of the arguments that the callbacks share."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any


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


def check_row_options(mask: object, max_rows: object, max_width: object) -> None:
    if mask is not None and mask is not False and not callable(mask):
        raise TypeError(
            f"`mask` must be a function of the batch, but got {type(mask).__name__}. Pass one such "
            "as `lambda batch: batch[1]`, None to use `attention_mask`, or False for no mask."
        )
    for name, value in (("max_rows", max_rows), ("max_width", max_width)):
        if value is not None:
            check_count(name, value, least=1)


def check_target_options(targets: object, ignore_index: object, max_classes: object) -> None:
    if targets is not None and targets is not False and not callable(targets):
        raise TypeError(
            f"`targets` must be a function of the batch, but got {type(targets).__name__}. Pass "
            "one such as `lambda batch: batch[1]`, None to find plain labels, or False for none."
        )
    if not isinstance(ignore_index, Integral | None):
        raise TypeError(f"`ignore_index` must be an integer or None, but got {ignore_index!r}.")
    check_count("max_classes", max_classes, least=2)


def checked_transforms(transform: Any, layers: tuple[str, ...]) -> dict[str, Any]:
    """`transform` as a function for each pattern of layer names."""
    if transform is None:
        return {}
    transforms = dict(transform) if isinstance(transform, Mapping) else {"**": transform}
    if not layers or not all(map(callable, transforms.values())):
        raise TypeError(
            "`transform` turns the outputs of `layers` into features. Pass `layers=`, and a "
            "function or a dict from layer names to functions."
        )
    return transforms
