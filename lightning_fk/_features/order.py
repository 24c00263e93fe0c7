"""Follow whether a tensor's rows are still in the order of the batch's samples and tokens.

Up to the first layer, this is read from the values. From there on it is read from autograd's graph.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_fk._torch import Node, saved_indices, saved_setting

Index = NDArray[np.int64]

_RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
_MOST_COMPARED_NUMBERS = 256  # of each sample


class Order(NamedTuple):
    """`shuffles` lasts through any operation, and `places` only while the leading axes do."""

    # For the length of an axis, the permutation (n,) or (batch, n) that indexing has put on it.
    shuffles: tuple[tuple[int, Index], ...] = ()
    # For features (..., d) whose axes were rearranged, the number (...) that each row had before.
    places: Index | None = None
    has_lost_places: bool = False
    # For some of the n samples of a batch: n, and the number of each.
    part: tuple[int, Index] | None = None
    # The shapes of the tokens that the model has embedded, but that did not lead to this tensor.
    other_tokens: tuple[torch.Size, ...] = ()
    is_shared: bool = False  # whether the module's calls make the features of several layers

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
    def is_plain(self) -> bool:
        """Whether the rows can be paired with the batch's mask and labels as they are."""
        return not (self.shuffles or self.is_rearranged or self.other_tokens)

    @property
    def shuffled_lengths(self) -> set[int]:
        return {length for length, _ in self.shuffles}

    def shuffled(self, index: Index) -> Order:
        """The order after indexing an axis with `index`, which may undo an earlier permutation."""
        shuffles, length = dict(self.shuffles), index.shape[-1]
        before, index = np.broadcast_arrays(shuffles.pop(length, np.arange(length)), index)
        if not _counts_up(after := np.take_along_axis(before, index, -1)):
            shuffles[length] = after
        return self._replace(shuffles=tuple(shuffles.items()))

    def through(self, source: torch.Size, result: torch.Size) -> Order:
        """The order after an operation that moves no rows, given the shapes before and after."""
        order = self if source[:1] == result[:1] else self._replace(part=None)
        leading = source[:-1] if self.places is None else self.places.shape
        if (self.places is None and len(source) < 3) or leading == result[:-1]:
            return order
        return order._replace(places=None, has_lost_places=True)


def order_of_input(tensor: Tensor, entries: Iterable[Tensor]) -> Order:
    """The order of a first layer's input, if its rows are those of one of the batch's `entries`."""
    alike = [x for x in entries if (x.dtype, x.ndim) == (tensor.dtype, tensor.ndim) and x.ndim > 1]
    if not alike or any(tensor is entry for entry in alike):
        return Order()
    orders = []
    for entry in alike:
        if (index := _index_of_rows(tensor, entry)) is not None:
            orders.append(Order().shuffled(index))
        has_tokens = tensor.ndim == (3 if tensor.is_floating_point() else 2)
        if has_tokens and (index := _index_of_rows(tensor.transpose(0, 1), entry)) is not None:
            places = np.arange(tensor.shape[:2].numel()).reshape(len(entry), -1).T
            orders.append(Order(places=places).shuffled(index))
    return next((order for order in orders if order.is_plain), orders[0] if orders else Order())


def order_after(
    node: Node, output: int, result: torch.Size, inputs: Sequence[tuple[torch.Size, Order]]
) -> Order:
    """The order of one `output` of an operation, from its `inputs` that come from the batch."""
    kind = node.name().partition("Backward")[0]
    # A sum with a residual stream is in the order of that stream.
    source, order = max(inputs, key=lambda pair: (pair[0].numel(), *_tidiness(pair[1])))
    if not (source and result):
        return order
    if kind == "Cat" and saved_setting(node, "dim") % len(result) == 0 and len(inputs) > 1:
        return _joined(order.through(source, result), [part for _, part in inputs], result[0])
    if indexing := _indexing(kind, node, output, source):
        return _indexed(order, *indexing, source, result)
    if kind in ("Transpose", "Permute") and len(source) > 2 and not order.has_lost_places:
        return _transposed(order, _new_axes(kind, node, len(source)), source)
    if kind in _RESHAPES and len(result) > 1 and result[-1] == source[-1]:
        places = None if order.places is None else order.places.reshape(result[:-1])
        return order._replace(places=places, part=order.part if source[0] == result[0] else None)
    return order.through(source, result)


def _index_of_rows(tensor: Tensor, entry: Tensor) -> Index | None:
    """For each sample of `tensor`, its place in `entry`, if all are there.

    The second axis may have been cut short, as when padding is trimmed.
    """
    if len(tensor) != len(entry) or tensor.shape[2:] != entry.shape[2:] or not tensor.numel():
        return None
    places = defaultdict(list)
    for place, row in enumerate(_row_bytes(entry[:, : tensor.shape[1]])):
        places[row].append(place)
    index = []
    for row in _row_bytes(tensor):
        if not (equal := places[row]):
            return None
        index.append(equal.pop(0) if len(equal) > 1 else equal[0])
    return np.array(index)


def _row_bytes(tensor: Tensor) -> list[bytes]:
    rows = tensor.detach().flatten(1)
    # An odd step meets every column of an image whose width is a power of two.
    rows = rows[:, :: (rows.shape[1] // _MOST_COMPARED_NUMBERS) | 1]
    return [row.tobytes() for row in rows.cpu().double().numpy()]


def _tidiness(order: Order) -> tuple[bool, bool]:
    is_rearranged = order.is_rearranged and not order.is_time_first
    return not (order.shuffles or is_rearranged), not order.has_lost_places


def _indexing(kind: str, node: Node, output: int, source: torch.Size) -> tuple[int, Index] | None:
    """The first or second axis of `source` and the index that the operation applies to it."""
    if kind in ("Flip", "Roll"):
        axes = [axis % len(source) for axis in saved_setting(node, "dims")]
        if not axes or (axis := min(axes)) > 1:
            return None
        counting = np.arange(source[axis])
        if kind == "Flip":
            return axis, counting[::-1]
        return axis, np.roll(counting, saved_setting(node, "shifts")[axes.index(axis)])
    if kind in ("Slice", "Split", "SplitWithSizes"):
        if saved_setting(node, "dim") % len(source):
            return None
        return 0, np.arange(source[0])[_slice_of(kind, node, output)]
    if kind == "Index":
        indices = saved_indices(node, "indices")
        axis, index = len(indices) - 1, indices[-1]
    elif kind in ("IndexSelect", "Gather"):
        axis, (index,) = saved_setting(node, "dim") % len(source), saved_indices(node, "index")
    else:
        return None
    if index is None or axis > 1 or not index.ndim or not index.numel():
        return None
    if index.dtype == torch.bool:
        return (axis, np.flatnonzero(index.cpu().numpy())) if index.ndim == 1 else None
    if index.ndim > 2 or (index.ndim == 2 and axis == 0):
        index = index.reshape(*index.shape[: axis + 1], -1)[..., 0]
    return axis, index.cpu().numpy().astype(np.int64) % source[axis]


def _slice_of(kind: str, node: Node, output: int) -> slice:
    if kind == "Slice":
        return slice(*(saved_setting(node, name) for name in ("start", "end", "step")))
    if kind == "Split":
        size = saved_setting(node, "split_size")
        return slice(output * size, (output + 1) * size)
    sizes = saved_setting(node, "split_sizes")
    return slice(sum(sizes[:output]), sum(sizes[: output + 1]))


def _indexed(
    order: Order, axis: int, index: Index, source: torch.Size, result: torch.Size
) -> Order:
    after = order.through(source, result)
    if axis == len(source) - 1:  # These are features, and no rows.
        return after
    if axis == 0:
        whole, numbers = order.part or (source[0], np.arange(source[0]))
        return _with_part(after, whole, numbers[index])
    is_permutation = index.shape[-1] == source[axis] and _counts_up(np.sort(index))
    return after.shuffled(index) if is_permutation else after


def _joined(order: Order, parts: list[Order], length: int) -> Order:
    """The order after `parts` are put together along the first axis, which gets this `length`."""
    known = [part.part for part in parts if part.part]
    if len({whole for whole, _ in known}) != 1:
        return order
    numbers = np.concatenate([numbers for _, numbers in known])
    return _with_part(order, known[0][0], numbers) if len(numbers) == length else order


def _with_part(order: Order, whole: int, numbers: Index) -> Order:
    """Parts that make up as many rows as the batch has could be taken for the batch."""
    if whole == len(numbers):
        return order.shuffled(numbers)._replace(part=None)
    return order._replace(part=(whole, numbers))


def _new_axes(kind: str, node: Node, count: int) -> list[int]:
    if kind == "Permute":
        return [axis % count for axis in saved_setting(node, "dims")]
    axes, first, second = list(range(count)), *(saved_setting(node, f"dim{i}") for i in (0, 1))
    axes[first], axes[second] = axes[second], axes[first]
    return axes


def _transposed(order: Order, axes: list[int], source: torch.Size) -> Order:
    places = order.places
    if places is None:
        places = np.arange(source[:-1].numel()).reshape(source[:-1])
    if axes[-1] != len(source) - 1 or places.shape != source[:-1]:
        return order._replace(places=None, has_lost_places=True, part=None)
    return order._replace(places=places.transpose(axes[:-1]), part=None)


def _counts_up(index: Index) -> bool:
    return bool((index == np.arange(index.shape[-1])).all())
