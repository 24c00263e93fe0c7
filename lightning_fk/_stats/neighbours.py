"""Classify rows by a vote of their nearest neighbours."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats.rows import unit_length

_VOTERS = 20
_ROWS_AT_ONCE = 1024


class Neighbours(NamedTuple):
    """A plain vote of the 20 nearest rows by cosine. A tie goes to the lower class."""

    directions: Tensor  # (m, d) of unit length, in float64
    places: Tensor  # (m,) of each one's label in `classes`
    classes: Tensor  # ascending

    @classmethod
    def of(cls, rows: Tensor, labels: Tensor) -> Neighbours:
        classes, places = labels.unique(return_inverse=True)
        return cls(unit_length(rows), places, classes)

    def classify(self, rows: Tensor) -> Tensor:
        """The (n,) labels of float64 `rows` (n, d)."""
        parts = rows.split(_ROWS_AT_ONCE)
        return torch.cat([self._vote(part @ self.directions.T, spared=0) for part in parts])

    def left_out(self) -> Tensor:
        """The (m,) labels of its own rows, each by the vote of the others."""
        found = []
        for index, part in enumerate(self.directions.split(_ROWS_AT_ONCE)):
            cosines = part @ self.directions.T
            cosines.diagonal(index * _ROWS_AT_ONCE).fill_(-torch.inf)
            found.append(self._vote(cosines, spared=1))
        return torch.cat(found)

    def _vote(self, nearness: Tensor, spared: int) -> Tensor:
        voters = self.places[nearness.topk(min(_VOTERS, len(self.places) - spared)).indices]
        votes = voters.new_zeros(len(voters), len(self.classes))
        return self.classes[votes.scatter_add_(1, voters, torch.ones_like(voters)).argmax(dim=1)]
