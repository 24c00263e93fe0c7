"""A full disk costs only our own values, and a remote log folder costs training no time."""

import csv
import threading
from pathlib import Path

import fsspec
import pytest
import pytorch_lightning as pl
from fsspec.implementations.memory import MemoryFileSystem
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from tests.support.models import TRAIN, VAL, Net, fit, loader, make_trainer, read_events

resource = pytest.importorskip("resource")


class FullDisk(pl.Callback):
    """In the second epoch, the log file has `room` bytes left. The user logs before and after."""

    def __init__(self, pattern, room):
        self.pattern, self.room = pattern, room
        self.limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx:
            return
        resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)
        if (epoch := trainer.current_epoch) != 1:
            trainer.logger.log_metrics({"own": epoch, f"own_{epoch}": 1}, trainer.global_step)
            trainer.logger.save()
        else:
            size = next(Path(trainer.log_dir).glob(self.pattern)).stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + self.room, self.limits[1]))

    def fit(self, logger, **settings):
        monitor = fk.FeatureKernelMonitor(figures=False)
        try:
            with pytest.warns(UserWarning, match="failed .*File too large|failed .ValueError"):
                fit(Net(), self, monitor, logger=logger, max_epochs=4, **settings)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)


@pytest.mark.parametrize("room", [0, 300, 3000])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_half_a_record_hides_no_later_event(room):
    FullDisk("events*", room).fit(logger := TensorBoardLogger("logs"))
    assert [event.value for event in read_events(logger.log_dir)["scalars"]["own"]] == [0, 2, 3]
    assert {4, 14, 19} <= {*fk.History.load(logger.log_dir).curve("val", "trace")[0]}


@pytest.mark.parametrize("room", [-100, 0, 40])
@pytest.mark.parametrize("interval", [1, 2], ids=["old columns", "new columns"])
def test_a_table_keeps_all_of_the_users_rows_and_no_half_row(room, interval):
    FullDisk("metrics.csv", room).fit(logger := CSVLogger("logs"), check_val_every_n_epoch=interval)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        header, *lines = csv.reader(file)
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    assert [row["own"] for row in rows if row["own"]] == ["0", "2", "3"]
    assert [row["step"] for row in rows if row["fk_train/trace"]] == ["4", "14", "19"]
    assert {path.name for path in Path(logger.log_dir).iterdir()} <= {"metrics.csv", "hparams.yaml"}


@pytest.fixture
def store():
    """The file system of far://. It notes the training thread's requests, and can stall or fail."""

    class Store(MemoryFileSystem):
        protocol, cachable = "far", False
        store, pseudo_dirs = {}, [""]
        is_up, is_failing, waits = threading.Event(), False, []

        @classmethod
        def _strip_protocol(cls, path):
            if threading.current_thread() is threading.main_thread():
                cls.waits.append(path)
            else:
                assert cls.is_up.wait(20), "Training has waited for an upload."
                if cls.is_failing:
                    raise ConnectionError("The store is down.")
            return super()._strip_protocol(str(path).removeprefix("far://"))

    Store.is_up.set()
    fsspec.register_implementation("far", Store, clobber=True)
    yield Store
    Store.is_up.set()


@pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])
def test_training_goes_on_while_the_store_does_not_answer(store, kind):
    class Stall(pl.Callback):
        def on_train_start(self, trainer, module):
            trainer.logger.save()
            store.is_up.clear(), store.waits.clear()

        def on_train_end(self, trainer, module):
            self.waits = [*store.waits]
            store.is_up.set()

    options = {"flush_logs_every_n_steps": 5} if kind is CSVLogger else {}
    logger, monitor = kind("far://logs", **options), fk.FeatureKernelMonitor(figures=False)
    fit(Net(), stall := Stall(), monitor, fk.SpectralRegularizer("trace"), logger=logger)
    assert stall.waits == []
    if kind is CSVLogger:
        with fsspec.open(f"{logger.log_dir}/metrics.csv", "r") as file:
            found = [float(x) for row in csv.DictReader(file) if (x := row["fk_val/trace"])]
    else:
        found = fk.History.load("far://logs").curve("val", "trace")[1].tolist()
    assert found == pytest.approx(monitor.history.curve("val", "trace")[1].tolist(), rel=2e-7)


def test_an_outage_of_the_store_costs_one_report_and_none_of_the_users_values(store):
    model, writer = Net(), SummaryWriter("far://logs")

    def report(step):
        tracker = fk.Tracker(model, writer=writer, figures=False)
        with tracker.watch("train"):
            model(TRAIN.tensors[0])
        tracker.report("train", step)
        tracker.close()

    report(0)
    store.is_failing = True
    with pytest.warns(UserWarning, match="The store is down"):
        report(1)
    store.is_failing = False
    writer.add_scalar("own", 1)
    report(2)
    writer.close()
    assert list(read_events("far://logs")["scalars"]) == ["own"]
    assert [e.step for e in read_events("far://logs/fk_curves")["scalars"]["fk_train/trace"]] == [
        0,
        2,
    ]
    assert fk.History.load("far://logs").curve("train", "trace")[0].tolist() == [0, 2]


def test_a_run_is_resumed_from_remote_logs(store):
    first = fit(Net(), fk.FeatureKernelMonitor(figures=False), logger=TensorBoardLogger("far://a"))
    first.save_checkpoint("run.ckpt")
    monitor, logger = fk.FeatureKernelMonitor(figures=False), TensorBoardLogger("far://a")
    trainer = make_trainer(monitor, logger=logger, max_epochs=3)
    trainer.fit(Net(), loader(TRAIN), loader(VAL), ckpt_path="run.ckpt")
    fsspec.filesystem("far").get("far://a", "downloaded", recursive=True)
    for history in (monitor.history, *map(fk.History.load, (logger.log_dir, "downloaded"))):
        assert history.curve("val", "trace")[0].tolist() == [4, 9, 14]
    with pytest.raises(FileNotFoundError, match="no folder"):
        fk.History.load("far://nowhere")
