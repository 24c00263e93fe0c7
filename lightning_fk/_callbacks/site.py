"""One module whose features are shaped: its batch, and the signs that shaping cannot work there."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_fk._callbacks import internals
from lightning_fk._capture.features import read_as_tokens
from lightning_fk._capture.live_tap import LiveTap
from lightning_fk._capture.rows import RowPicker
from lightning_fk._messages import NEVER_RAN_REMEDY
from lightning_fk._shaping.batch import Batch
from lightning_fk._stats.rows import as_rows, check_affordable, float64_device

# Features have died when their total variance stays under this share of its peak, and of 1, for a
# few batches. Adam's jitter keeps it from reaching 0.
_DEAD_SHARE = 1e-4
_DEAD_BATCHES = 3


class GradientNorms(NamedTuple):
    """At one module's features on all ranks, for the loss of the joined batch."""

    own: float  # of the term that was added
    task: float
    slope: float  # of a controller's log statistic


class Reading:
    """The features of one module in one step, and then the gradients that reached them."""

    def __init__(self, site: Site, batch: Batch) -> None:
        self.site = site
        self.batch = batch
        # This rank's part of the squared `GradientNorms`. They stay on the device until all are in.
        self.squares = torch.zeros(3, dtype=torch.float64, device=site.device)
        self._own_gradients: list[Tensor] = []

    def listen_to_backward(self) -> None:
        # The hook must not hold the rows: garbage collection cannot see a cycle through a graph.
        self.batch.own_rows.register_hook(self._own_gradients.append)

    def note_slope(self, slope: Tensor) -> None:
        self.squares[2] = slope.square().sum()

    def note_backward(self, loss_scale: Tensor | float) -> None:
        self.squares[0] = sum(part.detach().square().sum() for part in self._own_gradients)
        # DDP has yet to divide the task's gradient by the number of ranks.
        self.squares[1] = self.site.tap.squared_gradient() / self.site.ranks**2
        scale = torch.as_tensor(loss_scale).to(self.site.device).double().reshape(())
        self.squares[:2] /= scale.square()


def gradient_norms(readings: list[Reading]) -> list[GradientNorms]:
    """Those of each of `readings`, by one all-reduce. All ranks must call."""
    squares = torch.stack([reading.squares for reading in readings])
    squares = readings[0].site.group.sum(squares)
    return [GradientNorms(*norms) for norms in squares.sqrt().tolist()]


class Site:
    def __init__(
        self,
        trainer: pl.Trainer,
        name: str,
        tap: LiveTap,
        *,
        owner: str,
        warn: Callable[..., None],
        is_unclear: bool,
    ) -> None:
        self.name = name
        self.tap = tap
        self._trainer = trainer
        self.device = float64_device(trainer.strategy.root_device)
        self.ranks = trainer.world_size
        # A process group can outlive its Trainer, so its mere existence is no reason to pool.
        self.group = internals.ranks_of(trainer)
        self._owner = owner
        self.warn = warn
        self._is_unclear = is_unclear
        self._peak_variance = 0.0
        self._dead_batches = 0

    def read(self, picker: RowPicker, max_width: int | None, centered: bool) -> Reading:
        """The calls of this step, pooled. All ranks must call, whether or not the module ran."""
        if self._is_unclear and any(features.ndim == 3 for features in self.tap.features):
            self.warn(read_as_tokens(self.name))
        if self.tap.features:
            where = f"The features of {self.name!r}"
            check_affordable(self.tap.features[0].shape[-1], max_width, where)
            calls = [picker.masked(self.name, features) for features in self.tap.features]
            rows = torch.cat([as_rows(call.kept()) for call in picker.capped(calls)])
        else:
            rows = torch.zeros(0, 0, dtype=torch.float64, device=self.device, requires_grad=True)
        return Reading(self, Batch.of(rows, centered, self.group))

    def check_after_backward(self) -> None:
        self.tap.stop()
        if self.tap.was_replayed():
            raise RuntimeError(
                f"{self._owner} cannot reach the features of {self.name!r}: under reentrant "
                "activation checkpointing they get their graph only during backward. Pass "
                "`use_reentrant=False` to `checkpoint`, or name a module outside it."
            )
        if self.tap.has_run and not self.tap.features:
            self.warn(
                f"{self._owner} is waiting: the features of {self.name!r} have no gradient. It "
                "starts by itself once the backbone is unfrozen. If they are detached on purpose, "
                "as for an online probe, name the module that makes them in `layers=`."
            )

    def check_has_run(self) -> None:
        """All ranks must call, and all raise alike."""
        if not internals.on_any_rank(self._trainer, self.tap.has_ever_run):
            raise RuntimeError(
                f"{self._owner} has nothing to act on: {self.name!r} never ran in "
                f"`training_step`. {NEVER_RAN_REMEDY}"
            )

    def has_died(self, batch: Batch, factor: float) -> bool:
        """Given each batch in turn, whether `factor` × the features' variance has faded away."""
        if batch.count > 1:
            variance = factor * batch.variance
            self._peak_variance = max(self._peak_variance, variance)
            is_dead = variance < _DEAD_SHARE * min(self._peak_variance, 1.0)
            self._dead_batches = self._dead_batches + 1 if is_dead else 0
        return self._dead_batches >= _DEAD_BATCHES
