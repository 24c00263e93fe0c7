"""See and steer what a network's features do during training.

Only the names below are public. Equation numbers in this package are those of N. Marshall,
*Reproducing Kernel Hilbert Spaces and Feature Learning in Neural Networks* (McGill, 2023).
"""

from lightning_fk import analysis, guarantees, kernels, penalties
from lightning_fk._analysis.extraction import feature_kernel
from lightning_fk._callbacks.controller import SpectrumController
from lightning_fk._callbacks.monitor import FeatureKernelMonitor
from lightning_fk._callbacks.regularizer import SpectralRegularizer
from lightning_fk._metrics.metrics import (
    FeatureKernelSpectrum,
    FeatureKernelSummary,
    OperatorNormBound,
    RKHSNorm,
)
from lightning_fk._stats.gram import mercer
from lightning_fk._stats.kernel import FeatureKernel

__all__ = [
    "FeatureKernel",
    "FeatureKernelMonitor",
    "FeatureKernelSpectrum",
    "FeatureKernelSummary",
    "OperatorNormBound",
    "RKHSNorm",
    "SpectralRegularizer",
    "SpectrumController",
    "analysis",
    "feature_kernel",
    "guarantees",
    "kernels",
    "mercer",
    "penalties",
]
