"""What labels say of the features: linear probes, their scores, and values class by class."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_fk._features.sharding import is_sharded
from lightning_fk._output.curves import Scalars
from lightning_fk._probe.fingerprints import gathered
from lightning_fk._ranks import Ranks
from lightning_fk._stats import supervised
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.labels import ByClass, Classifiers, Labelled, table_of_suspects
from lightning_fk._stats.supervised import (
    LeaveOneOut,
    LinearProbe,
    Neighbours,
    Paired,
    mean_average_precision,
    score_counts,
)
from lightning_fk._tracking.failures import EarlierError, Failure, Job, shared_out
from lightning_fk._tracking.options import TrackingOptions

# A fit on the training rows spans moving weights anyway, so a smaller change does it no harm.
_SAME_WEIGHTS = 0.01
_SAMPLED_WEIGHTS, _RECENT_BATCHES, _STEPS_OF_SLACK = 1024, 32, 3
_NO_LABELS = (
    "its rows do not plainly have one integer class each. Pass `targets=`, a function from a batch "
    "to classes or to floats, or `targets=False`"
)
_NO_TARGETS = (
    "`targets` gave none that fit its rows. For features (..., d), return classes (...), or floats "
    "(...) or (..., k), with the axes in the model's own order. Multi-label targets are floats"
)


class LinearProbes(NamedTuple):
    """Those to be scored in one validation pass, and why a module may have none."""

    fits: Mapping[Location, Classifiers]
    why_missing: str | None = "the rows to fit it on had no such labels"  # None if fitting failed
    are_of_probe: bool = False  # whether they were fitted on the probe, and not on training rows

    @property
    def training_samples(self) -> Tensor | None:
        """The fingerprints of some of the training samples that they were fitted on."""
        return next((fit.fitted_on for fit in self.fits.values()), None)

    def for_rows(self, at: Location, totals: Totals) -> Classifiers | None:
        """Those of the module `at`, if they were fitted on other rows and targets of this kind."""
        classifiers, labelled = self.fits.get(at, Classifiers()), totals.labelled
        if (fit := classifiers.linear) is None or labelled is None or totals.were_fitted_on:
            return None
        is_alike = (fit.width, fit.classes is None) == (labelled.width, labelled.classes is None)
        return classifiers if is_alike else None


class LabelValues(NamedTuple):
    scalars: Scalars
    by_class: ByClass | None  # None for regression targets
    suspects: str = ""  # a table of the probe's samples whose targets are least likely right


def fit_linear_probes(
    usable: Mapping[Location, Totals], options: TrackingOptions, ranks: Ranks
) -> dict[Location, Classifiers]:
    """Fit classifiers on each module's labelled rows, each on one rank. All `ranks` must call."""

    def fit(totals: Totals) -> LinearProbe:
        assert totals.labelled is not None
        return LinearProbe.fit(totals.labelled.paired()).to(torch.device("cpu"))

    jobs = {at: Job("Fitting", x.sample.width**3, partial(fit, x)) for at, x in usable.items()}
    fits = shared_out(jobs, ranks)
    for outcome in fits.values():
        if isinstance(outcome, Failure):
            raise EarlierError(outcome.cause)
    own = next(iter(usable.values())).fingerprints
    samples = gathered([] if own is None else [own], ranks)
    return {
        at: Classifiers(
            fits[at].to(totals.sample.mean.device),
            _neighbours(totals, options),
            samples if len(samples) else None,
        )
        for at, totals in usable.items()
    }


def label_values(
    totals: Totals, classifiers: Classifiers | None, options: TrackingOptions
) -> LabelValues:
    """The values of labelled rows, with the scores of any `classifiers` fitted on other rows.

    The alignment is computed even if it is not logged, since the diagnosis needs it.
    """
    labelled, scalars, recalls, suspects = totals.labelled, dict[str, float](), None, ""
    assert labelled is not None
    paired = labelled.paired()
    if totals.kept is not None:
        scalars, recalls, suspects = _scores_with_each_row_left_out(totals, paired, options)
    elif classifiers is not None:
        scalars, recalls = _scores_on_other_rows(labelled, paired, classifiers)
    scalars["alignment"] = float(supervised.alignment(paired))
    if labelled.classes is None:
        return LabelValues(scalars, None, suspects)
    if "nc1" in options.selection.names:
        scalars["nc1"] = float(supervised.nc1(paired))
    by_class = ByClass.of(labelled, recalls)
    return LabelValues(scalars | by_class.scalars, by_class, suspects)


def usable_labels(
    found: Mapping[Location, Totals], options: TrackingOptions
) -> dict[Location, Totals]:
    """The modules of `found` from whose targets something can be learnt."""
    return {at: x for at, x in found.items() if not why_unusable(x.labelled, options)}


def why_unusable(labelled: Labelled | None, options: TrackingOptions) -> str | None:
    """Why nothing can be learnt from these targets, with a remedy, or None if something can."""
    if labelled is None:
        return _NO_TARGETS if options.targets else _NO_LABELS
    if labelled.classes is None:
        return None
    if labelled.classes.over_limit:
        return (
            f"some labels are not below `max_classes={options.max_classes}`. Raise it, at "
            f"{8 * labelled.width:,} bytes a class, or pass `ignore_index=`"
        )
    if labelled.classes.sizes.count_nonzero() < 2:
        return "all rows have one class"
    if options.targets is None and labelled.classes.sizes.max() < 2:
        return "no label occurs twice, so they may be indices. If not, pass `targets=`"
    return None


def _neighbours(totals: Totals, options: TrackingOptions) -> Neighbours | None:
    """The nearest neighbours among the rows that a probe has kept, if they are asked for."""
    kept = totals.kept
    if not kept or kept.targets.ndim > 1 or "knn_accuracy" not in options.selection.names:
        return None
    return Neighbours.of(*(part.to(totals.sample.mean.device) for part in kept[:2]))


def _scores_on_other_rows(
    labelled: Labelled, paired: Paired, classifiers: Classifiers
) -> tuple[Scalars, Tensor | None]:
    """The scores of `classifiers` that were tested on these rows, and each label's recall."""
    fit = classifiers.linear
    assert fit is not None
    if labelled.classes is None or fit.classes is None:
        return _scores_of_floats(fit.r_squared(paired), labelled.score_counts, fit), None
    counts = labelled.classes.counts.cpu()
    is_seen = torch.isin(torch.arange(len(counts), device="cpu"), fit.classes.cpu())
    return _accuracies(*(counts * is_seen[:, None]).T[: 3 if classifiers.neighbours else 2])


def _scores_with_each_row_left_out(
    totals: Totals, paired: Paired, options: TrackingOptions
) -> tuple[Scalars, Tensor | None, str]:
    """The scores and recalls on the kept rows, each by a fit on all others, and their suspects."""
    kept, labelled = totals.kept, totals.labelled
    assert kept is not None
    assert labelled is not None
    left_out, targets = LeaveOneOut(paired, normalize=totals.unit is not None), kept.targets
    predicted, doubts = (part.cpu() for part in left_out(kept.features, targets))
    suspects = table_of_suspects(kept.indices, targets, predicted, doubts)
    if labelled.classes is None:
        spread = (targets.double() - targets.double().mean(dim=0)).square().sum()
        counts = score_counts(predicted, targets) if paired.is_multilabel else None
        r_squared = 1 - doubts.square().sum() / spread
        return _scores_of_floats(r_squared, counts, left_out.fit), None, suspects
    sizes, guesses = labelled.classes.sizes.cpu(), [targets, predicted]
    if neighbours := _neighbours(totals, options):
        guesses.append(neighbours.left_out().cpu())
    # Without a class's only row, the fit has not seen that class.
    hits = [targets[x == targets].bincount(minlength=len(sizes)) * (sizes > 1) for x in guesses]
    return *_accuracies(*hits), suspects


def _accuracies(
    sizes: Tensor, by_linear: Tensor, by_neighbours: Tensor | None = None
) -> tuple[Scalars, Tensor | None]:
    """The accuracies and recalls, from each label's rows and those that a classifier got right."""
    if not sizes.any():
        return {}, None
    scalars = {"linear_probe_accuracy": int(by_linear.sum()) / int(sizes.sum())}
    if by_neighbours is not None:
        scalars["knn_accuracy"] = int(by_neighbours.sum()) / int(sizes.sum())
    return scalars, by_linear.double() / sizes


def _scores_of_floats(r_squared: Tensor, counts: Tensor | None, fit: LinearProbe) -> Scalars:
    """With the `score_counts` of multi-label targets, less the labels that `fit` never saw."""
    scalars = {"linear_probe_r2": float(r_squared)}
    if counts is not None and fit.score_scale is not None:
        is_seen = fit.score_scale[0].to(counts.device) > 0
        scalars["linear_probe_average_precision"] = float(mean_average_precision(counts[is_seen]))
    return scalars


class TrainedWeights:
    """Samples of the weights in training, to tell if validation runs on others, such as an average.

    A linear probe that was fitted on the training rows says nothing of other weights.
    """

    def __init__(self, model: nn.Module) -> None:
        # A module and a name outlast a swap of the parameter itself.
        self._places = [
            (module, name)
            for module in (() if is_sharded(model) else model.modules())
            for name, weight in module.named_parameters(recurse=False)
            if weight.requires_grad
            and (is_lazy(weight) or (weight.ndim > 1 and not weight.is_sparse))
        ]
        self._recent: deque[Tensor] = deque(maxlen=_RECENT_BATCHES)
        self._is_before_update = False

    def note(self, *, is_before_update: bool) -> None:
        """Sample the weights, which an optimiser step may yet move if it `is_before_update`."""
        self._is_before_update = is_before_update
        if not is_before_update:
            self.forget()
        if (sample := self._sample()) is not None:
            self._recent.append(sample)

    def forget(self) -> None:
        self._recent.clear()

    def were_swapped(self) -> bool:
        """Whether the weights are now further from the last sample than an update takes them."""
        now = self._sample()
        if now is None or len(self._recent) <= self._is_before_update:
            return False
        if any(sample.shape != now.shape for sample in self._recent):
            return False
        samples = torch.stack([sample.to(now.device).float() for sample in (*self._recent, now)])
        *updates, change = samples.diff(dim=0).norm(dim=1).tolist()
        slack = _STEPS_OF_SLACK * max(updates, default=0.0)
        return bool(change > max(_SAME_WEIGHTS * samples[-2].norm(), slack))

    def _sample(self) -> Tensor | None:
        """The start of the last matrix that trains."""
        if not self._places:
            return None
        module, name = self._places[-1]
        weight = dict(module.named_parameters(recurse=False)).get(name)
        if weight is None or is_lazy(weight):
            return None
        return weight.detach().flatten()[:_SAMPLED_WEIGHTS].clone()
