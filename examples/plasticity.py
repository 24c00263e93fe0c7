"""A network that meets task after task stops learning, and one callback cures it. No download."""

import statistics

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_fk as fk

TASKS = 40


class ContinualLearner(pl.LightningModule):
    """Each epoch is a new task: the same digits, with their pixels in a new order."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
        self.head = nn.Linear(32, 10)
        self.accuracies: list[float] = []
        self.dead_units: list[float] = []

    def on_train_epoch_start(self) -> None:
        self.order = torch.randperm(64)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.head(self.body(images[:, self.order])), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        features = self.body(images[:, self.order])
        self.accuracies.append((self.head(features).argmax(1) == labels).float().mean().item())
        self.dead_units.append((features == 0).all(0).float().mean().item())
        self.log_dict({"accuracy": self.accuracies[-1], "dead_units": self.dead_units[-1]})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-2)


def train_and_score(name: str, *shaping: pl.Callback) -> str:
    pl.seed_everything(0, verbose=False)
    pixels, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    train = TensorDataset(images[:1400], labels[:1400])
    val = TensorDataset(images[1400:], labels[1400:])

    model = ContinualLearner()
    pl.Trainer(
        callbacks=list(shaping),
        logger=TensorBoardLogger("lightning_logs", name=name),
        devices=1,
        max_epochs=TASKS,
        num_sanity_val_steps=0,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(train, 32, shuffle=True), DataLoader(val, len(val)))

    first, last = statistics.mean(model.accuracies[:5]), statistics.mean(model.accuracies[-5:])
    return f"{name:10}{first:15.1%}{last:15.1%}{model.dead_units[-1]:12.0%}"


def main() -> None:
    cure = fk.SpectralRegularizer("isotropy", grad_ratio=0.6, layers="auto")
    rows = [train_and_score("plain"), train_and_score("cured", cure)]
    print(f"\n{'first 5 tasks':>25}{'last 5 tasks':>15}{'dead units':>12}", *rows, sep="\n")
    print("\nTo see the curves: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
