"""What a report has measured, as the rules read it."""

from collections.abc import Mapping
from typing import NamedTuple

from lightning_fk._diagnosis.evidence import Suspicion
from lightning_fk._output.curves import Scalars, tag
from lightning_fk._output.findings import number
from lightning_fk._stats.decomposition import Decomposition, Location
from lightning_fk._stats.labels import ByClass, Labelled
from lightning_fk._stats.supervised import LinearProbe


class Measured(NamedTuple):
    """One module in one report, over all ranks."""

    location: Location
    prefix: str  # of its logged names, such as "fk_val/body"
    step: int
    kernel: Decomposition
    labelled: Labelled | None  # None unless its labels are usable
    of_labels: Scalars  # with the `alignment`, whether that is logged or not
    by_class: ByClass | None
    linear_probe: LinearProbe | None  # that was fitted on other rows

    def suspicion(
        self, kind: str, symptom: str, curves: Mapping[str, float], remedy: str, *, is_sure: bool
    ) -> Suspicion:
        """A suspicion at this module. `symptom` is a clause, and `curves` are quoted after it."""
        name, side = self.location.name, "input" if self.location.reads_input else "output"
        quotes = " and ".join(f"{tag(self.prefix, x)} is {number(curves[x])}" for x in curves)
        sentence = f"At the {side} of {name!r}, {symptom}: {quotes}"
        quoted = {(self.location.layer, curve): value for curve, value in curves.items()}
        return Suspicion(kind, name, self.step, sentence, remedy, is_sure, quoted)
