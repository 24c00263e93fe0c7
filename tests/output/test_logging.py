"""What reaches real event files, other loggers, and the callbacks that monitor a value."""

import csv
import math
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger

import lightning_fk as fk
from lightning_fk._lightning.outputs import TrainerOutputs
from tests.support.models import PROBE, VAL, Net, expected, fit, loader, read_events
from tests.support.reference import close
from tests.support.reports import CAUSE, SYMPTOM


class Truth(pl.Callback):
    """Logs a scalar of its own at each epoch's end, and keeps the values to be expected."""

    def __init__(self):
        self.epochs = []

    def on_train_epoch_end(self, trainer, module):
        module.log("users_own", 1.0)
        self.epochs.append({"val": expected(module, VAL), "probe": expected(module, PROBE, VAL)})
        module.train()


def steps(events):
    return [event.step for event in events]


@pytest.mark.parametrize(("accumulate", "at"), [(1, [4, 9, 14]), (2, [2, 5, 8])])
def test_the_event_file_has_the_right_values_at_the_right_steps(accumulate, at):
    truth = Truth()
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), layers=["body.0"], figures=False)
    trainer = fit(
        Net(), monitor, truth, logger=True, max_epochs=3, accumulate_grad_batches=accumulate
    )
    events = read_events(trainer.log_dir)
    scalars, histograms = events["scalars"], events["histograms"]

    prefixes = [f"fk_{s}{layer}" for s in ("train", "val", "probe") for layer in ("", "/body.0")]
    assert histograms.keys() == {f"{prefix}/spectrum" for prefix in prefixes}
    assert steps(scalars["users_own"]) == at
    for tag, series in (scalars | histograms).items():
        has_opening = tag.startswith("fk_probe/") or "/probe_" in tag
        has_opening &= "steady" not in tag
        assert not tag.startswith("fk_") or steps(series) == [0] * has_opening + at, tag

    for epoch, sources in enumerate(truth.epochs):
        for source, values in sources.items():
            logs = [math.log10(value) for value in values.pop("eigenvalues")]
            histogram = histograms[f"fk_{source}/spectrum"][epoch - 3].histogram_value
            assert (histogram.num, sum(histogram.bucket)) == (5, 5)
            assert [histogram.max, histogram.min] == close([logs[0], logs[-1]])
            del values["output_norms"]
            for name, value in values.items():
                # Event files hold float32.
                found = scalars[f"fk_{source}/{name}"][epoch - 3].value
                assert found == pytest.approx(value, rel=2e-7, abs=1e-14), name


@pytest.mark.parametrize("log_every_n_steps", [1, 50])
def test_every_n_steps_reports_once_each_across_epochs(log_every_n_steps):
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), every_n_steps=3, figures=False)
    trainer = fit(Net(), monitor, logger=True, max_epochs=3, log_every_n_steps=log_every_n_steps)
    events = read_events(trainer.log_dir)
    for source, at in (("train", [2, 5, 8, 11, 14]), ("probe", [0, 2, 5, 8, 11, 14])):
        assert steps(events["scalars"][f"fk_{source}/trace"]) == at
        assert steps(events["histograms"][f"fk_{source}/spectrum"]) == at
    # An epoch is batches of 4, 4, 4, 4 and 3 rows.
    assert [e.value for e in events["scalars"]["fk_train/num_samples"]] == [12, 11, 12, 11, 11]
    assert [e.value for e in events["scalars"]["fk_probe/holdout_samples"]] == [0, 0, 0, 0, 0, 13]
    assert steps(events["scalars"]["fk_val/trace"]) == [4, 9, 14]
    assert not events["images"]


def test_every_logger_gets_the_scalars():
    model, table, board = Net(), CSVLogger("csv"), TensorBoardLogger("board")
    fit(model, fk.FeatureKernelMonitor(figures=False), logger=[table, board])
    with Path(table.log_dir, "metrics.csv").open() as file:
        ranks = [row["fk_val/rankme"] for row in csv.DictReader(file) if row["fk_val/rankme"]]
    assert len(ranks) == 2
    assert float(ranks[-1]) == close(expected(model, VAL)["rankme"])
    assert "fk_val/spectrum" in read_events(board.log_dir)["histograms"]


def test_a_logger_of_numbers_gets_each_kind_of_finding_with_its_epoch(monkeypatch):
    class Finding(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                seen[0].write_findings([CAUSE, SYMPTOM], 6)

    seen, write = [], TrainerOutputs.write
    monkeypatch.setattr(TrainerOutputs, "write", lambda *args: seen.append(args[0]) or write(*args))
    monitor, table = fk.FeatureKernelMonitor(figures=False), CSVLogger("csv")
    fit(Net(), monitor, Finding(), logger=table)
    with Path(table.log_dir, "metrics.csv").open() as file:
        (row,) = [row for row in csv.DictReader(file) if row["fk_findings/exploding"]]
    kinds = {"fk_findings/exploding": 1, "fk_findings/dead_units": 1}
    assert {name: float(x) for name, x in row.items() if x} == kinds | {"step": 6, "epoch": 1}
    assert set(monitor.history.to_dataframe().source) == {"train", "val"}


def test_a_dead_network_has_scalars_and_no_histogram():
    model = Net(lr=0)
    for parameter in model.body.parameters():
        parameter.data.zero_()
    events = read_events(fit(model, fk.FeatureKernelMonitor(), logger=True).log_dir)
    assert [event.value for event in events["scalars"]["fk_val/effective_rank"]] == [0, 0]
    assert not events["histograms"]


@pytest.mark.parametrize(
    ("source", "settings"),
    [("train", {}), ("val", {}), ("probe", {}), ("probe", {"val_check_interval": 2})],
)
def test_checkpointing_and_early_stopping_can_monitor_a_value(source, settings):
    key = f"fk_{source}/trace"
    saver, stopper = ModelCheckpoint(monitor=key), EarlyStopping(key, min_delta=1e9, patience=2)
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE))
    trainer = fit(
        Net(), stopper, saver, monitor, max_epochs=9, enable_checkpointing=True, **settings
    )
    assert trainer.should_stop
    assert trainer.current_epoch <= 3
    assert saver.best_model_score > 0
    if source != "train":
        best = expected(
            Net.load_from_checkpoint(saver.best_model_path), {"val": VAL}.get(source, PROBE)
        )
        assert saver.best_model_score.item() == close(best["trace"])
