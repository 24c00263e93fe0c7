"""The spectrum as a TensorBoard histogram."""

from typing import Any

import numpy as np

from lightning_fk._math.kernel import FeatureKernel

_BINS_PER_DECADE = 4


def write_histogram(writer: Any, tag: str, kernel: FeatureKernel, step: int) -> None:
    """Write log₁₀ λ of the positive eigenvalues, if there are any."""
    eigenvalues = kernel.eigenvalues.cpu().numpy()
    logs = np.log10(eigenvalues[eigenvalues > 0])
    if len(logs):
        # TensorBoard's own bins crowd around 0, which on a log scale is no special value.
        first, last = np.floor(_BINS_PER_DECADE * np.array([logs.min(), logs.max()]))
        writer.add_histogram(tag, logs, step, bins=np.arange(first, last + 2) / _BINS_PER_DECADE)
