"""Recognise the samples that Accelerate repeats to fill the last batch of every rank.

Its loaders are told by their attributes, so that it is never imported.
"""

from collections.abc import Sized
from typing import Any

from torch.utils.data import BatchSampler

from lightning_fk._capture.repeats import Repeats

_CAUSE = "Accelerate may repeat samples"


def is_prepared(loader: object) -> bool:
    """Whether `loader` came from `Accelerator.prepare`."""
    return hasattr(loader, "end_of_dataloader")


def repeats_in_last_batch(loader: Any) -> Repeats | None:
    """Those of a prepared `loader` that has just given its last batch."""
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
    """In the batch of `rank`, if `samples` real ones fill those of `size` in the ranks' order."""
    real = min(max(samples - rank * size, 0), size)
    return Repeats(size, size - real, _CAUSE) if real < size else None
