"""What the scenarios share. Each returns the figures of one run, with "validation" and "test"."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

import lightning_fk as fk
from benchmarks.shaping.data import Data

Figures = dict[str, float]


def fit(model: pl.LightningModule, batches: Any, *callbacks: pl.Callback, **limits: int) -> None:
    trainer = pl.Trainer(accelerator="cpu", callbacks=list(callbacks), barebones=True, **limits)
    trainer.fit(model, batches)


def scaled(count: int, length: float) -> int:
    return max(1, round(count * length))


def with_cosine_decay(optimizer: torch.optim.Optimizer, trainer: pl.Trainer) -> object:
    steps = int(trainer.estimated_stepping_batches)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


@torch.no_grad()
def accuracies(model: torch.nn.Module, data: Data) -> Figures:
    return {
        name: 100 * (model(split.images).argmax(dim=1) == split.labels).double().mean().item()
        for name, split in data.held_out().items()
    }


def spectrum(features: Tensor, centered: bool = False) -> Figures:
    summary = fk.FeatureKernel.from_features(features, centered=centered).summary()
    return {name: summary[name] for name in ("effective_rank", "op_norm")}
