"""Recognise the sample that DistributedSampler repeats to give all ranks the same length."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler


class Padding(NamedTuple):
    """The last sample of a batch is a repeat. A rank never gets more than one."""

    batch_size: int | None  # None if the sample's place in the batch is not known

    def strip(self, features: Tensor) -> Tensor | None:
        """`features` (batch, ..., d) without the repeat, or None if its rows cannot be told."""
        if self.batch_size == 1:
            return features[:0]
        # If another axis has the batch's length too, the features may be (time, batch, d).
        batch_axes = [
            i for i, size in enumerate(features.shape[:-1][:2]) if size == self.batch_size
        ]
        return features[:-1] if batch_axes == [0] else None


def find_padding(loaders: Sequence[object], batch_idx: int) -> Padding | None:
    """The padding in batch `batch_idx`, which was put together from `loaders`."""
    if len(loaders) != 1:
        return Padding(None) if any(map(_padded_sampler, loaders)) and batch_idx == 0 else None
    (loader,) = loaders
    sampler = _padded_sampler(loader)
    if sampler is None:
        return None

    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return Padding(1) if batch_idx == len(sampler) - 1 else None
    if type(batches).__iter__ is not BatchSampler.__iter__ or not getattr(loader, "in_order", True):
        return Padding(None) if batch_idx == 0 else None
    last_batch, place = divmod(len(sampler) - 1, batches.batch_size)
    return Padding(place + 1) if batch_idx == last_batch else None


def sampler_of(loader: object) -> object:
    """The sampler that gives `loader` its indices, if it has one."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def _padded_sampler(loader: object) -> DistributedSampler[object] | None:
    sampler = sampler_of(loader)
    if not isinstance(sampler, DistributedSampler):
        return None
    total = len(sampler.dataset)  # type: ignore[arg-type]
    return sampler if len(sampler) > len(range(sampler.rank, total, sampler.num_replicas)) else None
