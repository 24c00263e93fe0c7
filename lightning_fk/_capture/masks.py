"""Find which tokens of a batch are padding."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._capture.entries import entries_of, named_entry
from lightning_fk._capture.options import MaskOption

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

    def for_tokens(self, count: int) -> Tensor:
        if not self.is_lengths:
            return self.values
        count = max(count, int(self.values.max()))
        return torch.arange(count, device=self.values.device) < self.values[:, None]


def find_mask(batch: Any, option: MaskOption) -> Mask | None:
    """As the `mask=` of the monitor says."""
    if option is None:
        found = [
            (name, tensor)
            for name, tensor in entries_of(batch)
            if "attention_mask" in name.rpartition(".")[2] and tensor.ndim > 1
        ]
        return Mask(found[0][1], found[0][0], has_rivals=len(found) > 1) if found else None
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


def are_lengths(values: Tensor, batch: Any) -> bool:
    """Whether an entry (batch, tokens, ...) of `batch` has one value beyond each of `values`."""
    if values.ndim != 1 or not _holds_integers(values) or not len(values) or values.min() < 1:
        return False
    for _, entry in entries_of(batch):
        if _is_plain(entry) and entry.ndim > 1 and len(entry) == len(values):
            beyond = torch.arange(entry.shape[1], device=values.device) >= values[:, None]
            padding, real = entry[beyond.to(entry.device)], entry[~beyond.to(entry.device)]
            fits = len(padding) >= _LEAST_PADDING and values.max() <= entry.shape[1]
            if fits and (padding == padding[0]).all() and (real != padding[0]).float().mean() > 0.5:
                return True
    return False


def _is_plain(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.layout == torch.strided


def _marks_padding(name: str, tensor: Tensor, rows: torch.Size, batch: Any) -> bool:
    if not (_is_plain(tensor) and tensor.ndim and len(tensor)):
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
