"""Run a model over a loader for its features, and leave it as it was."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from tqdm.auto import tqdm

from lightning_fk._capture.heads import snapshot_head
from lightning_fk._capture.host import Forward, Host
from lightning_fk._capture.loaders import batches_of, draw_indices, forward_on_inputs, sampler_of
from lightning_fk._capture.modules import WHOLE_MODEL
from lightning_fk._capture.options import CaptureOptions, MaskOption, Pool, Transforms
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._stats.accumulator import Accumulator
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE, Ridge
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH, Rows, check_width


def feature_kernel(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    head: str | None = None,
    layer: str | None = None,
    forward: Forward | None = None,
    transform: Transforms = None,
    mask: MaskOption = None,
    pool: Pool | None = None,
    max_rows: int | None = None,
    ridge: float | None = None,
    relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
    centered: bool = False,
    normalize: bool = False,
    max_width: int | None = DEFAULT_MAX_WIDTH,
    progress: bool = True,
) -> FeatureKernel:
    """The kernel of `model`'s features on all batches of `loader`, in eval mode, in this process.

    The features are the input of `head`, which by default is found, or the output of `layer`, a
    name or a pattern that fits one module.
    `forward(model, batch)` runs the model, if calling it on the batch's inputs does not. The
    other arguments are as in `FeatureKernelMonitor`. Modes, buffers, Metrics and random state are
    put back.

    >>> model = nn.Sequential(nn.ReLU(), nn.Linear(2, 3))
    >>> batch = torch.tensor([[2.0, -1.0], [0.0, 1.0]])
    >>> feature_kernel(model, [batch], progress=False).eigenvalues.tolist()
    [2.0, 0.5]
    """
    if head is not None and layer is not None:
        raise ValueError("A kernel is of one module. Pass `head=` or `layer=`, but not both.")
    checked_ridge, warn = Ridge(ridge, relative_ridge), Warner()
    options = CaptureOptions(
        head=head if layer is None else False,
        layers=() if layer is None else [layer],
        transform=transform,
        mask=mask,
        pool=pool,
        max_rows=max_rows,
        max_width=max_width,
    )
    host, accumulator = Host(model, False), Accumulator(normalize=normalize, keeps_raw=True)
    with (
        closing(FeatureReader(host, options, warn, Tap)) as reader,
        closing(_rows(host, reader, loader, forward, progress)) as calls,
    ):
        for rows in calls:
            accumulator.add([rows])
    sample, unit, *_ = accumulator.totals()
    warn.nonfinite_rows(int(sample.nonfinite_rows), "`feature_kernel`")

    def explain(tap: Tap, reason: str) -> None:
        warn(f"The head {tap.location.name!r} {reason}. The kernel has a spectrum, but no norms.")

    weights, location = snapshot_head(reader.head, explain), reader.reproducible(*reader.taps)
    return FeatureKernel(
        Decomposition(sample, weights, None, checked_ridge, centered, unit, location)
    )


def features_of(
    kernel: FeatureKernel,
    model: nn.Module,
    loader: Iterable[Any],
    *,
    layer: str | None = None,
    forward: Forward | None = None,
    transform: Transforms = None,
    mask: MaskOption = None,
    pool: Pool | None = None,
    max_rows: int | None = None,
    progress: bool = True,
) -> Tensor:
    """The features (n, d) that `kernel` is about, for all rows of `loader` in order, on the CPU.

    They are read where the kernel's were. If it came from `from_features` or a `transform`, they
    are the output of `layer`, or else of `model`.
    The other arguments are as in `feature_kernel`.
    """
    if _shuffles(sampler_of(loader)):
        raise ValueError(
            "This loader shuffles, so the rows could not be matched to their samples or labels. "
            "Pass one with `shuffle=False`."
        )
    location = location_of(kernel) if layer is None else Location(layer, reads_input=False)
    options = options_at(location, transform=transform, mask=mask, pool=pool, max_rows=max_rows)
    host = Host(model, False)
    with (
        closing(FeatureReader(host, options, Warner(), Tap)) as reader,
        closing(_rows(host, reader, loader, forward, progress)) as calls,
    ):
        features = torch.cat([rows.kept().cpu() for rows in calls])
    check_width(features.shape[1], kernel.num_features)
    return features


def location_of(kernel: FeatureKernel) -> Location:
    return decomposition_of(kernel).location or Location("", reads_input=False)


def options_at(location: Location, **others: Any) -> CaptureOptions:
    """For reading the features of an existing kernel again, whatever their width."""
    name, reads_input, _ = location
    head, layers = (name, []) if reads_input else (False, [name or WHOLE_MODEL])
    return CaptureOptions(head=head, layers=layers, max_width=None, **others)  # type: ignore[arg-type]


def _rows(
    host: Host,
    reader: FeatureReader[Tap],
    loader: Iterable[Any],
    forward: Forward | None,
    progress: bool,
) -> Generator[Rows, None, None]:
    if isinstance(loader, Tensor):
        raise TypeError("`loader` must give batches. For one batch of inputs, pass `[inputs]`.")
    if len(reader.taps) > 1:
        raise ValueError(
            f"A kernel is of one module, but `layer` fits {[at.name for at in reader.taps]}. Name "
            "one of them, or get a kernel for each from an `fk.Tracker` with `layers=`."
        )
    forward = forward or partial(forward_on_inputs, argument="forward")
    with host.isolated():
        indices = draw_indices(loader)
        total = length_hint(loader, 0) if indices is None else len(indices)
        batches = batches_of(loader, indices)
        bar = tqdm(batches, "Features", total or None, disable=not progress, leave=False)
        for index, batch in enumerate(bar):
            for calls in reader.select(reader.run(forward, batch), (0, index)).values():
                yield from calls
    if not any(tap.width.value for tap in reader.taps.values()):
        subject = next((repr(location.name) for location in reader.taps), "a head")
        raise ValueError(
            f"There are no features: the loader is empty, or {subject} never ran. Name a "
            "module that runs with `head=` or `layer=`, or pass a `forward=` that reaches it."
            + reader.those_that_ran()
        )


def _shuffles(sampler: object) -> bool:
    if isinstance(sampler, BatchSampler):
        return _shuffles(sampler.sampler)
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return is_random or getattr(sampler, "shuffle", None) is True
