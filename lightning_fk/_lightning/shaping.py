"""The regularizer and the controller, and the hooks by which both drive a ShapingStep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import pytorch_lightning as pl
from torch import Tensor

from lightning_fk._arguments import kept_arguments
from lightning_fk._features.options import HeadName, MaskOption, Pool, Transforms
from lightning_fk._lightning import internals, sigterm
from lightning_fk._lightning.base import Callback
from lightning_fk._lightning.batches import FetchedBatches
from lightning_fk._lightning.host import LightningHost
from lightning_fk._lightning.shaped_loop import ShapedLoop, shaped_loop_of
from lightning_fk._shaping.rule import Rule
from lightning_fk._shaping.setpoint import HoldSetpoint
from lightning_fk._shaping.step import ShapingStep, shaping_options
from lightning_fk._shaping.weighted import Floor, WeightedPenalty
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH
from lightning_fk._stored import check_format_version, regularizer_arguments


class _Run(NamedTuple):
    step: ShapingStep
    loop: ShapedLoop
    prefix: str  # of the logged names


class ShapingCallback(Callback):
    """A callback that adds a function of some modules' features to the loss."""

    _rule: Rule

    def _configure(self, arguments: dict[str, Any]) -> None:
        """A subclass makes its `_rule` first."""
        super()._configure(arguments)
        self._options = shaping_options(self._rule, self._arguments)
        self._run: _Run | None = None
        _checked_indices(self._arguments.get("optimizer"))

    def __repr__(self) -> str:
        return repr(self._rule)

    def state_dict(self) -> dict[str, Any]:
        return self._rule.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        subject, version = f"The checkpoint's state for {self}", state_dict.get("version")
        check_format_version(subject, version, self._rule.format_version, callback="callback")
        self._rule.load(state_dict)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        internals.check_strategy(trainer)
        sigterm.put_off_broadcast(trainer)
        self._warn.said.clear()  # The warnings so far were about another run.
        # A new Trainer may train another model. A checkpoint is loaded after this hook.
        if trainer.global_step == 0:
            self._rule.load()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        step, loop, _ = self._current_run(trainer)
        loop.begin_batch(step, batch, batch_idx, self._optimizer_indices(len(trainer.optimizers)))

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        step, loop, _ = self._current_run(trainer)
        loop.after_backward(step)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        step, loop, prefix = self._current_run(trainer)
        if scalars := {f"{prefix}/{name}": v for name, v in loop.end_batch(step).items()}:
            internals.log_step_scalars(trainer, scalars, self._warn)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).step.end_epoch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            self._run.loop.end_training(self._run.step)

    def _state_to_pickle(self) -> dict[str, Any]:
        state = self._rule.state()
        del state["version"]  # The pickle has one of its own.
        return {"warned": sorted(self._warn.said), **state}

    def _restore(self, stored: dict[str, Any]) -> None:
        self._warn.said.update(stored["warned"])
        self._rule.load(stored)

    def _optimizer_indices(self, count: int) -> Sequence[int]:
        """Which of the model's `count` optimisers the term is for."""
        indices = _checked_indices(given := self._arguments.get("optimizer"))
        if count > 1 and not (indices and (self._options.head or self._options.layers)):
            raise ValueError(
                f"The model has {count} optimisers, so {self} cannot tell which network and which "
                "loss its term is for. Name the features with `layers=` or `head=`, and pass the "
                "index in `configure_optimizers` of the optimiser that trains them, as in "
                "`optimizer=0`."
            )
        if max(indices, default=0) >= count:
            raise ValueError(
                f"{self} got `optimizer={given!r}`, but `configure_optimizers` gave {count}, which "
                "are counted from 0."
            )
        return indices or [0]

    def _key_of(self, **settings: object) -> str:
        """A `state_key`. The state stays valid if a resumed run pushes harder or elsewhere."""
        options, name = self._options, self._arguments["name"]
        place = {"layers": options.layers, "head": options.head or None}
        return self._generate_state_key(
            name=name, **settings, **place, centered=self._rule.centered
        )

    def _current_run(self, trainer: pl.Trainer) -> _Run:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is None:
            host = LightningHost(trainer)
            step = ShapingStep(host, self._rule, self._options, self._warn)
            loop, batches = shaped_loop_of(trainer), FetchedBatches(trainer, self._warn)
            prefix = f"{self._arguments['name']}_shaping/{self._rule.label}"
            self._run = _Run(step, loop, loop.join(step, batches, prefix))
        return self._run

    def _end_run(self, trainer: pl.Trainer) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.loop.remove()
            run.step.close()


def _checked_indices(optimizer: Any) -> Sequence[int]:
    indices = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if optimizer is None:
        return []
    if not indices or not all(isinstance(i, Integral) and int(i) >= 0 for i in indices):
        raise ValueError(
            "`optimizer` must be an optimiser's index in `configure_optimizers`, counted from 0, "
            f"or a list of them, but got {optimizer!r}."
        )
    return indices


class SpectralRegularizer(ShapingCallback):
    """Adds weight × penalty to the loss of an unedited LightningModule.

    The penalty is a function of the second moment C = Σφᵢφᵢᵀ/n of a batch's n feature rows, on all
    ranks together. It logs ``fk_shaping/PENALTY/value``, ``weight`` and ``grad_ratio``. The last is
    the norm of the term's gradient at a module's features over that of the task's, summed over the
    modules.

    Args:
        penalty: "op_norm", "trace", "rkhs_norm", "rademacher", "capacity", "isotropy" or
            "power_law", as in `lightning_fk.penalties`. Or a function from C, (d, d) in float64,
            to a scalar tensor.
        weight: A fixed factor on the penalty.
        grad_ratio: In place of `weight`, the share of the task's gradient that the whole term's is
            to have. With neither, it is 0.03. Each of m modules gets the weight grad_ratio/m, times
            the median norm of the task's gradient at its features in the last nine batches, over
            the norm of the penalty's in this one. That is 0 in the first two batches.
        head: The layer whose input is penalised, as in `named_modules()`. None finds it.
        layers: Penalise the outputs of these modules instead, and sum. "auto" finds the hidden
            layers that feed an activation. This is not for "rkhs_norm", "rademacher" and
            "capacity", which use the head's weights.
        centered: Whether C is the covariance, for which the rows' mean is first taken off.
        warmup: The weight rises linearly from 0 over this fraction of the training that is left (a
            float) or this many optimiser steps (an int). By default 0.25 for "capacity", and
            otherwise 0.
        floor: Penalise only the excess over this value, max(penalty − floor, 0), for each module.
            "start" is the module's median value in the first nine batches. On weights that look
            trained, that is the default with `layers="auto"`, and for uncentred "isotropy" on any
            `layers` with no `weight`. On random weights, that "isotropy" with `layers="auto"`
            stops at 4.6 − 1.3·min(n/d, 1). Otherwise there is no floor.
        alpha: For "power_law", the exponent in λᵢ ∝ i^(−alpha). By default 1.
        transform: A function from a layer's output to its features, or a dict of them by the
            layer's name. It must be differentiable, and must not work in place.
        mask: Which rows count: a function of the batch, or the name of one of its entries, as in
            `FeatureKernelMonitor`. None uses the batch's `attention_mask`, and False no mask.
        pool: "mean", "first" or "last" makes one row of each sequence. By default each token is
            a row.
        max_rows: Use at most this many rows of a batch on each rank, drawn at random.
        max_width: Wider features are refused. None lifts the limit.
        optimizer: Under manual optimisation with several optimisers, the index in
            `configure_optimizers` of the one that trains these features, or a list of indices.
        name: Replaces ``fk`` in the logged names.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> import lightning_fk as fk
        >>> regularizer = fk.SpectralRegularizer()
        >>> trainer = Trainer(callbacks=[regularizer])
        >>> regularizer
        SpectralRegularizer('isotropy', grad_ratio=0.03)
        >>> fk.SpectralRegularizer("trace", 0.1, layers=["encoder"])
        SpectralRegularizer('trace', weight=0.1)
    """

    __module__ = "lightning_fk"
    _rule: WeightedPenalty
    _pickle_version = 2

    def __init__(
        self,
        penalty: str | Callable[[Tensor], Tensor] = "isotropy",
        weight: float | None = None,
        *,
        grad_ratio: float | None = None,
        head: HeadName = None,
        layers: Sequence[str] = (),
        centered: bool = False,
        warmup: int | float | None = None,
        floor: Floor = None,
        alpha: float | None = None,
        transform: Transforms = None,
        mask: MaskOption = None,
        pool: Pool | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        optimizer: int | Sequence[int] | None = None,
        name: str = "fk",
    ) -> None:
        self._configure(locals())

    def _configure(self, arguments: dict[str, Any]) -> None:
        self._rule = WeightedPenalty(type(self).__name__, arguments)
        super()._configure(arguments)

    def _migrated(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return regularizer_arguments(arguments)

    @property
    def state_key(self) -> str:
        rule = self._rule
        fixed = {} if rule.weight is None else {"weight": rule.weight}
        return self._key_of(penalty=rule.label, **fixed) if rule.has_state else super().state_key

    @property
    def state_dict(self) -> Callable[[], dict[str, Any]]:
        # Lightning refuses two callbacks with one key, unless they keep its own method.
        if self._rule.has_state:
            return super().state_dict
        return super(ShapingCallback, self).state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._rule.has_state:
            super().load_state_dict(state_dict)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        warn = self._warn.only_if(trainer.is_global_zero and not trainer.fast_dev_run)  # type: ignore[attr-defined]
        self._rule.warn_of_unfinished_warmup(internals.progress_of(trainer), warn)


class SpectrumController(ShapingCallback):
    """Holds the features' effective rank at a setpoint, or their operator norm under a soft cap.

    The statistic s is taken from a moving average of the second moment C of the training batches
    of all ranks. It is pushed with a gradient at the features that is 3·|log(s/setpoint)| times the
    task's usual one, up to a limit. A rank is exact in every 16th batch, and in between is taken to
    move as the participation ratio (tr C)²/‖C‖²_F does.

    It logs ``fk_shaping/effective_rank/value`` (s), ``weight`` and ``grad_ratio``, or the same
    under ``fk_shaping/max_op_norm``.

    Args:
        effective_rank: The rank to hold, from 1 to the width d.
        max_op_norm: In place of a rank, a cap on the largest eigenvalue λ₁. Nothing is added below
            it, so λ₁ settles a little above it.
        head: The layer whose input is shaped, as in `named_modules()`. None finds it.
        layers: Hold the output of each of these modules at the setpoint instead.
        centered: Whether C is the covariance, for which the rows' mean is first taken off.
        transform: From a layer's output to its features, as in `SpectralRegularizer`.
        mask: Which rows count, as in `SpectralRegularizer`.
        pool: "mean", "first" or "last" makes one row of each sequence.
        max_rows: Use at most this many rows of a batch on each rank, drawn at random.
        max_width: Wider features are refused. None lifts the limit.
        optimizer: Which of several trains these features, as in `SpectralRegularizer`.
        name: Replaces ``fk`` in the logged names.

    Examples:
        >>> from pytorch_lightning import Trainer
        >>> import lightning_fk as fk
        >>> controller = fk.SpectrumController(effective_rank=30, centered=True)
        >>> trainer = Trainer(callbacks=[controller])
        >>> controller
        SpectrumController(effective_rank=30)
    """

    __module__ = "lightning_fk"

    def __init__(
        self,
        *,
        effective_rank: float | None = None,
        max_op_norm: float | None = None,
        head: HeadName = None,
        layers: Sequence[str] = (),
        centered: bool = False,
        transform: Transforms = None,
        mask: MaskOption = None,
        pool: Pool | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        optimizer: int | Sequence[int] | None = None,
        name: str = "fk",
    ) -> None:
        self._configure(locals())

    def _configure(self, arguments: dict[str, Any]) -> None:
        self._rule = HoldSetpoint(type(self).__name__, arguments := kept_arguments(arguments))
        super()._configure(arguments)

    @property
    def state_key(self) -> str:
        return self._key_of(holds=self._rule.label)
