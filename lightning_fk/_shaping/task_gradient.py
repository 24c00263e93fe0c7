"""The usual size of the task's gradient, to which a rule sets the size of its own."""

from __future__ import annotations

from collections.abc import Sequence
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

    norms: Tensor  # (9,), the latest last, after NaN for each that is still to come

    @classmethod
    def of(cls, norms: Sequence[float] = (0.0,)) -> TaskGradient:
        padded = [torch.nan] * (_WINDOW - len(norms)) + list(norms)
        return cls(torch.tensor(padded, dtype=torch.float64))

    def as_data(self) -> list[float]:
        return self.norms[~self.norms.isnan()].tolist()

    def to(self, device: torch.device) -> TaskGradient:
        return TaskGradient(self.norms.to(device))

    def followed_by(self, norm: Tensor) -> TaskGradient:
        return TaskGradient(torch.cat([self.norms[1:], norm[None].to(self.norms)]))

    def median(self) -> Tensor:
        """The lower one. torch's own makes a GPU's host wait, or is not deterministic there."""
        known = self.norms.isfinite().sum()
        return self.norms.sort().values.take((known - 1) // 2)  # NaN sorts last.


def gain(wanted: Tensor, norm: Tensor) -> Tensor:
    """The factor that takes a gradient of this `norm` to the one `wanted`, or 0 if it has none."""
    return torch.where(norm > 0, wanted / norm, 0.0)


def cannot_act(rule: object, name: str) -> str:
    return (
        f"{rule} cannot act: it pushes in proportion to the task's gradient at {name!r}, and has "
        f"found none for {IDLE_BATCHES} batches. Name a module whose output the loss depends on, "
        "or use a penalty with a `weight`."
    )
