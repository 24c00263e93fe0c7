"""Tracking for one run, with no framework: batches go in, and reports come out.

A new framework is a new adapter around `TrackerCore`. `tracker.py` is the simplest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce

from torch import nn

from lightning_fk._capture.choice import Stage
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
from lightning_fk._tracking.report import Scalars, Sink, tag


@dataclass
class _Source:
    """One source since its last report. An evaluation's weights are noted in its first batch,
    because weight averaging may have swapped them back by the time that it ends."""

    collector: Collector
    linear_probes: LinearProbes | None  # that are scored on its rows
    has_begun: bool = False
    head: Head | None = None
    checksum: int | None = None


class TrackerCore:
    """Adapters read each batch with `reader`, `add` its calls, and say when to report.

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
            if plan := memory.plans.get(host.model):
                reader.finder.adopt(plan)
            has_probe = options.probe is not None
            self._probe = Probe(host, reader, options, self._warn) if has_probe else None
            on_failure.pop_all()
        self._alerts: Alerts | None = None
        if options.alerts and is_first_rank:
            self._alerts = Alerts(lambda: count_outputs(host.model, reader.head))
        self._builder = ReportBuilder(host, options, self._alerts, memory.warn)
        self.trained_weights = TrainedWeights(host.model)
        self._sources: dict[str, _Source] = {}
        self._has_trained = self._probe_was_tried = self._baseline_has_spares = False
        self._linear_probes: LinearProbes | None = None
        self._reported_train: Found = {}
        # These three hold until the next training batch.
        self._last_head: Head | None = None
        self._probe_pass: ProbePass | None = None
        self._holdouts: dict[str, tuple[Moments, int | None]] = {}  # with the weights' checksum

    def start_drift(self, step: int) -> None:
        """Keep the features as they are, unless training goes on from an earlier start."""
        if self._options.drift and self._probe is not None and self._memory.baseline is None:
            model, rows = self._host.model, self._options.max_drift_rows
            self._memory.baseline = DriftBaseline.take(model, self._probe, rows, step, self._warn)
            self._baseline_has_spares = self.reader.finder.may_choose_again

    def try_probe(self) -> None:
        """Bring out any error of the probe early, once.

        Call it only after the model has run: a first call may initialise weights from its data.
        """
        if self._probe is not None and not self._probe_was_tried:
            self._probe_was_tried = True
            self._explain_missing("probe", self._probe.run_first_batch())

    def start_validation(self) -> None:
        """Fit the linear probes for the validation sources to come, unless that has been done."""
        if self._linear_probes is None:
            self._linear_probes = self._fit_linear_probes()

    def end_validation(self) -> None:
        """Validation sources that begin from now on need linear probes of their own."""
        self._linear_probes = None

    def add(
        self, source: str, calls: Calls, place: tuple[int, ...], repeats: Repeats | None = None
    ) -> None:
        """Add one batch to `source`. `place` tells it from the other batches of that source."""
        state = self._open(source)
        state.collector.add(self.reader.select(calls, place, repeats))
        if table := self.reader.announce(self._owner):
            for sink in self._sinks:
                sink.write_text("watched", table, step=0)
        if source == "train":
            self._note_training_batch(calls)
        elif not state.has_begun:
            state.has_begun, state.head = True, self._snapshot_head()
            if self._probe is not None and is_validation(source):
                state.checksum = weights_checksum(self._host.model)

    def report(self, source: str, step: int, extras: Scalars | None = None) -> Scalars:
        """Report the rows of `source`, which then starts afresh. `extras` are logged with them."""
        ranks, state = self._host.ranks, self._open(source)
        found = state.collector.totals(ranks)
        self.discard(source)
        if source == "train":
            self._reported_train, head = found, self._shared_head()
        else:
            head = share_head(state.head, ranks)
        if is_validation(source) and self._probe is not None:
            for location in filter(lambda at: at.reads_input, found):
                self._holdouts[source] = found[location].sample, state.checksum
        return self._publish(source, step, found, head, {"": extras or {}}, state.linear_probes)

    def report_probe(self, step: int, *, weights_may_have_moved: bool = False) -> Scalars:
        """Report the probe, if there is one, by the pass that the linear probe needed or a new one.

        The validation rows that were just reported are its holdout, if the weights are the same.
        """
        done, holdouts = self._probe_pass, self._holdouts.values()
        self._probe_pass, self._holdouts = None, {}
        if self._probe is None:
            return {}
        ranks = self._host.ranks
        done = done if done and done.locations == list(self.reader.taps) else None
        if done and weights_may_have_moved:
            done = None if ranks.any(weights_checksum(self._host.model) != done.checksum) else done
        done = done or self._probe.run(self._shared_head, with_checksum=bool(holdouts))
        found, head, checksum, _ = done
        valid = [rows for rows, seen in holdouts if not ranks.any(seen not in (None, checksum))]
        holdout = reduce(Moments.merge, valid, Moments.empty())
        drift = self._measure_drift(self._probe)
        return self._publish("probe", step, found, head, drift, holdout=holdout)

    def discard(self, source: str) -> None:
        self._sources.pop(source, None)

    def close(self) -> None:
        if (plan := self.reader.finder.plan) and plan.stage is Stage.TRAINING:
            self._memory.plans[self._host.model] = plan._replace(stage=Stage.EARLIER_TRAINING)
        self.reader.close()
        for sink in self._sinks:
            sink.close()

    def _open(self, source: str) -> _Source:
        if source not in self._sources:
            to_score = self._linear_probes if is_validation(source) else None
            fits = {} if to_score is None else to_score.fits
            collector = Collector(self.reader, self._options, fits, self._memory.warn)
            self._sources[source] = _Source(collector, to_score)
        return self._sources[source]

    def _snapshot_head(self) -> Head | None:
        """Sources that see the same head share one copy, since it can be a whole vocabulary's."""
        head, last = snapshot_head(self.reader.head, self._explain_no_norms), self._last_head
        self._last_head = last if head and last and head.equals(last) else head
        return self._last_head

    def _shared_head(self) -> Head | None:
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
        if self._has_trained:
            return
        self._has_trained = True
        warn_of_idle_modules(self.reader, self._options, self._warn)
        if self._alerts is not None:
            # The features may have collapsed by the first report already.
            with self._warn.instead_of_failing("Looking for a collapse"):
                self._alerts.note_first_batch(self._open("train").collector.totals(Ranks()))

    def _fit_linear_probes(self) -> LinearProbes:
        """On the probe if it has labels, and otherwise on the latest training rows."""
        options, probe, ranks = self._options, self._probe, self._host.ranks
        if options.targets is False or not options.selection.has_any(OF_LINEAR_PROBE):
            return LinearProbes({})
        if probe is not None and probe.may_have_labels and not has_lazy_weights(self._host.model):
            self._probe_pass = probe.run(self._shared_head, with_checksum=True)
            if usable := usable_labels(self._probe_pass.found, options):
                return fit_linear_probes(usable, self._memory.warn)
        # With an interval, the rows since the last report could be very few.
        found = self._reported_train if options.every_n_steps else {}
        found = found or self._open("train").collector.totals(ranks) or self._reported_train
        if not (usable := usable_labels(found, options)):
            return LinearProbes({}, "no probe or training rows had labels to fit it on")
        if ranks.any(self.trained_weights.were_swapped()):
            return LinearProbes({}, "validation uses other weights than training")
        return fit_linear_probes(usable, self._memory.warn)

    def _measure_drift(self, probe: Probe) -> dict[str, Scalars]:
        """`cka_to_start` by layer, for those that can be compared."""
        baseline, ranks, scalars = self._memory.baseline, self._host.ranks, {}
        if baseline is None or not self._options.drift:
            return {}
        now = baseline.rows_now(probe)
        with self._warn.instead_of_failing("Computing `cka_to_start`"):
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
    ) -> Scalars:
        self._explain_missing(source, found)
        if not found:
            return {}
        options, kernels = self._options, {}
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
        for sink in self._sinks:
            sink.write(report)
        if report.alerts:
            self._warn("\n".join(report.alerts))
        return report.values


def is_validation(source: str) -> bool:
    return source.partition("/")[0] == "val"
