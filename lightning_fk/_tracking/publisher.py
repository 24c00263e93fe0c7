"""From the totals of a source to kernels, a report, and the sinks."""

from collections.abc import Callable, Mapping, Sequence

from lightning_fk._capture.host import Host
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.tap import Tap
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.head import Head
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.moments import Moments
from lightning_fk._tracking.alerts import Alerts
from lightning_fk._tracking.builder import ReportBuilder
from lightning_fk._tracking.collector import Found
from lightning_fk._tracking.guard import Guard
from lightning_fk._tracking.linear_probe import LinearProbes
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.missing import explain_missing
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.report import Report, Scalars, Sink, tag
from lightning_fk._tracking.verdict import verdict


class Publisher:
    def __init__(
        self,
        host: Host,
        options: TrackingOptions,
        memory: Memory,
        reader: FeatureReader[Tap],
        sinks: Sequence[Sink],
    ) -> None:
        self._host, self._options, self._memory = host, options, memory
        self._reader, self._sinks = reader, sinks
        self._warn = memory.warn.only_if(host.ranks.rank == 0)
        self.guard = Guard(host, memory.warn)
        self.alerts: Alerts | None = None
        if options.alerts and host.ranks.rank == 0:
            self.alerts = Alerts(host.model, reader, has_targets=bool(options.targets))
        self._builder = ReportBuilder(host, options, self.alerts, memory.warn)
        self._alerted: list[str] = []

    def publish(
        self,
        source: str,
        step: int,
        found: Found,
        head: Head | None,
        extras: Mapping[str, Scalars],
        *,
        to_score: LinearProbes | None = None,
        holdout: Moments | None = None,
        has_gap: bool = False,
        is_opening: bool = False,
    ) -> Scalars:
        """`extras` are further scalars by layer. All ranks must call."""
        self.explain_missing(source, found)
        if not found:
            return {}
        options, source, kernels = self._options, self._logged_name(source), {}
        for at, (sample, unit, *_) in found.items():
            inside = Decomposition(
                sample,
                head if at.reads_input else None,
                holdout if at.reads_input else None,
                options.projection,
                options.centered,
                unit,
                self._reader.reproducible(at),
            )
            kernels[at] = FeatureKernel(inside)
            self._memory.latest[tag(source, at.layer)] = kernels[at]
        report = self._builder.build(source, step, kernels, found, to_score, extras)
        report = report._replace(has_gap=has_gap, is_opening=is_opening)
        report = self.guard.agreed(report, self._builder.failures)
        for sink in self._sinks:
            sink.write(report)
        if report.alerts:
            self._alerted += report.alerts
            self._warn("\n".join(report.alerts))
        return report.values

    def publish_gap(self, source: str, step: int) -> Scalars:
        gap = Report(self._options.name, self._logged_name(source), step, {}, {}, [], {}, True)
        for sink in self._sinks:
            sink.write(gap)
        return {}

    def write_text(self, title: str, text: str, step: int) -> None:
        for sink in self._sinks:
            sink.write_text(title, text, step)

    def give_verdict(self, owner: str) -> None:
        with self._warn.instead_of_failing("Summing the run up"):
            curves, alerts = self._memory.curves(), self._alerted if self.alerts else None
            if text := verdict(curves, self._builder.worst_classes, alerts):
                name = "" if self._options.name == "fk" else f" {self._options.name!r}"
                self._warn.announce(f"{owner}{name}: t{text[1:]}")
                self.write_text("verdict", text, max(curves.steps()))

    def note_first_batch(self, source: str, totals: Callable[[], Found]) -> None:
        """The features may have collapsed by the first report already."""
        if self.alerts is not None:
            with self._warn.instead_of_failing("Looking for a collapse"):
                self.alerts.note_first_batch(f"{self._options.name}_{source}", totals())

    def explain_missing(self, source: str, found: Found) -> None:
        explain_missing(source, found, self._reader, self._options, self._host.ranks, self._warn)

    def _logged_name(self, source: str) -> str:
        """A further loader and a layer are both logged as "val/NAME", so the loader gives way."""
        name = source.partition("/")[2]
        if not name or all(location.layer != name for location in self._reader.taps):
            return source
        self._warn(f"A layer is called {name!r}, so that loader is logged as '{source}_loader'.")
        return f"{source}_loader"
