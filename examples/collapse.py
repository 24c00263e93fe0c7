"""A self-supervised encoder collapses, and one callback cures it. Downloads nothing."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader

import lightning_fk as fk


class TwoViews(pl.LightningModule):
    """Gives two noisy views of an image the same embedding. A constant does that perfectly."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16)
        )

    def training_step(self, images: torch.Tensor) -> torch.Tensor:
        one, other = (self.encoder(images + 0.2 * torch.randn_like(images)) for _ in range(2))
        return nn.functional.mse_loss(one, other)

    def validation_step(self, images: torch.Tensor) -> None:
        self.encoder(images)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def train_and_score(name: str, *shaping: pl.Callback) -> str:
    pl.seed_everything(0, verbose=False)
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32)
    train, val = slice(0, 1400), slice(1400, None)

    model = TwoViews()
    monitor = fk.FeatureKernelMonitor(head=False, layers=["encoder"], centered=True)
    pl.Trainer(
        callbacks=[monitor, *shaping],
        logger=TensorBoardLogger("lightning_logs", name=name),
        devices=1,
        max_epochs=25,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(images[train], 128, shuffle=True), DataLoader(images[val], 128))

    embeddings = model.encoder(images).detach()
    neighbours = KNeighborsClassifier().fit(embeddings[train], labels[train])
    accuracy = neighbours.score(embeddings[val], labels[val])
    spectrum = monitor.latest["val/encoder"].summary()
    return f"{name:10}{spectrum['trace']:10.2g}{spectrum['effective_rank']:16.1f}{accuracy:15.1%}"


def main() -> None:
    cure = fk.SpectralRegularizer("isotropy", weight=9, layers=["encoder"], centered=True)
    rows = [train_and_score("collapsed"), train_and_score("cured", cure)]
    print(f"\n{'trace':>20}{'effective_rank':>16}{'5-NN accuracy':>15}", *rows, sep="\n")
    print("\nTo see the curves: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
