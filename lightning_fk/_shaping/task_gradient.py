"""The usual size of the task's gradient, to which a rule sets the size of its own."""

from __future__ import annotations

from statistics import median_low
from typing import NamedTuple

import torch
from torch import Tensor

_WINDOW = 9
# A rule says that it cannot act once it has found no gradient for this many batches on end.
IDLE_BATCHES = 20


class TaskGradient(NamedTuple):
    """The norms of the task's gradient at one module's features, in the last nine batches.

    A batch's own norm is known only after backward, so their median stands in for it. A mean would
    be ruled by one odd batch for dozens of steps. The 0 at the start outvotes an odd first batch.
    """

    norms: tuple[float, ...] = (0.0,)

    def followed_by(self, norm: float) -> TaskGradient:
        return TaskGradient((*self.norms, norm)[-_WINDOW:])

    def gain(self, norm: Tensor) -> Tensor:
        """The factor that takes a gradient of this `norm` to the median, or 0 if it has none."""
        return torch.where(norm > 0, median_low(self.norms) / norm, 0.0)

    @property
    def is_absent(self) -> bool:
        return not median_low(self.norms)


def cannot_act(rule: object, name: str) -> str:
    return (
        f"{rule} cannot act: it pushes in proportion to the task's gradient at {name!r}, and has "
        f"found none for {IDLE_BATCHES} batches. Name a module whose output the loss depends on, "
        "or use a penalty with a `weight`."
    )
