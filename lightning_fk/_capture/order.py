"""Follow whether a tensor's rows are still in the order of the batch's samples and tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_TRANSPOSES = {"transpose", "permute", "movedim", "swapaxes", "swapdims"}
_INDEXING = {"__getitem__", "index_select", "gather", "take_along_dim", "flip", "roll"}


class Order(NamedTuple):
    """`shuffles` lasts through any operation, and `places` only while the leading axes do."""

    # For the length of an axis, the permutation (n,) or (batch, n) that indexing has put on it.
    shuffles: tuple[tuple[int, Tensor], ...] = ()
    # For features (..., d), the number (...) of each row from before any axes were rearranged.
    places: Tensor | None = None
    has_lost_places: bool = False
    # For some of the n samples of a batch: n, and the number of each.
    part: tuple[int, Tensor] | None = None
    # The shapes of the tokens that the model has embedded, if none of them led to this tensor.
    other_tokens: tuple[torch.Size, ...] = ()

    @property
    def is_rearranged(self) -> bool:
        return self.places is not None and not _counts_up(self.places.flatten())

    @property
    def is_time_first(self) -> bool:
        """Whether (batch, tokens, d) has become (tokens, batch, d)."""
        places = self.places
        is_swapped = places is not None and places.ndim == 2 and _counts_up(places.T.flatten())
        return is_swapped and self.is_rearranged

    @property
    def shuffled_lengths(self) -> set[int]:
        return {length for length, _ in self.shuffles}

    def shuffled(self, index: Tensor) -> Order:
        """After indexing an axis with the permutation `index`, which may undo an earlier one."""
        shuffles, length = dict(self.shuffles), index.shape[-1]
        before = shuffles.pop(length, torch.arange(length, device="cpu"))
        before, index = torch.broadcast_tensors(before, index.cpu())
        if not _counts_up(after := before.gather(-1, index)):
            shuffles[length] = after
        return self._replace(shuffles=tuple(shuffles.items()))


def order_after(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    inputs: list[tuple[Tensor, Order]],
    result: Tensor,
) -> Order:
    """That of the `result` of `function`, given those of the `inputs` that come from the batch."""
    name = getattr(function, "__name__", "")
    if name in _RESHAPES | _TRANSPOSES | _INDEXING:
        inputs = [pair for pair in inputs if args and pair[0] is args[0]]
    if not inputs or result.is_nested:
        return Order()
    # A sum with a residual stream is in the order of that stream.
    source, order = max(inputs, key=lambda pair: (pair[0].numel(), *_tidiness(pair[1])))
    if name in _INDEXING and (index := _permutation(name, source, args[1:], kwargs)) is not None:
        order = order.shuffled(index)
    elif source.ndim and result.ndim:
        order = _with_part(order, _part_after(name, args, inputs, source, result))
    places = order.places
    if source.ndim == result.ndim == 2 and not result.is_floating_point():
        return _of_ids(order, source, result)
    if places is None and not order.has_lost_places and source.ndim > 2:
        places = torch.arange(source.shape[:-1].numel(), device="cpu").view(source.shape[:-1])
    if places is None:
        return order
    if name in _TRANSPOSES:
        moved = function(places[..., None].expand(source.shape), *args[1:], **kwargs)
        places = moved[..., 0] if moved.stride(-1) == 0 or source.shape[-1] == 1 else None
    elif name in _RESHAPES and result.ndim > 1 and result.shape[-1] == source.shape[-1]:
        places = places.reshape(result.shape[:-1])
    elif result.shape[:-1] != places.shape:
        places = None
    return order._replace(places=places, has_lost_places=places is None)


def _tidiness(order: Order) -> tuple[bool, bool]:
    is_rearranged = order.is_rearranged and not order.is_time_first
    return not (order.shuffles or is_rearranged), order.places is not None


def _of_ids(order: Order, source: Tensor, result: Tensor) -> Order:
    """Tokens have no axis of features yet, and may be put time first before they get one."""
    places = order.places if source.shape == getattr(order.places, "shape", None) else None
    is_transposed = result.shape == source.shape[::-1] and result.stride() == source.stride()[::-1]
    if is_transposed and _shares_memory(result, source) and min(source.shape) > 1:
        counting = torch.arange(source.numel(), device="cpu").view(source.shape)
        return order._replace(places=(counting if places is None else places).T)
    return order._replace(places=places if result.shape == source.shape else None)


def _part_after(
    name: str,
    args: Sequence[Any],
    inputs: list[tuple[Tensor, Order]],
    source: Tensor,
    result: Tensor,
) -> tuple[int, Tensor] | None:
    own = next(order.part for tensor, order in inputs if tensor is source)
    whole, numbers = own or (len(source), torch.arange(len(source), device="cpu"))
    if name in ("cat", "concat") and len(result) > len(source):
        parts = [order.part for _, order in inputs if order.part and order.part[0] == whole]
        joined = torch.cat([numbers[:0], *(part for _, part in parts)])
        return (whole, joined) if len(joined) == len(result) else None
    if name == "__getitem__" and isinstance(args[1], Tensor) and args[1].ndim == 1:
        return whole, numbers[args[1].cpu()]
    is_slice = (
        _shares_memory(result, source) and result.stride() == source.stride() and source.stride(0)
    )
    if is_slice and name in ("__getitem__", "chunk", "split") and len(result) < len(source):
        start = (result.storage_offset() - source.storage_offset()) // source.stride(0)
        return whole, numbers[start : start + len(result)]
    return own if len(result) == len(source) else None


def _with_part(order: Order, part: tuple[int, Tensor] | None) -> Order:
    """Parts that make up as many rows as the batch has could be taken for it."""
    if part is not None and part[0] == len(part[1]):
        return order.shuffled(part[1])._replace(part=None)
    return order._replace(part=part)


def _permutation(
    name: str, source: Tensor, others: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor | None:
    """The one that an indexing function puts on the first or second axis of `source`, if any."""
    values = [*others, *kwargs.values()]
    axis: Any
    if name == "__getitem__":
        parts = values[0] if isinstance(values[0], tuple) else (values[0],)
        indexed = [(i, part) for i, part in enumerate(parts) if isinstance(part, Tensor | list)]
        if not indexed or any(part is None or part is ... for part in parts[: indexed[-1][0]]):
            return None
        # In x[arange(n)[:, None], order], the first index only picks each sample's own row.
        axis, index = indexed[-1] if torch.as_tensor(indexed[-1][1]).ndim > 1 else indexed[0]
    elif name in ("flip", "roll"):
        axes = values[-1] if len(values) > (name == "roll") else ()
        axis, *more = [axes] if isinstance(axes, int) else axes or [-1]
        counting = torch.arange(source.shape[axis], device="cpu")
        index = counting.flip(0) if name == "flip" else counting.roll(values[0])
        if more:  # as in an image
            return None
    else:
        axis, index = sorted(values[:2], key=lambda value: isinstance(value, Tensor))
    axis, index = axis % source.ndim, torch.as_tensor(index)
    if index.ndim > 2 or (index.ndim == 2 and axis == 0):
        index = index.reshape(*index.shape[: axis + 1], -1)[..., 0]
    is_feature_axis = source.is_floating_point() and axis == source.ndim - 1
    if axis > 1 or is_feature_axis or index.dtype == torch.bool or not index.ndim:
        return None
    is_whole = index.shape[-1] == source.shape[axis] and _counts_up(index.sort().values)
    return index.long() if is_whole else None


def _counts_up(index: Tensor) -> bool:
    return bool((index == torch.arange(index.shape[-1], device=index.device)).all())


def _shares_memory(result: Tensor, source: Tensor) -> bool:
    """Also in inference mode, where torch keeps no note of views."""
    return result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
