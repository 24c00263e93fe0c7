"""Have the rule learn from what was measured, and bring that to the host to look for faults."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_fk._messages import Warner
from lightning_fk._shaping.measurement import Measurement
from lightning_fk._shaping.rule import Reading, Rule, Streaks
from lightning_fk._stats.ranks import Ranks

# Features have died when their total variance stays under this share of its peak, and of 1, for a
# few batches. Adam's jitter keeps it from reaching 0.
_DEAD_SHARE = 1e-4
_DEAD_BATCHES = 3
# In a run that never logs, a warning is at most this many batches late.
_MOST_UNREAD = 200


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
        ratio = torch.where(task > 0, own / task, -1.0).max()
        has_ratio = (ratio >= 0) & (own + task + values).sum().isfinite()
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
