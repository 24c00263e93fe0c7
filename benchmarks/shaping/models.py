"""The LightningModules of the benchmark. None knows of lightning_fk."""

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss, pad, relu

from benchmarks.shaping.data import Split


class Classifier(pl.LightningModule):
    """A ReLU MLP 196-128-64-10, under AdamW at 5e-3 with cosine decay."""

    def __init__(self, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.head = nn.Linear(64, 10)
        self.weight_decay = weight_decay

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> object:
        optimizer = torch.optim.AdamW(self.parameters(), 5e-3, weight_decay=self.weight_decay)
        return with_cosine_decay(optimizer, self.trainer)

    @torch.no_grad()
    def accuracy(self, split: Split) -> float:
        return 100 * (self(split.images).argmax(dim=1) == split.labels).double().mean().item()

    @torch.no_grad()
    def dead_units(self, split: Split, layers: tuple[int, ...] = (1, 3)) -> float:
        """The percentage of the ReLU units in `layers` that fire on no image."""
        peaks = [self.body[: layer + 1](split.images).amax(dim=0) for layer in layers]
        return 100 * (torch.cat(peaks) == 0).double().mean().item()


class ContinualClassifier(Classifier):
    """At a constant rate of 1e-2."""

    def configure_optimizers(self) -> object:
        return torch.optim.AdamW(self.parameters(), 1e-2, weight_decay=self.weight_decay)


class Encoder(pl.LightningModule):
    """An MLP 196-128-128-64 that pulls two views of an image together, under Adam at 3e-3.

    `variance` and `covariance` weigh the two terms of VICReg (Bardes et al. 2022) against the MSE.
    """

    def __init__(self, views: str = "both", variance: float = 0.0, covariance: float = 0.0) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64)
        )
        self.views, self.variance, self.covariance = views, variance, covariance

    def training_step(self, batch: list[Tensor]) -> Tensor:
        views = [self.encoder(augment(batch[0], self.views)) for _ in range(2)]
        loss = mse_loss(*views)
        for view in views if self.variance else ():
            covariance = view.T.cov()
            hinge = relu(1 - (covariance.diagonal() + 1e-4).sqrt()).mean()
            off_diagonal = covariance.square().sum() - covariance.diagonal().square().sum()
            loss = loss + self.variance * hinge / 2 + self.covariance * off_diagonal / view.shape[1]
        return loss

    def configure_optimizers(self) -> object:
        return with_cosine_decay(torch.optim.Adam(self.parameters(), 3e-3), self.trainer)


def augment(images: Tensor, views: str) -> Tensor:
    """Add noise, after a "shift" of up to one pixel, a "drop" of a fifth of them, or "both"."""
    if views != "drop":
        padded = pad(images.view(-1, 14, 14), (1, 1, 1, 1), mode="replicate")
        down, right = torch.randint(3, (2, len(images)))
        windows = padded.unfold(1, 14, 1).unfold(2, 14, 1)
        images = windows[torch.arange(len(images)), down, right].flatten(1)
    if views != "shift":
        images = images * (torch.rand_like(images) > 0.2)
    return images + 0.2 * torch.randn_like(images)


def with_cosine_decay(optimizer: torch.optim.Optimizer, trainer: pl.Trainer) -> object:
    steps = int(trainer.estimated_stepping_batches)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]
