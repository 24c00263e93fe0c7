"""What shaping asks of a rule: a term for one module's batch, and what to log of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._shaping.batch import Batch


class Progress(NamedTuple):
    step: int  # the optimiser steps so far
    total_steps: Callable[[], float]  # negative or infinite if that is not known


class GradientNorms(NamedTuple):
    """At one module's features on all ranks, for the loss of the joined batch."""

    own: float  # of the term that was added
    task: float
    slope: float  # of the term's `slope`


class Term(NamedTuple):
    """What a rule adds to the loss for one module in one step."""

    loss: Tensor
    value: float
    weight: float
    # A penalty on the head can silence the network through either factor.
    squared_head_norm: float = 1.0
    # A gradient (n, d) at this rank's rows, whose norm the rule wants to learn from.
    slope: Tensor | None = None
    # Called after a backward pass that did not overflow.
    learn: Callable[[GradientNorms, Warner], None] | None = None


class Rule(ABC):
    """A fixed weight on a penalty, or feedback. Its repr names it in messages as `owner`(...)."""

    label: str  # in the logged names
    centered: bool
    uses_head = False

    @abstractmethod
    def term(self, name: str, batch: Batch, head: Tap | None, progress: Progress) -> Term:
        """For the module `name`, whose batch has at least one row and is finite."""

    @abstractmethod
    def value_and_weight(self, terms: list[Term]) -> tuple[float, float]:
        """What to log for all modules together."""

    @abstractmethod
    def remedy_for_dead_features(self, term: Term) -> str: ...

    def as_data(self) -> dict[str, Any]:
        """What it has learnt, by module."""
        return {}

    def load(self, data: dict[str, Any]) -> None:  # noqa: B027
        """Go on from `as_data`."""
