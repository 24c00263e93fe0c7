"""The probe over a run: its opening report, and its later ones with their holdout and drift."""

from contextlib import nullcontext, suppress
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor

from lightning_fk._capture.fingerprints import overlap
from lightning_fk._capture.host import Host
from lightning_fk._capture.isolation import (
    Weights,
    copy_of_weights,
    fixed_randomness,
    has_lazy_weights,
    is_cheap_to_copy,
    using_weights,
    weights_checksum,
)
from lightning_fk._capture.loaders import NoForwardError
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.tap import Tap
from lightning_fk._capture.training_set import probe_from
from lightning_fk._stats.moments import Moments
from lightning_fk._tracking.drift import DriftBaseline
from lightning_fk._tracking.heads import HeadCopies
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.probe import Probe, ProbePass
from lightning_fk._tracking.publisher import Publisher
from lightning_fk._tracking.report import Scalars


class Holdout(NamedTuple):
    """The rows of a validation source at the head."""

    moments: Moments
    checksum: int | None  # of the weights
    fingerprints: list[Tensor]


class ProbeSource:
    """Without a probe, its methods do nothing. All ranks must call each.

    Only the first training step shows which modules to watch, and how to run a model that has no
    `forward`. So the weights before that step are copied, and measured after it.
    """

    def __init__(
        self,
        host: Host,
        options: TrackingOptions,
        memory: Memory,
        reader: FeatureReader[Tap],
        publisher: Publisher,
        heads: HeadCopies,
    ) -> None:
        self._host, self._options, self._memory = host, options, memory
        self._reader, self._publisher, self._heads = reader, publisher, heads
        self._warn = memory.warn.only_if(host.ranks.rank == 0)
        self._probe = self._new_probe()
        self._start: tuple[int, Weights] | None = None  # its step, until it has been measured
        self._was_tried = self._baseline_has_spares = False
        # These two hold until the next training batch.
        self._pass: ProbePass | None = None
        self.holdouts: dict[str, Holdout] = {}

    @property
    def probe(self) -> Probe | None:
        """None also while it waits for the first training step."""
        return None if self._reader.finder.wants_a_recording else self._probe

    def start_training(self, step: int, loaders: list[Any]) -> None:
        """Before the first step. `loaders` are those of the training batches."""
        host, options, memory = self._host, self._options, self._memory
        if options.probe is None:
            return
        memory.recipe = None
        with host.all_or_none():
            if isinstance(options.probe, int):
                with fixed_randomness(host.device):
                    memory.drawn_probe = probe_from(loaders, options.probe)
            probe = self._probe = self._new_probe(self._probe)
        assert probe is not None
        # A step that is recorded runs uncompiled, which a model with a `forward` is spared.
        may_need_it = isinstance(options.probe, int) and not self._reader.finder.compiles()
        records = options.probe_forward is None and (probe.forward is None or may_need_it)
        self._reader.finder.wants_a_recording = records
        if step and (memory.baseline or not options.drift):
            return
        if not host.ranks.any(not is_cheap_to_copy(host.model)):
            self._start = step, copy_of_weights(host.model)
        elif probe.forward is not None and not has_lazy_weights(host.model):
            self.start_drift(step)
            with suppress(NoForwardError):
                self._open(step)
        elif options.drift:
            self.start_drift(step)
        else:
            self._warn.inform(
                "The probe has no report before the first step, since the model's weights are "
                "lazy, or it has no `forward` and is too large to copy."
            )

    def start_drift(self, step: int) -> None:
        """Keep the features as they are, unless training goes on from an earlier start."""
        if self._options.drift and self._probe is not None and self._memory.baseline is None:
            arguments = self._host.model, self._probe, self._options.max_drift_rows, step
            with self._host.all_or_none():
                self._memory.baseline = DriftBaseline.take(*arguments, self._warn)
            self._baseline_has_spares = self._reader.finder.may_choose_again

    def try_early(self) -> None:
        """After a sanity check, bring out any error of a probe that needs no training step."""
        if self._probe and self._probe.forward and not isinstance(self._options.probe, int):
            self._try()

    def end_step(self) -> None:
        """After a training step. Only the first leaves anything to do."""
        start, self._start = self._start, None
        if self._probe is None or (self._was_tried and start is None):
            return
        with nullcontext() if start is None else using_weights(self._host.model, start[1]):
            self._settle_forward(self._probe)
            self._try()
            if start is not None:
                self.start_drift(start[0])
                self._open(start[0])

    def note_training_batch(self) -> None:
        baseline = self._memory.baseline
        if baseline and self._baseline_has_spares and not self._reader.finder.may_choose_again:
            self._memory.baseline = baseline.only_of(self._reader.taps)
            self._baseline_has_spares = False
        self._pass, self.holdouts = None, {}

    def labelled_pass(self) -> ProbePass | None:
        """A pass to fit linear probes on, which the next report then reuses."""
        probe = self.probe
        if probe is None or not probe.may_have_labels or has_lazy_weights(self._host.model):
            return None
        self._pass = probe.run(self._heads.shared, with_checksum=True)
        return self._pass

    def report(
        self, step: int, *, weights_may_have_moved: bool = False, is_opening: bool = False
    ) -> Scalars:
        """By the pass that the linear probe needed, or by a new one.

        The validation rows that were just reported are its holdout, if the weights are the same.
        """
        earlier, holdouts, guard = self._pass, self.holdouts, self._publisher.guard
        self._pass, self.holdouts, probe = None, {}, self._probe if is_opening else self.probe
        if probe is None:
            if self._probe is None and self._options.probe is not None:
                self._warn.inform(
                    f"`probe={self._options.probe}` is drawn when training starts, so this run has "
                    "no probe. To have one without training, pass a DataLoader."
                )
            return {}

        def run() -> tuple[ProbePass, Moments]:
            ranks, model = self._host.ranks, self._host.model
            done = earlier if earlier and earlier.locations == list(self._reader.taps) else None
            if done and weights_may_have_moved:
                done = None if ranks.any(weights_checksum(model) != done.checksum) else done
            done = done or probe.run(self._heads.shared, with_checksum=bool(holdouts))
            valid = [
                moments
                for source, (moments, checksum, samples) in holdouts.items()
                if not ranks.any(checksum not in (None, done.checksum))
                and not self.overlaps(source, done.fingerprints, samples)
            ]
            return done, reduce(Moments.merge, valid, Moments.empty())

        if (outcome := guard.attempt("Running the probe", run)) is None:
            return self._publisher.publish_gap("probe", step)
        (found, head, *_), holdout = outcome
        drift = guard.attempt("Computing `cka_to_start`", lambda: self._measure_drift(probe))
        flags = {"has_gap": drift is None, "is_opening": is_opening}
        return self._publisher.publish(
            "probe", step, found, head, drift or {}, to_score=None, holdout=holdout, **flags
        )

    def overlaps(self, source: str, of_probe: Tensor, own: list[Tensor]) -> bool:
        if count := overlap(of_probe, own, self._host.ranks):
            self._warn(
                f"The probe holds {count:,} of the samples of {source!r}, so those are no test of "
                "it. The linear probe's score and the holdout are left out. Draw the probe from "
                "the training set.",
                topic=f"the probe overlaps {source}",
            )
        return count > 0

    def _new_probe(self, made_before: Probe | None = None) -> Probe | None:
        given, memory = self._options.probe, self._memory
        loader = memory.drawn_probe if isinstance(given, int) else given
        if loader is None:
            return None
        if made_before is not None and loader is given:
            return made_before
        probe = Probe(loader, self._host, self._reader, self._options, self._warn)
        probe.forward = memory.recipe or probe.forward
        return probe

    def _open(self, step: int) -> None:
        if step == 0:
            self.report(step, is_opening=True)

    def _settle_forward(self, probe: Probe) -> None:
        finder = self._reader.finder
        recorder, finder.recorder, finder.wants_a_recording = finder.recorder, None, False
        if recorder is not None:
            recipe = recorder.recipe(tap.place.path for tap in self._reader.taps.values())
            if not self._host.ranks.any(recipe is None) and recipe and probe.needs(recipe):
                probe.forward = self._memory.recipe = recipe

    def _try(self) -> None:
        """Once, and only after the model has run: a first call may initialise its weights."""
        if self._probe is not None and not self._was_tried:
            self._was_tried = True
            with self._host.all_or_none():
                found = self._probe.run_first_batch()
            self._publisher.explain_missing("probe", found)
            self._publisher.note_first_batch("probe", lambda: found)

    def _measure_drift(self, probe: Probe) -> dict[str, Scalars]:
        """`cka_to_start` by layer, for those that can be compared."""
        baseline, ranks, scalars = self._memory.baseline, self._host.ranks, {}
        if baseline is None or not self._options.drift:
            return {}
        now = baseline.rows_now(probe)
        for location, tap in self._reader.taps.items() if ranks.rank == 0 else ():
            value = baseline.similarity(now, tap, self._options.normalize, self._warn)
            if value is not None:
                scalars[location.layer] = {"cka_to_start": value}
        return ranks.from_first(scalars)
