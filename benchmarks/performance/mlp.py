"""The monitor on a model whose step is so short that any fixed work shows."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.performance.overhead import end_to_end_row, own_work, split_up, warm_up
from benchmarks.performance.settings import BATCH, Epoch, Settings
from benchmarks.performance.table import Row
from benchmarks.performance.training import Workload


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(196, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def workload(epoch: Epoch) -> Workload:
    def loader(batches: int) -> DataLoader:
        n = batches * BATCH
        return DataLoader(TensorDataset(torch.randn(n, 196), torch.randint(10, (n,))), BATCH)

    return Workload(f"MLP 196-512-128-10, batch {BATCH}", network, *map(loader, epoch))


def rows(settings: Settings) -> Iterator[Row]:
    mlp = workload(settings.mlp_epoch)
    warm_up(mlp, figures=False)
    yield _row(replace(mlp, name=f"{mlp.name}, from a `TensorDataset`"), settings)
    # Loading is a large part of so short a step.
    train, val = (DataLoader(list(loader), batch_size=None) for loader in (mlp.train, mlp.val))
    yield _row(replace(mlp, name=f"{mlp.name}, made in advance", train=train, val=val), settings)


def _row(mlp: Workload, settings: Settings) -> Row:
    row = end_to_end_row(mlp, 0.08, settings.mlp_pairs, figures=False)
    own = split_up(own_work(mlp, figures=False), mlp)
    return row._replace(detail=f"{row.detail}; own work in one more run: {own}")
