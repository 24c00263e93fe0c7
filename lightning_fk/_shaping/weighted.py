"""The rule that adds a penalty, with a weight that is fixed or follows the task's gradient."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from statistics import median
from typing import Any

import torch
from torch import Tensor

from lightning_fk._arguments import is_finite_number
from lightning_fk._features.heads import NotAffineError, attached_head
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.formulas import PENALTIES, Penalty, check_exponent, power_law
from lightning_fk._shaping.rule import (
    IDLE_BATCHES,
    Context,
    Progress,
    Reading,
    Rule,
    Streaks,
    TaskGradient,
    Term,
    cannot_act,
    gain,
    if_sound,
)
from lightning_fk._stats.head import Head

# A default weight overwhelms the task if the median ratio of their gradients over some batches is
# above this, and has not fallen since the batches before. Against a collapse it may start far
# higher, but falls as the features spread and the task pushes back. Behind a projector or a cosine
# loss it need not, so such a cure is also told by its two views.
_OVERWHELMING_RATIO = 4
_BATCHES_IN_A_MEDIAN = 50
_VIEWS = 2
_SAFE_RATIO = 0.03


class WeightedPenalty(Rule):
    """weight × max(penalty − floor, 0). `SpectralRegularizer` describes the arguments."""

    def __init__(self, owner: str, arguments: Mapping[str, Any]) -> None:
        names = "penalty", "weight", "warmup", "floor", "alpha", "centered"
        penalty, weight, warmup, floor, alpha, self.centered = (arguments[name] for name in names)
        label, chosen = _by_name(penalty) if isinstance(penalty, str) else _by_function(penalty)
        self._owner, self.label = owner, label
        self._formula = chosen.formula
        if alpha is not None:
            if chosen.formula is not power_law:
                raise ValueError(f"`alpha` is for 'power_law', not {label!r}. Leave it out.")
            check_exponent(alpha)
            self._formula = functools.partial(power_law, alpha=alpha)
        self.uses_head, self.runs_users_code = chosen.uses_head, not isinstance(penalty, str)
        self._ratio: float | None = arguments.get("grad_ratio")  # Older pickles lack it.
        self.adapts, self._has_default_weight = self._ratio is not None, weight is None
        self._weight: float = chosen.default_weight if weight is None else weight
        self._warmup: float = chosen.default_warmup if warmup is None else warmup
        self._floor = floor
        _check_weight(self._weight)
        if self._ratio is not None:
            _check_ratio(self._ratio, weight, penalty)
        if floor is not None and not is_finite_number(floor):
            raise ValueError(f"`floor` must be a finite number or None, but got {floor!r}.")
        _check_warmup(self._warmup)
        self.load({})

    def __repr__(self) -> str:
        strength = f"grad_ratio={self._ratio:g}" if self.adapts else f"weight={self._weight:g}"
        return f"{self._owner}({self.label!r}, {strength})"

    def as_data(self) -> dict[str, Any]:
        return {name: {"task_gradients": task.as_data()} for name, task in self._tasks.items()}

    def load(self, data: dict[str, Any]) -> None:
        self._tasks = {name: TaskGradient.of(data[name]["task_gradients"]) for name in data}
        self._streaks = Streaks()
        self._recent_ratios: dict[str, list[float]] = {}
        self._cured_of_collapse: set[str] = set()

    def term(self, batch: Batch, context: Context) -> Term:
        batch = batch.with_head(self._weights_of(context.head)) if self.uses_head else batch
        value, steps = self._formula(batch), self.warmup_steps(context.progress)
        if self.label == "isotropy" and context.calls == _VIEWS:
            self._cured_of_collapse.add(context.name)
        usual_task = learn = None
        if (ratio := self._ratio) is None:
            weight = batch.mean.new_full((), self._weight)
        else:
            task = (self._tasks.get(context.name) or TaskGradient.of()).to(batch.mean.device)
            usual_task, learn = task.median(), functools.partial(self._learn, context.name, task)
            norm = context.constant("norm", lambda: context.norm_of(_slope(value, batch.own_rows)))
            weight = ratio * gain(usual_task, norm)
        weight = weight * (min(1.0, context.progress.step / steps) if steps else 1.0)
        excess = value if self._floor is None else (value - self._floor).relu()
        squared_head_norm = batch.head_norm.detach().square() if self.uses_head else 1.0
        return Term(weight * excess, value.to(weight), weight, usual_task, learn, squared_head_norm)

    def value_and_weight(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return values.sum(), weights.max()

    def remedy_for_dead_features(self, weight: float) -> str:
        strength = "`grad_ratio`" if self.adapts else f"the weight, now {weight:.3g}"
        return f"Lower {strength}, or ramp it in over a longer `warmup=`."

    def warmup_steps(self, progress: Progress) -> float:
        # LightningCLI may hand over a number of steps as a float.
        if isinstance(self._warmup, Integral) or not 0 < self._warmup <= 1:
            return self._warmup
        total = progress.total_steps()
        if not is_finite_number(total) or total < 0:
            raise ValueError(
                f"{self} warms up over {self._warmup:.0%} of training, but the length of training "
                "is not known. Give `warmup=` a number of steps, or say how many there are with "
                "`max_steps=`."
            )
        return self._warmup * total

    def warn_of_unfinished_warmup(self, progress: Progress, warn: Warner) -> None:
        """At the end of training."""
        if progress.step < (steps := self.warmup_steps(progress)):
            warn(
                f"{self} never reached its weight: training ended at step {progress.step} of "
                f"a warm-up of {steps:.0f}. Give `warmup=` a smaller number of steps."
            )

    def watch(self, name: str, reading: Reading, warn: Warner) -> None:
        if self.adapts:
            if self._streaks.length(name, "idle", not reading.usual_task) == IDLE_BATCHES:
                warn(cannot_act(self, name))
        elif self._has_default_weight and reading.task and name not in self._cured_of_collapse:
            self._watch_default_weight(name, reading.own / reading.task, warn)

    def _learn(self, name: str, task: TaskGradient, norm: Tensor, is_sound: Tensor) -> None:
        self._tasks[name] = if_sound(is_sound.to(task.norms.device), task.followed_by(norm), task)

    def _watch_default_weight(self, name: str, ratio: float, warn: Warner) -> None:
        (ratios := self._recent_ratios.setdefault(name, [])).append(ratio)
        if len(ratios) < 2 * _BATCHES_IN_A_MEDIAN:
            return
        earlier = median(ratios[:_BATCHES_IN_A_MEDIAN])
        del ratios[:_BATCHES_IN_A_MEDIAN]
        if (latest := median(ratios)) > max(_OVERWHELMING_RATIO, earlier):
            warn(
                f"{self} overwhelms the task: its gradient at {name!r} is "
                f"{latest:.0f} times as large, since the default weight suits "
                f"a loss near 1. Pass `grad_ratio={_SAFE_RATIO}`, which follows the scale of your "
                f"loss, or `weight={self._weight:g}` if this is what you want, as it is in a "
                "cure for collapse.",
                topic="overwhelms",
            )

    def _weights_of(self, head: Tap | None) -> Head:
        try:
            if head is None:
                raise NotAffineError("is missing: this model only makes features")
            return attached_head(head)
        except NotAffineError as error:
            raise ValueError(
                f"{self} needs the head's weights, but the head {error}. Use a penalty on the "
                "features alone, such as 'op_norm' or 'trace'."
            ) from error


def _slope(value: Tensor, rows: Tensor) -> Tensor:
    return torch.autograd.grad(value, rows, retain_graph=True, materialize_grads=True)[0]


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


def _check_ratio(ratio: float, weight: float | None, penalty: object) -> None:
    if weight is not None:
        raise ValueError("`grad_ratio` sets the weight, but `weight` came too. Leave one out.")
    if not is_finite_number(ratio) or ratio < 0:
        raise ValueError(
            f"`grad_ratio` must be a finite number of at least 0, but got {ratio!r}. "
            f"Start at {_SAFE_RATIO}."
        )
    if penalty == "rkhs_norm":
        raise ValueError(
            "'rkhs_norm' acts almost wholly on the head, so its gradient at the features is no "
            "measure of its strength. Give it a `weight` in place of `grad_ratio`."
        )


def _check_warmup(warmup: float) -> None:
    if not is_finite_number(warmup) or warmup < 0 or (warmup > 1 and warmup % 1):
        raise ValueError(
            "`warmup` must be a fraction of training (a float from 0 to 1) or a whole number of "
            f"steps, but got {warmup!r}."
        )
