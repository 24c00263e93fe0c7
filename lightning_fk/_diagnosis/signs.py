"""What one rank notes of each batch for the diagnosis.

It makes no collective and no wait, but to sample sharded weights. Their ranks train in lockstep.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_fk._diagnosis.blocks import BlockWatcher, loss_in
from lightning_fk._diagnosis.course import CHECK_INTERVAL, Course
from lightning_fk._diagnosis.readings import Notes, Reading, send
from lightning_fk._diagnosis.rows import RecentRows, SpreadRows, with_next_tokens
from lightning_fk._diagnosis.scales import Origin, Scales
from lightning_fk._diagnosis.weights import Samples
from lightning_fk._features.capture import Calls, Capture
from lightning_fk._features.modules import is_within
from lightning_fk._features.sharding import reshard
from lightning_fk._features.taps import Tap
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows


class Loss(NamedTuple):
    """What a step has returned, which may hold its loss."""

    output: Any = None
    factor: float = 1.0  # that undoes the loop's division by the batches of an update


class Share(NamedTuple):
    """What one rank gives to the report of a source. It is on the CPU."""

    training_origin: Origin | None
    origin: Origin | None
    losses: list[float]
    recent: dict[Location, Rows | None]  # training rows, for a validation source
    latest: Rows | None  # the very last of those at the main module
    sample: Rows | None  # the source's own there


class Signs:
    """Notes wait on the device for 25 batches, and are read one batch after they were sent."""

    def __init__(self, capture: Capture[Tap], course: Course, *, watches_blocks: bool) -> None:
        self.watcher, self.course = BlockWatcher(capture.host), course
        self._capture, self._watches_blocks = capture, watches_blocks
        ranks = capture.host.ranks
        self._is_first, self._ranks = ranks.is_first, ranks.size
        self._notes: dict[str, list[Notes]] = {}
        self._sent: dict[str, Callable[[], tuple[list[Reading], Samples]]] = {}
        self._have_sent: set[str] = set()
        self._scales: dict[str, Scales] = {}
        self._recent: dict[Location, RecentRows] = {}
        self._samples: dict[str, SpreadRows] = {}
        self._has_trained = False

    @property
    def main(self) -> Location | None:
        """The head's input, or else the last watched layer."""
        head = self._capture.head
        return head.location if head else next(reversed(self._capture.taps), None)

    def scales(self, source: str) -> Scales:
        return self._scales.setdefault(source, Scales())

    def before_training_batch(self) -> None:
        """The weights start from the first, since a loop may load them until then."""
        if not self._has_trained:
            self._has_trained = True
            reshard(self._capture.host.model)  # FSDP2's whole weights may be in half precision.
            (weights := self.course.weights).refresh()
            is_asked = self._is_first and not self.course.evidence.batches
            if (is_asked or weights.is_sharded) and weights.look_trained(self._capture.host.ranks):
                self.course.evidence.is_pretrained |= is_asked
            self._send("train")
            self._receive("train")

    def add(self, source: str, step: int, loss: Loss) -> bool:
        """Take the watcher's notes of a batch. Returns whether earlier batches have been read."""
        calls, returned = self.watcher.take()
        notes = self._notes.setdefault(source, [])
        value = returned if loss.output is None else loss_in(loss.output)
        notes.append(Notes(step, calls, value, loss.factor))
        is_due = len(notes) >= CHECK_INTERVAL or source not in self._have_sent
        has_read = self._send(source) if is_due else self._receive(source)
        if len(notes) == 1 and source == "train":
            self.course.note_gradients()
            self.course.batches_of_update = max(self.course.batches_of_update, loss.factor)
        return has_read

    def add_rows(self, source: str, calls: Calls, batch: Any) -> None:
        """Keep a few rows of a batch of training or validation."""
        main = self.main
        for location, own in calls.items():
            if location.reads_input:
                own = [with_next_tokens(call, batch) for call in own]
            if source == "train":
                if location not in self._recent:
                    self._recent[location] = RecentRows(self._ranks)
                self._recent[location].add(own)
            elif location == main:
                self._samples.setdefault(source, SpreadRows(self._ranks)).add(own)

    def catch_up(self, source: str) -> None:
        """Read all batches of `source` so far, and for training the weights as they are."""
        if self._notes.get(source) or (source == "train" and self._has_trained):
            self._send(source)
        self._receive(source)

    def share(self, source: str) -> Share:
        """This rank's part of a report, after which `source` starts afresh."""
        for name in dict.fromkeys(["train", source]):
            self.catch_up(name)
        scales, sample = self.scales(source), self._samples.pop(source, None)
        losses, scales.losses = scales.losses, []
        recent = {at: rows.rows() for at, rows in self._recent.items()} if sample else {}
        origins = self.scales("train").origin, scales.origin
        latest = (
            self._recent[main].latest_rows() if (main := self.main) and main in recent else None
        )
        return Share(*origins, losses, recent, latest, sample.rows() if sample else None)

    def forget(self, source: str) -> None:
        """Drop what is left of an evaluation."""
        for kept in (self._notes, self._sent, self._scales, self._samples):
            kept.pop(source, None)
        self._have_sent.discard(source)

    def _send(self, source: str) -> bool:
        """Returns whether earlier notes have been read."""
        weights, samples, notes = self.course.weights, {}, self._notes.pop(source, [])
        self._have_sent |= {source} if notes else set()
        if source == "train":
            weights.refresh()
            # This comes before the first rank's own work, whose failure would leave others waiting.
            if self._is_first or weights.is_sharded:
                samples = weights.samples(self._capture.host.ranks)
            self.watcher.follow(weights.blocks if self._watches_blocks else {})
        has_read = self._receive(source)
        self._sent[source] = send(notes, samples)
        return has_read

    def _receive(self, source: str) -> bool:
        if (read := self._sent.pop(source, None)) is None:
            return False
        readings, samples = read()
        if readings:
            self.scales(source).add(readings)
        if source == "train" and self._is_first:
            ran = () if self.watcher.sees_blocks else self._capture.finder.modules_that_ran
            blocks = self.course.weights.blocks
            unseen = [block for block in blocks if any(is_within(name, block) for name in ran)]
            self.course.add(readings, samples, unseen)
        return True
