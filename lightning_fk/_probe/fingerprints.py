"""Tell by hashes whether batches hold the same samples, and whether weights have changed."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_fk._features.batches import LABEL_KEYS, named_tensors
from lightning_fk._features.sharding import own_part, reshard
from lightning_fk._probe.isolation import PLAIN_TYPES
from lightning_fk._ranks import Ranks
from lightning_fk._torch import is_strided

_MOST_NUMBERS = 4096  # that are read of each sample in each tensor
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x2545F4914F6CDD1D
# Real data sets have a few duplicates, which are too few to move a value.
_MOST_SHARED = 0.01


def fingerprints(batch: Any) -> Tensor:
    """A hash (n,) of each sample's inputs, whatever its label, padding and batch. n may be 0."""
    inputs = batch[0] if isinstance(batch, list | tuple) and batch else batch
    if isinstance(inputs, Mapping):
        inputs = {key: value for key, value in inputs.items() if key not in LABEL_KEYS}
    plain = {name: x for name, x in named_tensors(inputs).items() if _holds_own_numbers(x)}
    tensors = [x for x in plain.values() if x.ndim > 1 and x.numel()]
    mask = next((x for name, x in plain.items() if name.endswith("attention_mask")), None)
    hashes = [_hash(x, mask) for x in tensors if len(x) == len(tensors[0])]
    if not hashes:
        return joined([])
    return sum((part.to(hashes[0].device) for part in hashes[1:]), hashes[0])


def gathered(own: list[Tensor], ranks: Ranks) -> Tensor:
    """The fingerprints of all `ranks`, on the CPU."""
    return torch.cat(ranks.gather_objects(joined(own)))


def overlap(samples: Tensor, others: Tensor) -> int:
    """How many of the fingerprints `samples` are among `others`, or 0 if 1% at most are."""
    shared = int(torch.isin(samples, others).sum())
    return shared if shared > _MOST_SHARED * min(len(samples), len(others)) else 0


def overlaps_beyond_chance(samples: Tensor, others: Tensor) -> bool:
    """Whether the fingerprints `samples` have more of `others` than an independent set would.

    Inputs with few possible values recur by chance. By Good and Turing's estimate, a new sample
    equals one that occurs once among n with probability 2N₂/n, where N₂ is how many occur twice.
    """
    values, counts = samples.unique(return_counts=True)
    by_chance = 2 * int((counts == 2).sum()) / max(len(samples), 1) * len(others)
    shared = int(torch.isin(others, values[counts == 1]).sum())
    least = by_chance + 4 * by_chance**0.5 + _MOST_SHARED * min(len(samples), len(others))
    return bool(shared > least)


def weights_checksum(model: nn.Module) -> int:
    """A CRC of the bytes of this rank's parameters and buffers, to tell if any has changed.

    The step count cannot tell: weight averaging swaps other weights in for validation.
    """
    reshard(model)
    return checksum_of(map(own_part, chain(model.parameters(), model.buffers())))


def checksum_of(items: Iterable[object], checksum: int = 0) -> int:
    """A CRC of the tensors, arrays, numbers and strings among `items`, continuing `checksum`."""
    for item in items:
        if isinstance(item, str | int | float):
            checksum = zlib.crc32(repr(item).encode(), checksum)
        elif isinstance(item, np.ndarray) and item.dtype != object:
            checksum = zlib.crc32(item.tobytes(), checksum)
        elif isinstance(item, Mapping):
            checksum = checksum_of([value for _, value in item.items()], checksum)
        elif isinstance(item, list | tuple):
            checksum = checksum_of(item, checksum)
        elif is_dataclass(item):
            checksum = checksum_of([getattr(item, f.name) for f in fields(item)], checksum)
        elif isinstance(item, Tensor) and not is_lazy(item) and is_strided(item) and item.numel():
            raw = item.detach().cpu().reshape(-1).resolve_conj().resolve_neg()
            if raw.stride() != (1,):  # `contiguous` would leave the stride of one element alone.
                raw = raw.clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(raw.view(torch.uint8).numpy().data, checksum)
    return checksum


def joined(parts: list[Tensor]) -> Tensor:
    """The fingerprints of several batches, on the CPU."""
    parts = [part for part in parts if len(part)]
    return torch.cat(parts).cpu() if parts else torch.zeros(0, dtype=torch.int64, device="cpu")


def _holds_own_numbers(tensor: Tensor) -> bool:
    """Whether `tensor` holds its own numbers, unlike a sparse, a quantised or a sharded one."""
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_own = type(tensor) in PLAIN_TYPES or not wraps_others
    return is_own and is_strided(tensor) and not tensor.is_quantized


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
    # A product would lose the highest bits, which only numbers of eight bytes have.
    return ((_mixed(bits) if numbers.element_size() == 8 else bits) * places).sum(dim=1)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 32)) * _ODD
    return bits ^ (bits >> 29)
