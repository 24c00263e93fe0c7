"""The sums of one source's rows, from one report to the next."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._features.capture import Calls, Capture
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._probe.fingerprints import (
    fingerprints,
    gathered,
    joined,
    overlap,
    overlaps_beyond_chance,
)
from lightning_fk._ranks import Ranks, WidthsDifferError
from lightning_fk._stats.accumulator import Accumulator, Magnitudes, RowEnergy, Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.head import Head
from lightning_fk._stats.labels import Classifiers, LabelAccumulator
from lightning_fk._stats.sample import RowSampler
from lightning_fk._stats.summaries import Need
from lightning_fk._stats.views import ViewAccumulator
from lightning_fk._tracking.failures import EarlierError, Failure
from lightning_fk._tracking.labels import LinearProbes
from lightning_fk._tracking.options import TrackingOptions

Found = dict[Location, Totals]  # for each module that ran
# This many training samples are enough to recognise the training set in validation.
_MOST_FINGERPRINTS = 1024


class Weights(NamedTuple):
    """What is kept of the weights that a source's rows were made with."""

    head: Head | None
    checksum: int | None  # of this rank's weights, if they are to be compared with a probe's
    were_swapped: bool  # for others than training has, such as an average


class Source:
    """One Accumulator for each module of `capture`. Any `linear_probes` are scored on their rows.

    Given `probe_samples`, the probe's fingerprints, it counts the samples that are among those.
    If it `keeps_rows`, it also keeps some of the rows themselves, for leave-one-out scores.
    """

    def __init__(
        self,
        capture: Capture[Tap],
        options: TrackingOptions,
        warn: Warner,
        linear_probes: LinearProbes | None = None,
        probe_samples: Tensor | None = None,
        *,
        keeps_rows: bool = False,
    ) -> None:
        self.linear_probes = linear_probes
        self.weights: Weights | None = None
        self._capture, self._options, self._warn = capture, options, warn
        self._keeps_rows = keeps_rows and options.selection.needs(Need.CLASSIFIER)
        self._samplers: dict[Location, RowSampler] = defaultdict(RowSampler)
        self._views: dict[Location, ViewAccumulator] = {}
        self._accumulators: dict[Location, Accumulator] = {}
        self._failure: Failure | None = None
        self._probe_samples = probe_samples
        self._fingerprints: list[Tensor] = []
        self._fingerprints_wanted: float = 0
        if probe_samples is not None or (
            linear_probes and linear_probes.training_samples is not None
        ):
            self._fingerprints_wanted = math.inf
        elif linear_probes is None and options.selection.needs(Need.CLASSIFIER):
            self._fingerprints_wanted = _MOST_FINGERPRINTS

    def note_weights(self, weights: Weights) -> None:
        """Call it in the first batch, since weight averaging may swap them back by the last."""
        self.weights = weights

    def spoil(self, failure: Failure) -> None:
        """Note that a batch is missing, without which the totals would be wrong."""
        self._failure = self._failure or failure

    def overlap_with_probe(self, ranks: Ranks) -> int:
        """The samples that are also the probe's, or 0 if they are very few. All must call."""
        if self._probe_samples is None:
            return 0
        return overlap(gathered(self._fingerprints, ranks), self._probe_samples)

    def add(
        self, calls: Calls, place: tuple[int, ...], batch: Any = None, indices: Tensor | None = None
    ) -> None:
        """Add the rows of one `batch`. `place` tells it from the others, and ends in its number.

        `indices` are those of its samples in their data set.
        """
        if self._failure is not None:
            return
        if self._fingerprints_wanted > 0:
            self._note_samples(batch, calls)
        for location, its_calls in self._capture.select(calls, place).items():
            if its_calls:
                accumulator = self._accumulators.get(location)
                width = its_calls[0].features.shape[-1]
                # Only a module that has been replaced can have another width.
                if accumulator is None or accumulator.width != width:
                    accumulator = self._accumulators[location] = self._new(location, width)
                accumulator.add(its_calls)
            if location in self._views:
                self._views[location].add(calls[location])
            if self._keeps_rows:
                is_whole = its_calls is calls[location]  # A cap on the rows also reorders them.
                self._samplers[location].add(its_calls, place[-1], indices if is_whole else None)

    def totals(self, ranks: Ranks) -> Found:
        """The totals of the rows so far on all `ranks`, each of which must call."""
        if self._failure is not None:
            raise EarlierError(self._failure.cause)
        if not ranks.is_alone and self._capture.finder.agree() and self._accumulators:
            self._warn(
                f"Rank {ranks.rank} chose other modules than the first did, so its rows are "
                "missing from this report. Name them with `head=` and `layers=`."
            )
        taps, own = self._capture.taps, joined(self._fingerprints)
        training = self.linear_probes.training_samples if self.linear_probes else None
        accumulators = {
            at: self._accumulators.get(at) or self._new(at, 0)
            for at, tap in taps.items()
            if not (tap.is_optional and tap.failure is not None)
        }
        outlines = [accumulators[at].outline() if at in accumulators else None for at in taps]
        everyones = ranks.gather_objects((None if training is None else own, *outlines))
        samples, *of_modules = zip(*everyones, strict=True)
        found = {}
        for (at, tap), of_ranks in zip(list(taps.items()), of_modules, strict=True):
            if not all(of_ranks):
                self._capture.give_up(at, ValueError("Another rank could not read it."))
                continue
            try:
                found[at] = self._completed(at, accumulators[at].totals(ranks, of_ranks), ranks)
            except WidthsDifferError as error:
                if not tap.is_optional:
                    raise
                self._capture.give_up(at, error)
        is_known = training is not None and overlaps_beyond_chance(torch.cat(samples), training)
        return {
            location: totals._replace(fingerprints=own, were_fitted_on=is_known)
            for location, totals in found.items()
            if totals.sample.width
        }

    def _note_samples(self, batch: Any, calls: Calls) -> None:
        """Keep the fingerprints of a batch, unless they are of no use since it has no targets."""
        has_targets = any(rows.targets is not None for own in calls.values() for rows in own)
        if has_targets or self._probe_samples is not None:
            self._fingerprints.append(hashes := fingerprints(batch))
            self._fingerprints_wanted -= len(hashes) or _MOST_FINGERPRINTS

    def _completed(self, location: Location, totals: Totals, ranks: Ranks) -> Totals:
        if location in self._views:
            totals = totals._replace(lidar=self._views[location].lidar(ranks))
        if self._keeps_rows and (labelled := totals.labelled):
            outputs = labelled.rows.width - labelled.width
            kept = self._samplers[location].of_all(ranks, outputs)
            totals = totals._replace(kept=kept)
        return totals

    def _new(self, location: Location, width: int) -> Accumulator:
        options, classifiers = self._options, self.linear_probes.fits if self.linear_probes else {}
        own = classifiers.get(location, Classifiers())
        fits = own.linear is not None and own.linear.width == width
        labels = LabelAccumulator(options.max_classes, own if fits else None)
        if "lidar" in options.selection.names:
            self._views[location] = ViewAccumulator(normalize=options.normalize)
        return Accumulator(
            normalize=options.normalize,
            keeps_raw=location.reads_input,  # for the head's norms
            labels=None if options.targets is False else labels,
            energy=RowEnergy() if options.selection.needs(Need.ROW_ENERGY) else None,
            magnitudes=Magnitudes() if options.selection.needs(Need.MAGNITUDES) else None,
        )
