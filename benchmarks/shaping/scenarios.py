"""One training run of each scenario. Each returns its figures, with "validation" and "test"."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import lightning_fk as fk
from benchmarks.shaping.data import Data, Split
from benchmarks.shaping.models import Classifier, ContinualClassifier, Encoder

Figures = dict[str, float]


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


def collapse(
    data: Data, length: float, isotropy: float = 0, steps: int = 600, **options: Any
) -> Figures:
    """Self-supervised training, then logistic regression on 5,000 standardised embeddings."""
    model, labelled = Encoder(**options), data.train.draw(5000)
    shaping = fk.SpectralRegularizer("isotropy", isotropy, layers=["encoder"], centered=True)
    if steps:
        callbacks = [shaping] if isotropy else []
        fit(model, data.train.batches(), *callbacks, max_steps=scaled(steps, length))
    embedded = spectrum(model.encoder(data.test.images), centered=True)
    return linear_probe(model.encoder, labelled, data) | embedded


def raw_pixels(data: Data, length: float) -> Figures:
    return linear_probe(torch.nn.Identity(), data.train.draw(5000), data)


def plasticity(data: Data, length: float, weight_decay: float = 0, **penalty: float) -> Figures:
    """40 tasks of 50 steps, each with the pixels permuted anew. Scored on the last ten."""
    model, tasks = ContinualClassifier(weight_decay), PermutedTasks(data)
    callbacks = [
        fk.SpectralRegularizer(name, weight, layers=["body.0", "body.2"])
        for name, weight in penalty.items()
    ]
    fit(
        model,
        data.train.batches(),
        tasks,
        *callbacks,
        max_epochs=scaled(40, length),
        limit_train_batches=50,
    )
    late = tasks.scores[-10:]
    means = {key: statistics.mean(task[key] for task in late) for key in late[0]}
    return means | {"% dead units": model.dead_units(tasks.permuted().test)}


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


class PermutedTasks(EpochScores):
    """Makes each epoch a new task."""

    def on_train_epoch_start(self, trainer: pl.Trainer, model: Classifier) -> None:
        self.order = torch.randperm(196)

    def on_train_batch_start(
        self, trainer: pl.Trainer, model: Classifier, batch: list[Tensor], batch_idx: int
    ) -> None:
        batch[0].copy_(batch[0][:, self.order])

    def on_train_epoch_end(self, trainer: pl.Trainer, model: Classifier) -> None:
        self.scores.append(accuracies(model, self.permuted()))

    def permuted(self) -> Data:
        _, *held_out = self.data
        splits = (Split(split.images[:, self.order], split.labels) for split in held_out)
        return Data(self.data.train, *splits)


def fit(model: pl.LightningModule, batches: Any, *callbacks: pl.Callback, **limits: int) -> None:
    pl.Trainer(accelerator="cpu", callbacks=list(callbacks), barebones=True, **limits).fit(
        model, batches
    )


def scaled(count: int, length: float) -> int:
    return max(1, round(count * length))


def accuracies(model: Classifier, data: Data) -> Figures:
    return {"validation": model.accuracy(data.validation), "test": model.accuracy(data.test)}


def spectrum(features: Tensor, centered: bool = False) -> Figures:
    summary = fk.FeatureKernel.from_features(features, centered=centered).summary()
    return {name: summary[name] for name in ("effective_rank", "op_norm")}


@torch.no_grad()
def linear_probe(embed: Callable[[Tensor], Tensor], labelled: Split, data: Data) -> Figures:
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    probe.fit(embed(labelled.images).double(), labelled.labels)
    splits = {"validation": data.validation, "test": data.test}
    return {
        name: 100 * probe.score(embed(split.images).double(), split.labels)
        for name, split in splits.items()
    }
