"""What the blocks' outputs and the loss show from batch to batch, and the rule `nonfinite`."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lightning_fk._diagnosis.blocks import INPUT
from lightning_fk._diagnosis.evidence import Suspicion
from lightning_fk._diagnosis.readings import Reading


class Origin(NamedTuple):
    """The first NaN or inf of a run."""

    step: int
    block: str
    place: str  # "input", "output", "loss" or "weights"


class Scales:
    """Follows the outputs of the blocks in the batches of one source, on one rank."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.has_nonfinite_loss = False
        self.growth = 0.0  # of the largest output or the loss, from the first batch to the origin
        self.latest: dict[str, float] = {}  # each block's median scale, in the order of the calls
        self.losses: list[float] = []  # that are finite, since the last report
        self._first: Reading | None = None

    def add(self, readings: Sequence[Reading]) -> None:
        by_block: dict[str, list[float]] = {}
        for reading in readings:
            self._first = self._first or reading
            self.origin = self.origin or self._origin_in(reading)
            if self.origin is None:
                self.growth = self._growth_of(reading)
            if reading.loss is not None and math.isfinite(reading.loss):
                self.losses.append(reading.loss)
            elif reading.loss is not None:
                self.has_nonfinite_loss = True
            for block, scale in reading.scales:
                by_block.setdefault(block, []).append(scale)
        self.latest |= {block: statistics.median(scales) for block, scales in by_block.items()}

    def _origin_in(self, reading: Reading) -> Origin | None:
        assert self._first is not None
        has_bad_input = False
        for block, scale in reading.scales:
            # A block that has returned inf from the start is taken to mask its logits.
            if math.isfinite(scale) or ((block, scale) in self._first.scales and scale > 0):
                has_bad_input = False
            elif block == INPUT:
                has_bad_input = True
            else:
                return Origin(reading.step, block, "input" if has_bad_input else "output")
        if reading.loss is None or math.isfinite(reading.loss):
            return None
        return Origin(reading.step, reading.scales[-1][0] if reading.scales else "", "loss")

    def _growth_of(self, reading: Reading) -> float:
        assert self._first is not None
        pairs = (reading.largest_scale, self._first.largest_scale), (reading.loss, self._first.loss)
        return max((abs(now / first) for now, first in pairs if now and first), default=0.0)


def nonfinite(origin: Origin, source: str, quote: str = "") -> Suspicion:
    """`quote` is a clause on a curve."""
    block, batch = origin.block, "training" if source == "train" else source
    what, remedy = {
        "input": (
            f"the input of {block!r}",
            "Look for NaN or inf in the data, and in its scaling.",
        ),
        "output": (
            f"the output of {block!r}",
            "Look in that module for a log, a root or a division that can meet 0, a row that is "
            "all masked, or an overflow in half precision. If it is the first to run, a gradient "
            "of the step before may be at fault, which `torch.autograd.detect_anomaly()` finds.",
        ),
        "loss": (
            f"the loss, after {block!r}",
            "Look in the loss for a log, a root or a division that can meet 0, a batch whose "
            "labels are all ignored, or NaN in the targets.",
        ),
        "weights": (
            f"the weights of {block!r}",
            "Run under `torch.autograd.detect_anomaly()` to find the operation. Check the data.",
        ),
    }[origin.place]
    symptom = f"NaN or inf first shows in {what}, in a {batch} batch{quote and ': ' + quote}"
    return Suspicion("nonfinite", block, origin.step, symptom, remedy)
