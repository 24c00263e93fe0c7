"""A report that fails costs a warning, and not the run."""

import errno

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from lightning_fk._stats import blas
from tests.support.handwritten import weights
from tests.support.models import VAL, Net, expected, fit, read_events
from tests.support.reference import assert_matches


def full_disk(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


def run_warning_once(message, *callbacks, **settings):
    with pytest.warns(UserWarning, match=message) as caught:
        trainer = fit(model := Net(), *callbacks, **settings)
    assert sum(message in str(warning.message) for warning in caught) == 1
    fit(plain := Net())
    assert torch.equal(weights(model), weights(plain))
    return trainer


def test_an_eigensolver_that_fails_once(monkeypatch):
    def failing_once(matrix, **options):
        monkeypatch.setattr(blas, "eigvalsh", solver)
        raise torch.linalg.LinAlgError("failed to converge")

    solver = blas.eigvalsh
    monkeypatch.setattr(blas, "eigvalsh", failing_once)
    trainer = run_warning_once(
        "Computing fk_val/body failed", fk.FeatureKernelMonitor(layers="body"), logger=True
    )
    scalars = read_events(trainer.log_dir)["scalars"]
    assert [len(scalars[name]) for name in ("fk_val/trace", "fk_val/body/trace")] == [2, 1]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("add_histogram", "Writing a spectrum failed"),
        ("add_image", "Logging a picture failed"),
        ("add_custom_scalars", "Writing the layout failed"),
    ],
)
def test_a_histogram_or_figure_that_fails(method, message, monkeypatch):
    monkeypatch.setattr(SummaryWriter, method, full_disk)
    trainer = run_warning_once(message, fk.FeatureKernelMonitor(), logger=True)
    assert len(read_events(trainer.log_dir)["scalars"]["fk_val/trace"]) == 2


def test_a_full_disk_under_one_logger():
    class Full(CSVLogger):
        log_metrics = full_disk

    loggers = [Full("full"), TensorBoardLogger("fine")]
    callbacks = fk.FeatureKernelMonitor(), fk.SpectralRegularizer("trace", 0)
    with pytest.warns(UserWarning, match="Writing to Full failed.*No space left"):
        trainer = fit(model := Net(), *callbacks, logger=loggers)
    assert_matches(trainer.callback_metrics, expected(model, VAL), "fk_val/")
    scalars = read_events(loggers[1].log_dir)["scalars"]
    assert len(scalars["fk_val/trace"]) == len(scalars["fk_shaping/trace/value"]) == 2
