"""See and steer what a network's features do during training.

Only the names below are public. Equation numbers in this package are those of N. Marshall,
*Reproducing Kernel Hilbert Spaces and Feature Learning in Neural Networks* (McGill, 2023).
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from lightning_fk import _stored, analysis, guarantees, kernels, penalties
from lightning_fk._analysis.compare import compare
from lightning_fk._analysis.extraction import feature_kernel
from lightning_fk._output.findings import Finding
from lightning_fk._output.history import History
from lightning_fk._shaping.shaper import Shaper
from lightning_fk._stats.gram import mercer
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._tracking.tracker import Tracker

if TYPE_CHECKING:
    from lightning_fk._lightning.monitor import FeatureKernelMonitor
    from lightning_fk._lightning.shaping import SpectralRegularizer, SpectrumController
    from lightning_fk._metrics.metrics import (
        FeatureKernelSpectrum,
        FeatureKernelSummary,
        OperatorNormBound,
        RKHSNorm,
    )

__version__ = "0.3.0"

__all__ = [
    "FeatureKernel",
    "FeatureKernelMonitor",
    "FeatureKernelSpectrum",
    "FeatureKernelSummary",
    "Finding",
    "History",
    "OperatorNormBound",
    "RKHSNorm",
    "Shaper",
    "SpectralRegularizer",
    "SpectrumController",
    "Tracker",
    "analysis",
    "compare",
    "feature_kernel",
    "guarantees",
    "kernels",
    "mercer",
    "penalties",
]

# These import a framework, so each is loaded when it is first asked for. torchmetrics also imports
# transformers, if that is installed.
_MODULES = {
    "FeatureKernelMonitor": "_lightning.monitor",
    "SpectralRegularizer": "_lightning.shaping",
    "SpectrumController": "_lightning.shaping",
    "FeatureKernelSpectrum": "_metrics.metrics",
    "FeatureKernelSummary": "_metrics.metrics",
    "OperatorNormBound": "_metrics.metrics",
    "RKHSNorm": "_metrics.metrics",
}

if not TYPE_CHECKING:  # A type checker would then accept any name.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'lightning_fk' has no attribute {name!r}")
        return getattr(import_module(f"lightning_fk.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})


_stored.register_old_modules()
# LightningCLI finds a callback by its bare name only among the classes that are loaded.
if {"pytorch_lightning.cli", "lightning.pytorch.cli"} & sys.modules.keys():
    import_module("lightning_fk._lightning.monitor")
    import_module("lightning_fk._lightning.shaping")
