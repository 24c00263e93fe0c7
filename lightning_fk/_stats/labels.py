"""The sums that rows with targets need beyond their moments. They stream and pool exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._ranks import Ranks
from lightning_fk._stats.moments import Moments, Workspace
from lightning_fk._stats.supervised import LinearProbe, Neighbours, Paired, score_counts

DEFAULT_MAX_CLASSES = 1000
LEAST_ROWS_OF_A_CLASS = 8
_MOST_LINES, _MOST_SUSPECTS = 50, 20


class Classifiers(NamedTuple):
    """Those that are scored on the rows as they pass."""

    linear: LinearProbe | None = None
    neighbours: Neighbours | None = None
    fitted_on: Tensor | None = None  # the fingerprints of some of their samples, if of training


class ClassSums(NamedTuple):
    """For each label, sums over its rows of the offsets from `origin`."""

    counts: Tensor  # (c, 3) all rows, and those that each of the `Classifiers` got right
    sums: Tensor  # (c, d)
    squares: Tensor  # (c,) of the offsets' lengths
    origin: Tensor  # (d,) near the mean, or a large mean would take the digits of the sums
    over_limit: bool  # whether some label was too high to be held, which spoils the sums

    @classmethod
    def empty(cls, size: int, origin: Tensor) -> ClassSums:
        """With room for `size` labels. They can be added to in inference mode and outside it."""
        with torch.inference_mode(False):
            counts = origin.new_zeros(size, 3, dtype=torch.int64)
            sums, squares = origin.new_zeros(size, len(origin)), origin.new_zeros(size)
        return cls(counts, sums, squares, origin, over_limit=False)

    @property
    def sizes(self) -> Tensor:
        """(c,) the rows of each label."""
        return self.counts[:, 0]

    def spreads(self) -> Tensor:
        """(c,) each class's total variance over the pooled within-class one, or NaN."""
        between = self.sums.square().sum(dim=1) / self.sizes.clamp(min=1)
        scatters = (self.squares - between).clamp(min=0)
        return scatters / self.sizes / (scatters.sum() / self.sizes.sum())

    def add(self, rows: Tensor, labels: Tensor, classifiers: Classifiers) -> None:
        """Add float64 `rows` (n, d) with their `labels` (n,), in place since c·d can be large."""
        offsets, every = rows - self.origin, torch.ones_like(labels, dtype=torch.bool)
        hits = [~every if c is None else c.classify(rows) == labels for c in classifiers[:2]]
        self.counts.index_add_(0, labels, torch.stack([every, *hits], dim=1).long())
        self.sums.index_add_(0, labels, offsets)
        self.squares.index_add_(0, labels, torch.linalg.vector_norm(offsets, dim=1).square())

    def resized(self, size: int) -> ClassSums:
        """A copy with room for `size` labels."""
        copy, kept = ClassSums.empty(size, self.origin), min(size, len(self.counts))
        for new, old in zip(copy[:3], self[:3], strict=True):
            new[:kept] = old[:kept]
        return copy

    def about(self, mean: Tensor) -> ClassSums:
        """With `mean` as the origin, so that the sums of several ranks can be added."""
        counts, sums, squares, origin = (part.to(mean.device) for part in self[:4])
        sizes, shift = counts[:, 0].double(), origin - mean
        squares = squares + 2 * sums @ shift + sizes * (shift @ shift)
        return ClassSums(counts, sums.addr(sizes, shift), squares, mean, False)


class Labelled(NamedTuple):
    """All that is known of one module's rows with targets, over all ranks."""

    rows: Moments  # φ for classes, and (φ, y) for regression
    width: int
    classes: ClassSums | None
    is_multilabel: bool = False  # whether the targets are floats that are all 0 or 1
    score_counts: Tensor | None = None  # of a linear probe for such targets

    def paired(self) -> Paired:
        if self.classes is None:
            return Paired.of_joint(self.rows, self.width, self.is_multilabel)
        return Paired.of_classes(self.rows, self.classes.sizes, self.classes.sums)


class LabelAccumulator:
    """The moments of the rows that have a target, and their sums by class.

    It counts the rows that the `classifiers` get right.
    """

    def __init__(self, max_classes: int, classifiers: Classifiers | None) -> None:
        self._max_classes = max_classes
        self._classifiers = classifiers or Classifiers()
        self._with_classes = self._joint = Moments.empty()
        self._classes: ClassSums | None = None
        self._width = self._labels_needed = 0
        self._other_floats: Tensor | int = 0  # how many targets were neither 0 nor 1
        self._score_counts: Tensor | int = 0

    def add(self, work: Workspace, targets: Tensor, highest_label: int) -> None:
        """Add finite rows with labels (n,) from 0 to `highest_label`, or finite floats (n, k)."""
        rows, self._width = work.rows, work.rows.shape[1]
        if targets.is_floating_point():
            self._add_joint(rows, targets)
            return
        self._labels_needed = max(self._labels_needed, highest_label + 1)
        classes = self._classes or ClassSums.empty(0, rows[0].clone())
        if len(classes.counts) < min(self._labels_needed, self._max_classes):
            # Doubling keeps the copies few if the labels come in ascending order.
            room = max(self._labels_needed, 2 * len(classes.counts))
            classes = classes.resized(min(room, self._max_classes))
        fit = self._classifiers.linear
        classifiers = self._classifiers if fit and fit.classes is not None else Classifiers()
        classes.add(rows, targets.clamp(max=self._max_classes - 1), classifiers)
        self._classes, self._with_classes = classes, self._with_classes.plus_finite(work)

    def features(self) -> Moments:
        """The moments of the features of all rows that were added."""
        joint = self._joint
        return self._with_classes.merge(joint.of_first(self._width) if joint.width else joint)

    def counts(self) -> tuple[int, ...]:
        """What `totals` needs to know of each rank."""
        rows = int(self._with_classes.num_samples)
        return self._labels_needed, rows, self._joint.width, int(self._other_floats)

    def totals(
        self, pooled: Moments, of_ranks: Sequence[tuple[int, ...]], ranks: Ranks
    ) -> Labelled | None:
        """Given the moments of all rows, and each rank's `counts`. All `ranks` must call.

        The sums by class are this rank's part, which the caller adds to those of the others.
        """
        needed, with_classes, joint_widths, others = zip(*of_ranks, strict=True)
        if not (size := min(max(needed), self._max_classes)):
            if not any(joint_widths):
                return None
            joint, counts = self._joint.pooled(ranks), None
            outputs = joint.width - pooled.width
            if not any(others) and (scale := self._score_scale(outputs)) is not None:
                empty = scale.new_zeros(0, outputs)
                counts = ranks.sum(score_counts(empty, empty, scale) + self._score_counts)
            return Labelled(joint, pooled.width, None, not any(others), counts)
        classes = (self._classes or ClassSums.empty(0, pooled.mean)).resized(size)
        classes = classes if ranks.is_alone else classes.about(pooled.mean)
        all_have_one = sum(with_classes) == pooled.num_samples
        rows = pooled if all_have_one else self._with_classes.pooled(ranks)
        return Labelled(rows, pooled.width, classes._replace(over_limit=max(needed) > size))

    def _add_joint(self, rows: Tensor, values: Tensor) -> None:
        if (expected := self._joint.width - rows.shape[1]) > 0 and expected != values.shape[1]:
            raise ValueError(
                f"`targets` gave {values.shape[1]} values for each row, but {expected} before. "
                "Return the same number for every batch, or None for a batch of another task."
            )
        joint = torch.cat([rows, values.double()], dim=1)
        self._joint = self._joint.plus_finite(Workspace([joint]))
        self._other_floats = self._other_floats + ((values != 0) & (values != 1)).sum()
        fit, scale = self._classifiers.linear, self._score_scale(values.shape[1])
        if fit is not None and scale is not None:
            self._score_counts = self._score_counts + score_counts(fit.scores(rows), values, scale)

    def _score_scale(self, outputs: int) -> Tensor | None:
        """The linear probe's, if it was fitted on multi-label targets with this many labels."""
        fit = self._classifiers.linear
        return fit.score_scale if fit and len(fit.weight) == outputs else None


class ByClass(NamedTuple):
    """For each class that occurs, on the CPU. A recall is NaN where no row was classified."""

    labels: Tensor
    sizes: Tensor
    spreads: Tensor
    recalls: Tensor

    @classmethod
    def of(cls, labelled: Labelled, recalls: Tensor | None) -> ByClass:
        assert labelled.classes is not None
        sizes, spreads = labelled.classes.sizes.cpu(), labelled.classes.spreads().cpu()
        recalls = torch.full_like(spreads, torch.nan) if recalls is None else recalls.cpu()
        labels = sizes.nonzero()[:, 0]
        return cls(labels, sizes[labels], spreads[labels], recalls[labels])

    @property
    def scalars(self) -> dict[str, float]:
        recalls = self.recalls[self.recalls.isfinite()]
        spreads = self.spreads[(self.sizes >= LEAST_ROWS_OF_A_CLASS) & self.spreads.isfinite()]
        found = {"min_class_spread": spreads.min()} if len(spreads) else {}
        if len(recalls):
            found["linear_probe_balanced_accuracy"] = recalls.mean()
            found["linear_probe_worst_recall"] = recalls.min()
        return {name: float(value) for name, value in found.items()}

    def worst(self) -> tuple[int, int, float] | None:
        """The label, size and recall of the class that is recognised least."""
        if not self.recalls.isfinite().any():
            return None
        index = self.recalls.nan_to_num(2).argmin()
        return int(self.labels[index]), int(self.sizes[index]), float(self.recalls[index])

    def table(self) -> str:
        """As plain text, with the lowest recall first."""
        order = self.recalls.nan_to_num(2).argsort(stable=True)[:_MOST_LINES]
        lines = [f"{'class':>7}{'rows':>9}{'spread':>9}{'recall':>9}"]
        for label, size, spread, recall in zip(*(x[order].tolist() for x in self), strict=True):
            lines.append(f"{label:>7}{size:>9}{spread:>9.3g}{recall:>9.3f}".replace("nan", "  -"))
        if more := len(self.labels) - len(order):
            lines.append(f"and {more} more")
        return "\n".join(lines)


def table_of_suspects(indices: Tensor, given: Tensor, suggested: Tensor, scores: Tensor) -> str:
    """The samples with the highest `scores` whose targets are disputed, as text, or else "".

    `given` and `suggested` are labels (n,) or floats (n, k). A negative index is no sample's.
    """
    order = scores.argsort(descending=True, stable=True)
    is_disputed = (given != suggested).reshape(len(given), given[:1].numel()).any(dim=1)
    order = order[(is_disputed & scores.isfinite() & (indices >= 0))[order]][:_MOST_SUSPECTS]
    lines = [f"{'index':>9} {'given':>16} {'suggested':>16} {'score':>9}"] if len(order) else []
    for at in order.tolist():
        targets = " ".join(f"{target_as_text(x[at]):>16}" for x in (given, suggested))
        lines.append(f"{int(indices[at]):>9} {targets} {float(scores[at]):>9.3g}")
    return "\n".join(lines)


def target_as_text(target: Tensor) -> str:
    """A label, or the first few floats of one row's targets."""
    if not target.is_floating_point():
        return str(int(target))
    values = [f"{value:.3g}" for value in target.flatten().tolist()]
    return ", ".join(values[:3]) + (", …" if values[3:] else "")
