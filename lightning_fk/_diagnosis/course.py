"""The course of the weights and of the loss over the training batches."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lightning_fk._diagnosis.evidence import Evidence, Suspicion
from lightning_fk._diagnosis.readings import Reading
from lightning_fk._diagnosis.weights import Samples, Weights
from lightning_fk._features.host import Host
from lightning_fk._features.modules import is_within
from lightning_fk._output.findings import number

CHECK_INTERVAL, BATCHES_OF_A_LEAP = 25, 100
_LEAST_SCALE = 0.3  # of a standard initialisation, since adapters and gates start near zero


class Leap(NamedTuple):
    """The largest relative change of a block's weights within 100 batches."""

    size: float = 0.0
    block: str = ""  # the first that went about as far as any
    step: int = 0
    median: float = 0.0  # over the blocks, frozen ones too
    median_block: str = ""  # the first that went as far as that


class Course:
    """What the rules `exploding` and `not_learning` read. Only the first rank follows it."""

    def __init__(self, host: Host, weights: Weights, evidence: Evidence, name: str) -> None:
        self.host, self.weights, self.evidence = host, weights, evidence
        self.step = self.batches = 0  # The batches are counted from the last resume.
        self.changes: dict[str, float] = {}  # the `weight_change` of each block that trains
        self.moved: set[str] = set()  # the blocks in which any weight has
        self.moving: set[str] = set()  # the weights that did in the later half of the batches
        self.with_gradient: set[str] = set()  # the weights that had one after a recent batch
        self.spoilt_block: str | None = None  # the first whose weights are not finite
        self.idle: Counter[str] = Counter()  # each weight's batches with a graph since it moved
        self.leap = self.largest_leap = Leap()
        self.first_speed = self.speed = 0.0  # the leap for each batch
        self.batches_of_update = 1.0
        self.highest_rate = 0.0
        self.warm_up_end = 0  # the batches when a learning rate was last seen low or rising
        self.lowest_loss, self.highest_loss = math.inf, -math.inf
        self.name = name
        self._losses: deque[float] = deque(maxlen=CHECK_INTERVAL)
        self._recent: deque[tuple[int, Samples]] = deque()  # each with the batches until then
        self._trained: set[str] = set()  # the weights that have required a gradient
        self._last_moved: dict[str, int] = {}  # for each weight, by the count of batches
        self._order: dict[str, None] = {}  # of the blocks, as they run

    @property
    def loss(self) -> float | None:
        """The median over the last 25 batches."""
        return statistics.median(self._losses) if self._losses else None

    def add(self, readings: Sequence[Reading], samples: Samples, unseen: Collection[str]) -> None:
        """`samples` are of the weights after `readings`. Blocks that are `unseen` ran too."""
        evidence, weights = self.evidence, self.weights.by_name
        for reading in readings:
            self.step = reading.step
            self._order |= dict.fromkeys(block for block, _ in reading.scales)
            if reading.loss is not None and math.isfinite(reading.loss):
                self._losses.append(reading.loss)
                self.lowest_loss = min(self.lowest_loss, reading.loss)
                self.highest_loss = max(self.highest_loss, reading.loss)
        if evidence.first_loss is None and self._losses:
            evidence.first_loss = self._losses[0]
        evidence.batches += len(readings)
        self.batches += len(readings)
        runs = Counter(block for reading in readings for block in reading.blocks_with_graph)
        runs.update(dict.fromkeys(unseen, len(readings)))
        samples = {name: sample for name, sample in samples.items() if name in weights}
        last = self._recent[-1][1] if self._recent else {}
        for name, sample in samples.items():
            weight = weights[name]
            if len(start := evidence.start_weights.get(name, ())) != len(sample):
                start = evidence.start_weights[name] = sample
            if not np.array_equal(sample, start, equal_nan=True):
                self.moved.add(weight.block)
            if weight.tensor.requires_grad:
                self._trained.add(name)
            is_still = np.array_equal(sample, last.get(name, sample))
            if not is_still:
                self._last_moved[name] = self.batches
            is_idle = is_still and weight.tensor.requires_grad
            # A weight that is in no module is taken to be used in every batch.
            count = len(readings) if weight.block == name else runs[weight.block]
            self.idle[name] = self.idle[name] + count if is_idle else 0
        self.moving = {name for name, at in self._last_moved.items() if 2 * at > self.batches}
        self._note_rates()
        self._measure(samples)

    def note_gradients(self) -> None:
        """Call it at the end of a batch, since a loop may clear them before it validates."""
        weights = self.weights.by_name
        self.with_gradient = {name for name in weights if weights[name].tensor.grad is not None}

    def first_of(self, modules: Collection[str]) -> str:
        """The one whose block runs first, or else that comes first in the model."""
        blocks = [*self._order, *(weight.block for weight in self.weights.by_name.values())]
        inside = (x for block in blocks for x in modules if is_within(x, block))
        return next(inside, next(iter(modules)))

    def blocks_until(self, module: str) -> list[str]:
        """The blocks that run before `module` or are a part of it."""
        blocks = [x for x in self._order or self.weights.blocks if x in self.weights.blocks]
        own = [i for i, x in enumerate(blocks) if is_within(x, module) or is_within(module, x)]
        return blocks[: own[-1] + 1] if own else blocks

    def learning_rate(self) -> str:
        """Words for it, with its highest value so far if the loop shows its optimisers."""
        return f"learning rate of {self.highest_rate:.3g}" if self.highest_rate else "learning rate"

    def quoting(self, found: Suspicion, block: str) -> Suspicion:
        """`found` with the `weight_change` of `block`."""
        if block not in self.changes:
            return found
        quote = f"{self.name}_train/{block}/weight_change is {number(self.changes[block])}"
        quoted = {(block, "weight_change"): self.changes[block]}
        return found._replace(symptom=f"{found.symptom}: {quote}", quoted=quoted)

    def _note_rates(self) -> None:
        for group in self.host.parameter_groups() or ():
            rate = float(group.get("lr") or 0)
            peak = float(group.get("max_lr", group.get("initial_lr")) or 0)
            if rate < peak / 2 or rate > self.highest_rate:
                self.warm_up_end = self.batches
            self.highest_rate = max(self.highest_rate, rate)

    def _measure(self, samples: Samples) -> None:
        weights, recent = self.weights, self._recent
        trained = [name for name in samples if name in self._trained]
        names = [name for name in trained if weights.by_name[name].is_matrix] or trained
        self.changes = weights.change(self.evidence.start_weights, samples, names)
        spoilt = {weights.by_name[n].block for n in trained if not np.isfinite(samples[n]).all()}
        if spoilt := spoilt & self.moved:
            self.spoilt_block = self.spoilt_block or self.first_of(sorted(spoilt))
        while len(recent) > 1 and self.batches - recent[0][0] > BATCHES_OF_A_LEAP:
            recent.popleft()
        if recent and not spoilt:
            batches, before = recent[0]
            names = [name for name in names if len(before.get(name, ())) == len(samples[name])]
            self._note_leaps(weights.change(before, samples, names, _LEAST_SCALE), batches)
        # A loop may report after every batch, and the samples of all would take much room.
        if len(recent) > 2 and self.batches - recent[-2][0] <= CHECK_INTERVAL:
            recent.pop()
        recent.append((self.batches, samples))

    def _note_leaps(self, leaps: dict[str, float], since: int) -> None:
        if leaps := {block: leap for block, leap in leaps.items() if not math.isnan(leap)}:
            size = max(leaps.values())
            block = self.first_of([block for block, leap in leaps.items() if leap >= size / 3])
            blocks = {x.block for x in self.weights.by_name.values() if x.is_matrix} | leaps.keys()
            median = statistics.median_low(leaps.get(name, 0.0) for name in blocks)
            median_block = self.first_of([name for name in leaps if leaps[name] >= median])
            self.leap = Leap(size, block, self.step, median, median_block)
            self.largest_leap = max(self.largest_leap, self.leap)
            self.speed = size / max(self.batches - since, 1)
            if self.batches <= CHECK_INTERVAL + 1:
                self.first_speed = self.speed
