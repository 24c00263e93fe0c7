"""What shaping asks of a rule: a term for one module's batch, and what to log of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lightning_fk._features.host import Host
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._shaping.batch import Batch

State = TypeVar("State")
_WINDOW = 9
# A rule says that it cannot act once it has found no gradient for this many batches on end.
IDLE_BATCHES = 20
# The norm of a batch's task gradient is known only after backward, so the median of a Window of
# earlier ones stands in for it. It starts with a 0, which outvotes an odd first batch.
FIRST_TASK_GRADIENTS = (0.0,)


class Progress(NamedTuple):
    step: int  # the optimiser steps so far
    total_steps: Callable[[], float]  # negative or infinite if that is not known


class Context(NamedTuple):
    """What a rule knows of one module in one pass, apart from its batch."""

    name: str
    modules: int  # how many the rule shapes
    head: Tap | None
    progress: Progress
    # The norm of a gradient (n, d) at this rank's rows, over all ranks, which must all call it.
    norm_of: Callable[[Tensor], Tensor]
    constants: dict[str, Tensor]

    def constant(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()` in a batch's first pass, and the same value in its later ones.

        A line search runs a batch many times, and needs the same function in each.
        """
        if key not in self.constants:
            self.constants[key] = compute().detach()
        return self.constants[key]


class Reading(NamedTuple):
    """One module after one backward pass, for the joined batch of all ranks."""

    own: float  # the norm of the term's gradient at the features
    task: float  # the same for the task's loss
    value: float  # NaN if the term was left out
    weight: float  # NaN if a GradScaler was made to skip the step
    usual_task: float  # the term's, or 0 if it has none
    variance: float  # the features' total, times the term's `squared_head_norm`
    rows: float  # how many count


class Term(NamedTuple):
    """What a rule adds to the loss for one module in one pass. All tensors are scalars."""

    loss: Tensor
    value: Tensor
    weight: Tensor
    # The norm of the task's gradient in earlier batches, if the term is in proportion to it.
    usual_task: Tensor | None = None
    # Gets that norm in this batch, and whether the pass was sound. It must not hold on to a graph.
    learn: Callable[[Tensor, Tensor], None] | None = None
    # A penalty on the head can silence the network through either factor.
    squared_head_norm: Tensor | float = 1.0
    # The norm of a gradient at the head's weights that counts beside the one at the features.
    at_head: Tensor | float = 0.0


class Rule(ABC):
    """A weight on a penalty, or feedback. Its repr names it in messages as `owner`(...).

    What it learns stays on the features' device, so that a GPU's host need not wait for it.
    """

    label: str  # in the logged names
    centered: bool
    uses_head = False
    runs_users_code = False
    finds_pre_activations = False  # whether `layers="auto"` means those, and not repeated blocks
    format_version: int  # of its `state`

    def start_at(self, step: int, host: Host, warn: Warner) -> None:  # noqa: B027
        """Call it before each pass, with the optimiser steps so far. All ranks must call."""

    @abstractmethod
    def term(self, batch: Batch, context: Context) -> Term:
        """For a finite batch whose `size` is not 0. All ranks must call."""

    @abstractmethod
    def value_and_weight(self, values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """What to log, given those of each module."""

    @abstractmethod
    def watch(self, name: str, reading: Reading, warn: Warner) -> None:
        """Look for faults in each sound pass of a module, in order but perhaps much later."""

    @abstractmethod
    def remedy_for_dead_features(self, weight: float) -> str: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Plain data: its "version", and under "modules" what it has learnt of each."""

    @abstractmethod
    def load(self, state: dict[str, Any] | None = None) -> None:
        """Go on from a `state` of this format or an earlier one, or else start afresh."""


def if_sound(is_sound: Tensor, new: State, old: State) -> State:
    """One of two nested tuples of one shape. On a GPU, a part that is no tensor is always `new`."""
    if is_sound.is_cpu:
        return new if is_sound else old
    chosen: State = pytree.tree_map(
        lambda a, b: a.where(is_sound, b) if isinstance(a, Tensor) else a, new, old
    )
    return chosen


def moved(state: State, device: torch.device) -> State:
    """A nested tuple with its tensors on `device`."""
    return cast(State, pytree.tree_map_only(Tensor, lambda part: part.to(device), state))


class Streaks:
    """Counts for how many batches on end something has been so of a module."""

    def __init__(self) -> None:
        self._lengths: Counter[tuple[str, str]] = Counter()

    def length(self, name: str, kind: str, goes_on: bool) -> int:
        """Call it once for each batch."""
        key = name, kind
        self._lengths[key] = self._lengths[key] + 1 if goes_on else 0
        return self._lengths[key]


class Window(NamedTuple):
    """A figure of nine batches, and its median. One odd batch would rule a mean for long."""

    values: Tensor  # (9,), the latest last, after NaN for each that is still to come

    @classmethod
    def of(cls, values: Sequence[float]) -> Window:
        padded = [torch.nan] * (_WINDOW - len(values)) + list(values)
        return cls(torch.tensor(padded, dtype=torch.float64))

    def as_data(self) -> list[float]:
        return self.values[~self.values.isnan()].tolist()

    def followed_by(self, value: Tensor) -> Window:
        return Window(torch.cat([self.values[1:], value[None].to(self.values)]))

    def filled_with(self, value: Tensor) -> Window:
        """As `followed_by`, but a full window stays as it is."""
        return Window(self.followed_by(value).values.where(self.values[0].isnan(), self.values))

    def median(self) -> Tensor:
        """The lower one. torch's own makes a GPU's host wait, or is not deterministic there."""
        known = self.values.isfinite().sum()
        return self.values.sort().values.take((known - 1) // 2)  # NaN sorts last.


def gain(wanted: Tensor, norm: Tensor) -> Tensor:
    """The factor that takes a gradient of this `norm` to the one `wanted`, or 0 if it has none."""
    return torch.where(norm > 0, wanted / norm, 0.0)


def cannot_act(rule: object, name: str) -> str:
    return (
        f"{rule} cannot act: it pushes in proportion to the task's gradient at {name!r}, and has "
        f"found none for {IDLE_BATCHES} batches. Name a module whose output the loss depends on, "
        "or use a penalty with a `weight`."
    )
