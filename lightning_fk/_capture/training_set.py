"""Draw a probe from the data that a training loader reads."""

import copy
from collections.abc import Sized
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils import data

from lightning_fk._capture.entries import count_samples
from lightning_fk._capture.loaders import sampler_of

_OF_THE_WHOLE_SET = data.RandomSampler, data.SequentialSampler, data.DistributedSampler


def probe_from(loaders: list[Any], size: int) -> data.DataLoader[Any]:
    """`size` samples, or all that there are, by a fixed seed and collated as the loader does."""
    loader: Any = loaders[0] if len(loaders) == 1 else None
    dataset: Any = getattr(loader, "dataset", None)
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, data.IterableDataset)
    if not (isinstance(loader, data.DataLoader) and is_indexed):
        raise TypeError(
            f"`probe={size}` draws samples by index, and the training data is not one DataLoader "
            "on a data set with a length. Pass the probe as a DataLoader or a list of batches."
        )
    is_batched = loader.batch_sampler is not None
    batches = loader.batch_sampler if is_batched else loader.sampler
    first: Any = next(iter(_copied(batches, dataset)), [])
    pool = _indices_of(sampler_of(loader) or batches, dataset)
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0), device="cpu")
    drawn = [pool[i] for i in order.tolist()]
    indices: list[Any]
    if isinstance(first, Sized):
        step = getattr(batches, "batch_size", None) or len(first)
        indices = [drawn[start : min(start + step, size)] for start in range(0, size, step)]
        indices = list(filter(None, indices))
    else:  # Each item of the data set is a batch.
        indices = drawn[: -(-size // (count_samples(dataset[first]) or 1))]
    probe = copy.copy(loader)
    vars(probe)["batch_sampler" if is_batched else "sampler"] = indices
    return probe


def _indices_of(sampler: Any, dataset: Any) -> list[Any]:
    """All that `sampler` can give, which may leave out the validation set."""
    # Lightning wraps a user's sampler to shard it.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if isinstance(sampler, data.BatchSampler):
        return _indices_of(sampler.sampler, dataset)
    if isinstance(sampler, data.WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if isinstance(sampler, _OF_THE_WHOLE_SET):
        return list(range(len(getattr(sampler, "data_source", dataset))))
    leaves = pytree.tree_leaves(list(_copied(sampler, dataset)))
    return sorted({i for leaf in leaves for i in torch.as_tensor(leaf).flatten().tolist()})


def _copied(sampler: Any, dataset: Any) -> Any:
    """Iterating the user's own would draw on its generator."""
    return copy.deepcopy(sampler, {id(dataset): dataset})
