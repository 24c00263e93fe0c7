"""See and steer what a network's features do during training.

Only the names below are public. Equation numbers in this package are those of N. Marshall,
*Reproducing Kernel Hilbert Spaces and Feature Learning in Neural Networks* (McGill, 2023).
"""

from typing import TYPE_CHECKING

from lightning_fk import _lazy, _old_pickles, analysis, guarantees, kernels, penalties
from lightning_fk._analysis.extraction import feature_kernel
from lightning_fk._shaping.shaper import Shaper
from lightning_fk._stats.gram import mercer
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._tracking.history import History
from lightning_fk._tracking.tracker import Tracker

if TYPE_CHECKING:
    from lightning_fk._lightning.controller import SpectrumController
    from lightning_fk._lightning.monitor import FeatureKernelMonitor
    from lightning_fk._lightning.regularizer import SpectralRegularizer
    from lightning_fk._metrics.metrics import (
        FeatureKernelSpectrum,
        FeatureKernelSummary,
        OperatorNormBound,
        RKHSNorm,
    )
else:
    __getattr__ = _lazy.load

__version__ = "0.2.0"

__all__ = [
    "FeatureKernel",
    "FeatureKernelMonitor",
    "FeatureKernelSpectrum",
    "FeatureKernelSummary",
    "History",
    "OperatorNormBound",
    "RKHSNorm",
    "Shaper",
    "SpectralRegularizer",
    "SpectrumController",
    "Tracker",
    "analysis",
    "feature_kernel",
    "guarantees",
    "kernels",
    "mercer",
    "penalties",
]


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


_old_pickles.register_old_modules()
_lazy.load_callbacks_with_the_cli()
