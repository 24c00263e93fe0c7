"""The pictures reach W&B and MLflow, with no network."""

from pathlib import Path

import pytest
from PIL import Image
from pytorch_lightning import loggers

import lightning_fk as fk
from tests.support.models import Net, fit

pytestmark = pytest.mark.ecosystem

SIZES = [(600, 450), (600, 450), (1300, 984)]  # the spectrum, the head's energy and the overview


def sizes_under(folder):
    return sorted({p.name: Image.open(p).size for p in Path(folder).rglob("*.png")}.values())


def test_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = loggers.WandbLogger(offline=True, save_dir=".")
    fit(Net(), fk.FeatureKernelMonitor(), logger=logger, max_epochs=1)
    logger.experiment.finish()
    assert sizes_under("wandb") == SIZES
    assert list(Path("wandb").rglob("fk_overview*.png"))


def test_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    fit(
        Net(),
        fk.FeatureKernelMonitor(),
        logger=loggers.MLFlowLogger(save_dir="mlruns"),
        max_epochs=1,
    )
    assert sizes_under("mlruns") == SIZES
    assert list(Path("mlruns").rglob("fk_overview*.png"))
