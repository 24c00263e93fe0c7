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

    The statistic s is the monitor's, on a moving average of the training batches of all ranks.
    It is pushed with a gradient at the features that is 3·|log(s/setpoint)| times the task's usual
    one, up to a limit. A rank is pushed through the participation ratio (tr C)²/‖C‖²_F. Logs
    ``fk_shaping/effective_rank/value`` (s), ``weight`` (on the log of what is pushed) and
    ``grad_ratio``, or the same under ``fk_shaping/max_op_norm``.

    Args:
        effective_rank: The setpoint, from 1 to the width d.
        max_op_norm: The cap on λ₁. Nothing is added below it, so λ₁ settles a little above it.
        head: The layer whose input is shaped, as in `named_modules()`. None finds it.
        layers: Hold the output of each of these modules at the setpoint instead.
        centered: Take the spectrum of the covariance.
        transform: From a layer's output to its features, as in `FeatureKernelMonitor`.
        mask: Which rows count, likewise.
        pool: One row for each sequence, likewise.
        max_rows: A cap on the rows of a batch, likewise.
        max_width: A limit on the width, likewise.
        optimizer: Under manual optimisation with several optimisers, the index of the one that
            trains these features, or a list of them.
        name: Replaces ``fk`` in the logged names.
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
