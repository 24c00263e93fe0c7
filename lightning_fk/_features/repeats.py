"""Recognise the samples that a loader repeats to give all ranks batches of the same length.

Accelerate's loaders are told by their attributes, so that it is never imported.
"""

from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler


class Repeats(NamedTuple):
    """The last `repeated` samples of a batch are repeats."""

    batch_size: int | None  # None if their place in the batch is not known
    repeated: int = 1
    cause: str = "DistributedSampler repeats one sample"
    is_batch_first: bool = False  # whether the model is known to keep the batch as its first axis

    def rows_before(self, features: Tensor) -> int | None:
        """How much of the first axis of `features` comes before them, if that is clear."""
        if self.batch_size == self.repeated:
            return 0
        # If another axis has the batch's length too, the features may be (time, batch, d).
        axes = [i for i, size in enumerate(features.shape[:-1][:2]) if size == self.batch_size]
        is_clear = axes == [0] or (self.is_batch_first and 0 in axes)
        return len(features) - self.repeated if is_clear else None


def sampler_of(loader: object) -> object:
    """The sampler that gives `loader` its indices, if it has one."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def find_repeats(loaders: Sequence[object], batch_idx: int) -> Repeats | None:
    """The repeats in batch `batch_idx`, which was put together from `loaders`."""
    if len(loaders) != 1:
        return Repeats(None) if any(map(_padded_sampler, loaders)) and batch_idx == 0 else None
    (loader,) = loaders
    sampler = _padded_sampler(loader)
    if sampler is None:
        return None

    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return Repeats(1) if batch_idx == len(sampler) - 1 else None
    if type(batches).__iter__ is not BatchSampler.__iter__ or not getattr(loader, "in_order", True):
        return Repeats(None) if batch_idx == 0 else None
    last_batch, place = divmod(len(sampler) - 1, batches.batch_size)
    return Repeats(place + 1) if batch_idx == last_batch else None


def _padded_sampler(loader: object) -> DistributedSampler[object] | None:
    sampler = sampler_of(loader)
    if not isinstance(sampler, DistributedSampler):
        return None
    total = len(sampler.dataset)  # type: ignore[arg-type]
    return sampler if len(sampler) > len(range(sampler.rank, total, sampler.num_replicas)) else None


_CAUSE = "Accelerate may repeat samples"


def is_prepared(loader: object) -> bool:
    """Whether `loader` came from `Accelerator.prepare`."""
    return hasattr(loader, "end_of_dataloader")


def repeats_in_last_batch(loader: Any) -> Repeats | None:
    """The repeats of a prepared `loader` that has just given its last batch."""
    if hasattr(loader, "slice_fn"):  # Rank 0 reads every batch, and deals it out.
        ranks, rank = loader.state.num_processes, loader.state.process_index
        size = -(-loader.remainder // ranks)
        return None if loader._drop_last else _beyond(loader.remainder, size, rank)

    shard = _shard_of(loader)
    if shard is None or shard.num_processes == 1 or shard.drop_last:
        return None
    if not getattr(shard, "even_batches", True):
        return None
    ranks, rank, batches = shard.num_processes, shard.process_index, _batches_of(shard)
    if shard.batch_size is None:  # Whole batches are repeated.
        return Repeats(1) if 0 < len(batches) % ranks <= rank else None
    samples = batches.sampler if type(batches) is BatchSampler else getattr(shard, "dataset", None)
    if not isinstance(samples, Sized) or not getattr(loader, "in_order", True):
        return Repeats(None, cause=_CAUSE)
    size = shard.batch_size // ranks if shard.split_batches else shard.batch_size
    return _beyond(len(samples) % (size * ranks) or size * ranks, size, rank)


def _shard_of(loader: Any) -> Any:
    """The data set or the batch sampler that takes this rank's share."""
    for part in (loader.dataset, loader.batch_sampler, loader.sampler):
        while part is not None and not hasattr(part, "process_index"):
            part = _batches_of(part)
        if part is not None:
            return part
    return None


def _batches_of(sampler: Any) -> Any:
    return getattr(sampler, "batch_sampler", None)


def _beyond(samples: int, size: int, rank: int) -> Repeats | None:
    """The repeats of `rank`, if `samples` real ones fill batches of `size` rank by rank."""
    real = min(max(samples - rank * size, 0), size)
    return Repeats(size, size - real, _CAUSE) if real < size else None
