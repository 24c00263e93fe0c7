"""Measure a term's gradient beside the task's, have the rule learn from it, and look for faults."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lightning_fk._features.sharding import whole
from lightning_fk._messages import Warner
from lightning_fk._ranks import Ranks
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.gradients import GradientMeter
from lightning_fk._shaping.rule import Reading, Rule, Streaks, Term
from lightning_fk._stats.rows import squared_norm

# Features have died when their total variance stays under this share of its peak, and of 1, for a
# few batches. Adam's jitter keeps it from reaching 0.
_DEAD_SHARE = 1e-4
_DEAD_BATCHES = 3
# In a run that never logs, a warning is at most this many batches late.
_MOST_UNREAD = 200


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
        """Measure the gradient of `term`, and let go of the rows and of the graph."""
        self.term: Term = pytree.tree_map_only(Tensor, Tensor.detach, term)
        squares = self._own_squares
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
        own, task = self._squares
        own = own + (self._variance.new_ones(()) * term.at_head).to(own) ** 2 / self._ranks.size
        fields = own, task, term.value, term.weight, usual_task, variance, self._count
        # A model can be spread over devices, and the features then lie on any of them.
        return torch.stack([field.to(self._ranks.device) for field in fields])

    def _total(self, squares: list[Tensor]) -> Tensor:
        return sum((x.to(self._ranks.device) for x in squares), self._zero) / self._excess**2


class Readings:
    """Reading makes a GPU's host wait, so there it is put off until a step logs."""

    def __init__(self, rule: Rule, warn: Warner) -> None:
        self._rule, self._warn = rule, warn
        self._tables: list[Tensor] = []  # for each unread batch, with a row for each module
        self._unread_names: list[str] = []  # the name for each row
        self._peak_variances: dict[str, float] = defaultdict(float)
        self._streaks = Streaks()

    def add(
        self, measurements: Mapping[str, Measurement], ranks: Ranks, *, will_log: bool
    ) -> dict[str, Tensor]:
        """The scalars to log of one batch, with NaN for any that it lacks. All ranks must call."""
        table = torch.stack([measurement.row() for measurement in measurements.values()])
        table[:, :2] = ranks.sum(table[:, :2]).sqrt()
        for measurement, row in zip(measurements.values(), table, strict=True):
            if (learn := measurement.term.learn) is not None:
                learn(row[1], row[:3].sum().isfinite() & (row[-1] > 0))
        self._tables.append(table)
        self._unread_names += measurements
        if will_log or table.is_cpu or len(self._tables) == _MOST_UNREAD:
            table = self.read()[-len(table) :]
        own, task, values, weights, *_, rows = table.unbind(dim=1)
        values, weights = (x.where(rows > 0, torch.nan) for x in (values, weights))
        value, weight = self._rule.value_and_weight(values, weights)
        # The modules' gradients add up on their way to the first layers, and so do their ratios.
        ratio = torch.where(task > 0, own / task, 0.0).sum()
        has_ratio = (task > 0).any() & (own + task + values).sum().isfinite()
        return {"value": value, "weight": weight, "grad_ratio": ratio.where(has_ratio, torch.nan)}

    def read(self) -> Tensor:
        """Act on all unread rows, and return them on the CPU."""
        table = torch.cat(self._tables).cpu() if self._tables else torch.empty(0)
        names, self._unread_names, self._tables = self._unread_names, [], []
        for name, row in zip(names, table.tolist(), strict=True):
            reading = Reading(*row)
            if math.isnan(reading.value):
                if not math.isnan(reading.weight):
                    self.warn_of_overflow(name)
                continue
            if reading.rows and math.isfinite(reading.own + reading.task):
                self._rule.watch(name, reading, self._warn)
            if reading.rows > 1:
                self._watch_for_death(name, reading)
        return table

    def warn_of_overflow(self, name: str) -> None:
        self._warn(
            f"{self._rule} left out a batch, since the features of {name!r} or their "
            "penalty held NaN or inf. Look for bad inputs, overflow or a diverging run."
        )

    def _watch_for_death(self, name: str, reading: Reading) -> None:
        peak = self._peak_variances[name] = max(self._peak_variances[name], reading.variance)
        is_dead = reading.variance < _DEAD_SHARE * min(peak, 1.0)
        if self._streaks.length(name, "dead", is_dead) >= _DEAD_BATCHES:
            self._warn(
                f"The features of {name!r} have died under {self._rule}: what they pass on no "
                "longer varies with the input. "
                + self._rule.remedy_for_dead_features(reading.weight),
                topic=f"{name} died",
            )


def as_floats(scalars: Mapping[str, Tensor]) -> dict[str, float]:
    """Those of `scalars` that are not NaN."""
    floats = {name: scalar.item() for name, scalar in scalars.items()}
    return {name: value for name, value in floats.items() if not math.isnan(value)}
