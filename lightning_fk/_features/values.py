"""Find the features in what passes through a module."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.utils import _pytree as pytree

from lightning_fk._features.layers import Axes
from lightning_fk._features.sharding import whole
from lightning_fk._stats.rows import Rows

Key = str | int | None
# What tells the sequences apart in flat rows: their lengths, or a PackedSequence less its data.
Packing = list[int] | tuple[Any, ...] | None


def tensors_in(value: Any, depth: int = 6) -> list[Tensor]:
    """The tensors in nested containers. This runs none of the user's code, and ends on a cycle."""
    if isinstance(value, Tensor):
        return [value]
    is_holder = isinstance(value, Distribution | Mapping) or is_dataclass(type(value))
    if is_holder and not isinstance(value, dict):
        value = getattr(value, "__dict__", ())
    if not (depth and isinstance(value, dict | list | tuple)):
        return []
    parts = dict.values(value) if isinstance(value, dict) else value
    return [tensor for part in parts for tensor in tensors_in(part, depth - 1)]


def first_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (*args, *kwargs.values(), None)[0]


def candidates_in(output: Any, inputs: tuple[Any, ...]) -> dict[Key, Any]:
    """What could be the features in a layer's `output`, by key or index, the likeliest first.

    Each is a real tensor of 2 or more dimensions, which passes over a loss, or a PackedSequence.
    A dict that also hands on its `inputs` has what the layer made before those.
    """
    if isinstance(output, PackedSequence) or (isinstance(output, Tensor) and output.ndim):
        return {None: output}
    if isinstance(output, Mapping):
        # A layer that adds to the dict that it was given puts its own entries last.
        is_given = any(output is given for given in inputs)
        handed_on = [] if is_given else tensors_in(inputs)
        items = list(output.items())[:: -1 if is_given else 1]
        is_old = [any(value is given for given in handed_on) for _, value in items]
        items = [x for old in (False, True) for i, x in enumerate(items) if is_old[i] == old]
    elif isinstance(output, list | tuple):
        items = list(enumerate(output))
    else:
        items = [(None, pytree.tree_leaves(output))]
    found = {key: _first_features(value) for key, value in items}
    return {key: value for key, value in found.items() if value is not None}


def features_in(name: str, output: Any, inputs: tuple[Any, ...] = (), key: str = "") -> Any:
    """The tensor or PackedSequence under `key` in the `output` of the layer `name`."""
    candidates = candidates_in(output, inputs)
    for found, value in candidates.items():
        if not key or str(found) == key:
            return value
    keys = [found for found in candidates if found is not None]
    raise NoFeaturesError(name, f"features only under {keys}" if keys else type(output).__name__)


def tensor_of(value: Any) -> Tensor:
    return value.data if isinstance(value, PackedSequence) else value


def with_data(value: Any, data: Tensor) -> Any:
    """The tensor or PackedSequence `value`, with `data` as its numbers."""
    return PackedSequence(data, *value[1:]) if isinstance(value, PackedSequence) else data


def shape_of(tensor: Tensor) -> torch.Size:
    """The shape of `tensor`, in which the ragged axis of a nested one has length 1."""
    return torch.Size([tensor.size(0), 1, tensor.size(-1)]) if tensor.is_nested else tensor.shape


def packing_of(value: Any) -> Packing:
    if isinstance(value, PackedSequence):
        return value.batch_sizes, value.sorted_indices, value.unsorted_indices
    return [len(sequence) for sequence in value.unbind()] if value.is_nested else None


def dense(features: Tensor) -> Tensor:
    """A plain tensor for a DTensor, or for the nested one that nn.TransformerEncoder can make."""
    return torch.cat(features.unbind()) if features.is_nested else whole(features)


def unpacked(features: Tensor, packing: Packing) -> Rows:
    """Flat rows as (batch, tokens, d) again, padded at the end."""
    if packing is None:
        return Rows(features)
    if isinstance(packing, list):
        lengths = torch.tensor(packing, device="cpu")
        padded = torch.nn.utils.rnn.pad_sequence(features.split(packing), batch_first=True)
    else:
        padded, lengths = pad_packed_sequence(PackedSequence(features, *packing), batch_first=True)
    keep = torch.arange(padded.shape[1], device="cpu") < lengths[:, None]
    keep = keep.view(*keep.shape, *[1] * (padded.ndim - 3)).expand(padded.shape[:-1])
    return Rows(padded, keep.to(padded.device))


def with_replaced(output: Any, old: Tensor, new: Tensor) -> Any:
    """`output` with `new` in the place of its tensor `old`."""
    if new is old:
        return output
    if output is old:
        return new
    return pytree.tree_map(lambda leaf: new if leaf is old else leaf, output)


def mean_over(tensor: Tensor, axes: Axes) -> Tensor:
    """The features of a map, in float32 at least. With no `axes`, the rows as they are."""
    if not axes:
        return dense(tensor)
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return whole(tensor).flatten(axes[0], axes[-1]).mean(dim=axes[0], dtype=dtype)


def transformed(name: str, transform: Callable[[Any], Tensor], output: Any) -> Tensor:
    features = transform(output)
    if not isinstance(features, Tensor) or not features.ndim:
        raise NoFeaturesError(name, f"{type(features).__name__} from `transform`")
    return features


def _first_features(value: Any) -> Any:
    for leaf in pytree.tree_leaves(value, lambda part: isinstance(part, PackedSequence)):
        is_tensor = isinstance(leaf, Tensor) and leaf.ndim > 1
        if (is_tensor and (leaf.is_floating_point() or leaf.is_complex())) or isinstance(
            leaf, PackedSequence
        ):
            return leaf
    return None


class Width:
    """The width of one module's features, which is 0 until it has run and then may not change."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.value = 0

    def checked(self, features: Tensor) -> Tensor:
        if features.is_complex():
            # Their kernel is then the real part of the complex inner product.
            features = torch.view_as_real(features.resolve_conj()).flatten(-2)
        if features.ndim == 1:
            # A model that calls `squeeze()` drops the batch axis of a last batch of one row.
            if len(features) != self.value:
                raise NoFeaturesError(self.name, f"shape {tuple(features.shape)}")
            features = features[None]
        if self.value not in (0, features.shape[-1]):
            raise ValueError(
                f"The feature width at {self.name!r} changed from {self.value} to "
                f"{features.shape[-1]}. A kernel has one width: name a module that is used at one "
                "place in the model, and whose last dimension does not vary."
            )
        self.value = features.shape[-1]
        return features


class NoFeaturesError(TypeError):
    """Takes the name of a layer, and what it returned."""

    def __str__(self) -> str:
        name, found = self.args
        return (
            f"The layer {name!r} returned {found}, but features must be a tensor (batch, ..., d). "
            "In `layers=`, name a module that returns one, or pass a `transform=`."
        )
