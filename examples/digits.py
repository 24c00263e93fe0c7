"""Train a small network on scikit-learn's bundled digits, and watch its feature kernel."""

import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import lightning_fk as fk

SHOWN = [
    "num_samples",
    "op_norm",
    "effective_rank",
    "rankme",
    "dead_units",
    "alignment",
    "rkhs_norm",
]


class Classifier(pl.LightningModule):
    """An ordinary LightningModule, which knows nothing of the monitor."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU())
        self.head = nn.Linear(32, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(images))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("val_accuracy", (self(images).argmax(dim=1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    pl.seed_everything(0, verbose=False)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train, val = random_split(digits, [0.8, 0.2])

    # All arguments are optional. The probe is a fixed draw of training samples, run in eval mode.
    monitor = fk.FeatureKernelMonitor(probe=1024, drift=True, layers=["body.1"])
    trainer = pl.Trainer(
        callbacks=[monitor],
        max_epochs=20,
        devices=1,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(
        Classifier(),
        DataLoader(train, batch_size=64, shuffle=True),
        DataLoader(val, batch_size=256),
    )

    logged, sources = trainer.callback_metrics, ("fk_train", "fk_val", "fk_probe")
    print(f"\nValidation accuracy: {logged['val_accuracy']:.1%}")
    print(f"A linear probe on the features: {logged['fk_val/linear_probe_accuracy']:.1%}")
    print(f"Likeness to the first features (CKA): {logged['fk_probe/cka_to_start']:.2f}\n")
    print(" " * 16 + "".join(f"{source:>12}" for source in sources))
    for name in SHOWN:
        print(f"{name:<16}" + "".join(f"{logged[f'{source}/{name}']:>12.4g}" for source in sources))
    tensorboard = Path(sys.executable).with_name("tensorboard")
    command = tensorboard if tensorboard.exists() else "tensorboard"
    print("\nFor the curves, run this, open the address that it prints, and pick Custom Scalars:\n")
    print(f"    {command} --logdir lightning_logs")


if __name__ == "__main__":
    main()
