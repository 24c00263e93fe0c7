"""The features that all routes to a spectrum are given, our route, and how results are compared."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

# By name, so that it is loaded now and not while the clock runs.
from lightning_fk import FeatureKernelSpectrum


def relu_features(rows: int, width: int) -> Tensor:
    """Correlated, non-negative float32 rows with a falling spectrum, as a hidden layer gives."""
    generator = np.random.default_rng(0)
    inputs = generator.standard_normal((rows, width), np.float32)
    weight = generator.standard_normal((width, width), np.float32)
    weight /= np.arange(1, width + 1, dtype=np.float32)[:, None]
    return torch.from_numpy(inputs @ weight).relu()


def our_spectrum(batches: Iterable[Tensor], centered: bool = False) -> np.ndarray:
    metric = FeatureKernelSpectrum(centered=centered)
    for batch in batches:
        metric.update(batch)
    return metric.compute().numpy()


def relative_error(found: ArrayLike, expected: ArrayLike) -> float:
    """The largest over all entries, each against its own size."""
    return float(np.max(np.abs(np.asarray(found, np.float64) / np.asarray(expected) - 1)))


def checked_error(what: str, found: ArrayLike, expected: ArrayLike, tolerance: float) -> float:
    """Times can be compared only between routes that arrive at the same values."""
    error = relative_error(found, expected)
    if not error <= tolerance:
        raise RuntimeError(f"The routes disagree on {what}, by a relative {error:.1e}.")
    return error
