"""The regularizer: a penalty with a weight that the user sets."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Literal

import pytorch_lightning as pl
from torch import Tensor

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.arguments import is_finite_number
from lightning_fk._callbacks.shaper import Push, Shaper, ShapingRun
from lightning_fk._callbacks.site import Reading
from lightning_fk._capture.heads import attached_head, why_weights_are_unknown
from lightning_fk._capture.rows import MaskFunction
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.penalties import PENALTIES, Penalty, check_exponent, power_law
from lightning_fk._stats.head import Head
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH


class SpectralRegularizer(Shaper):
    """Adds weight × penalty to the loss. The penalty is that of the batch of all ranks.

    Logs ``fk_shaping/PENALTY/value``, ``weight`` and ``grad_ratio``. Tune by the last: it is the
    norm of the weighted penalty's gradient at the features over that of the task's.

    Args:
        penalty: "op_norm", "trace", "rkhs_norm", "rademacher", "capacity", "isotropy" or
            "power_law", as in `lightning_fk.penalties`. Or a function from the batch's second
            moment C, (d, d) in float64, to a scalar.
        weight: By default, the penalty's own; 1 for a function.
        head: The layer whose input is penalised, as in `named_modules()`. None finds it.
        layers: Penalise the outputs of these modules instead, and sum.
        centered: C is the covariance, in place of Σφᵢφᵢᵀ/n.
        warmup: The weight rises linearly from 0 over this fraction of training (a float) or this
            many optimiser steps (an int). By default 0.25 for "capacity", and otherwise 0.
        floor: Penalise only the excess over this value, max(penalty − floor, 0), for each module.
        alpha: For "power_law", the exponent in λᵢ ∝ i^(−alpha). By default 1.
        mask: Which rows count, as in `FeatureKernelMonitor`.
        max_rows: A cap on the rows of a batch, likewise.
        max_width: A limit on the width, likewise.
        name: Replaces ``fk`` in the logged names.
    """

    def __init__(
        self,
        penalty: str | Callable[[Tensor], Tensor] = "op_norm",
        weight: float | None = None,
        *,
        head: str | Literal[False] | None = None,
        layers: Sequence[str] = (),
        centered: bool = False,
        warmup: int | float | None = None,
        floor: float | None = None,
        alpha: float | None = None,
        mask: MaskFunction | Literal[False] | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        name: str = "fk",
    ) -> None:
        label, chosen = _by_name(penalty) if isinstance(penalty, str) else _by_function(penalty)
        super().__init__(label, head, layers, centered, mask, max_rows, max_width, name)
        if chosen.uses_head and self._layers:
            others = [name for name, other in PENALTIES.items() if not other.uses_head]
            raise ValueError(
                f"{label!r} uses the head's weights, so it acts on the head's input and not on "
                f"`layers`. Leave `layers` out, or use one of {others}."
            )
        self._formula = chosen.formula
        if alpha is not None:
            if chosen.formula is not power_law:
                raise ValueError(f"`alpha` is for 'power_law', not {label!r}. Leave it out.")
            check_exponent(alpha)
            self._formula = functools.partial(power_law, alpha=alpha)
        self._uses_head = chosen.uses_head
        self._weight = chosen.default_weight if weight is None else weight
        self._warmup = chosen.default_warmup if warmup is None else warmup
        self._floor = floor
        _check_weight(self._weight)
        if floor is not None and not is_finite_number(floor):
            raise ValueError(f"`floor` must be a finite number or None, but got {floor!r}.")
        _check_warmup(self._warmup)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._label!r}, weight={self._weight:g})"

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        steps = self._warmup_steps(trainer)
        if trainer.global_step < steps and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            self._warn(
                f"{self} never reached its weight: training ended at step {trainer.global_step} of "
                f"a warm-up of {steps:.0f}. Give `warmup=` a smaller number of steps."
            )

    def _push(self, run: ShapingRun, reading: Reading) -> Push:
        batch = reading.batch.with_head(self._read_head(run)) if self._uses_head else reading.batch
        value = self._formula(batch)
        steps = self._warmup_steps(run.trainer)
        weight = self._weight * (min(1.0, run.trainer.global_step / steps) if steps else 1.0)
        head_norm = batch.head_norm.item() if self._uses_head else 1.0
        excess = value if self._floor is None else (value - self._floor).relu()
        return Push(reading, weight * excess, value.item(), weight, head_norm * head_norm)

    def _value_and_weight(self, pushes: list[Push]) -> tuple[float, float]:
        return sum(push.value for push in pushes), pushes[0].weight

    def _remedy_for_dead_features(self, push: Push) -> str:
        return f"Lower the weight, now {push.weight:.3g}, or ramp it in over a longer `warmup=`."

    def _read_head(self, run: ShapingRun) -> Head:
        assert run.head is not None
        is_sharded = internals.shards_weights(run.trainer)
        if reason := "is sharded by FSDP2" if is_sharded else why_weights_are_unknown(run.head):
            raise ValueError(
                f"{self} needs the head's weights, but the head {reason}. Use a penalty on the "
                "features alone, such as 'op_norm' or 'trace'."
            )
        return attached_head(run.head)

    def _warmup_steps(self, trainer: pl.Trainer) -> float:
        # LightningCLI may hand over a number of steps as a float.
        if isinstance(self._warmup, Integral) or not 0 < self._warmup <= 1:
            return self._warmup
        total = trainer.estimated_stepping_batches
        if not is_finite_number(total) or total < 0:
            raise ValueError(
                f"{self} warms up over {self._warmup:.0%} of training, but the length of training "
                "is not known. Give `warmup=` a number of steps, or the Trainer `max_steps=`."
            )
        return self._warmup * total


def _by_name(name: str) -> tuple[str, Penalty]:
    if name not in PENALTIES:
        near = difflib.get_close_matches(name, PENALTIES, n=1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise ValueError(
            f"Unknown penalty {name!r}.{hint} Use one of {list(PENALTIES)}, or a function of the "
            "batch's second moment."
        )
    return name, PENALTIES[name]


def _by_function(function: Callable[[Tensor], Tensor]) -> tuple[str, Penalty]:
    if not callable(function):
        raise TypeError(
            f"`penalty` must be one of {list(PENALTIES)} or a function, but got {function!r}."
        )
    inner = function.func if isinstance(function, functools.partial) else function
    name = getattr(inner, "__name__", type(inner).__name__)
    if getattr(inner, "__module__", None) == "lightning_fk.penalties":
        raise TypeError(
            f"`penalties.{name}` takes features, but a function given here gets their second "
            f"moment. Pass the penalty by its name, one of {list(PENALTIES)}."
        )
    label = name if name.isidentifier() else "custom"
    return label, Penalty(functools.partial(_call_users_penalty, function), default_weight=1.0)


def _call_users_penalty(function: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    value = function(batch.second_moment())
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(
            f"The penalty returned {found}, but must return a scalar tensor. Reduce it with "
            "`.sum()` or `.mean()`, and do not call `.item()`."
        )
    if not value.requires_grad:
        raise ValueError(
            "The penalty's result has no gradient, so it would do nothing. Compute it from its "
            "argument with torch functions, and without `.detach()`, `.item()` or NumPy."
        )
    return value.reshape(())


def _check_weight(weight: float) -> None:
    if not is_finite_number(weight) or weight < 0:
        raise ValueError(
            f"`weight` must be a finite number of at least 0, but got {weight!r}. "
            "Leave it out for the penalty's default."
        )


def _check_warmup(warmup: float) -> None:
    if not is_finite_number(warmup) or warmup < 0 or (warmup > 1 and warmup % 1):
        raise ValueError(
            "`warmup` must be a fraction of training (a float from 0 to 1) or a whole number of "
            f"steps, but got {warmup!r}."
        )
