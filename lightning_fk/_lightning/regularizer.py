"""The regularizer: a penalty with a weight that is fixed or follows the task's gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import pytorch_lightning as pl
from torch import Tensor

from lightning_fk._capture.options import HeadName, MaskOption, Pool, Transforms
from lightning_fk._lightning import internals
from lightning_fk._lightning.shaping import ShapingCallback
from lightning_fk._shaping.weighted import WeightedPenalty
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH


class SpectralRegularizer(ShapingCallback):
    """Adds weight × penalty to the loss of an unedited LightningModule.

    The penalty is a function of the second moment C = Σφᵢφᵢᵀ/n of a batch's n feature rows, on all
    ranks together. It logs ``fk_shaping/PENALTY/value``, ``weight`` and ``grad_ratio``. The last is
    the norm of the weighted penalty's gradient at the features over that of the task's.

    Args:
        penalty: "op_norm", "trace", "rkhs_norm", "rademacher", "capacity", "isotropy" or
            "power_law", as in `lightning_fk.penalties`. Or a function from C, (d, d) in float64,
            to a scalar tensor.
        weight: The factor on the penalty. By default it is the penalty's own, which suits a loss
            near 1, and 1 for a function.
        grad_ratio: In place of `weight`, the share of the task's gradient that the penalty's is to
            have. Each module's weight is then this, times the median norm of the task's gradient
            at its features in the last nine batches, over the norm of the penalty's in this one.
            It is 0 in the first two batches. "rkhs_norm" does not take it.
        head: The layer whose input is penalised, as in `named_modules()`. None finds it.
        layers: Penalise the outputs of these modules instead, and sum. This is not for
            "rkhs_norm", "rademacher" and "capacity", which use the head's weights.
        centered: Whether C is the covariance, for which the rows' mean is first taken off.
        warmup: The weight rises linearly from 0 over this fraction of training (a float) or this
            many optimiser steps (an int). By default 0.25 for "capacity", and otherwise 0.
        floor: Penalise only the excess over this value, max(penalty − floor, 0), for each module.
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
        >>> regularizer = fk.SpectralRegularizer("isotropy", grad_ratio=0.03)
        >>> trainer = Trainer(callbacks=[regularizer])
        >>> regularizer
        SpectralRegularizer('isotropy', grad_ratio=0.03)
        >>> fk.SpectralRegularizer("trace", layers=["encoder"])
        SpectralRegularizer('trace', weight=0.03)
    """

    __module__ = "lightning_fk"
    _rule: WeightedPenalty

    def __init__(
        self,
        penalty: str | Callable[[Tensor], Tensor] = "op_norm",
        weight: float | None = None,
        *,
        grad_ratio: float | None = None,
        head: HeadName = None,
        layers: Sequence[str] = (),
        centered: bool = False,
        warmup: int | float | None = None,
        floor: float | None = None,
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

    @property
    def state_key(self) -> str:
        return self._key_of(penalty=self._rule.label) if self._rule.adapts else super().state_key

    @property
    def state_dict(self) -> Callable[[], dict[str, Any]]:
        # A fixed weight stores nothing. It keeps Lightning's own method, since Lightning refuses
        # two callbacks with one key if they override it.
        return super().state_dict if self._rule.adapts else super(ShapingCallback, self).state_dict

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        warn = self._warn.only_if(trainer.is_global_zero and not trainer.fast_dev_run)  # type: ignore[attr-defined]
        self._rule.warn_of_unfinished_warmup(internals.progress_of(trainer), warn)
