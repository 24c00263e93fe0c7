"""The controller: the user names the spectrum, and feedback sets the weight."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import pytorch_lightning as pl

from lightning_fk._callbacks.arguments import is_finite_number
from lightning_fk._callbacks.shaper import Push, Shaper, ShapingRun
from lightning_fk._callbacks.site import GradientNorms, Reading, Site
from lightning_fk._capture.rows import MaskFunction
from lightning_fk._messages import check_format_version
from lightning_fk._shaping.control import Feedback, Target
from lightning_fk._shaping.differentiable import with_slope
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH

_FORMAT_VERSION = 1
# A target counts as missed once the statistic has been this far off for this many batches on end.
_MISSED_FACTOR = 1.25
_MISSED_BATCHES = 500
_IDLE_BATCHES = 20


class SpectrumController(Shaper):
    """Holds the features' effective rank at a target, or their operator norm under a soft cap.

    The statistic s is the monitor's, on a moving average of the training batches of all ranks.
    It is pushed with a gradient at the features that is 3·|log(s/target)| times the task's, up to a
    limit. Logs ``fk_shaping/effective_rank/value`` (s), ``weight`` (on log s) and ``grad_ratio``,
    or the same under ``fk_shaping/max_op_norm``.

    Args:
        effective_rank: The target, from 1 to the width d.
        max_op_norm: The cap on λ₁. Nothing is added below it, so λ₁ settles a little above it.
        head: The layer whose input is shaped, as in `named_modules()`. None finds it.
        layers: Hold the output of each of these modules at the target instead.
        centered: Take the spectrum of the covariance.
        mask: Which rows count, as in `FeatureKernelMonitor`.
        max_rows: A cap on the rows of a batch, likewise.
        max_width: A limit on the width, likewise.
        name: Replaces ``fk`` in the logged names.
    """

    def __init__(
        self,
        *,
        effective_rank: float | None = None,
        max_op_norm: float | None = None,
        head: str | Literal[False] | None = None,
        layers: Sequence[str] = (),
        centered: bool = False,
        mask: MaskFunction | Literal[False] | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        name: str = "fk",
    ) -> None:
        self._target = _checked_target(effective_rank, max_op_norm)
        label = "max_op_norm" if self._target.is_cap else "effective_rank"
        super().__init__(label, head, layers, centered, mask, max_rows, max_width, name)
        self._feedback: dict[str, Feedback] = {}
        self._streaks: Counter[tuple[str, str]] = Counter()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._label}={self._target.value:g})"

    @property
    def state_key(self) -> str:
        # The state stays valid if a resumed run has another target.
        return self._generate_state_key(
            name=self._name,
            holds=self._label,
            layers=self._layers,
            head=self._head,
            centered=self._centered,
        )

    def state_dict(self) -> dict[str, Any]:
        modules = {name: feedback.as_data() for name, feedback in self._feedback.items()}
        return {"version": _FORMAT_VERSION, "modules": modules}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        subject, version = f"The checkpoint's state for {self}", state_dict.get("version")
        check_format_version(subject, version, _FORMAT_VERSION, callback="controller")
        modules = state_dict["modules"]
        self._feedback = {name: Feedback.from_data(data) for name, data in modules.items()}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # A new Trainer may train another model. A checkpoint is loaded after this hook.
        if stage == "fit" and trainer.global_step == 0:
            self._feedback, self._streaks = {}, Counter()

    def _push(self, run: ShapingRun, reading: Reading) -> Push:
        site, batch, target = reading.site, reading.batch, self._target
        if not target.is_cap and target.value > batch.width:
            raise ValueError(
                f"{self} cannot be reached: the features of {site.name!r} have only "
                f"{batch.width} dimensions. Lower the target, or widen the layer."
            )
        feedback = self._feedback.get(site.name, Feedback(Moments.empty()))
        moments = feedback.moments_with(batch, target)
        measured, slope = target.measure(moments, batch.own_rows.detach(), self._centered)
        error = target.error(measured)
        weight = feedback.weight(error)
        term = with_slope(slope.new_full((), feedback.loss(error)), batch.own_rows, weight * slope)
        reading.note_slope(slope)

        def learn(norms: GradientNorms) -> None:
            self._feedback[site.name] = feedback.updated(
                target, moments, error, norms.task, norms.slope
            )
            self._watch_for_a_miss(site, measured, norms.task)

        return Push(reading, term, measured, weight, learn=learn)

    def _value_and_weight(self, pushes: list[Push]) -> tuple[float, float]:
        furthest = max(pushes, key=lambda push: self._target.factor_off(push.value))
        return furthest.value, furthest.weight

    def _remedy_for_dead_features(self, push: Push) -> str:
        return f"Its weight is {push.weight:.3g}. Choose a target nearer to the unshaped value."

    def _watch_for_a_miss(self, site: Site, measured: float, task_gradient: float) -> None:
        factor_off = self._target.factor_off(measured)
        if self._streak(site, "idle", factor_off > 1 and not task_gradient) == _IDLE_BATCHES:
            site.warn(
                f"{self} cannot act: it pushes in proportion to the task's gradient at "
                f"{site.name!r}, and has found none for {_IDLE_BATCHES} batches. Name a module "
                "whose output the loss depends on, or use a SpectralRegularizer."
            )
        if self._streak(site, "off", factor_off > _MISSED_FACTOR) == _MISSED_BATCHES:
            site.warn(
                f"{self} has been off its target for {_MISSED_BATCHES} batches: {site.name!r} is "
                f"at {measured:.3g}. A narrower layer before it, dead units, a normalisation or "
                "too few samples can put a target out of reach. Choose a nearer one.",
                topic=f"{site.name} is off target",
            )

    def _streak(self, site: Site, kind: str, goes_on: bool) -> int:
        key = site.name, kind
        self._streaks[key] = self._streaks[key] + 1 if goes_on else 0
        return self._streaks[key]


def _checked_target(effective_rank: float | None, max_op_norm: float | None) -> Target:
    if effective_rank is not None and max_op_norm is None:
        if not is_finite_number(effective_rank) or effective_rank < 1:
            raise ValueError(
                f"`effective_rank={effective_rank!r}` cannot be reached. "
                "Pass a number from 1 to the width of the features."
            )
        return Target(effective_rank, is_cap=False)
    if max_op_norm is not None and effective_rank is None:
        if not is_finite_number(max_op_norm) or max_op_norm <= 0:
            raise ValueError(
                f"`max_op_norm={max_op_norm!r}` cannot be reached. Pass a positive, finite number."
            )
        return Target(max_op_norm, is_cap=True)
    raise ValueError(
        "SpectrumController needs one target: pass `effective_rank=` or `max_op_norm=`. "
        "For both, use two controllers."
    )
