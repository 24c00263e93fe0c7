"""Recognise the sample that DistributedSampler repeats to give all ranks the same length."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler

from lightning_fk._capture.loaders import sampler_of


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
