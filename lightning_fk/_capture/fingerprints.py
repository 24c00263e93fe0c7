"""Tell by their inputs whether two sets of batches hold the same samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_fk._capture.entries import entries_of
from lightning_fk._capture.targets import LABEL_KEYS
from lightning_fk._stats.ranks import Ranks

_MOST_NUMBERS = 4096  # that are read of each sample in each tensor
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D
# Real data sets have a few duplicates, which are too few to move a value.
_MOST_SHARED = 0.01


def fingerprints(batch: Any) -> Tensor:
    """A hash (n,) of each sample's inputs, whatever its label, padding and batch. n may be 0."""
    inputs = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if isinstance(inputs, Mapping):
        inputs = {key: inputs[key] for key in inputs if key not in LABEL_KEYS}
    entries = {"": inputs} if isinstance(inputs, Tensor) else dict(entries_of(inputs))
    plain = {n: x for n, x in entries.items() if x.layout == torch.strided and not x.is_nested}
    tensors = [x for x in plain.values() if x.ndim > 1 and x.numel()]
    mask = next((x for name, x in plain.items() if name.endswith("attention_mask")), None)
    hashes = [_hash(x, mask) for x in tensors if len(x) == len(tensors[0])]
    if not hashes:
        return _joined([])
    return sum((part.to(hashes[0].device) for part in hashes[1:]), hashes[0])


def gathered(own: list[Tensor], ranks: Ranks) -> Tensor:
    """The fingerprints of all `ranks`, on the CPU."""
    return torch.cat(ranks.gather_rows(_joined(own)))


def overlap(whole: Tensor, own: list[Tensor], ranks: Ranks) -> int:
    """How many of the ranks' `own` samples are in `whole`, or 0 if that is 1% of each at most."""
    joined = _joined(own)
    shared, total = map(sum, ranks.gather(int(torch.isin(joined, whole).sum()), len(joined)))
    return shared if shared > _MOST_SHARED * min(total, len(whole)) else 0


def _joined(parts: list[Tensor]) -> Tensor:
    parts = [part for part in parts if len(part)]
    return torch.cat(parts).cpu() if parts else torch.zeros(0, dtype=torch.int64, device="cpu")


def _hash(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """In integers, whose sums do not depend on their order. Trailing zeros add nothing."""
    tensor = tensor.detach().real if tensor.is_complex() else tensor.detach()
    if mask is not None and mask.shape == tensor.shape:
        tensor = tensor * (mask > 0)
    numbers = tensor.flatten(1)
    # An odd step meets every column of an image whose width is a power of two.
    numbers = numbers[:, :: (numbers.shape[1] // _MOST_NUMBERS) | 1].contiguous()
    bits = numbers.view(_INTEGERS[numbers.element_size()]).long()
    places = _mixed(torch.arange(1, bits.shape[1] + 1, device=bits.device)) | 1
    return (_mixed(bits) * places).sum(dim=1)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 32)) * _ODD
    return bits ^ (bits >> 29)
