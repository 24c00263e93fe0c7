"""The sizes of a term's gradient and of the task's, at one module's features in one pass."""

import torch
from torch import Tensor

from lightning_fk._capture.gradients import GradientMeter
from lightning_fk._capture.sharding import whole
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.rule import Term
from lightning_fk._stats.ranks import Ranks


class Measurement:
    """Make it before backward. `squares` is this rank's part of the squared `GradientNorms`."""

    def __init__(self, batch: Batch, term: Term, meter: GradientMeter, ranks: Ranks) -> None:
        self.batch, self.term = batch, term
        # They stay on the device until all are in.
        self.squares = torch.zeros(3, dtype=torch.float64, device=ranks.device)
        self._meter, self._ranks = meter, ranks
        # Both gradients must be taken at the same tensors. Those before `own_rows` get `size`
        # times the joined batch's, which DDP has yet to divide.
        is_transformed = bool(meter.transform_inputs and len(batch.own_rows))
        tensors = meter.transform_inputs if is_transformed else [batch.own_rows]
        self._excess = ranks.size if is_transformed else 1
        if term.slope is not None:
            self.squares[2] = term.slope.square().sum()
        if term.slope is not None and is_transformed:
            # At unit length, since a slope can be too small for half precision.
            unit = torch.nn.functional.normalize(term.slope, dim=(0, 1), eps=1e-300)  # type: ignore[arg-type]
            parts = torch.autograd.grad(batch.own_rows, tensors, unit, True, allow_unused=True)
            self.squares[2] *= self._sum_of_squares([part for part in parts if part is not None])
        # The hooks must not hold the rows: garbage collection cannot see a cycle through a graph.
        self._own_gradients: list[Tensor] = []
        for tensor in tensors:
            tensor.register_hook(self._own_gradients.append)

    def note_backward(self, loss_scale: Tensor | float) -> None:
        self.squares[0] = self._sum_of_squares(self._own_gradients)
        self.squares[1] = self._meter.squared_norm() / self._ranks.size**2
        scale = torch.as_tensor(loss_scale).to(self._ranks.device).double().reshape(())
        self.squares[:2] /= scale.square()

    def _sum_of_squares(self, gradients: list[Tensor]) -> Tensor | float:
        parts = (whole(part.detach()).to(self._ranks.device).double() for part in gradients)
        return sum(part.square().sum() for part in parts) / self._excess**2
