"""The public names whose modules import a framework, each loaded when it is first asked for."""

import sys
from importlib import import_module

_CALLBACKS = {
    "FeatureKernelMonitor": "_lightning.monitor",
    "SpectralRegularizer": "_lightning.regularizer",
    "SpectrumController": "_lightning.controller",
}
# torchmetrics imports transformers, if that is installed.
_METRICS = "FeatureKernelSpectrum", "FeatureKernelSummary", "OperatorNormBound", "RKHSNorm"
_MODULES = _CALLBACKS | dict.fromkeys(_METRICS, "_metrics.metrics")
_CLI_MODULES = {"pytorch_lightning.cli", "lightning.pytorch.cli"}


def load(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'lightning_fk' has no attribute {name!r}")
    return getattr(import_module(f"lightning_fk.{_MODULES[name]}"), name)


def load_callbacks_with_the_cli() -> None:
    """LightningCLI finds a callback by its bare name only among the classes that are loaded."""
    if _CLI_MODULES & sys.modules.keys():
        _load_callbacks()
    else:
        sys.meta_path.insert(0, _CliWatcher())


class _CliWatcher:
    """An import finder that finds nothing, but sees LightningCLI being imported."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in _CLI_MODULES:
            _load_callbacks()


def _load_callbacks() -> None:
    for name in _CALLBACKS:
        load(name)
