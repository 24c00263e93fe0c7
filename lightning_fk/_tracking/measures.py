"""The costly values of a report. Each is computed on one rank, and then known on all."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lightning_fk._stats import supervised
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.labels import Classifiers
from lightning_fk._stats.ranks import Ranks
from lightning_fk._stats.summaries import OF_FEATURES, OF_HEAD, OF_HOLDOUT
from lightning_fk._tracking.collector import Found
from lightning_fk._tracking.linear_probe import (
    LinearProbes,
    fit_classifiers,
    usable_labels,
)
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Scalars
from lightning_fk._tracking.scores import (
    ByClass,
    scores_on_other_rows,
    scores_with_each_row_left_out,
)
from lightning_fk._tracking.tasks import Task, shared_out

LabelValues = tuple[Scalars, ByClass | None]


class Measures(NamedTuple):
    """Those of one module. Each function raises if its work failed, on whichever rank."""

    of_kernel: Callable[[], Scalars]  # It also spares the Decomposition that work.
    of_labels: Callable[[], LabelValues] | None  # None if its labels cannot be used


def measure(
    kernels: Mapping[Location, Decomposition],
    found: Found,
    to_score: LinearProbes | None,
    options: TrackingOptions,
    ranks: Ranks,
) -> dict[Location, Measures]:
    """`to_score` were scored on the rows that were `found`. All `ranks` must call."""
    names, tasks = options.selection.names, {}
    for at, inside in kernels.items():
        cost = inside.sample.width**3
        tasks[at, "spectrum"] = Task(cost, partial(_spectrum, inside, names))
        if inside.head is not None and options.selection.has_any(OF_HEAD + OF_HOLDOUT):
            tasks[at, "norms"] = Task(cost, partial(_norms, inside))
    for at, totals in usable_labels(found, options).items():
        classifiers = to_score and to_score.for_rows(at, totals)
        run = partial(_label_values, totals, classifiers, options)
        tasks[at, "labels"] = Task(totals.sample.width**3 / 10, run)
    results = shared_out(tasks, ranks)

    def of_kernel(at: Location) -> Scalars:
        inside, (eigenvalues, scalars) = kernels[at], results[at, "spectrum"]()
        inside.adopt(eigenvalues, results[at, "norms"]() if (at, "norms") in tasks else None)
        return {**scalars, **inside.scalars([name for name in names if name not in scalars])}

    return {at: Measures(partial(of_kernel, at), results.get((at, "labels"))) for at in kernels}


def _spectrum(inside: Decomposition, names: tuple[str, ...]) -> tuple[Tensor, Scalars]:
    return inside.eigenvalues.cpu(), inside.scalars([name for name in names if name in OF_FEATURES])


def _norms(inside: Decomposition) -> Scalars:
    return {name: float(value) for name, value in inside.norms.items()}


def _label_values(
    totals: Totals, classifiers: Classifiers | None, options: TrackingOptions
) -> LabelValues:
    """With the alignment even if it was not picked, since the alerts need it."""
    labelled, values, recalls = totals.labelled, dict[str, float](), None
    assert labelled is not None
    paired = labelled.paired()
    if totals.kept is not None:
        fitted = fit_classifiers(totals, supervised.LinearProbe.fit(paired), options)
        values, recalls = scores_with_each_row_left_out(totals, paired, fitted)
    elif classifiers is not None:
        values, recalls = scores_on_other_rows(labelled, paired, classifiers)
    values["alignment"] = float(supervised.alignment(paired))
    if labelled.classes is None:
        return values, None
    if "nc1" in options.selection.names:
        values["nc1"] = float(supervised.nc1(paired))
    by_class = ByClass.of(labelled, recalls)
    return values | by_class.scalars, by_class
