"""The second phase of a report: from each module's pooled sums to its values.

Nothing here warns, writes or raises. A part that fails is left out on all ranks alike, and the rest
of the module's values stand.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_fk._output.curves import Scalars
from lightning_fk._ranks import Ranks
from lightning_fk._stats import summaries
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.labels import Classifiers
from lightning_fk._stats.summaries import CURVES, Need
from lightning_fk._tracking.failures import Failure, Job, attempt, failures_of_all, shared_out
from lightning_fk._tracking.labels import LabelValues, label_values, why_unusable
from lightning_fk._tracking.options import TrackingOptions

# The parts of a module's analysis. A function in `metrics` is a further part.
_SPECTRUM, _NORMS, _KERNEL, _LABELS = "spectrum", "norms", "kernel", "labels"
_OF_ROWS = "effective_rows", "dormant_units", "lidar"


class PooledModule(NamedTuple):
    """All that is known of one module's rows. It is the same on every rank."""

    prefix: str  # of its logged names, such as "fk_val/body"
    totals: Totals
    decomposition: Decomposition
    classifiers: Classifiers | None  # that were fitted on other rows and scored on these


class Analysis(NamedTuple):
    """What was found for one module."""

    scalars: Scalars  # that are logged
    kernel: FeatureKernel | None  # None if its spectrum or its norms failed
    labels: LabelValues | None  # None if there are no usable labels, or their values failed
    failures: list[Failure]


def analyse(
    modules: Mapping[Location, PooledModule], options: TrackingOptions, ranks: Ranks
) -> dict[Location, Analysis]:
    """The costly parts run on one rank each, and the rest on every rank. All ranks must call."""
    jobs = {
        (location, part): job
        for location, module in modules.items()
        for part, job in _costly_parts(module, options).items()
    }
    costly = shared_out(jobs, ranks)
    cheap = {
        (location, part): outcome
        for location, module in modules.items()
        for part, outcome in _cheap_parts(module, _parts_at(location, costly), options).items()
    }
    outcomes = costly | cheap | failures_of_all(costly | cheap, ranks)
    return {
        location: _put_together(module, _parts_at(location, outcomes), options)
        for location, module in modules.items()
    }


def _parts_at(location: Location, outcomes: Mapping[tuple[Location, str], Any]) -> dict[str, Any]:
    return {part: outcome for (at, part), outcome in outcomes.items() if at == location}


def _costly_parts(module: PooledModule, options: TrackingOptions) -> dict[str, Job]:
    prefix, totals, decomposition, classifiers = module
    cost, doing = totals.sample.width**3, f"Computing {prefix}"
    jobs = {_SPECTRUM: Job(doing, cost, partial(_spectrum, decomposition, options))}
    if decomposition.head is not None and options.selection.needs(Need.NORMS):
        jobs[_NORMS] = Job(doing, cost, partial(_norms, decomposition))
    if not why_unusable(totals.labelled, options):
        compare = partial(label_values, totals, classifiers, options)
        jobs[_LABELS] = Job(f"Comparing {prefix} with its labels", cost / 10, compare)
    return jobs


def _spectrum(decomposition: Decomposition, options: TrackingOptions) -> tuple[Tensor, Scalars]:
    names = [name for name in options.selection.names if CURVES[name].needs is Need.FEATURES]
    return decomposition.eigenvalues.cpu(), decomposition.scalars(names)


def _norms(decomposition: Decomposition) -> Scalars:
    return {name: float(value) for name, value in decomposition.norms.items()}


def _cheap_parts(
    module: PooledModule, costly: Mapping[str, Any], options: TrackingOptions
) -> dict[str, Any]:
    """The kernel's scalars, and the value of each function in `metrics`."""
    if _kernel_failed(costly):
        return {}
    work = partial(_kernel_scalars, module.decomposition, costly, options)
    parts: dict[str, Any] = {_KERNEL: attempt(f"Computing {module.prefix}", work)}
    kernel = FeatureKernel(module.decomposition)
    for name, function in options.selection.functions.items():
        doing = _part_of_function(name)
        parts[doing] = attempt(doing, partial(summaries.call, name, function, kernel))
    return parts


def _kernel_scalars(
    decomposition: Decomposition, costly: Mapping[str, Any], options: TrackingOptions
) -> Scalars:
    eigenvalues, of_spectrum = costly[_SPECTRUM]
    decomposition.adopt(eigenvalues, costly.get(_NORMS))
    norms = decomposition.scalars([n for n in options.selection.names if n not in of_spectrum])
    leading = enumerate(eigenvalues[: options.num_eigenvalues].tolist(), start=1)
    of_leading = {f"eigenvalue_{index}": value for index, value in leading}
    return {**of_spectrum, **norms, **decomposition.counts, **of_leading}


def _put_together(
    module: PooledModule, parts: Mapping[str, Any], options: TrackingOptions
) -> Analysis:
    failures = [outcome for outcome in parts.values() if isinstance(outcome, Failure)]
    results = {part: outcome for part, outcome in parts.items() if not isinstance(outcome, Failure)}
    of_rows = {name: getattr(module.totals, name) for name in _OF_ROWS}
    scalars = {name: value for name, value in of_rows.items() if value is not None}
    kernel = None if _kernel_failed(parts) else FeatureKernel(module.decomposition)
    if kernel is not None:
        scalars |= results[_KERNEL]
        for name in options.selection.functions:
            if (part := _part_of_function(name)) in results:
                scalars[name] = results[part]
    if (labels := results.get(_LABELS)) is not None:
        names = (name for name in options.selection.names if name in labels.scalars)
        scalars |= {name: labels.scalars[name] for name in names}
    return Analysis(scalars, kernel, labels, failures)


def _kernel_failed(parts: Mapping[str, Any]) -> bool:
    return any(isinstance(parts.get(part), Failure) for part in (_SPECTRUM, _NORMS, _KERNEL))


def _part_of_function(name: str) -> str:
    return f"The function {name!r} in `metrics`"
