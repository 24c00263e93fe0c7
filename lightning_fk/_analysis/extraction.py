"""Run a model over a loader for its features, and leave it as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_fk._analysis.loaders import LoaderRunner, one_module, samples_of
from lightning_fk._features.capture import Calls, Capture
from lightning_fk._features.heads import snapshot_head
from lightning_fk._features.host import Forward, Host
from lightning_fk._features.modules import WHOLE_MODEL
from lightning_fk._features.options import CaptureOptions, MaskOption, Pool, Transforms
from lightning_fk._features.repeats import sampler_of
from lightning_fk._features.taps import Tap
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
    """Run a model over a loader, and return the kernel of its features.

    The model runs in eval mode, on its own device and in this process alone. Its modes, buffers and
    Metrics and the random state are put back afterwards. An overridden `train()` is not called.

    Args:
        model: The network.
        loader: Its batches, such as a DataLoader or a list.
        head: The module whose input is the features. None finds it, as the monitor does.
        layer: In place of `head`, the module whose output is the features. It may be a pattern that
            fits one module.
        forward: A function (model, batch) that runs the model. None calls it on the batch's inputs.
        transform: A function from the layer's output to its features (batch, ..., d).
        mask: Which rows count, as for `FeatureKernelMonitor`.
        pool: Makes one row of each sequence: the "mean", "first" or "last" of its real tokens.
        max_rows: Counts a random choice of at most this many rows of each batch.
        ridge: The ridge ρ with which the head is projected on the rows (eq. 4.4).
        relative_ridge: If `ridge` is None, ρ is this times the mean eigenvalue of Σφᵢφᵢᵀ.
        centered: Takes the spectrum of the covariance.
        normalize: Takes the spectrum of the unit-length features φ/‖φ‖.
        max_width: Features that are wider than this are refused. None lifts the limit.
        progress: Shows a progress bar.

    Returns:
        The kernel of all rows, with the head's norms if the head computes Wφ + b.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 3))
        >>> batch = torch.tensor([[2.0, -1.0], [0.0, 1.0]])
        >>> fk.feature_kernel(model, [batch], progress=False).eigenvalues.tolist()
        [2.0, 0.5]
    """
    checked_ridge, warn = Ridge(ridge, relative_ridge), Warner()
    options = CaptureOptions(
        **one_module(head, layer),
        transform=transform,
        mask=mask,
        pool=pool,
        max_rows=max_rows,
        max_width=max_width,
    )
    accumulator = Accumulator(normalize=normalize, keeps_raw=True)
    capture = _read(model, options, warn, loader, forward, progress, lambda x: accumulator.add([x]))
    sample, unit, *_ = accumulator.totals()
    warn.nonfinite_rows(int(sample.nonfinite_rows), "`feature_kernel`")

    def explain(tap: Tap, reason: str) -> None:
        warn(f"The head {tap.location.name!r} {reason}. The kernel has a spectrum, but no norms.")

    weights, location = snapshot_head(capture.head, explain), capture.reproducible(*capture.taps)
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
    """Collect the features that a kernel is about, for all rows of a loader.

    They are read where the kernel's were. If it came from `from_features` or a `transform`, they
    are the output of `layer`, or else of `model`.

    The other arguments are those of `feature_kernel`.

    Args:
        kernel: The kernel, which remembers where in the model it was read.
        loader: Its batches. A loader that shuffles is refused.
        layer: The module whose output to read, in place of the kernel's.

    Returns:
        A tensor (n, d) on the CPU, in the loader's order.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 3))
        >>> batches = [torch.tensor([[2.0, -1.0], [0.0, 1.0]])]
        >>> kernel = fk.feature_kernel(model, batches, progress=False)
        >>> fk.analysis.features_of(kernel, model, batches, progress=False).tolist()
        [[2.0, 0.0], [0.0, 1.0]]
    """
    if _shuffles(sampler_of(loader)):
        raise ValueError(
            "This loader shuffles, so the rows could not be matched to their samples or labels. "
            "Pass one with `shuffle=False`."
        )
    location = location_of(kernel) if layer is None else Location(layer, reads_input=False)
    options = options_at(location, transform=transform, mask=mask, pool=pool, max_rows=max_rows)
    parts: list[Tensor] = []
    _read(
        model, options, Warner(), loader, forward, progress, lambda x: parts.append(x.kept().cpu())
    )
    features = torch.cat(parts)
    check_width(features.shape[1], kernel.num_features)
    return features


def location_of(kernel: FeatureKernel) -> Location:
    return decomposition_of(kernel).location or Location("", reads_input=False)


def options_at(location: Location, **others: Any) -> CaptureOptions:
    """The options to read the features of an existing kernel again, whatever their width."""
    name, reads_input, _ = location
    head, layers = (name, []) if reads_input else (False, [name or WHOLE_MODEL])
    return CaptureOptions(head=head, layers=layers, max_width=None, **others)  # type: ignore[arg-type]


def _read(
    model: nn.Module,
    options: CaptureOptions,
    warn: Warner,
    loader: Iterable[Any],
    forward: Forward | None,
    progress: bool,
    on_rows: Callable[[Rows], None],
) -> Capture[Tap]:
    """Give `on_rows` the rows of each call of one module. Returns the capture that read them."""
    with closing(LoaderRunner(Host(model, False), options, warn, forward)) as runner:

        def on_batch(calls: Calls, _: Any, number: int) -> None:
            for rows in chain(*runner.capture.select(calls, (0, number)).values()):
                on_rows(rows)

        runner.check_one_module()
        runner.read(samples_of(loader), on_batch, "Features" if progress else None)
    return runner.capture


def _shuffles(sampler: object) -> bool:
    if isinstance(sampler, BatchSampler):
        return _shuffles(sampler.sampler)
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    return is_random or getattr(sampler, "shuffle", None) is True
