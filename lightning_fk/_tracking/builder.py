"""Compute a Report from the totals of one source. Nothing here writes, or makes a collective."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_fk._capture.host import Host
from lightning_fk._messages import Warner
from lightning_fk._stats import summaries, supervised
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.labels import Classifiers
from lightning_fk._stats.summaries import (
    OF_CLASSES,
    OF_CLASSIFIERS,
    OF_HEAD,
    OF_HOLDOUT,
    OF_LABELS,
)
from lightning_fk._stats.supervised import Paired
from lightning_fk._tracking.alerts import Alerts
from lightning_fk._tracking.collector import Found
from lightning_fk._tracking.linear_probe import LinearProbes, fit_classifiers, why_unusable
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Scalars, tag
from lightning_fk._tracking.scores import (
    ByClass,
    scores_on_other_rows,
    scores_with_each_row_left_out,
)

_UNSEEN_SHARE, _ROWS_TO_WARN_OF_UNSEEN = 0.1, 32
_FEW_EFFECTIVE_ROWS = 0.1


class ReportBuilder:
    """A part that fails is left out, and noted in `failures`. The rest of the report stands."""

    def __init__(
        self, host: Host, options: TrackingOptions, alerts: Alerts | None, warn: Warner
    ) -> None:
        self._options, self._alerts = options, alerts
        # The label, size and recall of each, by source and layer.
        self.worst_classes: dict[tuple[str, str], tuple[int, int, float]] = {}
        self.failures: dict[str, str] = {}  # of the last report: the cause for each task
        self._warn = warn.only_if(host.ranks.rank == 0)
        self._warn_of_few_rows = self._warn.only_if(not host.is_trial)
        # Labels that cannot be used are a fault only if the user asked for their values.
        was_asked = options.targets or options.selection.spelled_out & {*OF_LABELS}
        self._say_of_labels = self._warn if was_asked else self._warn.inform

    def build(
        self,
        source: str,
        step: int,
        kernels: Mapping[Location, FeatureKernel],
        found: Found,
        linear_probes: LinearProbes | None,
        extras: Mapping[str, Scalars],
    ) -> Report:
        """`linear_probes` were scored on these rows, and `extras` are further scalars by layer."""
        options, self.failures = self._options, {}
        scalars_by_layer = {layer: dict(extras[layer]) for layer in extras}
        report = Report(options.name, source, step, scalars_by_layer, {}, [], {})
        for at, kernel in kernels.items():
            prefix, scalars = tag(report.prefix, at.layer), report.scalars.setdefault(at.layer, {})
            scalars |= self._of_rows(found[at], source, prefix)
            with self._instead_of_failing(f"Computing {prefix}"):
                scalars |= self._of_kernel(kernel, prefix)
                report.kernels[at.layer] = kernel
            values: Scalars = {}
            by_class = None
            if options.targets is not False:
                with self._instead_of_failing(f"Comparing {prefix} with its labels"):
                    values, by_class = self._of_labels(found[at], at, linear_probes, source, prefix)
            scalars |= {name: values[name] for name in options.selection.names if name in values}
            if by_class is not None and "class_table" in options.selection.names:
                report.texts[tag(source, at.layer, "class_table")] = by_class.table()
            if by_class is not None and (worst := by_class.worst()):
                self.worst_classes[source, at.layer] = worst
            if self._alerts is not None and at.layer in report.kernels:
                with self._warn.instead_of_failing("Looking for a collapse"):
                    is_last = at == list(kernels)[-1]
                    by_class = by_class if is_last else None
                    inside = decomposition_of(kernel)
                    report.alerts.extend(
                        self._alerts.check(prefix, at, inside, values, by_class, scalars)
                    )
        if "" in report.kernels and not any(at.reads_input for at in kernels):
            self._warn_of_dropped(OF_HEAD + OF_HOLDOUT, report.prefix, "the model has no head")
        return report

    def _of_rows(self, totals: Totals, source: str, prefix: str) -> Scalars:
        found = {"effective_rows": totals.effective_rows, "lidar": totals.lidar}
        if totals.effective_rows is not None:
            self._warn_of_dominant_rows(totals.effective_rows, prefix)
        if totals.lidar is None and source == "train":
            reason = "a step must call the module once for each view, with a row for each sample"
            self._warn_of_dropped(["lidar"], prefix, reason)
        return {name: value for name, value in found.items() if value is not None}

    @contextmanager
    def _instead_of_failing(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures[doing] = repr(error)

    def _warn_of_dropped(self, names: Sequence[str], prefix: str, reason: str) -> None:
        if asked := sorted(self._options.selection.spelled_out & {*names}):
            message = f"`metrics` names {asked}, which {prefix} lacks: {reason}."
            self._warn(message, topic=f"{asked} dropped")

    def _of_kernel(self, kernel: FeatureKernel, prefix: str) -> Scalars:
        inside, selection = decomposition_of(kernel), self._options.selection
        scalars = inside.scalars(selection.names) | inside.counts
        leading = inside.eigenvalues[: self._options.num_eigenvalues].tolist()
        scalars |= {f"eigenvalue_{i}": value for i, value in enumerate(leading, start=1)}
        for name, function in selection.functions.items():
            with self._instead_of_failing(f"The function {name!r} in `metrics`"):
                scalars[name] = summaries.call(name, function, kernel)
        self._warn.nonfinite_rows(int(scalars["nonfinite_rows"]), prefix)
        rows, width = kernel.num_samples, kernel.num_features
        selection.warn_of_few_rows(rows, width, prefix, self._warn_of_few_rows)
        return scalars

    def _of_labels(
        self, totals: Totals, at: Location, to_score: LinearProbes | None, source: str, prefix: str
    ) -> tuple[Scalars, ByClass | None]:
        """With the alignment even if it was not picked, since the alerts need it."""
        labelled, selection = totals.labelled, self._options.selection
        if reason := why_unusable(labelled, self._options):
            left_out = f"Alignment, NC1 and the linear probe are left out of {prefix}"
            is_backbone = self._options.layers is None and at.layer
            # With a probe, the scores need no labels on the training rows.
            only_scores = selection.spelled_out & {*OF_LABELS} <= {*OF_CLASSIFIERS}
            has_probe = self._options.probe is not None
            is_spared = (
                source == "train" and only_scores and has_probe and not self._options.targets
            )
            say = self._warn.inform if is_backbone or is_spared else self._say_of_labels
            say(f"{left_out}: {reason}.", topic="labels")
            return {}, None
        assert labelled is not None
        paired = labelled.paired()
        values, recalls = self._scores(totals, paired, at, to_score, prefix)
        values["alignment"] = float(supervised.alignment(paired))
        if labelled.classes is None:
            names = *OF_CLASSES, "knn_accuracy", "class_table"
            self._warn_of_dropped(names, prefix, "the targets are floats, and not classes")
            return values, None
        self._warn_of_dropped(["linear_probe_r2"], prefix, "the targets are classes, not floats")
        if "nc1" in selection.names:
            values["nc1"] = float(supervised.nc1(paired))
        by_class = ByClass.of(labelled, recalls)
        if "min_class_spread" not in by_class.scalars:
            self._warn_of_dropped(["min_class_spread"], prefix, "no class has 8 rows that vary")
        return values | by_class.scalars, by_class

    def _scores(
        self,
        totals: Totals,
        paired: Paired,
        at: Location,
        to_score: LinearProbes | None,
        prefix: str,
    ) -> tuple[Scalars, Tensor | None]:
        labelled, options = totals.labelled, self._options
        assert labelled is not None
        if totals.kept is not None:
            return scores_with_each_row_left_out(totals, paired, fit_classifiers(totals, options))
        is_wanted = options.selection.has_any(OF_CLASSIFIERS)
        if to_score is None or not to_score.why_missing or not is_wanted:
            return {}, None
        fit, neighbours = classifiers = to_score.fits.get(at, Classifiers())
        kind = labelled.width, labelled.classes is None
        if fit is None or (fit.width, fit.classes is None) != kind:
            left_out = f"The linear probe is left out of {prefix}: {to_score.why_missing}"
            self._say_of_labels(f"{left_out}. Pass a labelled `probe=`.", topic="linear probe")
            return {}, None
        if fit.classes is not None:
            self._warn_of_unseen_classes(paired, fit.classes, prefix)
            if neighbours is None:
                self._warn_of_dropped(["knn_accuracy"], prefix, "the probe has no labels")
        return scores_on_other_rows(labelled, paired, classifiers)

    def _warn_of_dominant_rows(self, share: float, prefix: str) -> None:
        if share < _FEW_EFFECTIVE_ROWS:
            self._warn(
                f"About {100 * share:.2g}% of the rows in {prefix} hold its energy, so its ranks "
                "and CKA describe those alone. In a language model they are often first tokens. "
                "Pass `normalize=True` to weigh all rows alike, or leave those out with `mask=`.",
                topic="dominant rows",
            )

    def _warn_of_unseen_classes(self, paired: Paired, seen: torch.Tensor, prefix: str) -> None:
        assert paired.classes is not None
        unseen = paired.target_mean[~torch.isin(paired.classes, seen)].sum()
        if unseen > _UNSEEN_SHARE and paired.num_samples >= _ROWS_TO_WARN_OF_UNSEEN:
            self._warn(
                f"The linear probe reads low: {unseen:.0%} of the rows in {prefix} have a class "
                "that it was not fitted on. Pass a `probe=` with all classes of this task.",
                topic="unseen classes",
            )
