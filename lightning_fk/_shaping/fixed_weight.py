"""The rule that adds a penalty, with a weight that the user sets."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from torch import Tensor

from lightning_fk._arguments import is_finite_number
from lightning_fk._capture.heads import NotAffineError, attached_head
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.formulas import PENALTIES, Penalty, check_exponent, power_law
from lightning_fk._shaping.rule import Progress, Rule, Term
from lightning_fk._stats.head import Head


class FixedWeight(Rule):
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
        self.uses_head = chosen.uses_head
        self._weight: float = chosen.default_weight if weight is None else weight
        self._warmup: float = chosen.default_warmup if warmup is None else warmup
        self._floor = floor
        _check_weight(self._weight)
        if floor is not None and not is_finite_number(floor):
            raise ValueError(f"`floor` must be a finite number or None, but got {floor!r}.")
        _check_warmup(self._warmup)

    def __repr__(self) -> str:
        return f"{self._owner}({self.label!r}, weight={self._weight:g})"

    def term(self, name: str, batch: Batch, head: Tap | None, progress: Progress) -> Term:
        batch = batch.with_head(self._weights_of(head)) if self.uses_head else batch
        value, steps = self._formula(batch), self.warmup_steps(progress)
        weight = self._weight * (min(1.0, progress.step / steps) if steps else 1.0)
        head_norm = batch.head_norm.item() if self.uses_head else 1.0
        excess = value if self._floor is None else (value - self._floor).relu()
        return Term(weight * excess, value.item(), weight, head_norm * head_norm)

    def value_and_weight(self, terms: list[Term]) -> tuple[float, float]:
        return sum(term.value for term in terms), terms[0].weight

    def remedy_for_dead_features(self, term: Term) -> str:
        return f"Lower the weight, now {term.weight:.3g}, or ramp it in over a longer `warmup=`."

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
