"""One module whose features are shaped: its batch, and the signs that shaping cannot work there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_fk._callbacks import internals
from lightning_fk._capture.features import read_as_tokens
from lightning_fk._capture.live_tap import LiveTap
from lightning_fk._capture.rows import RowPicker
from lightning_fk._math.differentiable import batch_moments
from lightning_fk._math.distributed import sum_floats
from lightning_fk._math.moments import Moments, as_rows, check_affordable, float64_device
from lightning_fk._messages import NEVER_RAN_REMEDY

# Features have died when their total variance stays under this share of its peak, and of 1, for a
# few batches. Adam's jitter keeps it from reaching 0.
_DEAD_SHARE = 1e-4
_DEAD_BATCHES = 3


@dataclass
class Reading:
    """The features of one module in one step, and then the gradients that reached them."""

    site: Site
    rows: Tensor  # this rank's, (n, d) in float64
    moments: Moments  # of all ranks, differentiable in `rows`
    _own_gradients: list[Tensor] = field(default_factory=list)
    _own_square: Tensor | float = 0.0
    _task_square: Tensor | float = 0.0

    def listen_to_backward(self) -> None:
        # The hook must not refer to `rows`: garbage collection cannot see a cycle through a graph.
        self.rows.register_hook(self._own_gradients.append)

    def note_backward(self, loss_scale: Tensor | float) -> None:
        scale = float(loss_scale) ** 2
        self._own_square = sum(part.detach().square().sum() for part in self._own_gradients) / scale
        self._task_square = self.site.tap.squared_gradient() / scale

    def gradient_norms(self) -> list[float]:
        """The norms of our gradient and the task's, at the features of all ranks."""
        return self.site.joined_norms(self._own_square, self._task_square)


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
        self._device = float64_device(trainer.strategy.root_device)
        self._owner = owner
        self.warn = warn
        self._is_unclear = is_unclear
        self._peak_variance = 0.0
        self._dead_batches = 0

    def read(self, picker: RowPicker, max_width: int | None) -> Reading:
        """The calls of this step, pooled. All ranks must call, whether or not the module ran."""
        if self._is_unclear and any(features.ndim == 3 for features in self.tap.features):
            self.warn(read_as_tokens(self.name))
        if self.tap.features:
            where = f"The features of {self.name!r}"
            check_affordable(self.tap.features[0].shape[-1], max_width, where)
            calls = [picker.masked(self.name, features) for features in self.tap.features]
            rows = torch.cat([as_rows(call.kept()) for call in picker.capped(calls)])
        else:
            rows = torch.zeros(0, 0, dtype=torch.float64, device=self._device, requires_grad=True)
        # A process group can outlive its Trainer, so its mere existence is no reason to pool.
        group = dist.group.WORLD if self._trainer.world_size > 1 else None
        return Reading(self, rows, batch_moments(rows, group))

    def joined_norms(self, *squares: Tensor | float) -> list[float]:
        """Norms of gradients of the joined batch's loss, given each rank's own squared norms."""
        ranks = self._trainer.world_size
        totals = sum_floats(squares, self._device) if ranks > 1 else map(float, squares)
        return [math.sqrt(total) / ranks for total in totals]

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

    def has_died(self, moments: Moments, factor: float) -> bool:
        """Given each batch in turn, whether `factor` × the features' variance has faded away."""
        if moments.num_samples > 1:
            variance = factor * float(moments.scatter.detach().trace() / moments.num_samples)
            self._peak_variance = max(self._peak_variance, variance)
            is_dead = variance < _DEAD_SHARE * min(self._peak_variance, 1.0)
            self._dead_batches = self._dead_batches + 1 if is_dead else 0
        return self._dead_batches >= _DEAD_BATCHES
