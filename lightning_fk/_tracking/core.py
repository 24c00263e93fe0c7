"""Tracking for one run, with no framework: batches go in, and reports come out.

A new framework is a new adapter around `TrackerCore`. `tracker.py` is the simplest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from lightning_fk._capture.choice import Stage
from lightning_fk._capture.fingerprints import fingerprints
from lightning_fk._capture.host import Host
from lightning_fk._capture.isolation import weights_checksum
from lightning_fk._capture.reader import Calls, FeatureReader
from lightning_fk._capture.repeats import Repeats
from lightning_fk._capture.tap import Tap
from lightning_fk._stats.head import Head, share_head
from lightning_fk._stats.ranks import Ranks
from lightning_fk._stats.summaries import OF_CLASSIFIERS, OF_LINEAR_PROBE
from lightning_fk._tracking.collector import Collector, Found
from lightning_fk._tracking.heads import HeadCopies
from lightning_fk._tracking.linear_probe import (
    LinearProbes,
    TrainedWeights,
    fit_linear_probes,
    usable_labels,
)
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.missing import warn_of_idle_modules
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.probe_source import Holdout, ProbeSource
from lightning_fk._tracking.publisher import Publisher
from lightning_fk._tracking.report import Scalars, Sink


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


class TrackerCore:
    """Adapters have `reader` listen to each batch, `add` it, and say when to report it or `probe`.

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
        self._warn = memory.warn.only_if(host.ranks.rank == 0)
        self.reader = reader = FeatureReader(host, options, memory.warn, Tap, forgives=True)
        self._publisher = Publisher(host, options, memory, reader, sinks)
        self._guard, self._alerts = self._publisher.guard, self._publisher.alerts
        self._heads = HeadCopies(host, options, reader, self._warn)
        with ExitStack() as on_failure:
            on_failure.callback(reader.close)
            if memory.plan is not None:
                reader.finder.adopt(memory.plan)
            self.probe = ProbeSource(host, options, memory, reader, self._publisher, self._heads)
            on_failure.pop_all()
        self.trained_weights = TrainedWeights(host.model)
        self._sources: dict[str, _Source] = {}
        self._has_validated = False
        self._linear_probes: LinearProbes | None = None
        self._reported_train: Found = {}

    def note_start(self, step: int, earlier_log: str | None) -> None:
        """Training will log from `step` on, perhaps after a run that logged to `earlier_log`."""
        self._memory.start_training(step, earlier_log)
        for sink in self._sinks if earlier_log else ():
            sink.note_resume(earlier_log or "", step)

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
        is_compared = self._options.probe is not None and is_validation(source)
        with self._spoiling(state):
            calls = self.reader.take()
            state.collector.add(self.reader.without(repeats, calls), place)
            state.fingerprints += [fingerprints(self.reader.batch.data)] if is_compared else []
        if table := self.reader.announce(self._owner):
            self._publisher.write_text("watched", table, step=0)
        if source == "train":
            self._note_training_batch(calls)
        elif not state.has_begun:
            state.has_begun = True
            with self._spoiling(state):
                state.head = self._heads.own()
                state.checksum = weights_checksum(self._host.model) if is_compared else None
        return any(calls.values()) or state.collector.failure is not None

    def add_before_training(self, source: str, *, is_first: bool) -> None:
        """For a batch that is not reported. The first is what the alerts compare `source` with."""
        collector = Collector(self.reader, self._options, {}, self._warn)
        calls = self.reader.take()
        if is_first and self._alerts is not None:
            collector.add(calls, (0, 0))
            self._publisher.note_first_batch(source, lambda: collector.totals(Ranks()))

    def report(self, source: str, step: int, extras: Scalars | None = None) -> Scalars:
        """Report the rows of `source`, which then starts afresh. `extras` are logged with them."""
        state = self._open(source)
        self.discard(source)
        doing = f"Collecting the rows of {self._options.name}_{source}"
        if (pooled := self._guard.attempt(doing, lambda: self._pool(source, state))) is None:
            return self._publisher.publish_gap(source, step)
        found, head, to_score = pooled
        has_gap = to_score is not None and to_score.why_missing is None
        if source == "train":
            self._reported_train = found
        if is_validation(source) and self._options.probe is not None:
            for at in filter(lambda at: at.reads_input, found):
                holdout = Holdout(found[at].sample, state.checksum, state.fingerprints)
                self.probe.holdouts[source] = holdout
        return self._publisher.publish(
            source, step, found, head, {"": extras or {}}, to_score=to_score, has_gap=has_gap
        )

    def discard(self, source: str) -> None:
        self._sources.pop(source, None)

    def give_verdict(self) -> None:
        """When training has ended, say what the curves come to."""
        if self._guard.is_under_way and not self._host.is_trial:
            self._publisher.give_verdict(self._owner)

    def close(self) -> None:
        if (plan := self.reader.finder.plan) and plan.stage is Stage.TRAINING:
            self._memory.plan = plan._replace(stage=Stage.EARLIER_TRAINING)
        self.reader.close()
        asked = sorted(self._options.selection.spelled_out & {*OF_LINEAR_PROBE})
        can_score = self._has_validated or self._options.probe is not None
        if asked and self._guard.is_under_way and not can_score:
            self._warn(f"`metrics` names {asked}, which needs validation or a `probe=`.")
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
        head = self._heads.shared() if source == "train" else share_head(state.head, ranks)
        fitted_on = None if to_score is None else to_score.fingerprints
        if fitted_on is not None and self.probe.overlaps(source, fitted_on, state.fingerprints):
            to_score = None
        return found, head, to_score

    def _note_training_batch(self, calls: Calls) -> None:
        self.probe.note_training_batch()
        self._heads.forget()
        if self._options.every_n_steps is None:
            self._reported_train = {}
        if self._alerts is not None:
            self._alerts.trains_on_views |= any(len(rows) > 1 for rows in calls.values())
        if self._guard.is_under_way:
            return
        self._guard.is_under_way = self.reader.defers_errors = True
        warn_of_idle_modules(self.reader, self._options, self._warn)
        collector = self._open("train").collector
        self._publisher.note_first_batch("train", lambda: collector.totals(Ranks()))

    def _fit_linear_probes(self) -> LinearProbes:
        """On the probe if it has labels, and otherwise on the latest training rows."""
        options, ranks = self._options, self._host.ranks
        if options.targets is False or not options.selection.has_any(OF_CLASSIFIERS):
            return LinearProbes({})
        if (done := self.probe.labelled_pass()) and (usable := usable_labels(done.found, options)):
            return fit_linear_probes(usable, options)._replace(fingerprints=done.fingerprints)
        # With an interval, the rows since the last report could be very few.
        found = self._reported_train if options.every_n_steps else {}
        found = found or self._open("train").collector.totals(ranks) or self._reported_train
        if not (usable := usable_labels(found, options)):
            return LinearProbes({}, "no probe or training rows had labels to fit it on")
        if ranks.any(self.trained_weights.were_swapped()):
            return LinearProbes({}, "validation uses other weights than training")
        return fit_linear_probes(usable, options)


def is_validation(source: str) -> bool:
    return source.partition("/")[0] == "val"
