"""What the scenarios share. Each returns the figures of one run, with "validation" and "test"."""

import statistics
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers.logger import DummyLogger
from torch import Tensor

import lightning_fk as fk
from benchmarks.shaping.data import Data

Figures = dict[str, float]


class Ratios(DummyLogger):
    """Keeps each `grad_ratio` that is logged."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[float] = []

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.values += [value for name, value in metrics.items() if name.endswith("/grad_ratio")]


def fit(model: pl.LightningModule, batches: Any, *callbacks: pl.Callback, **limits: int) -> Figures:
    """Train. If there is a penalty, the result has the median of its logged `grad_ratio`."""
    pl.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=(ratios := Ratios()),
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **limits,
    ).fit(model, batches)
    return {"grad_ratio": statistics.median(ratios.values)} if ratios.values else {}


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
