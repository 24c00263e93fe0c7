"""Plain supervised runs: under the controller, and on a small sample with or without noise."""

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from benchmarks.shaping.data import Data
from benchmarks.shaping.training import (
    Figures,
    accuracies,
    fit,
    scaled,
    spectrum,
    with_cosine_decay,
)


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


def control(data: Data, length: float, rank: float = 0, cap: float = 0) -> Figures:
    """4 epochs on all training images. `rank` and `cap` multiply an unshaped run's values."""

    def run(*callbacks: pl.Callback) -> Figures:
        with torch.random.fork_rng():
            model = Classifier()
            fit(model, data.train.batches(), *callbacks, max_epochs=scaled(4, length))
        return accuracies(model, data) | spectrum(model.body(data.test.images))

    natural = run()
    if not rank and not cap:
        return natural
    if rank:
        statistic, target = "effective_rank", rank * natural["effective_rank"]
        shaped = run(fk.SpectrumController(effective_rank=target))
    else:
        statistic, target = "op_norm", cap * natural["op_norm"]
        shaped = run(fk.SpectrumController(max_op_norm=target))
    return shaped | {
        "points lost": natural["test"] - shaped["test"],
        "% off target": 100 * (shaped[statistic] / target - 1),
    }


def small_sample(
    data: Data,
    length: float,
    noise: float,
    weight_decay: float = 0,
    stop_early: bool = False,
    shaping: Callable[..., pl.Callback] | None = None,
    **options: Any,
) -> Figures:
    """80 epochs on 2,000 images, of whose labels the share `noise` is wrong."""
    train = data.train.draw(2000).with_flipped_labels(noise)
    model, history = Classifier(weight_decay), EpochScores(data)
    callbacks = [shaping(model, **options)] if shaping else []
    if stop_early:
        callbacks.append(history)
    fit(model, train.batches(), *callbacks, max_epochs=scaled(80, length))
    if stop_early:
        return max(history.scores, key=lambda scores: scores["validation"])
    return accuracies(model, data)


class EpochScores(pl.Callback):
    def __init__(self, data: Data) -> None:
        self.data = data
        self.scores: list[Figures] = []

    def on_train_epoch_end(self, trainer: pl.Trainer, model: Classifier) -> None:
        self.scores.append(accuracies(model, self.data))
