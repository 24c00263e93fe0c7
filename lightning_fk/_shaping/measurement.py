"""The sizes of a term's gradient and of the task's, at one module's features in one pass."""

import torch
from torch import Tensor

from lightning_fk._capture.gradients import GradientMeter
from lightning_fk._capture.sharding import whole
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.rule import Term
from lightning_fk._stats.pieces import squared_norm
from lightning_fk._stats.ranks import Ranks


class Measurement:
    """Make it before the term, and have it `follow` that before backward. It never waits."""

    def __init__(self, batch: Batch, meter: GradientMeter, ranks: Ranks) -> None:
        self._meter, self._ranks = meter, ranks
        self._variance, self._count = batch.variance, batch.count
        # Both gradients must be taken at the same tensors. Those before `own_rows` get `size`
        # times the joined batch's, which DDP has yet to divide.
        self._is_transformed = bool(meter.transform_inputs and len(batch.own_rows))
        self._rows = [batch.own_rows]
        self._excess = ranks.size if self._is_transformed else 1
        self._zero = torch.zeros((), dtype=torch.float64, device=ranks.device)
        self._squares = self._zero, self._zero
        self._own_squares: list[Tensor] = []

    def norm_of(self, slope: Tensor) -> Tensor:
        """The norm that `slope` (n, d), a gradient at this rank's rows, has beside the task's."""
        squared = squared_norm(slope)
        if self._is_transformed:
            # At unit length, since a slope can be too small for half precision.
            unit = slope.double() / squared.sqrt().clamp(min=1e-300)
            inputs = self._meter.transform_inputs
            parts = torch.autograd.grad(self._rows, inputs, unit, True, allow_unused=True)
            stretch = self._total([squared_norm(whole(x)) for x in parts if x is not None])
            squared = squared * stretch.to(squared.device)
        return self._ranks.sum(squared).sqrt()

    def follow(self, term: Term) -> None:
        """Also let go of the rows, so that backward can free them."""
        self.term, squares = term, self._own_squares
        # The hooks must not hold `self`: garbage collection cannot see a cycle through a graph.
        for tensor in self._meter.transform_inputs if self._is_transformed else self._rows:
            tensor.register_hook(lambda gradient: squares.append(squared_norm(whole(gradient))))
        self._rows = []

    def note_backward(self, loss_scale: Tensor) -> None:
        task = self._meter.squared_norm() / self._ranks.size**2
        squared_scale = loss_scale.to(self._ranks.device).double().reshape(()).square()
        self._squares = self._total(self._own_squares) / squared_scale, task / squared_scale

    def row(self) -> Tensor:
        """The fields of a `Reading`, but with this rank's part of the two norms, squared."""
        term = self.term
        usual_task = self._zero if term.usual_task is None else term.usual_task
        variance = self._variance * term.squared_head_norm
        fields = *self._squares, term.value, term.weight, usual_task, variance, self._count
        # A model can be spread over devices, and the features then lie on any of them.
        return torch.stack([field.detach().to(self._ranks.device) for field in fields])

    def _total(self, squares: list[Tensor]) -> Tensor:
        return sum((x.to(self._ranks.device) for x in squares), self._zero) / self._excess**2
