"""The features of the probe's first rows, kept to be compared with later ones."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from lightning_fk._messages import check_format_version
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import unit_length
from lightning_fk._stats.similarity import linear_cka

_FORMAT_VERSION = 1


class Snapshot(NamedTuple):
    """Each module's features (n, d) on the probe's first rows, on the CPU."""

    step: int
    batches: int  # of the probe, that it took to get them
    inputs_checksum: int  # of those batches
    features: dict[Location, Tensor]

    def as_data(self) -> dict[str, Any]:
        modules = [source._asdict() | {"features": rows} for source, rows in self.features.items()]
        return self._asdict() | {"version": _FORMAT_VERSION, "features": modules}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Snapshot:
        subject = "The checkpoint's state for FeatureKernelMonitor"
        check_format_version(subject, data.get("version"), _FORMAT_VERSION, callback="monitor")
        features = {Location(m["name"], m["reads_input"]): m["features"] for m in data["features"]}
        return cls(data["step"], data["batches"], data["inputs_checksum"], features)

    def why_not_comparable(self, now: Snapshot, module: Location) -> str | None:
        if now.inputs_checksum != self.inputs_checksum:
            return (
                "the probe's batches are not those that it gave at the start. Use a loader with "
                "the same data, order and batch size each time, and no random augmentation"
            )
        first, last = self.features.get(module), now.features.get(module)
        if first is None or last is None or len(first) != len(last):
            return (
                f"{module.name!r} does not give the rows that were kept at the start. Keep the "
                "modules, `transform` and `mask` the same when you resume"
            )
        return None

    def similarity(self, now: Snapshot, module: Location, *, normalize: bool) -> float:
        pair = self.features[module], now.features[module]
        return float(linear_cka(*(map(unit_length, pair) if normalize else pair)))
