"""The rule that adds a penalty, with a weight that is fixed or follows the task's gradient."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_fk._arguments import is_finite_number
from lightning_fk._diagnosis.weights import Weights
from lightning_fk._features.heads import NotAffineError, attached_head
from lightning_fk._features.host import Host
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._shaping import formulas
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.formulas import PENALTIES, Penalty
from lightning_fk._shaping.rule import (
    FIRST_TASK_GRADIENTS,
    IDLE_BATCHES,
    Context,
    Progress,
    Reading,
    Rule,
    Streaks,
    Term,
    Window,
    cannot_act,
    gain,
    if_sound,
    moved,
)
from lightning_fk._stats.head import Head

Floor = float | Literal["start"] | None
DEFAULT_RATIO = 0.03
# The last batch of an epoch may be small, but not this many on end.
_SMALL_BATCHES = 3


class _Learnt(NamedTuple):
    """Of one module."""

    task_gradients: Window  # their norms in the latest batches
    first_values: Window  # of the penalty, for a floor at the start

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> _Learnt:
        task_gradients = data.get("task_gradients", FIRST_TASK_GRADIENTS)
        return cls(Window.of(task_gradients), Window.of(data.get("first_values", ())))


class WeightedPenalty(Rule):
    """weight × max(penalty − floor, 0). `SpectralRegularizer` describes the arguments."""

    format_version = 3

    def __init__(self, owner: str, arguments: Mapping[str, Any]) -> None:
        names = "penalty", "weight", "warmup", "floor", "alpha", "centered"
        penalty, weight, warmup, floor, alpha, self.centered = (arguments[name] for name in names)
        label, chosen = _by_name(penalty) if isinstance(penalty, str) else _by_function(penalty)
        self._owner, self.label = owner, label
        self._formula, self._least_rows = chosen.formula, chosen.least_rows + self.centered
        if alpha is not None:
            if chosen.formula is not formulas.power_law:
                raise ValueError(f"`alpha` is for 'power_law', not {label!r}. Leave it out.")
            formulas.check_exponent(alpha)
            self._formula = functools.partial(formulas.power_law, alpha=alpha)
        self.uses_head, self.runs_users_code = chosen.uses_head, not isinstance(penalty, str)
        self.weight: float | None = weight
        self._ratio = _checked_ratio(arguments["grad_ratio"], weight)
        self._warmup: float = chosen.default_warmup if warmup is None else warmup
        _check_warmup(self._warmup)
        # Only an old pickle has this. Its ratio is for each module, and its "auto" means blocks.
        self._is_shared = self.finds_pre_activations = not arguments.get("is_per_module")
        if floor not in (None, "start") and not is_finite_number(floor):
            raise ValueError(
                f"`floor` must be a finite number, 'start' or None, but got {floor!r}."
            )
        self._floor: Floor = floor
        layers = arguments["layers"] or ()
        is_auto = "auto" in ([layers] if isinstance(layers, str) else layers)
        # A cure for collapse is centred, and has to leave its start behind.
        is_for_plasticity = label == "isotropy" and layers and weight is None and not self.centered
        # A ratio never weakens by itself, so on hidden layers a floor has to end its push.
        self._spares_trained = self._is_shared and floor is None and (is_auto or is_for_plasticity)
        self._lets_go = self._spares_trained and is_auto and is_for_plasticity
        self.has_state = bool(weight is None or self._warmup or is_auto or floor == "start")
        self.load()

    def __repr__(self) -> str:
        if self.weight is None:
            return f"{self._owner}({self.label!r}, grad_ratio={self._ratio:g})"
        return f"{self._owner}({self.label!r}, weight={self.weight:g})"

    def state(self) -> dict[str, Any]:
        modules = {
            name: {key: window.as_data() for key, window in learnt._asdict().items()}
            for name, learnt in self._learnt.items()
        }
        start = {"first_step": self._first_step, "began_trained": self._began_trained}
        return {"version": self.format_version, "modules": modules, **start}

    def load(self, state: dict[str, Any] | None = None) -> None:
        modules = state["modules"] if state else {}
        self._learnt = {name: _Learnt.from_data(data) for name, data in modules.items()}
        self._first_step: int | None = state.get("first_step", 0) if state else None
        self._began_trained = bool(state and state.get("began_trained"))
        self._streaks = Streaks()

    def start_at(self, step: int, host: Host, warn: Warner) -> None:
        if self._first_step is not None:
            return
        self._first_step = step
        if step and self._warmup:
            warn.inform(f"{self} is new to this run, so its warm-up starts at step {step}.")
        if self._spares_trained:
            (weights := Weights(host.model)).refresh()
            self._began_trained = host.ranks.any(weights.look_trained(host.ranks))
        if self._began_trained:
            warn.inform(
                f"{self} starts on trained weights. To keep what they know, it pushes only where a "
                "layer's penalty is above its value at the start. `floor=0` lifts that limit."
            )

    def term(self, batch: Batch, context: Context) -> Term:
        batch = batch.with_head(self._weights_of(context.head)) if self.uses_head else batch
        value, name = self._formula(batch), context.name
        at_head, floor = torch.zeros_like(batch.variance), self._floor_for(batch)
        if self._formula is formulas.rkhs_norm:
            at_head = formulas.rkhs_norm_at_head(batch, value)
        usual_task = learn = None
        if self.weight is None or isinstance(floor, str):
            before = self._learnt.get(name) or _Learnt.from_data({})
            task, first = before = moved(before, batch.mean.device)
            if isinstance(floor, str):
                first = first.filled_with(context.constant("value", lambda: value))
            learn = functools.partial(self._learn, name, before, first)
        if self.weight is None:
            usual_task, rows = task.median(), batch.own_rows
            norm = context.constant(
                "norm", lambda: context.norm_of(_slope(value, rows)).to(at_head).hypot(at_head)
            )
            share = self._ratio / context.modules if self._is_shared else self._ratio
            weight = share * gain(usual_task, norm)
        else:
            weight = batch.mean.new_full((), self.weight)
        done, steps = self.warmup_progress(context.progress)
        weight = weight * (done / steps if done < steps else 1.0)
        excess = value
        if floor is not None:
            excess = (value - (first.median() if isinstance(floor, str) else floor)).relu()
            at_head = at_head * (excess > 0)
        squared_head_norm = batch.head_norm.detach().square() if self.uses_head else 1.0
        loss, value = weight * excess, value.to(weight)
        return Term(loss, value, weight, usual_task, learn, squared_head_norm, weight * at_head)

    def value_and_weight(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return values.sum(), weights.max()

    def remedy_for_dead_features(self, weight: float) -> str:
        strength = "`grad_ratio`" if self.weight is None else f"the weight, now {weight:.3g}"
        return f"Lower {strength}, or ramp it in over a longer `warmup=`."

    def warmup_progress(self, progress: Progress) -> tuple[int, float]:
        """The optimiser steps since this rule's first, and those that its warm-up takes."""
        first_step = min(self._first_step or 0, progress.step)
        # LightningCLI may hand over a number of steps as a float.
        if isinstance(self._warmup, Integral) or not 0 < self._warmup <= 1:
            return progress.step - first_step, self._warmup
        total = progress.total_steps()
        if not is_finite_number(total) or total < 0:
            raise ValueError(
                f"{self} warms up over {self._warmup:.0%} of training, but the length of training "
                "is not known. Give `warmup=` a number of steps, or say how many there are with "
                "`max_steps=`."
            )
        return progress.step - first_step, self._warmup * (total - first_step)

    def warn_of_unfinished_warmup(self, progress: Progress, warn: Warner) -> None:
        """At the end of training."""
        done, steps = self.warmup_progress(progress)
        if done < steps:
            warn(
                f"{self} never reached its weight: training ended at step {done} of "
                f"a warm-up of {steps:.0f}. Give `warmup=` a smaller number of steps."
            )

    def watch(self, name: str, reading: Reading, warn: Warner) -> None:
        is_idle = self.weight is None and not reading.usual_task
        if self._streaks.length(name, "idle", is_idle) == IDLE_BATCHES:
            warn(cannot_act(self, name))
        if self._streaks.length(name, "small", reading.rows < self._least_rows) == _SMALL_BATCHES:
            uncentred = ", or leave out `centered=True`" if self.centered else ""
            warn(
                f"{self} cannot act on batches of fewer than {self._least_rows} rows, and {name!r} "
                f"gave {reading.rows:.0f}. Accumulating gradients does not join batches. Use "
                f"larger ones or a penalty such as 'trace'{uncentred}.",
                topic="too few rows",
            )

    def _floor_for(self, batch: Batch) -> Floor | Tensor:
        if self._spares_trained and self._began_trained:
            return "start"
        return formulas.enough_isotropy(batch) if self._lets_go else self._floor

    def _learn(
        self, name: str, before: _Learnt, first_values: Window, norm: Tensor, is_sound: Tensor
    ) -> None:
        later = _Learnt(before.task_gradients.followed_by(norm), first_values)
        self._learnt[name] = if_sound(is_sound.to(first_values.values.device), later, before)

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
    return label, Penalty(functools.partial(_call_users_penalty, function))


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


def _checked_ratio(ratio: float | None, weight: float | None) -> float:
    if ratio is not None and weight is not None:
        raise ValueError("`grad_ratio` sets the weight, but `weight` came too. Leave one out.")
    for name, strength in (("weight", weight), ("grad_ratio", ratio)):
        if strength is not None and (not is_finite_number(strength) or strength < 0):
            raise ValueError(
                f"`{name}` must be a finite number of at least 0, but got {strength!r}. "
                f"Leave it out for the default, which is `grad_ratio={DEFAULT_RATIO}`."
            )
    return DEFAULT_RATIO if ratio is None else ratio


def _check_warmup(warmup: float) -> None:
    if not is_finite_number(warmup) or warmup < 0 or (warmup > 1 and warmup % 1):
        raise ValueError(
            "`warmup` must be a fraction of training (a float from 0 to 1) or a whole number of "
            f"steps, but got {warmup!r}."
        )
