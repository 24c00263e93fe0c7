"""The controller: the user names the spectrum, and feedback sets the weight."""

from collections.abc import Sequence
from typing import Any

from lightning_fk._arguments import kept_arguments
from lightning_fk._capture.options import HeadName, MaskOption, Pool, Transforms
from lightning_fk._lightning.shaping import ShapingCallback
from lightning_fk._shaping.setpoint import HoldSetpoint
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH


class SpectrumController(ShapingCallback):
    """Holds the features' effective rank at a setpoint, or their operator norm under a soft cap.

    The statistic s is taken from a moving average of the second moment C of the training batches
    of all ranks. It is pushed with a gradient at the features that is 3·|log(s/setpoint)| times the
    task's usual one, up to a limit. A rank is pushed through the participation ratio
    p = (tr C)²/‖C‖²_F. It is exact in every 16th batch, and in between is taken to move as p does.

    It logs ``fk_shaping/effective_rank/value`` (s), ``weight`` (on log p, or on log λ₁) and
    ``grad_ratio``, or the same under ``fk_shaping/max_op_norm``.

    Args:
        effective_rank: The rank to hold, from 1 to the width d.
        max_op_norm: In place of a rank, a cap on the largest eigenvalue λ₁. Nothing is added below
            it, so λ₁ settles a little above it.
        head: The layer whose input is shaped, as in `named_modules()`. None finds it.
        layers: Hold the output of each of these modules at the setpoint instead.
        centered: Whether C is the covariance, for which the rows' mean is first taken off.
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
