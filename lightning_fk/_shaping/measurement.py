"""The sizes of a term's gradient and of the task's, at one module's features in one pass."""

import torch
from torch import Tensor

from lightning_fk._capture.gradients import GradientMeter
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.rule import Term
from lightning_fk._stats.ranks import Ranks


class Measurement:
    """Make it before the term, and have it `follow` that before backward. It never waits."""

    def __init__(self, batch: Batch, meter: GradientMeter, ranks: Ranks) -> None:
        self._batch, self._meter, self._ranks = batch, meter, ranks
        # Both gradients must be taken at the same tensors. Those before `own_rows` get `size`
        # times the joined batch's, which DDP has yet to divide.
        self._is_transformed = bool(meter.transform_inputs and len(batch.own_rows))
        self._tensors = meter.transform_inputs if self._is_transformed else [batch.own_rows]
        self._excess = ranks.size if self._is_transformed else 1
        self._zero = torch.zeros((), dtype=torch.float64, device=ranks.device)
        self._squares = self._zero, self._zero
        self._own_gradients: list[Tensor] = []

    def norm_of(self, slope: Tensor) -> Tensor:
        """The norm that `slope` (n, d), a gradient at this rank's rows, has beside the task's."""
        squared = slope.square().sum()
        if self._is_transformed:
            # At unit length, since a slope can be too small for half precision.
            unit = torch.nn.functional.normalize(slope, dim=(0, 1), eps=1e-300)  # type: ignore[arg-type]
            rows = self._batch.own_rows
            parts = torch.autograd.grad(rows, self._tensors, unit, True, allow_unused=True)
            squared = squared * self._sum_of_squares([part for part in parts if part is not None])
        return self._ranks.sum(squared).sqrt()

    def follow(self, term: Term) -> None:
        self.term = term
        # The hooks must not hold the rows: garbage collection cannot see a cycle through a graph.
        for tensor in self._tensors:
            tensor.register_hook(self._own_gradients.append)

    def note_backward(self, loss_scale: Tensor) -> None:
        own = self._sum_of_squares(self._own_gradients)
        task = self._zero + self._meter.squared_norm() / self._ranks.size**2
        squared_scale = loss_scale.to(self._ranks.device).double().reshape(()).square()
        self._squares = own / squared_scale, task / squared_scale

    def row(self) -> Tensor:
        """The fields of a `Reading`, but with this rank's part of the two norms, squared."""
        batch, term = self._batch, self.term
        variance = batch.variance * (term.squared_head_norm if batch.count > 1 else torch.nan)
        return torch.stack([*self._squares, term.value, term.weight, variance]).detach()

    def _sum_of_squares(self, gradients: list[Tensor]) -> Tensor:
        parts = (part.detach().to(self._ranks.device).double() for part in gradients)
        return sum((part.square().sum() for part in parts), self._zero) / self._excess**2
