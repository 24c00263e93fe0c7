"""Run a model over a loader for its features, and leave it as it was."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from operator import length_hint
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from tqdm.auto import tqdm

from lightning_fk._capture.features import may_be_channels_first, read_as_tokens
from lightning_fk._capture.heads import (
    guess_head,
    named_head,
    snapshot_head,
    why_weights_are_unknown,
)
from lightning_fk._capture.isolation import eval_mode, fixed_randomness, scratch_buffers
from lightning_fk._capture.modules import named_module
from lightning_fk._capture.padding import sampler_of
from lightning_fk._capture.probe import draw_indices, forward_on_inputs, shard
from lightning_fk._capture.rows import MaskFunction, RowPicker
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._stats.accumulator import Accumulator
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE, Ridge
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.rows import (
    DEFAULT_MAX_WIDTH,
    Rows,
    affordable,
    check_width,
)

Forward = Callable[[Any, Any], object]
default_forward = partial(forward_on_inputs, argument="forward")


def feature_kernel(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    head: str | None = None,
    layer: str | None = None,
    forward: Forward | None = None,
    mask: MaskFunction | Literal[False] | None = None,
    ridge: float | None = None,
    relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
    centered: bool = False,
    normalize: bool = False,
    max_width: int | None = DEFAULT_MAX_WIDTH,
    progress: bool = True,
) -> FeatureKernel:
    """The kernel of `model`'s features on all batches of `loader`, in eval mode, in this process.

    The features are the input of `head`, which by default is found, or the output of `layer`.
    `forward(model, batch)` runs the model, if calling it on the batch's inputs does not. The
    other arguments are as in `FeatureKernelMonitor`. Modes, buffers and random state are put back.

    >>> model = nn.Sequential(nn.ReLU(), nn.Linear(2, 3))
    >>> batch = torch.tensor([[2.0, -1.0], [0.0, 1.0]])
    >>> feature_kernel(model, [batch], progress=False).eigenvalues.tolist()
    [2.0, 0.5]
    """
    if head is not None and layer is not None:
        raise ValueError("A kernel has one source. Pass `head=` or `layer=`, but not both.")
    checked_ridge, warn = Ridge(ridge, relative_ridge), Warner()
    source = Location(layer or head or guess_head(model, _device_of(model)), layer is None)
    module = module_of(model, source)

    tally = Accumulator(normalize=normalize, keeps_raw=True)
    with closing(_rows(model, loader, source, forward, mask, progress)) as calls:
        for features, keep, _ in calls:
            tally.add(Rows(affordable(features, max_width), keep))
    sample, unit, _ = tally.totals()
    warn.nonfinite_rows(int(sample.nonfinite_rows), "`feature_kernel`")

    weights = None
    if source.reads_input and (reason := why_weights_are_unknown(module)):
        warn(f"The head {source.name!r} {reason}. The kernel has a spectrum, but no norms.")
    elif source.reads_input:
        weights = snapshot_head(module)
    return FeatureKernel(
        Decomposition(sample, weights, None, checked_ridge, centered, unit, source)
    )


def features_of(
    kernel: FeatureKernel,
    model: nn.Module,
    loader: Iterable[Any],
    *,
    forward: Forward | None = None,
    mask: MaskFunction | Literal[False] | None = None,
    progress: bool = True,
) -> Tensor:
    """The features (n, d) that `kernel` is about, for all rows of `loader` in order, on the CPU.

    They are read where the kernel's were. If it came from `from_features` or a `transform`, they
    are the output of `model`. The other arguments are as in `feature_kernel`.
    """
    if _shuffles(sampler_of(loader)):
        raise ValueError(
            "This loader shuffles, so the rows could not be matched to their samples or labels. "
            "Pass one with `shuffle=False`."
        )
    with closing(_rows(model, loader, source_of(kernel), forward, mask, progress)) as calls:
        features = torch.cat([call.kept().cpu() for call in calls])
    check_width(features.shape[1], kernel.num_features)
    return features


def source_of(kernel: FeatureKernel) -> Location:
    return decomposition_of(kernel).location or Location("", reads_input=False)


def module_of(model: nn.Module, source: Location) -> nn.Module:
    if source.reads_input:
        return named_head(model, source.name)
    return named_module(model, source.name, "layer") if source.name else model


def _rows(
    model: nn.Module,
    loader: Iterable[Any],
    source: Location,
    forward: Forward | None,
    mask: MaskFunction | Literal[False] | None,
    progress: bool,
) -> Generator[Rows, None, None]:
    if isinstance(loader, Tensor):
        raise TypeError("`loader` must give batches. For one batch of inputs, pass `[inputs]`.")
    device, module, warn = _device_of(model), module_of(model, source), Warner()
    picker = RowPicker(model, mask, None, warn)
    is_unclear = not source.reads_input and may_be_channels_first(module, model)
    tap = Tap(source.name, module, lambda: True, reads_input=source.reads_input)
    try:
        with torch.no_grad(), eval_mode(model), scratch_buffers(model), fixed_randomness(device):
            indices = draw_indices(loader)
            total = length_hint(loader, 0) if indices is None else len(indices)
            batches = shard(loader, indices, rank=0, ranks=1)
            for batch in tqdm(
                batches, "Features", total or None, disable=not progress, leave=False
            ):
                batch = pytree.tree_map(lambda x: x.to(device) if hasattr(x, "to") else x, batch)
                picker.look_at(batch, ())
                (forward or default_forward)(model, batch)
                for features in tap.take():
                    if is_unclear and features.ndim == 3:
                        warn(read_as_tokens(source.name))
                    yield picker.masked(source.name, features)
    finally:
        tap.remove()
    if not tap.width.value:
        raise ValueError(
            f"There are no features: the loader is empty, or {source.name!r} never ran. Name a "
            "module that runs with `head=` or `layer=`, or pass a `forward=` that reaches it."
        )


def _shuffles(sampler: object) -> bool:
    if isinstance(sampler, BatchSampler):
        return _shuffles(sampler.sampler)
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return is_random or getattr(sampler, "shuffle", None) is True


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device
