"""How the monitor's cost grows with the number of classes, and of validation loaders."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_fk as fk
from benchmarks.performance.features import relu_features
from benchmarks.performance.scaling import ALLOWANCE
from benchmarks.performance.settings import BATCH, Settings
from benchmarks.performance.table import Row, at_most, duration, mebibytes
from benchmarks.performance.timing import race, ratios

WIDTH = 256


def report_with_classes(features: Tensor, classes: int) -> None:
    model, labels = nn.Sequential(nn.Identity()), torch.randint(classes, (len(features),))
    options = {"head": False, "layers": "0", "targets": lambda batch: batch[1], "alerts": False}
    with closing(fk.Tracker(model, max_classes=classes, **options)) as tracker:
        for batch in zip(features.split(BATCH), labels.split(BATCH), strict=True):
            with tracker.watch("train", batch):
                model(batch[0])
        if "fk_train/0/nc1" not in tracker.report("train", step=0):
            raise RuntimeError("The report left the labels out.")


class Validated(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))

    def validation_step(self, batch: Tensor, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.network(batch)


def bytes_of_events(loaders: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        monitor = fk.FeatureKernelMonitor(figures=False)
        quiet = {"enable_progress_bar": False, "accelerator": "cpu"}
        trainer = pl.Trainer(callbacks=[monitor], default_root_dir=folder, **quiet)
        batches = DataLoader(torch.randn(64, 8), 64)
        trainer.validate(Validated(), [batches] * loaders, verbose=False)
        return sum(path.stat().st_size for path in Path(folder).rglob("events.*"))


def rows(settings: Settings) -> Iterator[Row]:
    (few, many), features = settings.classes, relu_features(settings.rows, WIDTH)
    routes = {str(count): partial(report_with_classes, features, count) for count in (few, many)}
    seconds = race(routes, settings.least_repeats)[0]
    yield at_most(ALLOWANCE * many / few).row(
        f"time for {settings.rows:,} × {WIDTH} with {many:,} classes, and its report",
        f"{few:,} classes",
        ratios(seconds[str(many)], seconds[str(few)]),
        " against ".join(duration(median(seconds[str(count)])) for count in (many, few)),
    )
    few, many = settings.loaders
    routes = {str(count): partial(bytes_of_events, count) for count in (few, many)}
    seconds, sizes = race(routes, settings.least_repeats)
    yield at_most(ALLOWANCE * many / few).row(
        f"time to validate on {many} loaders",
        f"{few} loaders",
        ratios(seconds[str(many)], seconds[str(few)]),
        " against ".join(duration(median(seconds[str(count)])) for count in (many, few)),
    )
    small, large = sizes[str(few)], sizes[str(many)]
    yield at_most(ALLOWANCE * many / few).row(
        f"size of the event file with {many} validation loaders",
        f"{few} loaders",
        [large / small],
        f"{mebibytes(large)} against {mebibytes(small)}",
    )
