"""Fit the linear probes, and tell when a fit on the training rows cannot be used."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_fk._capture.heads import is_sharded
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.labels import Classifiers, Labelled
from lightning_fk._stats.neighbours import Neighbours
from lightning_fk._stats.supervised import LinearProbe
from lightning_fk._tracking.collector import Found
from lightning_fk._tracking.options import TrackingOptions

# A fit on the training rows spans moving weights anyway, so a smaller change does it no harm.
_SAME_WEIGHTS = 0.01
_SAMPLED_WEIGHTS = 1024
_NO_LABELS = (
    "its rows do not plainly have one integer class each. Pass `targets=`, a function from a batch "
    "to classes or to floats, or `targets=False`"
)
_NO_TARGETS = (
    "`targets` gave none that fit its rows. For features (..., d), return classes (...), or floats "
    "(...) or (..., k), with the axes in the model's own order"
)


class LinearProbes(NamedTuple):
    """Those to be scored in one validation pass, and why a module may have none."""

    fits: Mapping[Location, Classifiers]
    why_missing: str | None = "the rows to fit it on had no such labels"  # None if fitting failed
    fingerprints: Tensor | None = None  # of the samples that they were fitted on, if the probe's


def fit_classifiers(totals: Totals, options: TrackingOptions) -> Classifiers:
    """On rows whose labels are usable. Only a probe keeps rows for the neighbours."""
    assert totals.labelled is not None
    fit, neighbours = LinearProbe.fit(totals.labelled.paired()), None
    if totals.kept and fit.classes is not None and "knn_accuracy" in options.selection.names:
        neighbours = Neighbours.of(*(part.to(fit.weight.device) for part in totals.kept[:2]))
    return Classifiers(fit, neighbours)


def fit_linear_probes(usable: Found, options: TrackingOptions) -> LinearProbes:
    return LinearProbes({at: fit_classifiers(totals, options) for at, totals in usable.items()})


def usable_labels(found: Found, options: TrackingOptions) -> Found:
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


class TrainedWeights:
    """A sample of the weights as training left them, to tell if averaged ones are swapped in."""

    def __init__(self, model: nn.Module) -> None:
        # A module and a name outlast a swap of the parameter itself.
        self._places = [
            (module, name)
            for module in (() if is_sharded(model) else model.modules())
            for name, weight in module.named_parameters(recurse=False)
            if weight.requires_grad
            and (is_lazy(weight) or (weight.ndim > 1 and not weight.is_sparse))
        ]
        self._noted: Tensor | None = None

    def note(self) -> None:
        self._noted = self._sample()

    def forget(self) -> None:
        self._noted = None

    def were_swapped(self) -> bool:
        noted, now = self._noted, self._sample()
        if noted is None or now is None or noted.shape != now.shape:
            return False
        change = now.to(noted.device).float() - noted.float()
        return bool(change.norm() > _SAME_WEIGHTS * noted.float().norm())

    def _sample(self) -> Tensor | None:
        """The start of the last matrix that trains."""
        if not self._places:
            return None
        module, name = self._places[-1]
        weight = module._parameters.get(name)
        if weight is None or is_lazy(weight):
            return None
        return weight.detach().flatten()[:_SAMPLED_WEIGHTS].clone()
