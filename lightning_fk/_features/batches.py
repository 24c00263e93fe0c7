"""What a batch holds: its tensors by name, its mask of padding, and its targets."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_fk._features.marks import Mark
from lightning_fk._features.options import CaptureOptions, MaskOption
from lightning_fk._torch import is_strided

_MOST_DEPTH = 8  # A batch may hold itself, as the nodes of a tree do.


def entries_of(batch: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in `batch`. A name joins keys, attributes and indices, as in "0.lengths"."""
    for key, value in _parts(batch):
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif not isinstance(value, str | bytes | int | float) and prefix.count(".") < _MOST_DEPTH:
            yield from entries_of(value, f"{prefix}{key}.")


def named_tensors(batch: Any) -> dict[str, Tensor]:
    return {"": batch} if isinstance(batch, Tensor) else dict(entries_of(batch))


def named_entry(batch: Any, name: str, argument: str) -> Tensor:
    """The tensor in `batch` whose name is `name`, or ends in it."""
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
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if isinstance(first, PackedSequence):
        return int(first.batch_sizes[0])
    return next((tensor.size(0) for tensor in tensors_of_batch(batch) if tensor.ndim), None)


def tensors_of_batch(batch: Any) -> list[Tensor]:
    return [batch] if isinstance(batch, Tensor) else [tensor for _, tensor in entries_of(batch)]


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A copy of `batch`, in containers of the same classes, with `function` on each tensor."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, PackedSequence):  # Its lengths must stay on the CPU.
        data, sizes, *indices = batch
        return PackedSequence(function(data), sizes, *map_tensors(function, indices))
    if isinstance(batch, list | tuple):
        parts = [map_tensors(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, Mapping) and hasattr(batch, "apply"):  # A TensorDict checks its device.
        return batch.apply(function)
    if isinstance(batch, MutableMapping):
        mapped = copy.copy(batch)
        for key, value in list(batch.items()):
            mapped[key] = map_tensors(function, value)
        return mapped
    if is_dataclass(type(batch)):
        mapped = copy.copy(batch)
        for name, value in _parts(batch):
            object.__setattr__(mapped, name, map_tensors(function, value))  # It may be frozen.
        return mapped
    return batch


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


_NAMED_AS_LENGTHS = re.compile(r"len(gth)?s?$", re.IGNORECASE)
_NAMED_AS_MASK = re.compile(r"mask|pad", re.IGNORECASE)
# Fewer tokens could be equal by chance.
_LEAST_PADDING = 4


class Mask(NamedTuple):
    """Positive for the rows that count, or if `is_lengths`, how many do in each sequence."""

    values: Tensor
    name: str
    is_lengths: bool = False
    has_rivals: bool = False  # whether the batch has other masks, of other sequences
    is_of_batch: bool = True  # if not, it is from a call, whose axes may be in another order
    is_weak: bool = False  # whether it may be true throughout though there is padding

    def for_tokens(self, count: int, *, is_checked: bool) -> Tensor:
        """If it `is_checked`, lengths beyond `count` give a longer mask, which will not fit."""
        if not self.is_lengths:
            return self.values
        count = max(count, int(self.values.max())) if is_checked else count
        return torch.arange(count, device=self.values.device) < self.values[:, None]


def find_mask(batch: Any, option: MaskOption) -> Mask | None:
    """The mask of `batch` that the monitor's `mask=` asks for."""
    if option is None:
        found = [
            (name, tensor)
            for name, tensor in entries_of(batch)
            if "attention_mask" in name.rpartition(".")[2] and tensor.ndim > 1
        ]
        # A mask with more axes than another is that of images, or of pairs of tokens.
        found.sort(key=lambda entry: entry[1].ndim)
        has_rivals = len(found) > 1 and found[1][1].ndim == found[0][1].ndim
        return Mask(found[0][1], found[0][0], has_rivals=has_rivals) if found else None
    if isinstance(option, str):
        tensor = named_entry(batch, option, "mask")
        return Mask(tensor, option, is_lengths=tensor.ndim == 1 and _holds_integers(tensor))
    mask = option(batch) if option else None
    if not isinstance(mask, Tensor | None):
        raise TypeError(
            f"`mask` returned {type(mask).__name__}. Return a tensor (batch, tokens) or "
            "(batch,) that is true for the rows that count, or None if all do."
        )
    return None if mask is None else Mask(mask, "`mask=`")


def signs_of_padding(batch: Any, rows: torch.Size) -> list[str]:
    """The entries of `batch` that look like the lengths or the mask of `rows`, and mark padding.

    `rows` is (batch, tokens) or (batch × tokens,).
    """
    return [name for name, tensor in entries_of(batch) if _marks_padding(name, tensor, rows, batch)]


def padding_token(batch: Any, rows: torch.Size) -> int | None:
    """A token of `batch` that occurs only in runs of several lengths at the ends of sequences."""
    for ids in filter(_are_tokens, tensors_of_batch(batch)):
        # A step may shift the tokens, and so drop one.
        if ids.numel() and rows.numel() in (ids.numel(), ids.numel() - len(ids)):
            token = ids[:, -1].cpu().mode().values.item()
            is_token = ids == token
            runs = is_token.flip(1).cumprod(dim=1).sum(dim=1)
            if runs.sum() == is_token.sum() and runs.max() - runs.min() >= _LEAST_PADDING:
                return int(token)
    return None


def are_lengths(values: Tensor, batch: Any) -> bool:
    """Whether an entry (batch, tokens, ...) of `batch` has one value beyond each of `values`."""
    if values.ndim != 1 or not _holds_integers(values) or not len(values) or values.min() < 1:
        return False
    for _, entry in entries_of(batch):
        if is_strided(entry) and entry.ndim > 1 and len(entry) == len(values):
            beyond = torch.arange(entry.shape[1], device=values.device) >= values[:, None]
            padding, real = entry[beyond.to(entry.device)], entry[~beyond.to(entry.device)]
            fits = len(padding) >= _LEAST_PADDING and values.max() <= entry.shape[1]
            if fits and (padding == padding[0]).all() and (real != padding[0]).float().mean() > 0.5:
                return True
    return False


def _marks_padding(name: str, tensor: Tensor, rows: torch.Size, batch: Any) -> bool:
    if not (is_strided(tensor) and tensor.ndim and len(tensor)):
        return False
    tokens, rest = divmod(rows.numel(), len(tensor))
    if rest or tokens < 2 or (len(rows) > 1 and len(tensor) not in rows):
        return False
    if tensor.ndim == 1 and _holds_integers(tensor):
        fits = int(tensor.min()) < tokens and int(tensor.max()) <= tokens
        return fits and bool(_NAMED_AS_LENGTHS.search(name) or are_lengths(tensor, batch))
    is_mask = tensor.dtype == torch.bool or bool(_NAMED_AS_MASK.search(name))
    if tensor.shape != (len(tensor), tokens) or not is_mask:
        return False
    # Padding is at one end of a sequence, unlike the tokens that a model is to fill in.
    return bool((tensor[:, 1:] != tensor[:, :-1]).sum(dim=1).max() == 1)


def _holds_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


LABEL_KEYS = ("label", "labels", "target", "targets", "y")
_TOKEN_KEYS = "input_ids", "position_ids"
_IGNORED_LABEL = -100  # by the losses of torch
_Entries = list[tuple[Any, Tensor]]  # of a batch, each with its key or index


class Targets(NamedTuple):
    values: Tensor  # a copy: int64 classes, of which negative ones are ignored, or floats
    name: str


def _find_targets(batch: Any, entries: _Entries, options: CaptureOptions) -> Targets | None:
    """The targets that `targets=` asks for, given the `entries` of `batch` that may be labels."""
    option, ignore_index = options.targets, options.ignore_index
    if option is None:
        name, values = _plain_labels(entries)
    else:
        name, values = "`targets=`", option(batch) if option else None
    if values is None:
        return None
    if not isinstance(values, Tensor):
        raise TypeError(
            f"`targets` returned {type(values).__name__}. Return a tensor of integer classes "
            "or of floats to regress on, or None for a batch that has neither."
        )
    if values.is_floating_point():
        return Targets(values.detach().clone(), name)
    values = values.clone() if values.dtype == torch.int64 else values.long()
    if ignore_index is not None:
        values.masked_fill_(values == ignore_index, -1)
    return Targets(values, name)


def fitted_targets(targets: Tensor, rows: torch.Size, *, may_be_swapped: bool) -> Tensor | None:
    """Labels (...) or floats (..., k) for features (..., d), if they fit.

    One side may be flattened, unless its batch and time axes `may_be_swapped`.
    """

    def fits(shape: torch.Size) -> bool:
        if shape.numel() != rows.numel() or 1 not in (len(shape), len(rows)):
            return shape == rows
        axes = max(sum(size > 1 for size in side) for side in (shape, rows))
        return axes < 2 or not may_be_swapped

    is_class = not targets.is_floating_point()
    if fits(targets.shape):
        return targets.reshape(rows if is_class else (*rows, 1))
    if targets.ndim > 1 and fits(targets.shape[:-1]):
        if not is_class:
            return targets.reshape(*rows, targets.shape[-1])
        if targets.shape[-1] == 1:
            return targets.reshape(rows)
    return None


def check_affordable_targets(count: int, max_width: int | None) -> None:
    if max_width is not None and count > max_width:
        raise ValueError(
            f"`targets` gave {count:,} floats for each row, over the limit of {max_width:,}. Their "
            f"moments would take {8 * count**2 / 2**30:.3g} GiB. For soft labels, return the "
            "classes by `argmax`. Otherwise return fewer, or pass `max_width=None`."
        )


def _label_entries(batch: Any) -> _Entries:
    """The tensors after the inputs, or under a usual key."""
    if isinstance(batch, list | tuple):
        return [(key, x) for key, x in enumerate(batch) if key and isinstance(x, Tensor)]
    keys = [key for key in LABEL_KEYS if key in batch] if isinstance(batch, Mapping) else ()
    return [(key, batch[key]) for key in keys if isinstance(batch[key], Tensor)]


def _plain_labels(entries: _Entries) -> tuple[str, Tensor | None]:
    """The only vector among `entries`, or else a matrix called "labels", if it is of integers."""
    found = [(key, x) for key, x in entries if x.ndim == 1]
    found = found or [(key, x) for key, x in entries if key == "labels" and _are_tokens(x)]
    if len(found) != 1 or found[0][1].is_floating_point() or found[0][1].is_sparse:
        return "", None
    return f"batch[{found[0][0]!r}]", found[0][1]


def _are_tokens(value: Any) -> bool:
    is_matrix = isinstance(value, Tensor) and value.ndim == 2 and is_strided(value)
    return is_matrix and value.shape[1] > 1 and value.dtype in (torch.int32, torch.int64)


class Batch(NamedTuple):
    """A batch with what it declares, which was read before the step could change it."""

    data: Any = None
    mask: Mask | None = None
    targets: Targets | None = None
    scored: Tensor | None = None  # (batch, tokens), whether each token's label is not ignored
    ids: Tensor | None = None  # (batch, tokens)
    positions: Tensor | None = None  # (batch, tokens), of each token within its sequence
    marks: Sequence[Mark] = ()  # of the step's calls on this batch

    @classmethod
    def of(cls, data: Any, options: CaptureOptions) -> Batch:
        entries = _label_entries(data)
        targets = _find_targets(data, entries, options)
        labels = [x for _, x in entries if x.ndim == 2 and _are_tokens(x)]
        ignored = _IGNORED_LABEL if options.ignore_index is None else options.ignore_index
        scored = labels[-1] != ignored if labels and options.mask is None else None
        ids = positions = None
        if isinstance(data, Mapping):
            ids, positions = (x if _are_tokens(x) else None for x in map(data.get, _TOKEN_KEYS))
        return cls(data, find_mask(data, options.mask), targets, scored, ids, positions)

    @property
    def declares_padding(self) -> bool:
        return bool(self.mask or self.marks) or self.scored is not None

    @property
    def has_mask_or_targets(self) -> bool:
        return self.mask is not None or self.targets is not None

    def count_samples(self) -> int | None:
        return count_samples(self.data)
