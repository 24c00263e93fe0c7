"""Once training is under way, a failure in watching it costs one warning and a gap."""

import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from tests.support.handwritten import weights
from tests.support.models import PROBE, TRAIN, VAL, Net, expected, fit, loader, read_events
from tests.support.reference import assert_matches


class Outage(Callback):
    """`check` raises in the given epochs, but not in the run's first batch."""

    def __init__(self, *epochs):
        self.epochs, self.is_on = epochs, False

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.is_on = trainer.current_epoch in self.epochs and batch_idx > 0

    def check(self, value=None):
        if self.is_on:
            raise OSError("Stale file handle")
        return value


def flaky_probe(outage):
    class Flaky(TensorDataset):
        def __getitem__(self, index):
            return outage.check(super().__getitem__(index))

    return loader(Flaky(*PROBE.tensors))


def failures(caught):
    return [str(warning.message) for warning in caught if "failed (" in str(warning.message)]


FAULTS = {
    "transform": lambda o: {"layers": "body", "transform": o.check},
    "mask": lambda o: {"mask": lambda batch: o.check()},
    "targets": lambda o: {"targets": lambda batch: o.check(batch[1])},
    "probe's data": lambda o: {"probe": flaky_probe(o), "drift": True},
    "probe's forward": lambda o: {
        "probe": [PROBE[:]],
        "probe_forward": lambda m, b: m(o.check(b[0])),
    },
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_one_epoch_of_three(fault):
    monitor = fk.FeatureKernelMonitor(figures=False, **FAULTS[fault](outage := Outage(1)))
    with pytest.warns(UserWarning, match="Stale file handle") as caught:
        trainer = fit(model := Net(), outage, monitor, max_epochs=3, logger=True)
    assert len(failures(caught)) == 1
    fit(plain := Net(), max_epochs=3)
    assert torch.equal(weights(model), weights(plain))
    scalars = read_events(trainer.log_dir)["scalars"]
    for source in ("train", "val", "probe") if "probe" in fault else ("train", "val"):
        has_gap = (source == "probe") == ("probe" in fault)
        steps = [event.step for event in scalars[f"fk_{source}/trace"]]
        assert steps == [0] * (source == "probe") + ([4, 14] if has_gap else [4, 9, 14])
    assert_matches(trainer.callback_metrics, expected(model, VAL), "fk_val/")


def test_the_same_fault_at_the_start_is_an_error():
    (outage := Outage()).is_on = True
    with pytest.raises(OSError, match="Stale"):
        fit(Net(), fk.FeatureKernelMonitor(**FAULTS["transform"](outage)))


def test_a_tracker_returns_nothing_for_a_spoilt_report():
    tracker = fk.Tracker(model := Net(), **FAULTS["transform"](outage := Outage()))
    for outage.is_on in (False, True):
        with tracker.watch("train"):
            model(TRAIN.tensors[0])
    with pytest.warns(UserWarning, match="Stale file handle"):
        assert tracker.report("train") == {}
    outage.is_on = False
    with tracker.watch("train"):
        model(TRAIN.tensors[0])
    assert tracker.report("train")["fk_train/num_samples"] == len(TRAIN)
    tracker.close()


class OnAPlateau(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return [optimizer], [{"scheduler": scheduler, "monitor": "fk_val/op_norm"}]


@pytest.mark.parametrize("epochs", [(0,), (1, 2)], ids=["first report", "later ones"])
@pytest.mark.filterwarnings("ignore:lightning_fk.*Stale")
def test_a_gap_is_nothing_to_those_that_monitor_the_value(epochs):
    outage, counted = Outage(*epochs), []

    def rising(kernel):
        return counted.append(kernel) or len(counted)

    monitor = fk.FeatureKernelMonitor(metrics=[rising], **FAULTS["mask"](outage))
    stopper = EarlyStopping("fk_val/rising", mode="max", patience=1)
    saver = ModelCheckpoint(monitor="fk_val/trace", filename="{epoch}", save_top_k=4 - len(epochs))
    callbacks = outage, monitor, stopper, saver
    trainer = fit(OnAPlateau(), *callbacks, max_epochs=4, enable_checkpointing=True)
    assert (trainer.current_epoch, stopper.wait_count) == (4, 0)
    assert not trainer.should_stop
    kept = sorted(Path(path).stem for path in saver.best_k_models)
    assert kept == [f"epoch={epoch}" for epoch in range(4) if epoch not in epochs]
    assert "_should_skip_check" not in vars(stopper)


def test_an_outage_of_the_log_folder_leaves_the_users_logging_alive():
    class Logging(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.logger.experiment.flush()
                Path("logs").rename("away")
            if self.current_epoch == 2:
                Path("away").rename("logs")

        def on_train_epoch_end(self):
            if self.current_epoch == 2:
                self.log("own", 1.0)

    callbacks = fk.FeatureKernelMonitor(), fk.SpectralRegularizer("trace")
    with pytest.warns(UserWarning, match="failed .FileNotFoundError"):
        trainer = fit(Logging(), *callbacks, max_epochs=3, logger=TensorBoardLogger("logs"))
    scalars = read_events(trainer.log_dir)["scalars"]
    assert len(scalars["own"]) == 1
    assert [event.step for event in scalars["fk_val/trace"]] == [4, 14]


def test_an_outage_under_a_bare_writer():
    model, writer = Net(), SummaryWriter("logs")
    tracker = fk.Tracker(model, writer=writer, figures=False)
    Path("logs").rename("away")
    with pytest.warns(UserWarning, match="FileNotFoundError"):  # noqa: PT031
        with tracker.watch("train"):
            model(TRAIN.tensors[0])
        tracker.report("train")
    Path("away").rename("logs")
    tracker.close()
    writer.add_scalar("own", 1)
    writer.close()
    assert list(read_events("logs")["scalars"]) == ["own"]


@pytest.mark.parametrize("last_batch", [False, True])
@pytest.mark.filterwarnings("ignore:lightning_fk.*told to stop")
def test_after_sigterm_nothing_is_decomposed_or_drawn_before_the_checkpoint(last_batch):
    class Preempted(Net):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 4 * last_batch):
                reports.clear()
                os.kill(os.getpid(), signal.SIGTERM)

    def noting(kernel):
        return reports.append(kernel) or 0

    reports, logger = [], TensorBoardLogger("logs")
    callbacks = fk.FeatureKernelMonitor(metrics=[noting]), OnExceptionCheckpoint(".")
    with pytest.raises(SystemExit):
        fit(Preempted(), *callbacks, logger=logger, enable_checkpointing=True)
    assert Path("on_exception.ckpt").exists()
    assert not reports
    assert not read_events(logger.log_dir)["images"]


@pytest.mark.parametrize(
    "make", [fk.SpectralRegularizer, lambda: fk.SpectrumController(effective_rank=3)]
)
def test_shaping_outlives_a_solver_that_fails(make, monkeypatch):
    def failing(*args, **kwargs):
        raise torch.linalg.LinAlgError("failed to converge")

    fit(sound := Net(), make())
    monkeypatch.setattr(torch.linalg, "eigh", failing)
    fit(model := Net(), make())
    torch.testing.assert_close(weights(model), weights(sound), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("where", ["forward", "module", "wrapper"])
def test_rows_are_copied_before_a_second_compiled_call_can_overwrite_them(where):
    """As under CUDA graphs, each call without gradients spoils what the last returned."""

    def overwriting(graph, inputs):
        def run(*args):
            for tensor in live:
                tensor.data.fill_(torch.nan)
            live[:] = [] if torch.is_grad_enabled() else (outputs := graph(*args))
            return outputs if live else graph(*args)

        return run

    torch.compiler.reset()
    live, model, x = [], (net := Net()), VAL.tensors[0]
    if where == "forward":
        net.forward = torch.compile(net.forward, backend=overwriting)
    elif where == "module":
        net.compile(backend=overwriting)
    else:
        model = torch.compile(torch.nn.Sequential(net), backend=overwriting)
    tracker = fk.Tracker(model, "0.head" if where == "wrapper" else "head", layers=())
    with torch.no_grad(), tracker.watch("val"):
        model(x), model(-x), model(2 * x)
    values = tracker.report("val")
    tracker.close()
    assert live
    squares = Net().body(torch.cat([x, -x, 2 * x])).square().sum(dim=1)
    assert_matches(values, {"num_samples": 39, "trace": squares.mean().item()}, "fk_val/")
