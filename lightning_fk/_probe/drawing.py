"""The probe's samples: drawn from a training loader, read without disturbing it, and dealt out."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils import data

from lightning_fk._arguments import check_count
from lightning_fk._features.batches import count_samples, map_tensors
from lightning_fk._features.repeats import is_prepared, sampler_of
from lightning_fk._probe.fingerprints import checksum_of
from lightning_fk._ranks import Ranks

_OF_THE_WHOLE_SET = data.RandomSampler, data.SequentialSampler, data.DistributedSampler
# A sampler of the user's own may be endless, so at most this many of its indices are read.
_MOST_INDICES = 100_000


class Samples(NamedTuple):
    """The batches of a probe, which are the same on every rank."""

    loader: Iterable[Any]
    indices: list[Any] | None = None  # of each batch, if the loader is read by index
    are_training_batches: bool = False
    are_prepared: bool = False  # whether the loop's own hooks have already seen them

    @classmethod
    def of(cls, loader: Iterable[Any], ranks: Ranks) -> Samples:
        """All of a loader that the user gave. All ranks must call."""
        # A sampler's own generator may differ between the ranks, so the first decides.
        indices = ranks.from_first(indices_of(loader))
        if indices == []:
            raise ValueError("The probe has no batches. Check its data set and `drop_last`.")
        return cls(loader, indices)

    @property
    def state(self) -> list[object]:
        """What reading the batches may change, such as a transform's random generator."""
        return [getattr(self.loader, name, None) for name in ("dataset", "collate_fn")]

    def batches(self) -> Iterator[Any]:
        return _batches_of(self.loader, self.indices)

    def first_batch(self) -> Any:
        """The first batch, or None if there is none."""
        return next(_batches_of(self.loader, self.indices and self.indices[:1]), None)

    def share(self, ranks: Ranks) -> Iterator[tuple[Any, int | None]]:
        """The batches for this rank to run, each with its number, or None if it does not count.

        A model may communicate in `forward`, so all ranks get equally many, and of equal sizes.
        """
        if self.indices is None:
            return _dealt(self.batches(), count_samples, ranks)
        own = list(_dealt(self.indices, length_hint, ranks))
        batches = _batches_of(self.loader, [index for index, _ in own])
        return zip(batches, [number for _, number in own], strict=True)


class StreamStart:
    """Keeps the first training batches as they pass, where there is no index to draw them by."""

    def __init__(self, size: int, ranks: Ranks) -> None:
        self._missing, self._ranks = -(-size // ranks.size), ranks
        self._batches: list[Any] = []

    def add(self, batch: Any) -> None:
        if self._missing > 0 and batch is not None:
            self._batches.append(map_tensors(lambda x: x.detach().to("cpu", copy=True), batch))
            self._missing -= count_samples(batch) or 1

    def is_full(self) -> bool:
        """Whether all ranks have their share. All must call."""
        return not self._ranks.any(self._missing > 0)

    def samples(self) -> Samples | None:
        """The batches of all ranks so far, if there are any. All must call."""
        batches = _of_all_ranks(self._batches, self._ranks)
        return Samples(batches, None, True, are_prepared=True) if batches else None


def check_probe(probe: object) -> None:
    if isinstance(probe, int) and not isinstance(probe, bool):
        check_count("probe", probe, least=2)
    elif isinstance(probe, Tensor | Iterator) or not isinstance(probe, Iterable):
        raise TypeError(
            f"`probe` must give the same batches on every pass, but got {type(probe).__name__}. "
            "Pass a number of training samples, a DataLoader, or a list of batches."
        )
    is_sharded = isinstance(sampler_of(probe), data.DistributedSampler)
    is_plain = isinstance(probe, data.DataLoader)
    if is_prepared(probe) or (is_sharded and not is_plain):
        raise TypeError(
            "`probe` must be whole on every rank, which deal its batches out themselves. Pass the "
            "DataLoader as it was before Accelerate or Fabric prepared it."
        )


def is_indexed(loader: object) -> bool:
    """Whether `loader` is a DataLoader whose samples can be read by index."""
    is_loader = isinstance(loader, data.DataLoader)
    return is_loader and not isinstance(loader.dataset, data.IterableDataset)  # type: ignore[attr-defined]


def indices_of(loader: Any) -> list[Any] | None:
    """The indices of every batch of the whole `loader`, or None if it is not read by index."""
    if not is_indexed(loader):
        return None
    source, sampler = _copied((_batch_source(loader), sampler_of(loader)), loader.dataset)
    if isinstance(sampler, data.DistributedSampler):
        sampler.rank, sampler.num_replicas = 0, 1
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    if length_hint(source, -1) >= 0:
        return list(source)
    if len(indices := list(islice(source, _MOST_INDICES))) == _MOST_INDICES:
        raise ValueError(
            "The sampler of the probe has no length and does not seem to end. Pass a number as "
            "`probe=`, or a loader with a fixed set of samples."
        )
    return indices


def peeked(loader: Any) -> Samples | None:
    """The first batch of a loader of the user's, if reading it cannot use it up."""
    if is_indexed(loader):
        return Samples(loader, list(islice(_copied(_batch_source(loader), loader.dataset), 1)))
    return Samples(loader) if isinstance(loader, list | tuple) else None


def drawn_from(loader: Any, size: int, ranks: Ranks) -> Samples:
    """`size` samples of an indexed loader, or all that it has, by a fixed seed. All must call."""
    indices = _drawn_indices(loader, size)
    if ranks.is_alone:
        return Samples(loader, indices, True)
    # Ranks that would not draw the same samples have shards of their own.
    own = checksum_of([repr(indices), Samples(loader, indices).first_batch()])
    checksums, lengths = map(set, ranks.gather(own, length_hint(loader.dataset)))
    is_sharded_alike = isinstance(sampler_of(loader), data.DistributedSampler) and len(lengths) == 1
    if is_sharded_alike or len(checksums) == 1:
        return Samples(loader, ranks.from_first(indices), True)
    share = len(range(ranks.rank, size, ranks.size))
    batches = list(_batches_of(loader, _drawn_indices(loader, share)))
    return Samples(_of_all_ranks(batches, ranks), None, True)


def _drawn_indices(loader: Any, size: int) -> list[Any]:
    """The indices of batches with about `size` samples, of the sizes that `loader` gives."""
    source, dataset = _batch_source(loader), loader.dataset
    if type(source).__iter__ is data.BatchSampler.__iter__:
        step = source.batch_size
        size = -(-size // step) * step if source.drop_last else size
        drawn = _drawn_items(source.sampler, dataset, size)
        batches = [drawn[start : start + step] for start in range(0, len(drawn), step)]
        return [batch for batch in batches if len(batch) == step or not source.drop_last]
    # Each index stands for a whole batch, whose samples may have been grouped for a reason.
    batches, missing = [], size
    for index in _drawn_items(source, dataset, size):
        if missing > 0:
            batches.append(index)
            is_list = loader.batch_sampler is not None
            missing -= len(index) if is_list else count_samples(dataset[index]) or 1
    return batches


def _drawn_items(sampler: Any, dataset: Any, count: int) -> list[Any]:
    """`count` different items of those that `sampler` can give, or all that there are."""
    # Lightning wraps a user's sampler to shard it.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    pool: Any
    if isinstance(sampler, data.WeightedRandomSampler):
        pool = np.flatnonzero(sampler.weights.numpy())
        return [int(pool[place]) for place in _first_of_a_permutation(len(pool), count)]
    if type(sampler).__iter__ in [kind.__iter__ for kind in _OF_THE_WHOLE_SET]:
        pool = range(len(getattr(sampler, "data_source", dataset)))
    else:
        pool = _first_items(sampler, dataset)
    return [pool[place] for place in _first_of_a_permutation(len(pool), count)]


def _first_items(sampler: Any, dataset: Any) -> list[Any]:
    """The different items among the first of a sampler, in an order that is not the sampler's."""
    sampler, found, room = _copied(sampler, dataset), {}, _MOST_INDICES
    for item in sampler:
        item = item.tolist() if isinstance(item, Tensor | np.ndarray | np.generic) else item
        found[repr(item)] = item
        if (room := room - (len(item) if isinstance(item, list) else 1)) <= 0:
            break
    are_numbers = all(isinstance(item, int) for item in found.values())
    return sorted(found.values()) if are_numbers else [found[key] for key in sorted(found)]


def _first_of_a_permutation(length: int, count: int) -> list[int]:
    """The first `count` of `torch.randperm(length)` with seed 0, in memory that is O(count)."""
    words = np.random.RandomState(0).randint(2**32, size=min(count, length), dtype=np.uint32)
    swapped: dict[int, int] = {}
    drawn = []
    for place, word in enumerate(words.tolist()):
        other = place + word % (length - place)
        drawn.append(swapped.get(other, other))
        swapped[other] = swapped.get(place, place)
    return drawn


def _batch_source(loader: Any) -> Any:
    """What gives `loader` the index or indices of each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _copied(sampler: Any, dataset: Any) -> Any:
    """A copy, since to iterate the user's own would draw on its generator or move its place."""
    try:
        return copy.deepcopy(sampler, {id(dataset): dataset})
    except Exception as error:
        raise TypeError(
            f"The probe reads a copy of the loader's sampler, which cannot be made ({error}). Pass "
            "`probe=` a DataLoader with a plain sampler, or a list of batches."
        ) from error


def _batches_of(loader: Iterable[Any], indices: list[Any] | None) -> Iterator[Any]:
    """The batches of `loader` at `indices`, or with None all of them."""
    if isinstance(loader, data.DataLoader):
        # Iterating the user's object would draw on its generator and restart its persistent
        # workers, in the middle of an epoch if it is also the training loader.
        loader = copy.copy(loader)
        vars(loader).update(generator=None, persistent_workers=False, _iterator=None)
        if indices is not None:
            vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    return iter(loader)


def _of_all_ranks(batches: list[Any], ranks: Ranks) -> list[Any]:
    return [batch for share in ranks.gather_objects(batches) for batch in share]


def _dealt(
    items: Iterable[Any], size_of: Callable[[Any], object], ranks: Ranks
) -> Iterator[tuple[Any, int | None]]:
    """This rank's item of each round. A rank that gets none repeats the round's first."""
    rank, size = ranks.rank, ranks.size
    for _, of_one_size in groupby(enumerate(items), lambda pair: size_of(pair[1])):
        for start, first in of_one_size:
            own = first, (start if rank == 0 else None)
            for number, item in islice(of_one_size, size - 1):
                own = (item, number) if number - start == rank else own
            yield own
