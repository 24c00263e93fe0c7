"""A run of tasks of 50 steps, each with the pixels permuted anew. The last ten are scored."""

import statistics
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import lightning_fk as fk
from benchmarks.shaping.data import Data, Split
from benchmarks.shaping.networks import DEEP_NETWORKS, NETWORKS, WIDTH
from benchmarks.shaping.training import Figures, accuracies, fit, scaled

STEPS_PER_TASK = 50


class ContinualLearner(pl.LightningModule):
    """Under AdamW at a constant rate. Each epoch is a task. The arguments switch on the rivals.

    `to_initial` weighs ‖θ − θ₀‖² in the loss (Kumar et al. 2023). `shrink` moves the weights that
    share of the way to freshly drawn ones when a task begins (Ash and Adams 2020), so this rival
    alone is told where the tasks change.
    """

    def __init__(
        self,
        network: str,
        normalised: bool = False,
        weight_decay: float = 0.0,
        to_initial: float = 0.0,
        shrink: float = 0.0,
    ) -> None:
        super().__init__()
        body, self.rate = (NETWORKS | DEEP_NETWORKS)[network], 1e-2 if network in NETWORKS else 3e-3
        self.draw = lambda: nn.Sequential(body(normalised), nn.Linear(WIDTH, 10))
        self.body, self.head = self.draw()
        self.weight_decay, self.to_initial, self.shrink = weight_decay, to_initial, shrink
        self.initial = nn.utils.parameters_to_vector(self.parameters()).detach()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images[:, self.order]))

    @torch.no_grad()
    def on_train_epoch_start(self) -> None:
        self.order = torch.randperm(196)
        for weight, fresh in zip(self.parameters(), self.draw().parameters(), strict=True):
            weight.lerp_(fresh, self.shrink)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = cross_entropy(self(batch[0]), batch[1])
        if self.to_initial:
            moved = nn.utils.parameters_to_vector(self.parameters()) - self.initial
            loss = loss + self.to_initial * moved.square().sum()
        return loss

    def configure_optimizers(self) -> object:
        # As is usual, LayerNorm's gains and biases do not decay.
        groups = [{"params": []}, {"params": [], "weight_decay": 0.0}]
        for module in self.modules():
            groups[isinstance(module, nn.LayerNorm)]["params"] += module.parameters(recurse=False)
        return torch.optim.AdamW(groups, self.rate, weight_decay=self.weight_decay, fused=True)


class LateScores(pl.Callback):
    """The accuracies at the end of each of the last ten tasks, on 3,000 images of each split."""

    def __init__(self, data: Data) -> None:
        self.data = Data(*(Split(split.images[:3000], split.labels[:3000]) for split in data))
        self.scores: list[Figures] = []

    def on_train_epoch_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        if trainer.current_epoch >= trainer.max_epochs - 10:
            self.scores.append(accuracies(model, self.data))


def plasticity(
    data: Data, length: float, network: str, normalised: bool = False, **options: Any
) -> Figures:
    """`options` are for a rival or, if they name a penalty, for one on the pre-activations."""
    callbacks = [late := LateScores(data)]
    if "penalty" in options:
        callbacks.append(fk.SpectralRegularizer(layers="auto", **options))
        options = {}
    model = ContinualLearner(network, normalised, **options)
    batches = data.train.batches(STEPS_PER_TASK)
    tasks = 40 if network in NETWORKS else 20
    logged = fit(model, batches, *callbacks, max_epochs=scaled(tasks, length))
    means = {key: statistics.mean(task[key] for task in late.scores) for key in late.scores[0]}
    return means | logged
