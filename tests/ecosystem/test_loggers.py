"""The pictures and the scalars reach W&B and MLflow, with no network."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pytorch_lightning import loggers

import lightning_fk as fk
from lightning_fk._huggingface.run import CallbackOutputs
from lightning_fk._lightning import outputs
from lightning_fk.huggingface import FeatureKernelCallback
from tests.support.models import Net, fit
from tests.support.reports import CAUSE
from tests.support.three_ways import hf_trainer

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


def test_mlflow_takes_the_picture_of_a_layer_with_brackets(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    outputs._to_mlflow(loggers.MLFlowLogger(save_dir="odd"), "body[0]", np.zeros((2, 2, 3)), 0)
    assert list(Path("odd").rglob("body_0_*.png"))


def train_with_a_late_finding(monkeypatch, logger):
    monkeypatch.setattr(CallbackOutputs, "close", lambda self: self.write_findings([CAUSE], 6))
    hf_trainer(callback := FeatureKernelCallback(figures=False), report_to=logger).train()
    return callback.history.curve("val", "trace")


def test_wandb_under_transformers(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(mode="offline", dir=".") as run:
        _, traces = train_with_a_late_finding(monkeypatch, "wandb")
        assert run.summary["train/fk_val/trace"] == traces[-1]
        assert run.summary["train/fk_findings/exploding"] == 1


def test_mlflow_under_transformers(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    mlflow.set_tracking_uri(Path("mlruns").resolve().as_uri())
    steps, traces = train_with_a_late_finding(monkeypatch, "mlflow")
    (run,) = (client := mlflow.MlflowClient()).search_runs(["0"])
    points = client.get_metric_history(run.info.run_id, "fk_val/trace")
    assert [(point.step, point.value) for point in points] == [*zip(steps, traces, strict=True)]
    assert (run.info.status, run.data.metrics["fk_findings/exploding"]) == ("FINISHED", 1)
