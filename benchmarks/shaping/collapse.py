"""Self-supervised training of a backbone with a projector. The backbone is scored."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from torch import Tensor, nn
from torch.nn.functional import mse_loss, pad

import lightning_fk as fk
from benchmarks.shaping.data import Data
from benchmarks.shaping.networks import NETWORKS, WIDTH
from benchmarks.shaping.training import Figures, fit, scaled, spectrum, with_cosine_decay

Loss = Callable[[Tensor, Tensor], Tensor]  # of the embeddings of two views


class TwoViews(pl.LightningModule):
    """With a projector 64-128-64 with batch norm, under Adam at 3e-3 with cosine decay."""

    def __init__(self, network: str, loss: Loss) -> None:
        super().__init__()
        self.backbone, self.loss = NETWORKS[network](), loss
        self.projector = nn.Sequential(
            nn.Linear(WIDTH, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64)
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(*self.projector(self.backbone(augment(batch[0].repeat(2, 1)))).chunk(2))

    def configure_optimizers(self) -> object:
        return with_cosine_decay(torch.optim.Adam(self.parameters(), 3e-3), self.trainer)


def augment(images: Tensor) -> Tensor:
    """Shift by up to one pixel, drop a fifth of the pixels, and add noise."""
    padded = pad(images.view(-1, 14, 14), (1, 1, 1, 1), mode="replicate")
    down, right = torch.randint(3, (2, len(images)))
    windows = padded.unfold(1, 14, 1).unfold(2, 14, 1)
    images = windows[torch.arange(len(images)), down, right].flatten(1)
    return images * (torch.rand_like(images) > 0.2) + 0.2 * torch.randn_like(images)


def vicreg(strength: float) -> Loss:
    """At 1, the paper's weights."""
    from lightly.loss import VICRegLoss

    return VICRegLoss(mu_param=25 * strength, nu_param=strength)


def barlow_twins(strength: float) -> Loss:
    from lightly.loss import BarlowTwinsLoss

    return BarlowTwinsLoss(lambda_param=strength)


def sigreg(strength: float) -> Loss:
    """On 128 directions, which is twice the width of the embeddings."""
    from lightly.loss import SIGReg

    test = SIGReg(num_vectors=128)
    return lambda one, other: mse_loss(one, other) + strength * test(torch.stack([one, other]))


def collapse(
    data: Data,
    length: float,
    network: str,
    rival: Callable[[float], Loss] | None = None,
    strength: float = 0,
    steps: int = 700,
    **shaping: Any,
) -> Figures:
    """`shaping` goes to a regularizer on the projector. With no `rival`, the loss is the MSE."""
    model = TwoViews(network, rival(strength) if rival else mse_loss)
    labelled = data.train.draw(5000)
    place = {"layers": ["projector"], "centered": True}
    callbacks = [fk.SpectralRegularizer(**place | shaping)] if shaping else []
    batches = data.train.batches(scaled(steps, length))
    logged = fit(model, batches, *callbacks, max_epochs=1) if steps else {}
    with torch.no_grad():
        return scores(model.backbone.eval(), data._replace(train=labelled)) | logged


def scores(backbone: nn.Module, data: Data) -> Figures:
    """Logistic regression and 10 nearest neighbours. Settings are chosen by the mean of the two."""
    train, validation, test = (
        torch.cat([backbone(part) for part in split.images.split(500)]) for split in data
    )
    classifiers = {
        "linear": make_pipeline(StandardScaler(), LogisticRegression(max_iter=200)),
        "kNN": make_pipeline(Normalizer(), KNeighborsClassifier(10)),
    }
    figures = {"validation": 0.0, "test": 0.0}
    for name, classifier in classifiers.items():
        classifier.fit(train, data.train.labels)
        figures[name] = 100 * classifier.score(test, data.test.labels)
        figures["test"] += figures[name] / 2
        figures["validation"] += 50 * classifier.score(validation, data.validation.labels)
    return figures | {"effective_rank": spectrum(test, centered=True)["effective_rank"]}
