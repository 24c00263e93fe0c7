"""From a model and a batch to rows. Tracking, shaping and the analysis tools all read by this."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic

from torch import Tensor

from lightning_fk._capture.choice import Stage
from lightning_fk._capture.compilation import HOOK_GUARDS
from lightning_fk._capture.cuda_graphs import AfterCompiledCalls
from lightning_fk._capture.finder import Finder
from lightning_fk._capture.host import Forward, Host
from lightning_fk._capture.modules import find_place, listed
from lightning_fk._capture.options import CaptureOptions
from lightning_fk._capture.pairing import Batch, ModelTraits, Pairing, UnpairedError
from lightning_fk._capture.repeats import Repeats
from lightning_fk._capture.selection import capped, distinct
from lightning_fk._capture.survey import Survey
from lightning_fk._capture.table import table_line, table_of
from lightning_fk._capture.watchlist import T, WatchList
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows, check_affordable

Calls = dict[Location, list[Rows]]  # the rows of each call of each module, in one step


class FeatureReader(Generic[T]):
    """Hooks the modules that `options` name or that a step shows, until `close`.

    For each step: `look_at` its batch, `listen`, run the model, `take` the calls, and `select` from
    them. `tap` says what is kept of a call. If it `forgives`, a module that the user did not name
    is dropped where it would cause an error. If it `defers_errors`, only `take` raises them.
    """

    def __init__(
        self,
        host: Host,
        options: CaptureOptions,
        warn: Warner,
        tap: type[T],
        *,
        forgives: bool = False,
    ) -> None:
        self._host, self._options, self._rank = host, options, host.ranks.rank
        self._warn, self._warn_on_first_rank = warn, warn.only_if(self._rank == 0)
        self._watched = WatchList(host, options, tap, forgives)
        self.finder = Finder(host, options, self._watched, warn, with_graph=tap.keeps_graph)
        # Compiled code must notice the hooks that come after the first step.
        self._release_guards = HOOK_GUARDS.held_by(self)
        if self._watched.lacks_blocks:
            self._warn_on_first_rank(
                f"`layers='auto'` found no repeated blocks in {type(host.model).__name__}. Name "
                "modules from `named_modules()` instead."
            )
        self._traits = ModelTraits.of(host.model)
        self._pairings: dict[tuple[Location, Stage], Pairing] = {}
        self._never_repeat: set[tuple[Location, Stage, int]] = set()
        self._stage, self.batch, self._may_survey = Stage.PROBE, Batch(), False
        self._earlier_batches: list[tuple[Batch, Calls]] = []  # of this step
        self.defers_errors = False
        self._error: Exception | None = None
        self._after_compiled_calls: dict[Stage, AfterCompiledCalls] = {}
        self._table = ""
        self._announced: list[Location] | None = None

    @property
    def taps(self) -> dict[Location, T]:
        return self._watched.taps

    @property
    def head(self) -> T | None:
        return next((tap for at, tap in self.taps.items() if at.reads_input), None)

    def look_at(self, batch: Any, stage: Stage) -> None:
        """Begin a step. The batch's mask and targets are found before the step can change them."""
        for location in self._watched.follow_names():
            if self._watched.is_chosen(location):
                self.finder.start_over()
            elif find_place(self._host.model, location.name) is None:
                self._warn_on_first_rank(
                    f"The model no longer has a module {location.name!r}, so nothing is watched or "
                    "shaped there. Name one that keeps its name when it is replaced."
                )
        self.finder.stop()
        self._stage, self._may_survey, self._earlier_batches = stage, True, []
        self._error = None
        if stage not in self._after_compiled_calls:  # A model can be compiled at any hook.
            outermost = self._host.outermost
            self._after_compiled_calls[stage] = AfterCompiledCalls(
                outermost, self._copy_from_graphs
            )
        self.replace_batch(batch)

    def replace_batch(self, batch: Any) -> None:
        """For a step whose batch is known only afterwards. None is no batch."""
        self.batch = Batch()
        with self._deferring_errors():
            self.batch = Batch() if batch is None else Batch.of(batch, self._options)

    def next_batch(self, batch: Any) -> None:
        """Within a step, the calls from now on are on `batch`."""
        with self._deferring_errors():
            self._earlier_batches.append((self.batch, self._take_from_taps()))
        self.replace_batch(batch)
        if self.finder.survey is not None:
            self.finder.survey.batch += 1
        self.listen()

    def listen(self, only_if: Callable[[], bool] | None = None) -> None:
        """Keep the calls from now on, or only those during which `only_if()` holds."""
        if self._may_survey:
            self._may_survey = False
            self.finder.start(self._stage, self.batch.data)
        if (survey := self.finder.survey) is not None:
            survey.counts, survey.only_if = True, only_if
        for tap in self.taps.values():
            tap.defers_errors = self.defers_errors
            tap.listen(only_if)

    def pause(self) -> None:
        if self.finder.survey is not None:
            self.finder.survey.counts = False
        for tap in self.taps.values():
            tap.is_listening = False

    def discard(self) -> None:
        """End a step that has failed."""
        self.finder.stop()
        self.batch, self._earlier_batches = Batch(), []
        for tap in self.taps.values():
            tap.discard()

    def take(self, loss: Tensor | None = None) -> Calls:
        """End the step, and return every row, paired with its mask and its target.

        Give the `loss` if backward has yet to run. In training, all ranks must call.
        """
        survey = self.finder.stop(loss)
        batches = [*self._earlier_batches, (self.batch, self._take_from_taps())]
        self._earlier_batches = []
        if survey is not None:
            self._learn_from(survey, [calls for _, calls in batches])
        error, self._error = self._error, None
        if error is not None:
            raise error
        found: Calls = {location: [] for location in self.taps}
        lines = {}
        for location, tap in self.taps.items():
            for batch, calls in batches:
                raw = self._distinct(tap, calls.get(location, []))
                try:
                    found[location] += [self._pairing(tap).paired(x, batch, len(raw)) for x in raw]
                except UnpairedError as cause:
                    self.give_up(location, cause)
                    raw = []
                if self._announced != list(self.taps) and (raw or location not in lines):
                    call = (raw[-1], found[location][-1]) if raw else None
                    reason = self._watched.reasons[location]
                    lines[location] = table_line(tap, reason, self._options.pool, batch, call)
        if lines and any(found.values()):
            self._table = table_of(
                [lines[at] for at in sorted(lines, key=lambda at: at.layer != "")]
            )
        return found

    def run(self, forward: Forward, batch: Any) -> Calls:
        """Run `forward(model, batch)` the way that validation would, and `take` its calls."""
        batch = self._host.transfer(batch)
        self.look_at(batch, Stage.PROBE)
        self.listen()
        try:
            with self._host.precision():
                forward(self._host.model, batch)
            return self.take()
        except BaseException:
            self.discard()
            raise

    def without(self, repeats: Repeats | None, calls: Calls) -> Calls:
        """The rows of `calls` that are no `repeats`."""
        if repeats is None:
            return calls
        return {at: [self._without(repeats, at, call) for call in calls[at]] for at in calls}

    def select(self, calls: Calls, place: tuple[int, ...]) -> Calls:
        """At most `max_rows` of the rows of `calls`.

        `place` tells the batch from others. It seeds the choice, which a resumed run thus repeats.
        """
        if most := self._options.max_rows:
            calls = {at: capped(calls[at], most, hash((self._rank, *place))) for at in calls}
        return calls

    def reproducible(self, location: Location) -> Location | None:
        """`location`, if its features can be read again there, as those of a transform cannot."""
        return location.unlabelled if self.taps[location].transform is None else None

    def announce(self, owner: object) -> str | None:
        """After a step, log the table of what is watched and return it, unless it has been said."""
        if not self._table or self._announced == list(self.taps):
            return None
        table, self._table, self._announced = self._table, "", list(self.taps)
        head = "" if self.head is None else f": the head is {self.head.location.name!r}"
        is_chosen = self._options.head is None
        advice = " Pass `head=` or `layers=` to choose other features." if is_chosen else ""
        self._warn_on_first_rank.announce(f"{owner}{head}.{advice}\n{table}")
        return table

    def give_up(self, location: Location, cause: Exception) -> None:
        """Stop reading a module that the user did not name, and say why."""
        tap, warn = self.taps[location], self._warner_for(location)
        tap.failure = tap.failure or cause
        say = warn.inform if location.layer else warn
        say(f"{location.name!r} is not watched from here on. {tap.failure}")

    def those_that_ran(self, but: str = "") -> str:
        """A sentence for an error about the module `but`."""
        names = [name for name in self.finder.modules_that_ran if name != but]
        return f" These did run: {listed(names)}." if names else ""

    def close(self) -> None:
        self.finder.stop()
        self._watched.close()
        self._release_guards()
        for after_calls in self._after_compiled_calls.values():
            after_calls.remove()

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.defers_errors:
                raise
            self._error = error

    def _copy_from_graphs(self) -> None:
        with self._deferring_errors():
            for tap in self.taps.values():
                tap.copy_from_graphs()

    def _warner_for(self, location: Location) -> Warner:
        """Nothing is said of a spare, which has no reason to be watched yet."""
        return self._warn_on_first_rank.only_if(bool(self._watched.reasons[location]))

    def _take_from_taps(self) -> Calls:
        return {location: self._take_from(tap) for location, tap in self.taps.items()}

    def _take_from(self, tap: T) -> list[Rows]:
        name = tap.location.name
        try:
            calls = tap.take()
            check_affordable(tap.width.value, self._options.max_width, f"The features of {name!r}")
        except Exception as error:
            may_pass = self.defers_errors and not isinstance(error, TypeError | ValueError)
            if may_pass or not tap.is_optional:
                raise
            tap.failure = tap.failure or error
        if tap.failure is not None:
            self.give_up(tap.location, tap.failure)
            return []
        if tap.layout.is_unclear:
            self._warner_for(tap.location)(tap.layout.doubt_about(name))
        return calls

    def _learn_from(self, survey: Survey, batches: list[Calls]) -> None:
        """Give the modules that `survey` leads to the calls that they have missed."""
        for tap in self.finder.conclude(survey, self._stage):
            for index, calls in enumerate(batches):
                tap.listen()
                values = survey.values_at(tap.location, tap.place, index, live=tap.keeps_graph)
                if any(value is None for value in values):
                    self._warn.inform(f"The first batch is left out at {tap.location.name!r}.")
                    values = []
                for value in values:
                    tap.keep(value)
                calls[tap.location] = self._take_from(tap)
        for tap in self.taps.values():
            self._pairing(tap).order = survey.order_at(tap.location, tap.place, tap.transform)

    def _pairing(self, tap: T) -> Pairing:
        pairing = self._pairings.get((tap.location, self._stage))
        if pairing is None or pairing.tap is not tap:
            pairing = Pairing(tap, self._options, self._traits, self._warner_for(tap.location))
            self._pairings[tap.location, self._stage] = pairing
        return pairing

    def _distinct(self, tap: T, calls: list[Rows]) -> list[Rows]:
        """Comparing makes a GPU's host wait, so it is not tried again where it found nothing."""
        kind = tap.location, self._stage, len(calls)
        if len(calls) < 2 or tap.keeps_graph or kind in self._never_repeat:
            return calls
        if len(found := distinct(calls)) == len(calls):
            self._never_repeat.add(kind)
        return found

    def _without(self, repeats: Repeats, location: Location, call: Rows) -> Rows:
        count = repeats.rows_before(call.features)
        if count is not None and not (count and self._pairing(self.taps[location]).samples_moved):
            return call.at(slice(count))
        self._warn(
            f"{repeats.cause} on this rank, and the rows at {location.name!r} cannot be told from "
            "the others, so they count twice. Use a data set that the ranks share evenly, or a "
            "`probe=`, which is never padded.",
            topic="padding",
        )
        return call
