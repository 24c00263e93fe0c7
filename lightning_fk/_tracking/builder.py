"""Compute a Report from the totals of one source. Nothing here writes, or makes a collective."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from lightning_fk._capture.host import Host
from lightning_fk._messages import Warner
from lightning_fk._stats import summaries, supervised
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.labels import Labelled
from lightning_fk._stats.summaries import OF_HEAD, OF_LABELS, OF_LINEAR_PROBE
from lightning_fk._stats.supervised import Paired
from lightning_fk._tracking.alerts import Alerts
from lightning_fk._tracking.collector import Found
from lightning_fk._tracking.linear_probe import LinearProbes, why_unusable
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Scalars, tag

_UNSEEN_SHARE, _ROWS_TO_WARN_OF_UNSEEN = 0.1, 32
_FEW_EFFECTIVE_ROWS = 0.1


class ReportBuilder:
    """A part that fails is left out, and noted in `failures`. The rest of the report stands."""

    def __init__(
        self, host: Host, options: TrackingOptions, alerts: Alerts | None, warn: Warner
    ) -> None:
        self._options, self._alerts = options, alerts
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
        report = Report(options.name, source, step, {at: dict(extras[at]) for at in extras}, {}, [])
        for at, kernel in kernels.items():
            prefix, scalars = tag(report.prefix, at.layer), report.scalars.setdefault(at.layer, {})
            if (share := found[at].effective_rows) is not None:
                scalars["effective_rows"] = share
                self._warn_of_dominant_rows(share, prefix)
            with self._instead_of_failing(f"Computing {prefix}"):
                scalars |= self._of_kernel(kernel, prefix)
                report.kernels[at.layer] = kernel
            values = {}
            if options.targets is not False:
                with self._instead_of_failing(f"Comparing {prefix} with its labels"):
                    values = self._of_labels(found[at].labelled, at, linear_probes, prefix)
            scalars |= {name: values[name] for name in options.selection.names if name in values}
            if self._alerts is not None and at.layer in report.kernels:
                with self._warn.instead_of_failing("Looking for a collapse"):
                    moments, alignment = decomposition_of(kernel).moments, values.get("alignment")
                    if alert := self._alerts.check(prefix, at, moments, alignment or 0.0):
                        report.alerts.append(alert)
        if "" in report.kernels and not any(at.reads_input for at in kernels):
            self._warn_of_dropped(OF_HEAD, report.prefix, "the model has no head")
        return report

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
        self, labelled: Labelled | None, at: Location, to_score: LinearProbes | None, prefix: str
    ) -> Scalars:
        """With the alignment even if it was not picked, since the alerts need it."""
        if reason := why_unusable(labelled, self._options):
            left_out = f"Alignment, NC1 and the linear probe are left out of {prefix}"
            is_backbone = self._options.layers is None and at.layer
            say = self._warn.inform if is_backbone else self._say_of_labels
            say(f"{left_out}: {reason}.", topic="labels")
            return {}
        assert labelled is not None
        paired, selection = labelled.paired(), self._options.selection
        values = {"alignment": supervised.alignment(paired)}
        if labelled.classes is None:
            reason = "the targets are floats, and not classes"
            self._warn_of_dropped(["nc1", "linear_probe_accuracy"], prefix, reason)
        else:
            self._warn_of_dropped(
                ["linear_probe_r2"], prefix, "the targets are classes, not floats"
            )
        if labelled.classes is not None and "nc1" in selection.names:
            values["nc1"] = supervised.nc1(paired)
        if to_score is not None and to_score.why_missing and selection.has_any(OF_LINEAR_PROBE):
            fit = to_score.fits.get(at)
            if (
                fit is None
                or fit.width != labelled.width
                or (fit.classes is None) != (labelled.classes is None)
            ):
                left_out = f"The linear probe is left out of {prefix}: {to_score.why_missing}"
                self._say_of_labels(f"{left_out}. Pass a labelled `probe=`.", topic="linear probe")
            elif fit.classes is None or labelled.classes is None:
                values["linear_probe_r2"] = fit.r_squared(paired)
            else:
                self._warn_of_unseen_classes(paired, fit.classes, prefix)
                correct = labelled.classes.correct.double()
                values["linear_probe_accuracy"] = correct / paired.num_samples
        return {name: float(value) for name, value in values.items()}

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
