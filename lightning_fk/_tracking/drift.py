"""How far the kernel has moved since the start of training."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from lightning_fk._capture.isolation import has_lazy_weights, weights_checksum
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner, check_format_version
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import unit_length
from lightning_fk._stats.similarity import linear_cka
from lightning_fk._tracking.probe import FirstRows, Probe

_FORMAT_VERSION = 1


class DriftBaseline(NamedTuple):
    """The features of the probe's first rows as they were at `step`."""

    step: int
    rows: FirstRows

    @classmethod
    def take(
        cls, model: nn.Module, probe: Probe, max_rows: int, step: int, warn: Warner
    ) -> DriftBaseline:
        """Keep the features as they are now. All ranks must call."""
        if has_lazy_weights(model):
            raise ValueError(
                "`drift=True` needs the features before training, but the model has lazy weights "
                "that do not exist yet. Run one batch through it before training."
            )
        if step:
            warn(
                "The checkpoint holds no first features, so `cka_to_start` is measured from step "
                f"{step}, where this run starts."
            )
        before, rows = weights_checksum(model), probe.first_rows_of_any_choice(max_rows)
        if weights_checksum(model) != before:
            warn(
                "The model changed its own weights while `drift=True` ran the probe, as one does "
                "that initialises them from its first batch. Run that batch before training."
            )
        return cls(step, rows)

    def as_data(self) -> dict[str, Any]:
        modules = [at.as_data() | {"features": rows} for at, rows in self.rows.features.items()]
        own = {"step": self.step, **self.rows._asdict()}
        return own | {"version": _FORMAT_VERSION, "features": modules}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> DriftBaseline:
        subject = "The stored state for `cka_to_start`"
        check_format_version(subject, data.get("version"), _FORMAT_VERSION, callback="monitor")
        features = {
            Location(module["name"], module["reads_input"]): module["features"].cpu()
            for module in data["features"]
        }
        return cls(data["step"], FirstRows(data["batches"], data["inputs_checksum"], features))

    def only_of(self, locations: Iterable[Location]) -> DriftBaseline:
        wanted = {location.unlabelled for location in locations}
        features = {at: rows for at, rows in self.rows.features.items() if at in wanted}
        return self._replace(rows=self.rows._replace(features=features))

    def rows_now(self, probe: Probe) -> FirstRows:
        """The same rows with the present weights. All ranks must call."""
        count = max(map(len, self.rows.features.values()), default=0)
        return probe.first_rows(count, self.rows.batches)

    def similarity(self, now: FirstRows, tap: Tap, normalize: bool, warn: Warner) -> float | None:
        """The linear CKA between the features at `tap` then and `now`, if they compare."""
        location = tap.location.unlabelled
        first, last = self.rows.features.get(location), now.features.get(location)
        if first is None and last is None:
            return None
        if first is None and tap.is_optional:
            say = warn.inform if tap.location.layer else warn
            say(
                f"`cka_to_start` is left out for {location.name!r}, which was chosen only after "
                "the start. To have it in a new run, name it in `head=` or `layers=`."
            )
            return None
        if now.inputs_checksum != self.rows.inputs_checksum:
            reason = (
                "the probe's batches are not those that it gave at the start. Use a loader with "
                "the same data, order and batch size each time, and no random augmentation"
            )
        elif first is None or last is None or first.shape != last.shape:
            reason = (
                f"{location.name!r} does not give the rows that were kept at the start. Keep the "
                "modules, `transform` and `mask` the same when you resume"
            )
        else:
            pair = first, last
            return float(linear_cka(*(map(unit_length, pair) if normalize else pair)))
        warn(f"`cka_to_start` is left out: {reason}.")
        return None
