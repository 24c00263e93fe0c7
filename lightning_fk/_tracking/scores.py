"""How well one module's features serve their labels, in all and class by class."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.labels import Classifiers, Labelled
from lightning_fk._stats.rows import as_rows, unit_length
from lightning_fk._stats.supervised import Paired
from lightning_fk._tracking.report import Scalars

LEAST_ROWS_OF_A_CLASS = 8
_MOST_LINES = 50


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
    def scalars(self) -> Scalars:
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
        more = len(self.labels) - len(order)
        return "\n".join(lines + [f"and {more} more"] * bool(more))


def scores_on_other_rows(
    labelled: Labelled, paired: Paired, classifiers: Classifiers
) -> tuple[Scalars, Tensor | None]:
    """Those of `classifiers` that were scored on these rows, and each label's recall."""
    assert classifiers.linear is not None
    if labelled.classes is None:
        return {"linear_probe_r2": float(classifiers.linear.r_squared(paired))}, None
    sizes, by_linear, by_neighbours = labelled.classes.counts.cpu().double().T
    scalars = {"linear_probe_accuracy": float(by_linear.sum() / sizes.sum())}
    if classifiers.neighbours is not None:
        scalars["knn_accuracy"] = float(by_neighbours.sum() / sizes.sum())
    return scalars, by_linear / sizes


def scores_with_each_row_left_out(
    totals: Totals, paired: Paired, classifiers: Classifiers
) -> tuple[Scalars, Tensor | None]:
    """The same for `classifiers` that were fitted on these very rows, some of which were kept."""
    (fit, neighbours), kept, labelled = classifiers, totals.kept, totals.labelled
    assert fit is not None
    assert kept is not None
    assert labelled is not None
    rows, targets = (part.to(fit.weight.device) for part in kept[:2])
    rows = as_rows(rows) if totals.unit is None else unit_length(rows)
    predicted = fit.left_out(paired, rows, targets)
    if labelled.classes is None:
        errors, offsets = predicted - targets, targets.double() - targets.double().mean(dim=0)
        return {"linear_probe_r2": float(1 - errors.square().sum() / offsets.square().sum())}, None
    hits, labels, size = (predicted == targets).cpu(), targets.cpu(), len(labelled.classes.sizes)
    scalars = {"linear_probe_accuracy": float(hits.double().mean())}
    if neighbours is not None:
        scalars["knn_accuracy"] = float((neighbours.left_out() == targets).double().mean())
    return scalars, labels[hits].bincount(minlength=size).double() / labels.bincount(minlength=size)
