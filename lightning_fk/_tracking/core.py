"""Tracking for one run, with no framework: batches go in, and reports come out.

A new framework is a new adapter around `TrackerCore`. `tracker.py` is the simplest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from torch import Tensor, nn

from lightning_fk._capture.choice import Stage
from lightning_fk._capture.fingerprints import fingerprints, overlap
from lightning_fk._capture.heads import count_outputs, snapshot_head
from lightning_fk._capture.host import Host
from lightning_fk._capture.isolation import has_lazy_weights, weights_checksum
from lightning_fk._capture.layers import has_adapter
from lightning_fk._capture.reader import Calls, FeatureReader
from lightning_fk._capture.repeats import Repeats
from lightning_fk._capture.tap import Tap
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.head import Head, share_head
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.ranks import Ranks
from lightning_fk._stats.summaries import OF_HEAD, OF_LINEAR_PROBE
from lightning_fk._tracking.alerts import Alerts
from lightning_fk._tracking.builder import ReportBuilder
from lightning_fk._tracking.collector import Collector, Found
from lightning_fk._tracking.drift import DriftBaseline
from lightning_fk._tracking.guard import Guard
from lightning_fk._tracking.linear_probe import (
    LinearProbes,
    TrainedWeights,
    fit_linear_probes,
    usable_labels,
)
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.missing import explain_missing, warn_of_idle_modules
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.probe import Probe, ProbePass
from lightning_fk._tracking.report import Report, Scalars, Sink, tag


@dataclass
class _Source:
    """One source since its last report. An evaluation's weights are noted in its first batch,
    because weight averaging may have swapped them back by the time that it ends."""

    collector: Collector
    linear_probes: LinearProbes | None  # that are scored on its rows
    has_begun: bool = False
    head: Head | None = None
    checksum: int | None = None
    fingerprints: list[Tensor] = field(default_factory=list)  # if there is a probe to compare with


class _Holdout(NamedTuple):
    moments: Moments
    checksum: int | None
    fingerprints: list[Tensor]


class TrackerCore:
    """Adapters have `reader` listen to each batch, `add` it, and say when to report.

    A source is "train", "val" or "test", and a further loader of the last two adds "/NAME". All
    ranks must call every method, except that they may `add` any number of evaluation batches.
    """

    def __init__(
        self,
        owner: str,
        host: Host,
        options: TrackingOptions,
        memory: Memory,
        sinks: Sequence[Sink],
    ) -> None:
        self._owner = owner
        self._host, self._options, self._memory, self._sinks = host, options, memory, sinks
        is_first_rank = host.ranks.rank == 0
        self._warn = memory.warn.only_if(is_first_rank)
        self.reader = reader = FeatureReader(host, options, memory.warn, Tap, forgives=True)
        with ExitStack() as on_failure:
            on_failure.callback(reader.close)
            if memory.plan is not None:
                reader.finder.adopt(memory.plan)
            has_probe = options.probe is not None
            self._probe = Probe(host, reader, options, self._warn) if has_probe else None
            on_failure.pop_all()
        self._alerts: Alerts | None = None
        if options.alerts and is_first_rank:
            self._alerts = Alerts(lambda: count_outputs(host.model, reader.head))
        self._builder = ReportBuilder(host, options, self._alerts, memory.warn)
        self.trained_weights = TrainedWeights(host.model)
        self._sources: dict[str, _Source] = {}
        self._guard = Guard(host, memory.warn)
        self._has_validated = self._probe_was_tried = self._baseline_has_spares = False
        self._linear_probes: LinearProbes | None = None
        self._reported_train: Found = {}
        # These three hold until the next training batch.
        self._last_head: Head | None = None
        self._probe_pass: ProbePass | None = None
        self._holdouts: dict[str, _Holdout] = {}

    def start_drift(self, step: int) -> None:
        """Keep the features as they are, unless training goes on from an earlier start."""
        if self._options.drift and self._probe is not None and self._memory.baseline is None:
            arguments = self._host.model, self._probe, self._options.max_drift_rows, step
            with self._host.all_or_none():
                self._memory.baseline = DriftBaseline.take(*arguments, self._warn)
            self._baseline_has_spares = self.reader.finder.may_choose_again

    def try_probe(self) -> None:
        """Bring out any error of the probe early, once.

        Call it only after the model has run: a first call may initialise weights from its data.
        """
        if self._probe is not None and not self._probe_was_tried:
            self._probe_was_tried = True
            with self._host.all_or_none():
                found = self._probe.run_first_batch()
            self._explain_missing("probe", found)
            self._note_first_batch("probe", lambda: found)

    def start_validation(self) -> None:
        """Fit the linear probes for the validation sources to come, unless that has been done."""
        if self._linear_probes is None:
            fitted = self._guard.attempt("Fitting the linear probe", self._fit_linear_probes)
            self._linear_probes, self._has_validated = fitted or LinearProbes({}, None), True

    def end_validation(self) -> None:
        """Validation sources that begin from now on need linear probes of their own."""
        self._linear_probes = None

    def add(self, source: str, place: tuple[int, ...], repeats: Repeats | None = None) -> bool:
        """Add the batch that `reader` has listened to, and return whether it gave anything.

        `place` tells it from the other batches of `source`.
        """
        state, calls = self._open(source), {}
        is_compared = self._probe is not None and is_validation(source)
        with self._spoiling(state):
            calls = self.reader.take()
            state.collector.add(self.reader.select(calls, place, repeats))
            state.fingerprints += [fingerprints(self.reader.batch.data)] if is_compared else []
        if table := self.reader.announce(self._owner):
            for sink in self._sinks:
                sink.write_text("watched", table, step=0)
        if source == "train":
            self._note_training_batch(calls)
        elif not state.has_begun:
            state.has_begun = True
            with self._spoiling(state):
                state.head = self._snapshot_head()
                state.checksum = weights_checksum(self._host.model) if is_compared else None
        return any(calls.values()) or state.collector.failure is not None

    def add_before_training(self, source: str, *, is_first: bool) -> None:
        """For a batch that is not reported. The first is what the alerts compare `source` with."""
        collector = Collector(self.reader, self._options, {}, self._warn)
        calls = self.reader.take()
        if is_first and self._alerts is not None:
            collector.add(self.reader.select(calls, (0, 0)))
            self._note_first_batch(source, lambda: collector.totals(Ranks()))

    def report(self, source: str, step: int, extras: Scalars | None = None) -> Scalars:
        """Report the rows of `source`, which then starts afresh. `extras` are logged with them."""
        state = self._open(source)
        self.discard(source)
        doing = f"Collecting the rows of {self._options.name}_{source}"
        if (pooled := self._guard.attempt(doing, lambda: self._pool(source, state))) is None:
            return self._publish_gap(source, step)
        found, head, to_score = pooled
        has_gap = to_score is not None and to_score.why_missing is None
        if source == "train":
            self._reported_train = found
        if is_validation(source) and self._probe is not None:
            for at in filter(lambda at: at.reads_input, found):
                holdout = _Holdout(found[at].sample, state.checksum, state.fingerprints)
                self._holdouts[source] = holdout
        return self._publish(source, step, found, head, {"": extras or {}}, to_score, None, has_gap)

    def report_probe(self, step: int, *, weights_may_have_moved: bool = False) -> Scalars:
        """Report the probe, if there is one, by the pass that the linear probe needed or a new one.

        The validation rows that were just reported are its holdout, if the weights are the same.
        """
        earlier, holdouts, probe = self._probe_pass, self._holdouts, self._probe
        self._probe_pass, self._holdouts = None, {}
        if probe is None:
            return {}

        def run() -> tuple[ProbePass, Moments]:
            ranks, model = self._host.ranks, self._host.model
            done = earlier if earlier and earlier.locations == list(self.reader.taps) else None
            if done and weights_may_have_moved:
                done = None if ranks.any(weights_checksum(model) != done.checksum) else done
            done = done or probe.run(self._shared_head, with_checksum=bool(holdouts))
            valid = [
                moments
                for source, (moments, checksum, samples) in holdouts.items()
                if not ranks.any(checksum not in (None, done.checksum))
                and not self._overlaps(source, done.fingerprints, samples)
            ]
            return done, reduce(Moments.merge, valid, Moments.empty())

        if (outcome := self._guard.attempt("Running the probe", run)) is None:
            return self._publish_gap("probe", step)
        (found, head, *_), holdout = outcome
        drift = self._guard.attempt("Computing `cka_to_start`", lambda: self._measure_drift(probe))
        has_gap = drift is None
        return self._publish("probe", step, found, head, drift or {}, None, holdout, has_gap)

    def discard(self, source: str) -> None:
        self._sources.pop(source, None)

    def close(self) -> None:
        if (plan := self.reader.finder.plan) and plan.stage is Stage.TRAINING:
            self._memory.plan = plan._replace(stage=Stage.EARLIER_TRAINING)
        self.reader.close()
        asked = sorted(self._options.selection.spelled_out & {*OF_LINEAR_PROBE})
        if asked and self._guard.is_under_way and not self._has_validated:
            self._warn(f"`metrics` names {asked}, which needs validation, and there was none.")
        for sink in self._sinks:
            sink.close()

    def _open(self, source: str) -> _Source:
        if source not in self._sources:
            to_score = self._linear_probes if is_validation(source) else None
            fits = {} if to_score is None else to_score.fits
            collector = Collector(self.reader, self._options, fits, self._memory.warn)
            self._sources[source] = _Source(collector, to_score)
        return self._sources[source]

    @contextmanager
    def _spoiling(self, state: _Source) -> Iterator[None]:
        """Once training is under way, an error in a batch only costs the next report of `state`."""
        try:
            yield
        except Exception as error:
            self.reader.discard()
            if not self._guard.is_under_way:
                raise
            state.collector.failure = state.collector.failure or repr(error)

    def _pool(self, source: str, state: _Source) -> tuple[Found, Head | None, LinearProbes | None]:
        ranks, to_score = self._host.ranks, state.linear_probes
        found = state.collector.totals(ranks)
        head = self._shared_head() if source == "train" else share_head(state.head, ranks)
        fitted_on = None if to_score is None else to_score.fingerprints
        if fitted_on is not None and self._overlaps(source, fitted_on, state.fingerprints):
            to_score = None
        return found, head, to_score

    def _overlaps(self, source: str, of_probe: Tensor, own: list[Tensor]) -> bool:
        if count := overlap(of_probe, own, self._host.ranks):
            self._warn(
                f"The probe holds {count:,} of the samples of {source!r}, so those are no test of "
                "it. The linear probe's score and the holdout are left out. Draw the probe from "
                "the training set.",
                topic=f"the probe overlaps {source}",
            )
        return count > 0

    def _snapshot_head(self) -> Head | None:
        """Sources that see the same head share one copy, since it can be a whole vocabulary's."""
        head, last = snapshot_head(self.reader.head, self._explain_no_norms), self._last_head
        self._last_head = last if head and last and head.equals(last) else head
        return self._last_head

    def _shared_head(self) -> Head | None:
        self._host.ranks.check()  # Sharded weights are gathered by a collective of their own.
        head = snapshot_head(self.reader.head, self._explain_no_norms)
        return share_head(head, self._host.ranks)

    def _explain_no_norms(self, tap: Tap, reason: str) -> None:
        """It is a warning where the user has reason to expect them."""
        head, was_asked = tap.place.module, self._options.selection.spelled_out & {*OF_HEAD}
        is_expected = was_asked or isinstance(head, nn.Linear) or has_adapter(head)
        say = self._warn if is_expected else self._warn.inform
        say(
            f"The head {tap.location.name!r} {reason}. The spectrum of its input is logged, but "
            "not its norms."
        )

    def _note_training_batch(self, calls: Calls) -> None:
        baseline = self._memory.baseline
        if baseline and self._baseline_has_spares and not self.reader.finder.may_choose_again:
            self._memory.baseline = baseline.only_of(self.reader.taps)
            self._baseline_has_spares = False
        self._probe_pass, self._holdouts, self._last_head = None, {}, None
        if self._options.every_n_steps is None:
            self._reported_train = {}
        if self._alerts is not None:
            self._alerts.trains_on_views |= any(len(rows) > 1 for rows in calls.values())
        if self._guard.is_under_way:
            return
        self._guard.is_under_way = self.reader.defers_errors = True
        warn_of_idle_modules(self.reader, self._options, self._warn)
        self._note_first_batch("train", lambda: self._open("train").collector.totals(Ranks()))

    def _note_first_batch(self, source: str, totals: Callable[[], Found]) -> None:
        """The features may have collapsed by the first report already."""
        if self._alerts is not None:
            with self._warn.instead_of_failing("Looking for a collapse"):
                self._alerts.note_first_batch(f"{self._options.name}_{source}", totals())

    def _fit_linear_probes(self) -> LinearProbes:
        """On the probe if it has labels, and otherwise on the latest training rows."""
        options, probe, ranks = self._options, self._probe, self._host.ranks
        if options.targets is False or not options.selection.has_any(OF_LINEAR_PROBE):
            return LinearProbes({})
        if probe is not None and probe.may_have_labels and not has_lazy_weights(self._host.model):
            self._probe_pass = probe.run(self._shared_head, with_checksum=True)
            if usable := usable_labels(self._probe_pass.found, options):
                fitted = fit_linear_probes(usable)
                return fitted._replace(fingerprints=self._probe_pass.fingerprints)
        # With an interval, the rows since the last report could be very few.
        found = self._reported_train if options.every_n_steps else {}
        found = found or self._open("train").collector.totals(ranks) or self._reported_train
        if not (usable := usable_labels(found, options)):
            return LinearProbes({}, "no probe or training rows had labels to fit it on")
        if ranks.any(self.trained_weights.were_swapped()):
            return LinearProbes({}, "validation uses other weights than training")
        return fit_linear_probes(usable)

    def _measure_drift(self, probe: Probe) -> dict[str, Scalars]:
        """`cka_to_start` by layer, for those that can be compared."""
        baseline, ranks, scalars = self._memory.baseline, self._host.ranks, {}
        if baseline is None or not self._options.drift:
            return {}
        now = baseline.rows_now(probe)
        for location, tap in self.reader.taps.items() if ranks.rank == 0 else ():
            value = baseline.similarity(now, tap, self._options.normalize, self._warn)
            if value is not None:
                scalars[location.layer] = {"cka_to_start": value}
        return ranks.from_first(scalars)

    def _explain_missing(self, source: str, found: Found) -> None:
        explain_missing(source, found, self.reader, self._options, self._host.ranks, self._warn)

    def _publish(
        self,
        source: str,
        step: int,
        found: Found,
        head: Head | None,
        extras: Mapping[str, Scalars],
        to_score: LinearProbes | None = None,
        holdout: Moments | None = None,
        has_gap: bool = False,
    ) -> Scalars:
        self._explain_missing(source, found)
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
                self.reader.reproducible(at),
            )
            kernels[at] = FeatureKernel(inside)
            self._memory.latest[tag(source, at.layer)] = kernels[at]
        report = self._builder.build(source, step, kernels, found, to_score, extras)
        report = self._guard.agreed(report._replace(has_gap=has_gap), self._builder.failures)
        for sink in self._sinks:
            sink.write(report)
        if report.alerts:
            self._warn("\n".join(report.alerts))
        return report.values

    def _publish_gap(self, source: str, step: int) -> Scalars:
        gap = Report(self._options.name, self._logged_name(source), step, {}, {}, [], has_gap=True)
        for sink in self._sinks:
            sink.write(gap)
        return {}

    def _logged_name(self, source: str) -> str:
        """A further loader and a layer are both logged as "val/NAME", so the loader gives way."""
        name = source.partition("/")[2]
        if not name or all(location.layer != name for location in self.reader.taps):
            return source
        self._warn(f"A layer is called {name!r}, so that loader is logged as '{source}_loader'.")
        return f"{source}_loader"


def is_validation(source: str) -> bool:
    return source.partition("/")[0] == "val"
