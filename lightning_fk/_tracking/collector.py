"""The accumulators of one source, from one report to the next."""

from collections import defaultdict
from collections.abc import Mapping

from lightning_fk._capture.reader import Calls, FeatureReader
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._stats.accumulator import Accumulator, Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.energy import RowEnergy
from lightning_fk._stats.labels import Classifiers, LabelAccumulator
from lightning_fk._stats.ranks import Ranks, WidthsDifferError
from lightning_fk._stats.sample import RowSampler
from lightning_fk._stats.summaries import OF_CLASSIFIERS, OF_ROWS
from lightning_fk._stats.views import ViewAccumulator
from lightning_fk._tracking.guard import ReadingError
from lightning_fk._tracking.options import TrackingOptions

Found = dict[Location, Totals]  # for each module that ran


class Collector:
    """One Accumulator for each module of `reader`. Any `classifiers` are scored on their rows."""

    def __init__(
        self,
        reader: FeatureReader[Tap],
        options: TrackingOptions,
        classifiers: Mapping[Location, Classifiers],
        warn: Warner,
        *,
        keeps_rows: bool = False,
    ) -> None:
        self._reader, self._options, self._warn = reader, options, warn
        self._classifiers = classifiers
        self._keeps_rows = keeps_rows and options.selection.has_any(OF_CLASSIFIERS)
        self._samplers: dict[Location, RowSampler] = defaultdict(RowSampler)
        self._views: dict[Location, ViewAccumulator] = {}
        self._accumulators: dict[Location, Accumulator] = {}
        self.failure: str | None = None  # of a batch, without which the totals would be wrong

    def add(self, calls: Calls, place: tuple[int, ...]) -> None:
        """`place` tells the batch from the others, and ends in its number."""
        if self.failure is not None:
            return
        for location, its_calls in self._reader.select(calls, place).items():
            for rows in its_calls:
                accumulator, width = self._accumulators.get(location), rows.features.shape[-1]
                # Only a module that has been replaced can have another width.
                if accumulator is None or accumulator.moments.width != width:
                    accumulator = self._accumulators[location] = self._new(location, width)
                accumulator.add(rows)
            if location in self._views:
                self._views[location].add(calls[location])
            if self._keeps_rows:
                self._samplers[location].add(its_calls, place[-1])

    def totals(self, ranks: Ranks) -> Found:
        """Those of the rows so far on all `ranks`, each of which must call."""
        if self.failure is not None:
            raise ReadingError(self.failure)
        if not ranks.is_alone and self._reader.finder.agree() and self._accumulators:
            self._warn(
                f"Rank {ranks.rank} chose other modules than the first did, so its rows are "
                "missing from this report. Name them with `head=` and `layers=`."
            )
        taps = self._reader.taps
        optional = [location for location, tap in taps.items() if tap.is_optional]
        failures = ranks.gather(*(taps[at].failure is not None for at in optional))
        failed = {at for at, on_ranks in zip(optional, failures, strict=True) if any(on_ranks)}
        found = {}
        for location in [at for at in taps if at not in failed]:
            try:
                accumulator = self._accumulators.get(location) or self._new(location, 0)
                found[location] = self._completed(location, accumulator.totals(ranks), ranks)
            except WidthsDifferError as error:
                if location not in optional:
                    raise
                self._reader.give_up(location, error)
        for location in failed:
            self._reader.give_up(location, ValueError("Another rank could not read it."))
        return {location: totals for location, totals in found.items() if totals.sample.width}

    def _completed(self, location: Location, totals: Totals, ranks: Ranks) -> Totals:
        if location in self._views:
            totals = totals._replace(lidar=self._views[location].lidar(ranks))
        if self._keeps_rows and (labelled := totals.labelled):
            outputs = labelled.rows.width - labelled.width
            kept = self._samplers[location].of_all(ranks, labelled.width, outputs)
            totals = totals._replace(kept=kept)
        return totals

    def _new(self, location: Location, width: int) -> Accumulator:
        options, (fit, neighbours) = self._options, self._classifiers.get(location, Classifiers())
        fits = fit is not None and fit.classes is not None and fit.width == width
        labels = LabelAccumulator(
            options.max_classes, Classifiers(fit, neighbours) if fits else None
        )
        if "lidar" in options.selection.names:
            self._views[location] = ViewAccumulator(normalize=options.normalize)
        return Accumulator(
            normalize=options.normalize,
            keeps_raw=location.reads_input,  # for the head's norms
            labels=None if options.targets is False else labels,
            energy=RowEnergy() if options.selection.has_any(OF_ROWS) else None,
        )
