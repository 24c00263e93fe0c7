"""The monitor on a model whose step is so short that any fixed work shows."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import FrameType
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_fk as fk
from benchmarks.performance.overhead import own_work, split_up, warm_up
from benchmarks.performance.settings import BATCH, Epoch, Settings
from benchmarks.performance.table import Row, added_at_most, duration
from benchmarks.performance.timing import in_turns, ratios
from benchmarks.performance.training import Workload, seconds_to_fit

LEAST_WORK: dict[str, Any] = {"alerts": False, "targets": False}


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(196, 512), nn.ReLU(), nn.Linear(512, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def workload(epoch: Epoch) -> Workload:
    def loader(batches: int) -> DataLoader:
        n = batches * BATCH
        return DataLoader(TensorDataset(torch.randn(n, 196), torch.randint(10, (n,))), BATCH)

    return Workload(f"MLP 196-512-128-10, batch {BATCH}", network, *map(loader, epoch))


class SpectrumByHand(pl.Callback):
    """The least that a user could write for the spectrum alone: sums in float64, by one hook."""

    def setup(self, trainer: pl.Trainer, model: Any, stage: str) -> None:
        self.sums = {mode: torch.zeros(128, 128, dtype=torch.float64) for mode in (True, False)}
        model.network[-1].register_forward_pre_hook(self._add)

    def _add(self, head: nn.Module, args: tuple[Tensor]) -> None:
        rows = args[0].detach().double()
        self.sums[head.training].addmm_(rows.T, rows)

    def on_train_epoch_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        for is_training, sums in self.sums.items():
            model.log(f"top_{is_training}", torch.linalg.eigvalsh(sums)[-1])


def rows(settings: Settings) -> Iterator[Row]:
    mlp = workload(settings.mlp_epoch)
    # Loading would be a large part of so short a step.
    train, val = (DataLoader(list(loader), batch_size=None) for loader in (mlp.train, mlp.val))
    mlp = replace(mlp, train=train, val=val)
    warm_up(mlp, figures=False)
    measures = {
        "monitor": lambda: seconds_to_fit(mlp, fk.FeatureKernelMonitor(figures=False)),
        "plain": lambda: seconds_to_fit(mlp),
        "hook": lambda: seconds_to_fit(mlp, SpectrumByHand()),
        "least": lambda: seconds_to_fit(mlp, fk.FeatureKernelMonitor(figures=False, **LEAST_WORK)),
    }
    seconds = in_turns(measures, settings.mlp_pairs)
    ours, by_hand, least = (
        [ratio - 1 for ratio in ratios(seconds[name], seconds["plain"])]
        for name in ("monitor", "hook", "least")
    )
    target = added_at_most(1.5 * median(by_hand))
    against = f"no callback, where a hook by hand adds {median(by_hand):.1%}"
    yield target.row(
        f"monitor without figures, {mlp.name}",
        against,
        ours,
        f"{duration(median(seconds['plain']))} for {mlp.epoch}; own work in one more run: "
        + split_up(own_work(mlp, figures=False), mlp),
    )
    yield target.row("the same with no findings and no labels", against, least, "")
    calls = calls_in_a_steady_batch(mlp)
    yield Row(
        "calls within the package", "a steady batch", "at most 30", str(calls), calls <= 30, ""
    )


def calls_in_a_steady_batch(mlp: Workload) -> int:
    """The median over the training batches. Each turn of a generator counts as a call."""
    counts, package = [], str(Path(fk.__file__).parent)

    def count(frame: FrameType, event: str, _: object) -> None:
        counts[-1] += event == "call" and frame.f_code.co_filename.startswith(package)

    class Counter(pl.Callback):
        def on_train_batch_start(self, *_: Any) -> None:
            counts.append(0)
            sys.setprofile(count)

    try:
        seconds_to_fit(replace(mlp, val=None), Counter(), fk.FeatureKernelMonitor(figures=False))
    finally:
        sys.setprofile(None)
    return int(median(counts))
