"""Train a CNN on Fashion-MNIST (Xiao et al. 2017) on any number of devices, with the monitor."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_fk as fk

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
PROBE_SIZE = 5000


class CNN(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
        )
        self.dense = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU())
        self.head = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.dense(self.convolutions(images)))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        accuracy = (self(images).argmax(dim=1) == labels).float().mean()
        self.log("val_accuracy", accuracy, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def load(folder: Path, split: str) -> TensorDataset:
    def read(kind: str, header_bytes: int) -> torch.Tensor:
        path = folder / f"{split}-{kind}-ubyte.gz"
        if not path.exists():
            raise SystemExit(
                f"{path} is missing. Run `apt install dataset-fashion-mnist`, or pass --data with "
                "a folder that holds the four .gz files of Fashion-MNIST."
            )
        content = gzip.decompress(path.read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    images, labels = read("images-idx3", 16), read("labels-idx1", 8)
    return TensorDataset(images.view(-1, 1, 28, 28) / 255, labels.long())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="default: %(default)s")
    parser.add_argument("--devices", type=int, default=1, help="more than 1 trains with DDP")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    train, val = load(options.data, "train"), load(options.data, "t10k")
    probe = DataLoader(Subset(train, range(min(PROBE_SIZE, len(train)))), batch_size=500)
    monitor = fk.FeatureKernelMonitor(layers=["convolutions"], probe=probe)
    trainer = pl.Trainer(
        callbacks=[monitor],
        devices=options.devices,
        max_epochs=options.epochs,
        enable_checkpointing=False,
    )
    trainer.fit(
        CNN(), DataLoader(train, batch_size=128, shuffle=True), DataLoader(val, batch_size=500)
    )

    for source, kernel in sorted(monitor.latest.items()):
        rank = kernel.summary()["effective_rank"]
        trainer.print(
            f"fk_{source}: {kernel.num_samples} rows, "
            f"effective rank {rank:.2f} of {kernel.num_features}"
        )
    trainer.print("To see the curves: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
