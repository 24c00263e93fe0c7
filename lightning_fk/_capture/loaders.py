"""Read a user's loader without disturbing it, deal its batches to the ranks, and feed a model."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_fk._arguments import check_count
from lightning_fk._capture.entries import count_samples
from lightning_fk._capture.features import NoFeaturesError


class NoForwardError(TypeError):
    """The model cannot be called on the inputs of a batch."""


def check_probe(probe: object) -> None:
    if isinstance(probe, int) and not isinstance(probe, bool):
        check_count("probe", probe, least=2)
    elif isinstance(probe, Tensor | Iterator) or not isinstance(probe, Iterable):
        raise TypeError(
            f"`probe` must give the same batches on every pass, but got {type(probe).__name__}. "
            "Pass a number of training samples, a DataLoader, or a list of batches."
        )
    is_sharded = isinstance(sampler_of(probe), DistributedSampler)
    if hasattr(probe, "end_of_dataloader") or (is_sharded and not isinstance(probe, DataLoader)):
        raise TypeError(
            "`probe` must be whole on every rank, which deal its batches out themselves. Pass the "
            "DataLoader as it was before Accelerate or Fabric prepared it."
        )


def sampler_of(loader: object) -> object:
    """The sampler that gives `loader` its indices, if it has one."""
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def draw_indices(probe: Iterable[Any]) -> list[Any] | None:
    """The indices of every batch of the whole probe, or None if it is not read by index."""
    if not isinstance(probe, DataLoader) or isinstance(probe.dataset, IterableDataset):
        return None
    # A copy, since the sampler or its generator may be those of the training loader.
    source = probe.sampler if probe.batch_sampler is None else probe.batch_sampler
    source, sampler = copy.deepcopy((source, sampler_of(probe)), {id(probe.dataset): probe.dataset})
    if isinstance(sampler, DistributedSampler):
        sampler.rank, sampler.num_replicas = 0, 1
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    return list(source)


def batches_of(loader: Iterable[Any], indices: list[Any] | None) -> Iterator[Any]:
    """Those at `indices`, which are as `draw_indices` gives them, or else all."""
    if isinstance(loader, DataLoader):
        # Iterating the user's object would draw on its generator and restart its persistent
        # workers, in the middle of an epoch if it is also the training loader.
        loader = copy.copy(loader)
        vars(loader).update(generator=None, persistent_workers=False, _iterator=None)
        if indices is not None:
            vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    return iter(loader)


def shard(
    probe: Iterable[Any], indices: list[Any] | None, rank: int, ranks: int
) -> Iterator[tuple[Any, int | None]]:
    """The batches for `rank` to run, each with its number, or None if it does not count there.

    A model may communicate in `forward`, so all ranks get equally many, and of equal sizes.
    """
    if indices is None:
        return _dealt(batches_of(probe, None), count_samples, rank, ranks)
    own = list(_dealt(indices, length_hint, rank, ranks))
    batches = batches_of(probe, [index for index, _ in own])
    return zip(batches, [number for _, number in own], strict=True)


def _dealt(
    items: Iterable[Any], size_of: Callable[[Any], object], rank: int, ranks: int
) -> Iterator[tuple[Any, int | None]]:
    for _, of_one_size in groupby(enumerate(items), lambda pair: size_of(pair[1])):
        for start, first in of_one_size:
            own = first, (start if rank == 0 else None)
            for number, item in islice(of_one_size, ranks - 1):
                own = (item, number) if number - start == rank else own
            yield own


def forward_on_the_first_view(model: nn.Module, batch: Any) -> None:
    """For a batch ([view, view, ...], labels), as in self-supervised learning."""
    views = batch[0] if isinstance(batch, list | tuple) else None
    if not isinstance(views, list | tuple):
        raise TypeError("The batch has no views.")
    forward_on_inputs(model, views)


def has_forward(model: nn.Module) -> bool:
    stand_ins = "_forward_unimplemented", "LightningModule.forward"
    return getattr(model.forward, "__qualname__", "") not in stand_ins


def forward_on_inputs(model: nn.Module, batch: Any, argument: str = "probe_forward") -> None:
    """Call `model` on a tensor, on the first item of a sequence, or on the keys that it names."""
    inputs = batch[0] if isinstance(batch, list | tuple) else batch
    named = {}
    if isinstance(inputs, Mapping):
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        named = {key: inputs[key] for key in inputs if takes_any or key in parameters}
    try:
        if named:
            model(**named)
        else:
            model(inputs)
    except (torch.cuda.OutOfMemoryError, NoFeaturesError):
        raise
    except (
        RuntimeError,
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        AssertionError,
    ) as error:
        raise NoForwardError(
            f"Could not call {type(model).__name__}.forward on the inputs of a batch "
            f"({error}). Pass `{argument}=`, a function (module, batch) that runs the model."
        ) from error
