"""From the pooled rows of a source to its written report: the second and the third phase."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lightning_fk._diagnosis.diagnosis import Diagnosis, Wishes
from lightning_fk._diagnosis.measured import Measured
from lightning_fk._features.capture import Capture
from lightning_fk._features.host import Host
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._output.curves import LINEAR_SCORES, Report, Scalars, tag
from lightning_fk._output.outputs import Outputs
from lightning_fk._output.verdict import verdict
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.head import Head
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.summaries import CURVES
from lightning_fk._tracking.analysis import Analysis, PooledModule, analyse
from lightning_fk._tracking.labels import LinearProbes
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.remarks import Remarks
from lightning_fk._tracking.sources import Found


class Pooled(NamedTuple):
    """The rows of one source over all ranks, and what goes with them into its report."""

    found: Found
    head: Head | None = None
    linear_probes: LinearProbes | None = None  # that were scored on these rows
    holdout: Moments | None = None  # validation rows at the head, under the same weights
    extras: Mapping[str, Scalars] = {}  # further scalars, by layer
    has_gap: bool = False
    loss: float | None = None  # of the whole pass on this rank, if the loop has one
    is_sliver: bool = False  # whether these are the few rows after the last whole interval
    were_swapped: bool = False  # whether the weights were others than training's, as an average is
    is_opening: bool = False  # whether no step has changed the weights yet


GAP = Pooled({}, has_gap=True)  # what is left of a source that could not be pooled


class Reporter:
    """Analyses, remarks on and writes the reports of one run. All ranks must call `publish`."""

    def __init__(
        self,
        host: Host,
        capture: Capture[Tap],
        options: TrackingOptions,
        memory: Memory,
        outputs: Outputs,
        warn: Warner,
    ) -> None:
        self.remarks = Remarks(host, capture, options, warn)
        wishes = options.alerts, options.selection.names, bool(options.targets), options.normalize
        self.diagnosis = Diagnosis(capture, Wishes(options.name, *wishes), outputs, warn)
        self._host, self._capture, self._options = host, capture, options
        self._memory, self._outputs, self._warn = memory, outputs, warn
        # The label, size and recall of the class that is recognised least, by source and layer.
        self._worst_classes: dict[tuple[str, str], tuple[int, int, float]] = {}

    def publish(self, source: str, step: int, pooled: Pooled) -> Report:
        """Analyse `pooled` and write its report."""
        report = Report(self._options.name, self._logged_name(source), step, {}, {}, {})
        is_opening = pooled.is_opening
        if (pooled.found or not pooled.has_gap) and not is_opening:
            self.remarks.on_missing_modules(source, pooled.found)
        if not (pooled.found or pooled.has_gap):
            return report
        modules = {at: self._module_of(pooled, at, report.prefix) for at in pooled.found}
        analyses = analyse(modules, self._options, self._host.ranks) if modules else {}
        report.scalars.update({layer: dict(scalars) for layer, scalars in pooled.extras.items()})
        for at, analysis in analyses.items():
            self._add_to(report, at, analysis)
        if suspects := _suspects_of(analyses):
            report.texts[tag(report.source, "suspect_labels")] = suspects
        if analyses and not is_opening:
            report = self._diagnosed(report, source, pooled, modules, analyses)
        for at, analysis in analyses.items():
            self.remarks.on_module(source, at, modules[at], analysis, pooled.linear_probes)
            if analysis.kernel is not None:
                self._remark_on_rows(modules[at], analysis.kernel, pooled)
        failures = [failure for analysis in analyses.values() for failure in analysis.failures]
        for failure in failures:
            self._warn.of_failure(*failure)
        report = report._replace(has_gap=pooled.has_gap or bool(failures), is_opening=is_opening)
        self._memory.latest |= {tag(report.source, at): x for at, x in report.kernels.items()}
        self._outputs.write(report)
        return report

    def give_verdict(self, owner: str) -> None:
        """Say what the curves of a finished run come to."""
        curves = self._memory.record.curves()
        diagnosis = self.diagnosis
        unchecked = diagnosis.unchecked() if diagnosis.gives_findings else None
        by_statistics = [
            at.layer for at in self._capture.taps if diagnosis.moves_by_statistics_alone(at)
        ]
        findings, worst = self._memory.evidence.findings, self._worst_classes
        widths = {name: kernel.num_features for name, kernel in self._memory.latest.items()}
        if text := verdict(curves, findings, unchecked, worst, by_statistics, widths):
            name = "" if self._options.name == "fk" else f" {self._options.name!r}"
            self._warn.announce(f"{owner}{name}: t{text[1:]}")
            self._outputs.write_text("verdict", text, max(curves.steps(), default=0))

    def _diagnosed(
        self,
        report: Report,
        source: str,
        pooled: Pooled,
        modules: Mapping[Location, PooledModule],
        analyses: Mapping[Location, Analysis],
    ) -> Report:
        """`report` with the signs that the diagnosis has measured."""
        measured = []
        for at, (prefix, totals, kernel, classifiers) in modules.items():
            labels, fit = analyses[at].labels, classifiers.linear if classifiers else None
            of_labels = (totals.labelled, *labels[:2]) if labels else (None, {}, None)
            if analyses[at].kernel is not None:
                measured.append(Measured(at, prefix, report.step, kernel, *of_labels, fit))
        scalars, losses = self.diagnosis.report(
            source, report.step, measured, pooled.loss, has_same_weights=not pooled.were_swapped
        )
        return report._replace(signs=scalars, losses=losses)

    def _remark_on_rows(self, module: PooledModule, kernel: FeatureKernel, pooled: Pooled) -> None:
        """Warn of rows that make the values mislead, unless a finding is the better warning."""
        if not self.diagnosis.gives_findings:
            self._warn.nonfinite_rows(int(module.totals.sample.nonfinite_rows), module.prefix)
        if self.diagnosis.suspects_a_fault:
            return
        self.remarks.on_dominant_rows(module.totals.effective_rows, module.prefix)
        if self._host.is_trial or pooled.is_sliver:
            return
        # A small data set is no fault, so unless a rank was asked for, any verdict speaks of it.
        selection, size = self._options.selection, (kernel.num_samples, kernel.num_features)
        is_asked = any(CURVES[name].is_rank for name in selection.spelled_out)
        if is_asked or not self.diagnosis.has_begun:
            say = self._warn if is_asked else self._warn.inform
            selection.warn_of_few_rows(*size, module.prefix, say)

    def _module_of(self, pooled: Pooled, location: Location, prefix: str) -> PooledModule:
        options, totals = self._options, pooled.found[location]
        decomposition = Decomposition(
            totals.sample,
            pooled.head if location.reads_input else None,
            pooled.holdout if location.reads_input else None,
            options.projection,
            options.centered,
            totals.unit,
            self._capture.reproducible(location),
        )
        classifiers = pooled.linear_probes and pooled.linear_probes.for_rows(location, totals)
        return PooledModule(tag(prefix, location.layer), totals, decomposition, classifiers)

    def _add_to(self, report: Report, location: Location, analysis: Analysis) -> None:
        layer, by_class = location.layer, analysis.labels and analysis.labels.by_class
        report.scalars.setdefault(layer, {}).update(analysis.scalars)
        if analysis.kernel is not None:
            report.kernels[layer] = analysis.kernel
        if by_class and "class_table" in self._options.selection.names:
            report.texts[tag(report.source, layer, "class_table")] = by_class.table()
        if by_class and (worst := by_class.worst()):
            self._worst_classes[report.source, layer] = worst

    def _logged_name(self, source: str) -> str:
        """A further loader and a layer are both logged as "val/NAME", so the loader gives way."""
        name = source.partition("/")[2]
        if not name or all(location.layer != name for location in self._capture.taps):
            return source
        self._warn(f"A layer is called {name!r}, so that loader is logged as '{source}_loader'.")
        return f"{source}_loader"


def _suspects_of(analyses: Mapping[Location, Analysis]) -> str:
    """The probe's suspect samples, as judged at the module with the best linear probe."""
    best, text = -math.inf, ""
    for location, analysis in analyses.items():
        if (labels := analysis.labels) and labels.suspects:
            score = next((labels.scalars[x] for x in LINEAR_SCORES if x in labels.scalars), 0)
            if score >= best:
                title = f"The samples whose targets fit the features at {location.name!r} least:"
                best, text = score, f"{title}\n{labels.suspects}"
    return text
