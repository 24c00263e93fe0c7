"""How far the kernel has moved since the start of training."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from lightning_fk._features.taps import Tap
from lightning_fk._probe.fingerprints import checksum_of
from lightning_fk._probe.probe import FirstRows, Probe
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import unit_length
from lightning_fk._stats.similarity import LEAST_POINTS, linear_cka
from lightning_fk._stored import check_format_version

_FORMAT_VERSION = 2  # Version 1 has no `recipes`.


class DriftBaseline(NamedTuple):
    """The features of the probe's first rows as they were at `step`."""

    step: int
    rows: FirstRows
    recipes: dict[Location, int]  # for each module, a checksum of how its rows were made

    @classmethod
    def take(
        cls, probe: Probe, taps: Iterable[Tap], pool: str | None, max_rows: int, step: int
    ) -> DriftBaseline:
        """Keep the features as they are now. All ranks must call."""
        recipes = {tap.location.unlabelled: _recipe_of(tap, pool) for tap in taps}
        return cls(step, probe.first_rows(max_rows), recipes)

    def as_data(self) -> dict[str, Any]:
        modules = [
            at.as_data() | {"features": rows, "recipe": self.recipes.get(at)}
            for at, rows in self.rows.features.items()
        ]
        own = {"step": self.step, **self.rows._asdict()}
        return own | {"version": _FORMAT_VERSION, "features": modules}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> DriftBaseline:
        subject = "The stored state for `cka_to_start`"
        check_format_version(subject, data.get("version"), _FORMAT_VERSION, callback="monitor")
        modules = {Location(x["name"], x["reads_input"]): x for x in data["features"]}
        features = {at: module["features"].cpu() for at, module in modules.items()}
        recipes = {at: x["recipe"] for at, x in modules.items() if x.get("recipe") is not None}
        rows = FirstRows(data["batches"], data["inputs_checksum"], features)
        return cls(data["step"], rows, recipes)

    def only_of(self, locations: Iterable[Location]) -> DriftBaseline:
        wanted = {location.unlabelled for location in locations}
        features = {at: rows for at, rows in self.rows.features.items() if at in wanted}
        return self._replace(rows=self.rows._replace(features=features))

    def rows_now(self, probe: Probe) -> FirstRows:
        """The same rows with the present weights. All ranks must call."""
        count = max(map(len, self.rows.features.values()), default=0)
        return probe.first_rows(count, self.rows.batches)

    def similarity(
        self, now: FirstRows, tap: Tap, pool: str | None, normalize: bool, is_matched: bool
    ) -> float | str | None:
        """The linear CKA between the features at `tap` then and `now`, or None if it never ran.

        A string ends a sentence on why they cannot be compared, and says what to do.
        The rows are paired by their place, for which they must be `is_matched` with the batch.
        """
        location, name = tap.location.unlabelled, tap.location.name
        first, last = self.rows.features.get(location), now.features.get(location)
        if first is None and last is None:
            return None
        if first is None and tap.is_optional:
            return (
                f" for {name!r}, which was chosen only after the start. To have it in a new run, "
                "name it in `head=` or `layers=`"
            )
        if now.inputs_checksum != self.rows.inputs_checksum:
            return (
                ": the probe's batches are not those that it gave at the start. Use a loader with "
                "the same data, order and batch size each time, and no random augmentation"
            )
        is_made_alike = self.recipes.get(location) in (None, _recipe_of(tap, pool))
        if first is None or last is None or first.shape != last.shape or not is_made_alike:
            return (
                f": {name!r} does not give the rows that were kept at the start. Keep the modules, "
                "`transform`, `pool` and `mask` the same when you resume"
            )
        if not is_matched and tap.transform is None:
            return (
                f" for {name!r}, whose rows are not the probe's samples or tokens. The model may "
                "choose and order them anew, as a detector does. Name an earlier module in "
                "`layers=`, or if the rows are fixed, give it a `transform=` that returns them"
            )
        if len(first) < LEAST_POINTS:
            return (
                f": it needs {LEAST_POINTS} rows, and {name!r} has {len(first)}. Use a larger "
                "probe and `max_drift_rows`"
            )
        pair = first, last
        return float(linear_cka(*(map(unit_length, pair) if normalize else pair)))


def _recipe_of(tap: Tap, pool: str | None) -> int:
    """A checksum of `pool` and of the names and constants in the code of the tap's transform."""
    code = getattr(tap.transform, "__code__", None)
    parts = () if code is None else (code.co_names, code.co_consts[bool(tap.transform.__doc__) :])
    return checksum_of([str(pool), str(tap.transform is None), parts])
