"""The sums that rows with targets need beyond their moments. They stream and pool exactly."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_fk._stats.moments import PIECE_SIZE, Moments, is_known_finite
from lightning_fk._stats.neighbours import Neighbours
from lightning_fk._stats.ranks import Ranks
from lightning_fk._stats.supervised import LinearProbe, Paired

DEFAULT_MAX_CLASSES = 1000


class Classifiers(NamedTuple):
    """Those that are scored on the rows as they pass."""

    linear: LinearProbe | None = None
    neighbours: Neighbours | None = None


class ClassSums(NamedTuple):
    """For each label, sums over its rows of the offsets from `origin`."""

    counts: Tensor  # (c, 3) all rows, and those that each of the `Classifiers` got right
    sums: Tensor  # (c, d)
    squares: Tensor  # (c,) of the offsets' lengths
    origin: Tensor  # (d,) near the mean, or a large mean would take the digits of the sums
    over_limit: Tensor  # () rows whose label is too high to be held

    @classmethod
    def empty(cls, width: int, device: torch.device) -> ClassSums:
        counts = torch.zeros(1, 3, dtype=torch.int64, device=device)
        sums = torch.zeros(1, width, dtype=torch.float64, device=device)
        return cls(counts, sums, sums[:, 0], sums[0], counts[0, 0])

    @property
    def sizes(self) -> Tensor:
        """(c,) the rows of each label."""
        return self.counts[:, 0]

    def spreads(self) -> Tensor:
        """(c,) each class's total variance over the pooled within-class one, or NaN."""
        between = self.sums.square().sum(dim=1) / self.sizes.clamp(min=1)
        scatters = (self.squares - between).clamp(min=0)
        return scatters / self.sizes / (scatters.sum() / self.sizes.sum())

    def plus(
        self, features: Tensor, labels: Tensor, max_classes: int, classifiers: Classifiers
    ) -> ClassSums:
        """With `features` (n, d) and `labels` (n,), less negative labels and rows not finite."""
        rows, counted = features.double(), labels >= 0
        if not (all_count := is_known_finite(rows.sum()) and bool(counted.all())):
            counted &= rows.isfinite().all(dim=1)
            rows = torch.where(counted[:, None], rows, 0.0)
        # Asking a GPU for the highest label would make its host wait.
        size = min(int(labels.max()) + 1, max_classes) if labels.is_cpu else max_classes
        counts, sums, squares, origin, over_limit = self.widened(size)
        if not (counts.is_cpu and counts.any()):
            first = rows.index_select(0, counted.byte().argmax()[None])[0]
            origin = torch.where(counts.any(), origin, first)
        offsets = rows - origin if all_count else (rows - origin) * counted[:, None]
        hits = [counted & (c.classify(rows) == labels if c else False) for c in classifiers]
        places = labels.clamp(0, len(counts) - 1)
        return ClassSums(
            counts.index_add(0, places, torch.stack([counted, *hits], dim=1).long()),
            sums.index_add(0, places, offsets),
            squares.index_add(0, places, torch.linalg.vector_norm(offsets, dim=1).square()),
            origin,
            over_limit + (counted & (labels >= max_classes)).sum(),
        )

    def widened(self, size: int) -> ClassSums:
        """With room for at least `size` labels."""
        if (more := size - len(self.counts)) <= 0:
            return self
        counts, sums = (pad(part, (0, 0, 0, more)) for part in (self.counts, self.sums))
        return self._replace(counts=counts, sums=sums, squares=pad(self.squares, (0, more)))

    def pooled(self, size: int, mean: Tensor, ranks: Ranks) -> ClassSums:
        """Over all ranks, whose rows have this `mean` and labels below `size`."""
        counts, sums, squares, origin, over_limit = (x.to(mean.device) for x in self.widened(size))
        sizes, shift = counts[:size, 0].double(), origin - mean
        squares = squares[:size] + 2 * sums[:size] @ shift + sizes * (shift @ shift)
        floats = ranks.sum(torch.cat([sums[:size].addr(sizes, shift), squares[:, None]], dim=1))
        integers = ranks.sum(torch.cat([counts[:size].flatten(), over_limit[None]]))
        return ClassSums(
            integers[:-1].view(size, 3), floats[:, :-1], floats[:, -1], mean, integers[-1]
        )


class Labelled(NamedTuple):
    """All that is known of one module's rows with targets, over all ranks."""

    rows: Moments  # φ for classes, and (φ, y) for regression
    width: int
    classes: ClassSums | None

    def paired(self) -> Paired:
        if self.classes is None:
            return Paired.of_joint(self.rows, self.width)
        return Paired.of_classes(self.rows, self.classes.sizes, self.classes.sums)


class LabelAccumulator:
    """Follows the `Moments` of all rows, and shares them for as long as every row has had a class.

    It counts the rows that the `classifiers` get right.
    """

    def __init__(self, max_classes: int, classifiers: Classifiers | None) -> None:
        self._max_classes = max_classes
        self._classifiers = classifiers or Classifiers()
        self._own_rows: Moments | None = None
        self._joint = Moments.empty()
        self._classes: ClassSums | None = None

    def add(
        self, rows: Tensor, keep: Tensor | None, targets: Tensor | None, so_far: Moments
    ) -> None:
        """Add `rows` (n, d) where `keep` (n,) holds. They are not yet in `so_far`.

        `targets` are int64 labels (n,), of which negative ones are ignored, or floats (n, k).
        """
        if not len(rows):
            return
        keep = None if keep is None else keep.to(rows.device)
        if targets is not None and not targets.is_floating_point():
            self._add_classes(rows, keep, targets.to(rows.device), so_far)
            return
        self._own_rows = self._own_rows or so_far
        if targets is not None:
            self._add_joint(rows, keep, targets.to(rows.device))

    def totals(self, own: Moments, pooled: Moments, ranks: Ranks) -> Labelled | None:
        """Given this rank's and everyone's moments of all rows. All `ranks` must call."""
        classes, joint, rows = self._classes, self._joint, self._own_rows or own
        size = (
            0 if classes is None or not classes.counts.any() else classes.sizes.nonzero().max() + 1
        )
        state = ranks.gather(int(size), joint.width, int(self._own_rows is not None))
        size, is_regression, has_own_rows = map(max, state)
        if size:
            classes = classes or ClassSums.empty(pooled.width, pooled.mean.device)
            classes = classes if ranks.is_alone else classes.pooled(size, pooled.mean, ranks)
            if not has_own_rows:
                return Labelled(pooled, pooled.width, classes)
        elif is_regression:
            rows, classes = joint, None
        else:
            return None
        rows = rows.pooled(ranks)
        return Labelled(rows, pooled.width, classes) if rows.num_samples else None

    def _add_classes(
        self, rows: Tensor, keep: Tensor | None, labels: Tensor, so_far: Moments
    ) -> None:
        # Asking a GPU whether any label is ignored would make its host wait.
        shares_rows = self._own_rows is None and labels.is_cpu and labels.min() >= 0
        if keep is not None:
            labels = torch.where(keep, labels, -1)
        if not shares_rows:
            self._own_rows = (self._own_rows or so_far).plus(rows, labels >= 0)
        classes = self._classes or ClassSums.empty(rows.shape[1], rows.device)
        step = max(1, PIECE_SIZE // max(rows.shape[1], self._max_classes))
        for piece, its_labels in zip(rows.split(step), labels.split(step), strict=True):
            classes = classes.plus(piece, its_labels, self._max_classes, self._classifiers)
        self._classes = classes

    def _add_joint(self, rows: Tensor, keep: Tensor | None, values: Tensor) -> None:
        if (expected := self._joint.width - rows.shape[1]) > 0 and expected != values.shape[1]:
            raise ValueError(
                f"`targets` gave {values.shape[1]} values for each row, but {expected} before. "
                "Return the same number for every batch, or None for a batch of another task."
            )
        joint = torch.cat([rows.double(), values.double()], dim=1)
        self._joint = self._joint.plus(joint, keep)
