"""The time that the default monitor adds to training, as ratios within one run, on the CPU."""

import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_fk as fk

REPEATS = 5


class Classifier(pl.LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(196, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 14, 14)),
        *(nn.Conv2d(1, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
    )


def loader(rows: int) -> DataLoader:
    return DataLoader(TensorDataset(torch.randn(rows, 196), torch.randint(10, (rows,))), 128)


def seconds_to_fit(network: Callable[[], nn.Module], rows: int, *callbacks: pl.Callback) -> float:
    model, train, val = Classifier(network()), loader(rows), loader(rows // 6)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            callbacks=list(callbacks),
            default_root_dir=folder,
            max_epochs=2,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = time.perf_counter()
        trainer.fit(model, train, val)
        return time.perf_counter() - start


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    seconds_to_fit(mlp, 1280, fk.FeatureKernelMonitor(figures=False))  # Pays for lazy imports.
    for network, rows in ((mlp, 60_000), (cnn, 6_000)):
        ratios = [
            seconds_to_fit(network, rows, fk.FeatureKernelMonitor(figures=False))
            / seconds_to_fit(network, rows)
            for _ in range(REPEATS)
        ]
        print(
            f"{network.__name__}: {statistics.median(ratios):.2f}× the time without the monitor "
            f"(median of {REPEATS}; {min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
