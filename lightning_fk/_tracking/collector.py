"""The accumulators of one source, from one report to the next."""

from collections.abc import Iterable, Mapping

from lightning_fk._capture.reader import Calls
from lightning_fk._stats.accumulator import Accumulator, Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.labels import LabelAccumulator
from lightning_fk._stats.ranks import Ranks
from lightning_fk._stats.supervised import LinearProbe
from lightning_fk._tracking.options import TrackingOptions

Found = dict[Location, Totals]  # for each module that ran


class Collector:
    """One Accumulator for each of `locations`. Any `linear_probes` are scored on their rows."""

    def __init__(
        self,
        locations: Iterable[Location],
        options: TrackingOptions,
        linear_probes: Mapping[Location, LinearProbe],
    ) -> None:
        self._accumulators = {}
        for location in locations:
            labels = LabelAccumulator(options.max_classes, linear_probes.get(location))
            self._accumulators[location] = Accumulator(
                normalize=options.normalize,
                keeps_raw=location.reads_input,  # for the head's norms
                labels=None if options.targets is False else labels,
            )

    def add(self, calls: Calls) -> None:
        for location, accumulator in self._accumulators.items():
            for rows in calls[location]:
                accumulator.add(rows)

    def totals(self, ranks: Ranks) -> Found:
        """Those of the rows so far on all `ranks`, each of which must call."""
        pooled = {at: accumulator.totals(ranks) for at, accumulator in self._accumulators.items()}
        return {at: totals for at, totals in pooled.items() if totals.sample.width}
