"""One tracked run, with no framework: steps go in, and reports come out.

A batch is watched in `step`, and `count` adds its rows to the sums of its source. A report has
three phases. The sums are pooled over the ranks, each module is analysed, and the result is
written. Warnings and signals wait until the last phase is over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial, reduce
from typing import Any, TypeVar

from torch import Tensor

from lightning_fk._diagnosis.signs import Loss
from lightning_fk._features.capture import Calls, Capture, Step
from lightning_fk._features.choice import Stage
from lightning_fk._features.heads import snapshot_head
from lightning_fk._features.host import Host
from lightning_fk._features.repeats import Repeats
from lightning_fk._features.sharding import is_sharded
from lightning_fk._features.taps import Tap
from lightning_fk._output.curves import Report, is_validation
from lightning_fk._output.outputs import Outputs
from lightning_fk._probe.fingerprints import weights_checksum
from lightning_fk._probe.runner import Runner
from lightning_fk._ranks import Ranks
from lightning_fk._stats.head import Head, share_head
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.summaries import Need
from lightning_fk._tracking.failures import Failure, attempt
from lightning_fk._tracking.labels import (
    LinearProbes,
    TrainedWeights,
    fit_linear_probes,
    usable_labels,
)
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.probe_source import ProbePass, ProbeSource
from lightning_fk._tracking.reporter import GAP, Pooled, Reporter
from lightning_fk._tracking.schedule import Length, Schedule
from lightning_fk._tracking.signals import signals_held_back
from lightning_fk._tracking.sources import Found, Source, Weights

T = TypeVar("T")
_NO_LOSS = Loss()


class Phase(Enum):
    STARTING = auto()  # No training batch has ended. An error is likely a wrong argument: raise it.
    FIRST_STEP = auto()  # One has, and its update has yet to be seen.
    TRAINING = auto()  # In this phase and the one before, an error costs a warning and a gap.


class TrackedRun:
    """One call of `fit`, `validate` or `test`, or the life of a Tracker.

    An adapter only says when things happen. A source is "train", "val", "test" or "probe", and a
    further loader for validation or test adds "/NAME". All ranks must make every call, except that
    they may `step` and `count` any number of evaluation batches.

    An adapter that cannot call `after_update` passes `sees_updates=False`. The weights may then
    have changed between any two calls, and the probe is reported only on request.
    """

    def __init__(
        self,
        owner: str,
        host: Host,
        options: TrackingOptions,
        memory: Memory,
        outputs: Outputs,
        *,
        sees_updates: bool = True,
    ) -> None:
        self._owner, self._host, self._options = owner, host, options
        self._memory, self._outputs, self._sees_updates = memory, outputs, sees_updates
        self._phase, runner = Phase.STARTING, Runner(host)
        self._warn = warn = memory.warn.only_if(host.ranks.is_first)
        self._capture = capture = Capture(host, options, runner, memory.warn, Tap, forgives=True)
        with ExitStack() as on_failure:
            on_failure.callback(capture.close)
            if memory.plan is not None:
                capture.finder.adopt(memory.plan)
            self._probe = ProbeSource(host, options, memory, capture, runner, warn)
            on_failure.pop_all()
        self._reporter = Reporter(host, capture, options, memory, outputs, warn)
        self._remarks, self._diagnosis = self._reporter.remarks, self._reporter.diagnosis
        self._schedule = Schedule(options.every_n_steps, Length())
        self._is_within_epoch = False  # whether the due reports come before the epoch's end
        self._is_sliver = False  # whether they are of a few steps after the last whole interval
        self._trained_weights = TrainedWeights(host.model)
        self._sources: dict[str, Source] = {}  # those with batches since their last report
        self._due: set[str] = set()
        self._updates = 0  # the optimiser steps so far
        self._first_epoch: int | None = None
        self._opening: Pooled | None = None  # the probe at step 0, until the first step has run
        self._announced_call: str | None = None
        self._reported_training_rows: Found = {}
        self._linear_probes: LinearProbes | None = None  # for the latest validation pass
        self._probe_samples: Tensor | None = None  # their fingerprints, likewise
        self._probe_may_have_labels = options.targets is not False
        # These three hold until the next training batch.
        self._head: Head | None = None
        self._probe_pass: tuple[ProbePass, Head | None] | None = None  # for the linear probes
        self._holdouts: dict[str, tuple[Moments, int | None]] = {}  # each with a weights' checksum

    def begin(self, updates: int, loaders: list[Any], length: Length | None = None) -> None:
        """Begin training on `loaders`, after `updates` optimiser steps of an earlier run."""
        self._updates = updates
        with self._undisturbed():
            if length is not None:  # Loaders of different lengths must not lead to other reports.
                length = self._host.ranks.from_first(length)
                self._schedule = Schedule(self._options.every_n_steps, length)
            self.resume_diagnosis(length.steps_done if length else 0)
            if self._options.probe is None:
                return
            self._probe.draw(loaders)
            self._on_all_ranks("Starting the probe", partial(self._probe.start_drift, updates))
            if self._sees_updates and not updates:
                self._opening = self._on_all_ranks("Running the probe", self._pool_opening)

    def resume_diagnosis(self, step: int) -> None:
        """Go on from the evidence that the memory holds now."""
        self._diagnosis.begin(self._memory.evidence, step)

    def begin_validation(self) -> None:
        """Fit the linear probes to score on the validation sources that begin from now on."""
        with self._undisturbed():
            fitted = self._on_all_ranks("Fitting the linear probe", self._fit_linear_probes)
            self._linear_probes = fitted or LinearProbes({}, why_missing=None)
            if self._options.probe is not None:
                fingerprints = self._probe.fingerprints
                self._probe_samples = self._on_all_ranks("Reading the probe", fingerprints)

    def step(
        self,
        source: str,
        batch: Any,
        only_if: Callable[[], bool] | None = None,
        *,
        is_rehearsal: bool = False,
    ) -> Step:
        """A context that watches the model's calls, or those during which `only_if()` holds."""
        if self._options.probe is not None:
            self._attempt("Keeping a batch", partial(self._probe.note_batch, source, batch))
        stage = Stage.TRAINING if source == "train" else Stage.EVALUATION
        step = self._capture.step(batch, Stage.REHEARSAL if is_rehearsal else stage, only_if)
        if not is_rehearsal:
            self._diagnosis.watch(step, source, only_if)
        return step

    def count(
        self,
        step: Step,
        source: str,
        place: tuple[int, int],
        repeats: Repeats | None = None,
        logged_step: int | None = None,
        loss: Loss = _NO_LOSS,
    ) -> bool:
        """At the end of the block of `step`, add its rows but for the `repeats` to `source`.

        `place` is the batch's epoch or loader, and its number. Returns False if no module ran.
        """
        is_first = source not in self._sources
        sums = self._sources[source] = self._sources.get(source) or self._new_source(source)

        def add() -> Calls:
            calls = self._capture.without(repeats, step.rows(), step.stage)
            sums.add(calls, place, step.batch.data)
            return calls

        def note_weights() -> None:
            head = self._copy_head()
            is_compared = self._options.probe is not None and is_validation(source)
            checksum = weights_checksum(self._host.model) if is_compared else None
            were_swapped = is_validation(source) and self._trained_weights.were_swapped()
            sums.note_weights(Weights(head, checksum, were_swapped))

        outcomes: list[object] = [calls := self._attempt("Reading a batch", add)]
        # Also after a failure on this rank, since the others wait for its part of a sharded head.
        if is_first and source != "train":
            outcomes.append(self._attempt("Reading a batch", note_weights))
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                sums.spoil(outcome)
        if source == "train":
            self._after_training_batch(sums, place[0])
        rows = {} if isinstance(calls, Failure) else calls
        self._diagnosis.count(source, rows, step.batch.data, logged_step, loss)
        if not (self._phase is Phase.FIRST_STEP and self._sees_updates):
            self._announce()
        if isinstance(calls, Failure) or any(calls.values()):
            return True
        return any(tap.failure for tap in self._capture.taps.values())  # It ran, and was given up.

    def rehearse(self, step: Step, source: str, *, is_first: bool) -> None:
        """In place of `count`, for a batch of a sanity check. The rules start from the first."""
        calls = step.rows()
        if is_first and self._options.alerts:
            sums = Source(self._capture, self._options, self._warn)
            sums.add(calls, (0, 0))
            self._diagnosis.note_first_batch(source, partial(sums.totals, Ranks()))

    def after_update(self, updates: int, *, validation_may_follow: bool = True) -> bool:
        """After a training batch and its optimiser step, of which there have been `updates`.

        Returns whether reports are due now. By default they are also due at each epoch's end.
        """
        if validation_may_follow:  # Averaged weights can be swapped in at any moment from now on.
            self._trained_weights.note(is_before_update=False)
        else:
            self._trained_weights.forget()
        before, self._updates = self._updates, updates
        if self._phase is Phase.FIRST_STEP:
            with self._undisturbed():
                self._after_first_step()
        self._is_within_epoch = self._schedule.is_due_after(before, updates)
        if self._is_within_epoch or self._options.every_n_steps is None:
            self._make_due()
        return self._is_within_epoch

    def end_epoch(self, *, is_last: bool = False) -> None:
        """Call it before the epoch's reports. After the last, all steps are due to be reported."""
        self._is_within_epoch, self._is_sliver = False, self._schedule.is_sliver
        if is_last and self._options.every_n_steps and self._schedule.has_unreported_steps:
            self._is_sliver = True
            self._make_due()
        self._schedule.end_epoch()

    def is_due(self, source: str) -> bool:
        """Whether "train" or "probe" has yet to be reported for this interval, or this epoch."""
        return source in self._due

    def report(
        self, source: str, step: int, *, is_partial: bool | None = None, loss: float | None = None
    ) -> Report:
        """Report `source` at `step`, and start it afresh.

        `is_partial` says whether the training rows are less than their epoch or interval. `loss` is
        that of a whole evaluation, if the loop has one.
        """
        self._due.discard(source)
        is_sliver = source == "train" and self._is_sliver
        if source == "train":
            self._is_sliver = False
            self._schedule.note_report()
        with self._undisturbed():
            pooled = self._pool_probe() if source == "probe" else self._pool_source(source)
            if pooled is None:
                return Report(self._options.name, source, step, {}, {}, {})
            if pooled.found and is_partial is not None:
                pooled = pooled._replace(extras={"": {"partial": float(is_partial or is_sliver)}})
            pooled = pooled._replace(loss=loss, is_sliver=is_sliver)
            self._announce(is_overdue=True)
            return self.write_together(partial(self._reporter.publish, source, step, pooled))

    def write_together(self, write: Callable[[], T]) -> T:
        """The result of `write()`, which writes reports, or leaves them to a later such call.

        All wait for the rank that writes, so that they handle any signal at the same point.
        """
        with self._undisturbed():
            result = write()
            if not self._outputs.has_waiting_reports:
                self._host.ranks.any(False)
            return result

    def discard(self, source: str) -> None:
        """Start `source` afresh without a report."""
        self._sources.pop(source, None)
        self._diagnosis.discard(source)

    def those_that_ran(self) -> str:
        """A sentence on the modules that were seen to run, for an error message."""
        return self._capture.those_that_ran()

    def end(self, *, with_verdict: bool) -> None:
        """Let go of the model, and draw the last pictures. The verdict is for a finished run."""
        has_trained = self._phase is not Phase.STARTING
        if (plan := self._capture.finder.plan) and plan.stage is Stage.TRAINING:
            self._memory.plan = plan._replace(stage=Stage.EARLIER_TRAINING)
        self._capture.close()
        with self._warn.held_back():
            if with_verdict and not self._host.is_trial:
                self._diagnosis.end()
                with self._warn.instead_of_failing("Summing the run up"):
                    self._reporter.give_verdict(self._owner)
            if has_trained and self._linear_probes is None:
                self._remarks.on_no_validation()
            self._outputs.close()

    # How a failure is contained.

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Warnings, which may be errors, and on several ranks signals wait for the block's end."""
        signals = nullcontext() if self._host.ranks.is_alone else signals_held_back()
        with self._memory.warn.held_back(), signals:
            yield

    def _attempt(self, doing: str, work: Callable[[], T]) -> T | Failure:
        """The result of `work()`. Once training is under way, its error is returned as data."""
        return work() if self._phase is Phase.STARTING else attempt(doing, work)

    def _on_all_ranks(self, doing: str, work: Callable[[], T]) -> T | None:
        """The result of `work()` if it succeeds on every rank, and else a warning and None."""

        def work_together() -> T:
            with self._host.all_or_none():
                if self._host.is_ending and self._phase is not Phase.STARTING:
                    raise InterruptedError("the job was told to stop")
                return work()

        if isinstance(outcome := self._attempt(doing, work_together), Failure):
            self._warn.of_failure(*outcome)
            return None
        return outcome

    # What follows a batch.

    def _make_due(self) -> None:
        self._due |= {"train"} if self._options.probe is None else {"train", "probe"}

    def _new_source(self, source: str) -> Source:
        against = (self._linear_probes, self._probe_samples) if is_validation(source) else ()
        return Source(self._capture, self._options, self._memory.warn, *against)

    def _after_training_batch(self, sums: Source, epoch: int) -> None:
        self._head, self._probe_pass, self._holdouts = None, None, {}
        if not self._schedule.splits_epochs:
            self._reported_training_rows = {}
        if not self._sees_updates:
            self._trained_weights.note(is_before_update=True)
        if self._phase is Phase.STARTING:
            self._phase, self._first_epoch = Phase.FIRST_STEP, epoch
            self._remarks.on_idle_modules()
            self._diagnosis.note_first_batch("train", partial(sums.totals, Ranks()))
        if self._probe.is_filling and not self._host.is_joined:
            fill = partial(self._probe.finish_filling, has_stream_ended=epoch != self._first_epoch)
            with self._undisturbed():
                self._on_all_ranks("Keeping the probe's batches", fill)

    def _after_first_step(self) -> None:
        """The step has shown what to watch, and how to run the probe, whose errors come now."""
        self._phase, opening, self._opening = Phase.TRAINING, self._opening, None
        if self._options.probe is None:
            self._announce()
            return
        with self._host.all_or_none():
            is_ready = self._probe.is_ready()
            self._probe.drop_unwatched_drift()
            self._probe.start_drift(self._updates)
            first_batch = self._probe.first_batch() if is_ready else None
        self._announce()
        if first_batch is not None:
            self._remarks.on_missing_modules("probe", first_batch)
        if opening is not None:
            found = {at: x for at, x in opening.found.items() if at in self._capture.taps}
            opening = opening._replace(found=found, is_opening=True)
            self.write_together(partial(self._reporter.publish, "probe", 0, opening))
        if first_batch is not None:
            self._diagnosis.note_first_batch("probe", lambda: first_batch)

    def _announce(self, *, is_overdue: bool = False) -> None:
        """Give the table of what is watched, and say what runs the probe."""
        call = self._probe.call_name
        line = f"The probe is run by `{call}`." if call else ""
        table = self._capture.announce(self._owner, line and f"\n{line}", is_overdue=is_overdue)
        if table:
            self._outputs.write_text("watched", table, step=0)
            self._announced_call = call
        elif is_overdue and call != self._announced_call:
            self._warn.inform(line)

    # The first phase of a report: pooling over the ranks.

    def _pool_source(self, source: str) -> Pooled:
        """The rows of `source` on all ranks. The last check also finds a rank that has no head."""
        doing = f"Collecting the rows of {self._options.name}_{source}"
        sums = self._sources.pop(source, None) or self._new_source(source)

        def pool() -> tuple[Pooled, bytearray]:
            pooled, notes = self._pool_sums(source, sums), self._host.ranks.notes
            assert notes is not None
            notes.append(pooled.head is not None)
            return pooled, notes

        def with_shared_head() -> Pooled:
            return pooled._replace(head=share_head(pooled.head, self._host.ranks))

        pooled, have_heads = self._on_all_ranks(doing, pool) or (GAP, bytearray())
        if len(set(have_heads)) > 1:
            return self._on_all_ranks(doing, with_shared_head) or GAP
        return pooled

    def _pool_sums(self, source: str, sums: Source) -> Pooled:
        ranks, linear_probes = self._host.ranks, sums.linear_probes
        found = sums.totals(ranks)
        if source == "train":
            self._reported_training_rows = found
            return Pooled(found, self._copy_head())
        head, checksum, were_swapped = sums.weights or (None, None, False)
        if shared := sums.overlap_with_probe(ranks):
            self._remarks.on_overlap(source, shared)
            linear_probes = None if linear_probes and linear_probes.are_of_probe else linear_probes
        elif is_validation(source) and self._options.probe is not None:
            for location in filter(lambda location: location.reads_input, found):
                self._holdouts[source] = found[location].sample, checksum
        has_gap = linear_probes is not None and linear_probes.why_missing is None
        return Pooled(found, head, linear_probes, has_gap=has_gap, were_swapped=were_swapped)

    def _pool_opening(self) -> Pooled | None:
        if self._probe.is_ready():
            done, head = self._run_probe(with_checksum=False)
            return Pooled(done.found, head, holdout=Moments.empty(), extras=self._probe.drift())
        self._warn.inform(
            "The probe has no report before the first step, since the model's weights are lazy, or "
            "only training can show its samples or how to run them."
        )
        return None

    def _pool_probe(self) -> Pooled | None:
        """The probe with its drift, or None if it cannot run yet."""
        is_ready = self._on_all_ranks("Running the probe", self._prepare_probe)
        if is_ready is False:
            return None
        pooled = self._on_all_ranks("Running the probe", self._pool_pass) if is_ready else None
        if pooled is None:
            return GAP
        drift = self._on_all_ranks("Computing `cka_to_start`", self._probe.drift)
        return pooled._replace(extras=drift or {}, has_gap=drift is None)

    def _prepare_probe(self) -> bool:
        is_epochs_end = self._sees_updates and self._options.every_n_steps is None
        has_ended = (is_epochs_end and not self._is_within_epoch) or self._host.is_joined
        self._probe.finish_filling(has_stream_ended=has_ended)
        is_ready = self._probe.is_ready()
        if is_ready and self._phase is not Phase.STARTING:
            self._probe.start_drift(self._updates)
        if not (is_ready or self._probe.is_filling):
            self._remarks.on_no_probe()
        return is_ready

    def _pool_pass(self) -> Pooled:
        """Run the probe, unless the linear probes just have. Validation rows are its holdout."""
        ranks, earlier, holdouts = self._host.ranks, self._probe_pass, self._holdouts
        self._probe_pass, self._holdouts = None, {}
        is_stale = earlier is None or earlier[0].locations != list(self._capture.taps)
        if earlier and not (is_stale or self._sees_updates):
            is_stale = ranks.any(weights_checksum(self._host.model) != earlier[0].checksum)
        if earlier is None or is_stale:
            earlier = self._run_probe(with_checksum=bool(holdouts))
        done, head = earlier
        valid = [x for x, at in holdouts.values() if not ranks.any(at not in (None, done.checksum))]
        return Pooled(done.found, head, holdout=reduce(Moments.merge, valid, Moments.empty()))

    def _run_probe(self, *, with_checksum: bool) -> tuple[ProbePass, Head | None]:
        done = self._probe.run(with_checksum=with_checksum)
        return done, share_head(self._copy_head(), self._host.ranks)

    def _fit_linear_probes(self) -> LinearProbes:
        """Fit on the probe if it has labels, and otherwise on the latest training rows."""
        options, ranks = self._options, self._host.ranks
        if options.targets is False or not options.selection.needs(Need.CLASSIFIER):
            return LinearProbes({})
        if self._probe_may_have_labels and self._probe.is_ready():
            self._probe_pass = self._run_probe(with_checksum=True)
            if usable := usable_labels(self._probe_pass[0].found, options):
                return LinearProbes(fit_linear_probes(usable, options, ranks), are_of_probe=True)
            self._probe_may_have_labels = False
        # With an interval, the rows since the last report could be very few.
        are_few = options.every_n_steps or self._schedule.is_sliver
        found = self._reported_training_rows if are_few else {}
        sums = self._sources.get("train") or self._new_source("train")
        found = found or sums.totals(ranks) or self._reported_training_rows
        if not (usable := usable_labels(found, options)):
            return LinearProbes({}, "this run has no probe or training rows with labels to fit it")
        if ranks.any(self._trained_weights.were_swapped()):
            return LinearProbes({}, "validation uses other weights than training")
        return LinearProbes(fit_linear_probes(usable, options, ranks))

    def _copy_head(self) -> Head | None:
        """Sources that see the same head share one copy, since it can be a whole vocabulary's."""
        if is_sharded(self._host.model):
            self._host.ranks.check()  # The weights are gathered by collectives of their own.
        head = snapshot_head(self._capture.head, self._remarks.on_head_without_norms)
        if not (head and self._head and head.equals(self._head)):
            self._head = head
        return self._head
