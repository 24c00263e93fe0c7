"""The probe over a run: where its samples come from, its passes, and its drift."""

from contextlib import suppress
from functools import partial
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._features.batches import count_samples
from lightning_fk._features.capture import Capture
from lightning_fk._features.host import Host
from lightning_fk._features.layers import has_lazy_weights
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._output.curves import Scalars, is_validation
from lightning_fk._probe.drawing import Samples, StreamStart, drawn_from, is_indexed
from lightning_fk._probe.drift import DriftBaseline
from lightning_fk._probe.fingerprints import weights_checksum
from lightning_fk._probe.isolation import TraceLeftError, fixed_randomness
from lightning_fk._probe.probe import Probe
from lightning_fk._probe.runner import Runner
from lightning_fk._ranks import Ranks
from lightning_fk._stats.decomposition import Location
from lightning_fk._tracking.failures import EarlierError, Failure, Job, shared_out
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.sources import Found, Source


class ProbePass(NamedTuple):
    found: Found  # over all ranks
    checksum: int | None  # of this rank's weights
    locations: list[Location]  # that were watched


class ProbeSource:
    """The `probe` of a run's options, if it has one. All ranks must call each method."""

    def __init__(
        self,
        host: Host,
        options: TrackingOptions,
        memory: Memory,
        capture: Capture[Tap],
        runner: Runner,
        warn: Warner,
    ) -> None:
        self._host, self._options, self._memory = host, options, memory
        self._capture, self._runner, self._warn = capture, runner, warn
        self._probe: Probe | None = None
        self._stream: StreamStart | None = None  # while its batches are still coming
        self._has_run = False
        if isinstance(options.probe, int):
            self._take(memory.drawn_probe)
        elif options.probe is not None:
            with fixed_randomness(host.device):
                self._take(Samples.of(options.probe, host.ranks))

    @property
    def call_name(self) -> str | None:
        """What runs the probe, such as "validation_step", once that is known."""
        return self._probe.call.name if self._probe and self._probe.call else None

    @property
    def is_filling(self) -> bool:
        """Whether the probe waits for the first batches of a stream."""
        return self._stream is not None

    def draw(self, loaders: list[Any]) -> None:
        """If `probe` is a number, draw that many samples from the `loaders` of the training set."""
        size, host = self._options.probe, self._host
        if not isinstance(size, int):
            return
        self._probe = None
        if len(loaders) == 1 and is_indexed(loaders[0]):
            with host.all_or_none(), self._runner.isolated(None, Samples(loaders[0]).state):
                samples = drawn_from(loaders[0], size, host.ranks)
            self._take(samples)
        else:
            self._stream = StreamStart(size, host.ranks)

    def note_batch(self, source: str, batch: Any) -> None:
        """See a batch before the step can change it. The ranks need not call this together."""
        if source == "train" and self._stream is not None:
            self._stream.add(batch)
        elif is_validation(source) and self._probe is not None:
            self._probe.note_evaluation_batch(batch)

    def finish_filling(self, *, has_stream_ended: bool) -> None:
        """Take a stream's batches as the probe, if there are enough or no more will come."""
        if (stream := self._stream) is not None and (has_stream_ended or stream.is_full()):
            self._stream = None
            self._take(stream.samples())

    def is_ready(self) -> bool:
        """Whether the probe can run now. Raises if no safe way to run it will ever be known."""
        if self._probe is None:
            return False
        if self._has_run or has_lazy_weights(self._host.model):
            return not self._host.ranks.any(not self._probe.prepare())
        checksum = weights_checksum(self._host.model)
        self._has_run = not self._host.ranks.any(not self._probe.prepare())
        if self._has_run:
            self._probe.run_first_batch()
        if weights_checksum(self._host.model) != checksum:
            raise TraceLeftError(
                "The model changed its own weights while the probe ran, as one does that "
                "initialises them from its first batch. Run that batch before training."
            )
        return self._has_run

    def first_batch(self) -> Found:
        """The totals of the first batch on this rank alone."""
        assert self._probe is not None
        source = Source(self._capture, self._options, self._warn)
        source.add(self._probe.run_first_batch(), (0,))
        return source.totals(Ranks())

    def run(self, *, with_checksum: bool) -> ProbePass:
        """A pass over all samples, of which each rank runs its share."""
        assert self._probe is not None
        source = Source(self._capture, self._options, self._warn, keeps_rows=True)
        indices = dict(enumerate(indices_by_batch(self._probe.samples)))
        self._probe.run(lambda calls, at: source.add(calls, (at,), indices=indices.get(at)))
        found = source.totals(self._host.ranks)
        checksum = self._probe.weights_checksum() if with_checksum else None
        return ProbePass(found, checksum, list(self._capture.taps))

    def fingerprints(self) -> Tensor | None:
        """A hash of each sample, or None if there is no probe yet."""
        return self._probe.fingerprints() if self._probe else None

    def start_drift(self, step: int) -> None:
        """Keep the features as they are at `step`, unless drift has a start or none is possible."""
        options, memory = self._options, self._memory
        if not options.drift or memory.baseline is not None:
            return
        if has_lazy_weights(self._host.model):
            raise ValueError(
                "`drift=True` needs the features before training, but the model has lazy weights "
                "that do not exist yet. Run one batch through it before training."
            )
        if not self.is_ready():
            return
        assert self._probe is not None
        taps, most_rows = self._capture.taps.values(), options.max_drift_rows
        memory.baseline = DriftBaseline.take(self._probe, taps, options.pool, most_rows, step)
        if step:
            self._warn(
                f"`cka_to_start` is measured from step {step}. The probe could not run before "
                "that, and no checkpoint holds earlier features."
            )

    def drop_unwatched_drift(self) -> None:
        """Forget the first features of modules that training has shown to be the wrong ones."""
        if (baseline := self._memory.baseline) and baseline.step == 0 and self._options.drift:
            self._memory.baseline = baseline.only_of(self._capture.taps)

    def drift(self) -> dict[str, Scalars]:
        """`cka_to_start` by layer, for the modules whose rows can be compared."""
        baseline, options, probe = self._memory.baseline, self._options, self._probe
        if baseline is None or probe is None or not options.drift:
            return {}
        now = baseline.rows_now(probe)

        def compare(tap: Tap) -> float | str | None:
            is_matched = tap.location.unlabelled not in probe.unmatched
            return baseline.similarity(now, tap, options.pool, options.normalize, is_matched)

        sizes = {at: rows.numel() for at, rows in now.features.items()}
        jobs = {
            at: Job("Comparing", sizes.get(at.unlabelled, 0), partial(compare, tap))
            for at, tap in self._capture.taps.items()
        }
        outcomes, scalars = shared_out(jobs, self._host.ranks), {}
        for at in jobs:
            if isinstance(outcome := outcomes[at], Failure):
                raise EarlierError(outcome.cause)
            if isinstance(outcome, str):
                self._warn(f"`cka_to_start` is left out{outcome}.")
            elif outcome is not None:
                scalars[at.layer] = {"cka_to_start": outcome}
        return scalars

    def _take(self, samples: Samples | None) -> None:
        if isinstance(self._options.probe, int):
            self._memory.drawn_probe = samples
        if samples is not None:
            forward = self._options.probe_forward
            self._probe = Probe(samples, forward, self._capture, self._runner, self._warn)


def indices_by_batch(samples: Samples) -> list[Tensor]:
    """The index in the data set of each batch's samples, or an empty list if that is not known.

    A list of batches that the user gave is its own data set.
    """
    is_batched = getattr(samples.loader, "batch_sampler", None) is not None
    if samples.indices and (is_batched or isinstance(samples.indices[0], list)):
        with suppress(TypeError, ValueError):  # The keys of a data set need not be numbers.
            return [torch.tensor(list(map(index, x)), device="cpu") for x in samples.indices]
    if isinstance(samples.loader, list | tuple) and not samples.are_training_batches:
        sizes: Any = list(map(count_samples, samples.loader))
        if all(sizes):
            return list(torch.arange(sum(sizes), device="cpu").split(sizes))
    return []
