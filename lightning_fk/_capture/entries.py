"""The tensors in a batch, each under a name that a user would recognise."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def entries_of(batch: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """At any depth. A name joins keys, attributes and indices with dots, as in "0.lengths"."""
    for key, value in _parts(batch):
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif not isinstance(value, str | bytes | int | float):
            yield from entries_of(value, f"{prefix}{key}.")


def named_entry(batch: Any, name: str, argument: str) -> Tensor:
    """The one whose name is `name`, or ends in it."""
    entries = dict(entries_of(batch))
    found = [name] if name in entries else [key for key in entries if key.endswith(f".{name}")]
    if len(found) != 1:
        raise ValueError(
            f"`{argument}={name!r}` must name one tensor in the batch, which has {list(entries)}. "
            "Pass one of those, or a function of the batch."
        )
    return entries[found[0]]


def count_samples(batch: Any) -> int | None:
    """The length of the first tensor in `batch`."""
    tensors = [batch] if isinstance(batch, Tensor) else (x for _, x in entries_of(batch))
    return next((tensor.size(0) for tensor in tensors if tensor.ndim), None)


def _parts(batch: Any) -> Any:
    if type(batch) in (list, tuple):
        return enumerate(batch)
    if hasattr(batch, "_asdict"):
        return batch._asdict().items()
    if isinstance(batch, Mapping):
        return batch.items()
    if is_dataclass(batch):
        return [(field.name, getattr(batch, field.name)) for field in fields(batch)]
    if hasattr(batch, "attention_mask"):
        return [("attention_mask", batch.attention_mask)]
    return enumerate(batch) if isinstance(batch, Sequence) and not isinstance(batch, str) else ()
