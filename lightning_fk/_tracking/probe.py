"""Run the probe through the model, the way that a validation batch goes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_fk._capture.fingerprints import fingerprints, gathered
from lightning_fk._capture.heads import is_sharded
from lightning_fk._capture.host import Forward, Host
from lightning_fk._capture.isolation import (
    checksum_of,
    fixed_randomness,
    overrides_train,
    weights_checksum,
)
from lightning_fk._capture.loaders import (
    NoForwardError,
    batches_of,
    draw_indices,
    forward_on_inputs,
    forward_on_the_first_view,
    has_forward,
    shard,
)
from lightning_fk._capture.reader import Calls, FeatureReader
from lightning_fk._capture.recipe import Recipe
from lightning_fk._capture.tap import Tap
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.head import Head
from lightning_fk._tracking.collector import Collector, Found
from lightning_fk._tracking.options import TrackingOptions

_ROWS_TO_COMPARE = 8


class ProbePass(NamedTuple):
    found: Found  # over all ranks
    head: Head | None
    checksum: int | None  # of this rank's weights
    locations: list[Location]  # that were watched
    fingerprints: Tensor  # of the samples of all ranks


class FirstRows(NamedTuple):
    """Each module's features (n, d) on the probe's first rows, on the CPU."""

    batches: int  # that it took to get them
    inputs_checksum: int  # of those batches
    features: dict[Location, Tensor]


class Probe:
    """Its indices are drawn once, so that every pass sees the same rows. All ranks must call."""

    def __init__(
        self,
        loader: Iterable[Any],
        host: Host,
        reader: FeatureReader[Tap],
        options: TrackingOptions,
        warn: Warner,
    ) -> None:
        model = host.model
        if is_sharded(model):
            raise ValueError(
                "A probe cannot run under FSDP2, where all ranks must make each forward pass "
                "together. Leave `probe=` out, and pass those rows as a validation loader."
            )
        if custom := overrides_train(model):
            warn(
                f"{custom} overrides `train()`. The probe switches to eval mode without calling "
                "it, so as not to disturb training. If it prepares anything for evaluation, "
                "`fk_probe` is wrong: rely on `fk_val`, and leave `probe=` out."
            )
        self._host, self._reader, self._options, self._warn = host, reader, options, warn
        self._loader = loader
        # None until a training step has shown how to run a model that has no `forward`.
        self.forward: Forward | None = forward_on_inputs if has_forward(model) else None
        self.forward = options.probe_forward or self.forward
        self.may_have_labels = options.targets is not False
        with fixed_randomness(host.device):
            # A sampler's own generator may differ between the ranks, so rank 0 decides.
            self._indices = host.ranks.from_first(draw_indices(self._loader))
        if self._indices == []:
            raise ValueError("The probe has no batches. Check its data set and `drop_last`.")

    def run(self, snapshot_head: Callable[[], Head | None], *, with_checksum: bool) -> ProbePass:
        """Each rank runs its share of the batches."""
        host, ranks = self._host, self._host.ranks
        with host.isolated():
            checksum = weights_checksum(host.model) if with_checksum else None
            found, own = self._collect(shard(self._loader, self._indices, ranks.rank, ranks.size))
        locations = list(self._reader.taps)
        return ProbePass(found, snapshot_head(), checksum, locations, gathered(own, ranks))

    def run_first_batch(self) -> Found:
        """On every rank, so that any error comes on all alike."""
        with self._host.isolated():
            return self._collect((batch, 0) for batch in self._first_batches(1))[0]

    def first_rows(self, max_rows: int, batches: int | None = None) -> FirstRows:
        """At most `max_rows`, from `batches` batches or from as many as it takes.

        Each rank runs them all, so that the rows do not depend on the number of ranks.
        """
        checksum = done = 0
        parts: dict[Location, list[Tensor]] = defaultdict(list)
        with self._host.isolated():
            for batch in self._first_batches(batches):
                checksum, done = checksum_of([batch], checksum), done + 1
                for location, calls in self._run(batch).items():
                    for call in calls:
                        room = max_rows - _count_rows(parts[location.unlabelled])
                        parts[location.unlabelled].append(call.kept()[:room].to("cpu", copy=True))
                if batches is None and min(map(_count_rows, parts.values()), default=0) == max_rows:
                    break
        return FirstRows(done, checksum, {at: torch.cat(kept) for at, kept in parts.items()})

    def first_rows_of_any_choice(self, max_rows: int) -> FirstRows:
        """As `first_rows`, also for the modules that the first training step may lead to."""
        finder = self._reader.finder
        if not finder.may_choose_again:
            return self.first_rows(max_rows)
        if finder.plan is None:
            self.first_rows(0, batches=1)
        with finder.watching_spares():
            return self.first_rows(max_rows)

    def needs(self, recipe: Recipe) -> bool:
        """Whether `forward` fails to reach all that is watched, which `recipe` is made to do."""
        by_forward = {}
        with suppress(NoForwardError), self._host.all_or_none():
            by_forward = self.first_rows(_ROWS_TO_COMPARE, batches=1).features
        if self._host.ranks.any(len(by_forward) < len(self._reader.taps)):
            return True
        forward, self.forward = self.forward, recipe
        with suppress(Exception), self._host.all_or_none():
            by_recipe = self.first_rows(_ROWS_TO_COMPARE, batches=1).features
            if not recipe.is_random and any(
                _differ(by_forward[at], x) for at, x in by_recipe.items()
            ):
                self._warn(
                    "`training_step` changes its inputs before it runs the model, and the probe "
                    "calls `forward` on them as they come. If the model needs that change, as with "
                    "a scaling, make it in `probe_forward=`, a function (module, batch)."
                )
        self.forward = forward
        return False

    def _first_batches(self, count: int | None) -> Iterator[Any]:
        return islice(batches_of(self._loader, self._indices), count)

    def _run(self, batch: Any) -> Calls:
        self._host.ranks.check()  # A rank that could not read its batch will not join a collective.
        if self.forward is None:
            raise NoForwardError(
                f"The probe needs a `forward`, and {type(self._host.model).__name__} has none. "
                "Pass `probe_forward=`, a function (module, batch) that runs the model."
            )
        try:
            return self._reader.run(self.forward, batch)
        except NoForwardError:
            if self.forward is not forward_on_inputs:
                raise
            with suppress(TypeError):
                calls = self._reader.run(forward_on_the_first_view, batch)
                self.forward = forward_on_the_first_view
                return calls
            raise

    def _collect(self, batches: Iterable[tuple[Any, int | None]]) -> tuple[Found, list[Tensor]]:
        """The totals of the batches that count, and this rank's fingerprints."""
        reader, own = self._reader, []
        collector = Collector(reader, self._options, {}, self._warn, keeps_rows=True)
        for batch, number in batches:
            calls = self._run(batch)
            if number is not None:
                collector.add(calls, (number,))
                own.append(fingerprints(reader.batch.data))
        found = collector.totals(self._host.ranks)
        self.may_have_labels = any(totals.labelled for totals in found.values())
        return found, own


def _differ(first: Tensor, second: Tensor) -> bool:
    """By more than rounding in half precision explains."""
    first, second = first[: len(second)].double(), second[: len(first)].double()
    return bool((first - second).norm() > 0.05 * second.norm())


def _count_rows(parts: list[Tensor]) -> int:
    return sum(map(len, parts))
