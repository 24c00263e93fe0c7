"""From a model and a batch to rows. Tracking, shaping and the analysis tools all read by this.

    with capture.step(batch, stage) as step:
        ...  # the model runs
        calls = step.rows()

The hooks are on the model only within the block.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic

import torch
from torch import Tensor

from lightning_fk._features.batches import Batch
from lightning_fk._features.choice import Stage
from lightning_fk._features.declared import ModelTraits
from lightning_fk._features.fewer_rows import capped
from lightning_fk._features.finder import Finder, Looker
from lightning_fk._features.hooks import Hook, MethodWrapper
from lightning_fk._features.host import Host
from lightning_fk._features.marks import MarkReader
from lightning_fk._features.modules import find_place, is_copy_of, is_within
from lightning_fk._features.options import CaptureOptions
from lightning_fk._features.pairing import Pairing, UnpairedError
from lightning_fk._features.references import Standing, are_own
from lightning_fk._features.repeats import Repeats
from lightning_fk._features.sharding import is_shown_to_be_whole
from lightning_fk._features.trace import Trace
from lightning_fk._features.watchlist import T, WatchList, table_line, table_of
from lightning_fk._messages import Warner, listed
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows, check_affordable
from lightning_fk._torch import compiled_methods, hold_hook_guards

Calls = dict[Location, list[Rows]]  # the rows of each call of each module, in one step


class Capture(Generic[T]):
    """Reads the modules that `options` name or that a step shows, until `close`.

    `tap` says what is kept of a call. If the capture `forgives`, a module that the user did not
    name is dropped where it would cause an error.
    """

    def __init__(
        self,
        host: Host,
        options: CaptureOptions,
        runner: Looker,
        warn: Warner,
        tap: type[T],
        *,
        forgives: bool = False,
    ) -> None:
        self.host, self.options, self.keeps_graph = host, options, tap.keeps_graph
        self._rank, self._peers = host.ranks.rank, host.ranks.peers
        self._warn, self._warn_on_first_rank = warn, warn.only_if(host.ranks.is_first)
        self._watched = WatchList(host, options, tap, forgives)
        self.finder = Finder(host, options, self._watched, runner, warn)
        self.close = hold_hook_guards(self)
        if self._watched.lacks_blocks:
            self._warn_on_first_rank(
                f"`layers='auto'` found no repeated blocks in {type(host.model).__name__}. Name "
                "modules from `named_modules()` instead."
            )
        self._traits = ModelTraits.of(host.model)
        self.marks = marks if (marks := MarkReader(host.model)).is_needed else None
        self._pairings: dict[tuple[Location, Stage], Pairing] = {}
        self._shown_to_be_whole: set[Location] = set()
        self._compiled_calls: dict[Stage, _AfterCompiledCalls] = {}
        self._table = ""
        self._announced: list[Location] | None = None

    @property
    def taps(self) -> dict[Location, T]:
        return self._watched.taps

    @property
    def head(self) -> T | None:
        return next((tap for at, tap in self.taps.items() if at.reads_input), None)

    def step(self, batch: Any, stage: Stage, only_if: Callable[[], bool] | None = None) -> Step:
        """A context that counts the model's calls, or those during which `only_if()` holds."""
        for location in self._watched.follow_names():
            if self._watched.is_chosen(location):
                self.finder.start_over()
            elif find_place(self.host.model, location.name) is None:
                self._warn_on_first_rank(
                    f"The model no longer has a module {location.name!r}, so nothing is watched or "
                    "shaped there. Name one that keeps its name when it is replaced."
                )
        if self.marks is not None and self.marks.is_outdated:
            self.marks = MarkReader(self.host.model)
        if stage not in self._compiled_calls:  # A model can be compiled at any hook.
            methods = compiled_methods(self.host.outermost)
            # Lightning's steps are called once for a batch.
            methods = [method for method in methods if not method[1].endswith("_step")]
            self._compiled_calls[stage] = _AfterCompiledCalls([] if self.keeps_graph else methods)
        return Step(self, batch, stage, only_if, self._compiled_calls[stage])

    def paired(self, batches: list[tuple[Batch, Calls]], stage: Stage) -> Calls:
        """The rows of one step's `batches`, each with its mask and its target."""
        found: Calls = {}
        taps, orders, lines = self.taps, self.finder.orders(stage), {}
        is_announced = self._announced == list(taps)
        for location, tap in taps.items():
            pairing, found[location] = self._pairing(tap, stage), []
            if location in orders:
                pairing.note_order(orders[location])
            for batch, calls in batches:
                raw = pairing.without_repeated_calls(calls.get(location, []))
                try:
                    found[location] += pairing.paired(raw, batch)
                except UnpairedError as cause:
                    self.give_up(location, cause)
                    raw = []
                if not is_announced and (raw or location not in lines):
                    call = (raw[-1], found[location][-1]) if raw else None
                    reason, pool = self._watched.reasons[location], self.options.pool
                    lines[location] = table_line(tap, reason, pool, batch, call, pairing.mask_name)
        # The probe's batches may differ from the user's own, which the table is about.
        if lines and any(found.values()) and not (stage is Stage.PROBE and self._table):
            self._table = table_of([lines[at] for at in sorted(lines, key=lambda x: x.layer != "")])
        return found

    def take(self, tap: T) -> list[Rows]:
        """The checked rows of the calls that `tap` has kept. An optional tap may be given up."""
        name = tap.location.name
        try:
            calls = tap.take()
            check_affordable(tap.width.value, self.options.max_width, f"The features of {name!r}")
            if calls and not (self._peers.is_alone or tap.location in self._shown_to_be_whole):
                is_whole = is_shown_to_be_whole(name, calls[0].features, self._peers)
                self._shown_to_be_whole |= {tap.location} if is_whole else set()
        except (TypeError, ValueError) as error:  # Any other, such as a lack of memory, may pass.
            if not tap.is_optional:
                raise
            self.give_up(tap.location, error)
            return []
        if tap.layout.is_unclear:
            self._warn_on_first_rank(tap.layout.doubt_about(name))
        return calls

    def without(self, repeats: Repeats | None, calls: Calls, stage: Stage) -> Calls:
        """The rows of `calls` that are no `repeats`."""
        if repeats is None:
            return calls
        return {at: [self._without(repeats, at, x, stage) for x in calls[at]] for at in calls}

    def select(self, calls: Calls, place: tuple[int, ...]) -> Calls:
        """At most `max_rows` of the rows of `calls`.

        `place` tells the batch from others. It seeds the choice, which a resumed run thus repeats.
        """
        if most := self.options.max_rows:
            calls = {at: capped(calls[at], most, hash((self._rank, *place))) for at in calls}
        return calls

    def reproducible(self, location: Location) -> Location | None:
        """`location`, if its features can be read again there, as those of a transform cannot."""
        return location.unlabelled if self.taps[location].transform is None else None

    def announce(self, owner: object, more: str = "", *, is_overdue: bool = False) -> str | None:
        """Log the table of what is watched and return it, unless it has been said.

        A doubtful choice waits for a step that reaches its loss, unless the table `is_overdue`.
        """
        plan = self.finder.plan
        is_doubtful = plan and plan.stage is Stage.UNCONFIRMED and not plan.is_conclusive
        if (
            not self._table
            or self._announced == list(self.taps)
            or (is_doubtful and not is_overdue)
        ):
            return None
        table, self._table, self._announced = self._table + more, "", list(self.taps)
        line = (
            f"{owner}."
            if self.head is None
            else f"{owner}: the head is {self.head.location.name!r}."
        )
        if plan and plan.rivals:
            line += f" It could also be {listed(list(plan.rivals), 4)}."
        if self.options.head is None:
            line += " Pass `head=` or `layers=` to choose other features."
        self._warn_on_first_rank.announce(f"{line}\n{table}")
        return table

    def give_up(self, location: Location, cause: Exception) -> None:
        """Stop reading a module, and say why."""
        tap, warn = self.taps[location], self._warn_on_first_rank
        say = warn.inform if location.layer and tap.is_optional else warn
        say(f"{location.name!r} is not watched from here on. {tap.give_up(cause)}")

    def those_that_ran(self, but: str = "") -> str:
        """A sentence on the modules that did run, for an error about the module `but`."""
        names = [name for name in self.finder.modules_that_ran if name != but]
        model = self.host.model
        if but not in self.finder.modules_that_ran and any(is_within(x, but) for x in names):
            return f" Its parts did run, so name its method, as in `layers=['{but}.forward']`."
        if copies := [name for name in names if is_copy_of(model, name, but)]:
            return (
                f" {copies[0]!r} did run, and may be a copy of it, such as an average. To watch "
                "that one, name it in a second monitor with a `name=` of its own."
            )
        return f" These did run: {listed(names)}." if names else ""

    def _pairing(self, tap: T, stage: Stage) -> Pairing:
        pairing = self._pairings.get((tap.location, stage))
        if pairing is None or pairing.tap is not tap:
            # A rehearsal shows nothing of the order of rows, so its doubts may be unfounded.
            warn = self._warn_on_first_rank.only_if(stage is not Stage.REHEARSAL)
            pairing = Pairing(tap, self.options, self._traits, warn)
            self._pairings[tap.location, stage] = pairing
        return pairing

    def _without(self, repeats: Repeats, location: Location, call: Rows, stage: Stage) -> Rows:
        count = repeats.rows_before(call.features)
        have_moved = self._pairing(self.taps[location], stage).samples_moved
        if count is not None and not (count and have_moved):
            return call.at(slice(count))
        self._warn(
            f"{repeats.cause} on this rank, and the rows at {location.name!r} cannot be told from "
            "the others, so they count twice. Use a data set that the ranks share evenly, or a "
            "`probe=`, which is never padded.",
            topic="padding",
        )
        return call


class Step:
    """The scope of one step. Its hooks and all that it keeps end with its `with` block.

    No error of ours ends the user's forward pass. It is kept, and `rows` raises it.
    """

    def __init__(
        self,
        capture: Capture[Any],
        batch: Any,
        stage: Stage,
        only_if: Callable[[], bool] | None,
        compiled: _AfterCompiledCalls,
    ) -> None:
        self.stage, self.batch = stage, Batch()
        self._capture, self._only_if, self._compiled = capture, only_if, compiled
        self._error: Exception | None = None
        self._earlier_batches: list[tuple[Batch, Calls]] = []
        self._hooks: list[Hook] = []
        self._taps: list[Any] = []  # that have seen this step's calls
        self._standings: dict[Any, list[Standing]] = {}  # of each tap's calls since the last `rows`
        self._trace: Trace | None = None
        self._is_hooked = self._counts = False
        self._guest: tuple[Hook, Callable[[], None]] | None = None
        self.replace_batch(batch)

    def __enter__(self) -> Step:
        finder, keeps_graph = self._capture.finder, self._capture.keeps_graph
        try:
            self._trace = finder.before_step(self.stage, self.batch, with_graph=keeps_graph)
            self._attach()
            if self._trace is not None:
                self._trace.start(is_users_step=True)
                self._hooks += filter(None, [finder.entrance(self._trace, self.stage, self._retap)])
            if self._guest is not None:
                self._hooks.append(self._guest[0])
                self._guest[1]()
            self.resume()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.unhook()
        self._let_go_of_trace()
        self.batch, self._earlier_batches = Batch(), []
        for reader in filter(None, (*self._taps, self._capture.marks)):
            reader.discard()

    def attach_too(self, hook: Hook, attach: Callable[[], None]) -> None:
        """Have `attach` put `hook` on when the block begins, and take it off with the others."""
        self._guest = hook, attach

    def modules_that_ran(self) -> dict[Location, bool]:
        """For each watched module, whether it has run."""
        return {tap.location: tap.has_run for tap in self._taps}

    def resume(self) -> None:
        """Count the model's calls from now on."""
        self._counts = True
        if self._trace is not None:
            self._trace.count(True, self._only_if)
        for tap in self._taps:
            tap.listen(self._only_if)
        if self._capture.marks is not None:
            self._capture.marks.listen(True, self._only_if)

    def pause(self) -> None:
        """Count no calls until `resume`."""
        self._counts = False
        if self._trace is not None:
            self._trace.count(False, self._only_if)
        for tap in self._taps:
            tap.pause()
        if self._capture.marks is not None:
            self._capture.marks.listen(False)

    def unhook(self) -> None:
        """Take the hooks off the model. The calls so far stay, for `rows`."""
        self._is_hooked = False
        for hook in (*self._hooks, *self._taps):
            hook.detach()
        self._hooks = []
        if self._trace is not None:
            self._trace.stop()

    def rehook(self) -> None:
        """Put the taps on, as for a backward pass in which checkpointing repeats calls."""
        self.unhook()
        self._attach()

    def note_loss(self, loss: Tensor) -> None:
        """Call it before each backward pass whose loss is known."""
        if self._trace is not None:
            self._trace.note_loss(loss)

    def replace_batch(self, batch: Any) -> None:
        """Find the mask and the targets of `batch`, before the step can change them."""
        try:
            self.batch = Batch() if batch is None else Batch.of(batch, self._capture.options)
        except Exception as error:
            self.batch, self._error = Batch(), error

    def next_batch(self, batch: Any) -> None:
        """Take the calls from now on as those on `batch`."""
        try:
            self._earlier_batches.append((self._marked_batch(), self._take()))
        except Exception as error:
            self._error = error
        self.replace_batch(batch)
        if self._trace is not None:
            self._trace.next_batch()
        self.resume()

    def rows(
        self, loss: Tensor | None = None, cut: Callable[[Calls], Calls] | None = None
    ) -> Calls:
        """Pause, and give the rows since the last call. In training, all ranks must call.

        Give the `loss` if backward has yet to run. `cut` may drop rows before they are paired.
        """
        self.pause()
        trace, watched_before = self._trace, self._taps
        if trace is not None:
            trace.stop()
        try:
            self._capture.finder.after_step(trace, self.stage, self.batch, loss)
            batches = [*self._earlier_batches, (self._marked_batch(), self._take())]
            if self._taps != list(self._capture.taps.values()):
                self._retap()
            for tap in self._taps:
                if trace is not None and tap not in watched_before:
                    self._catch_up(tap, [calls for _, calls in batches])
                elif len(set(self._standings.get(tap, ()))) > 1:
                    self._drop_references(tap, [calls for _, calls in batches])
        finally:
            self._earlier_batches, self._standings = [], {}
            self._let_go_of_trace()
        error, self._error = self._error, None
        if error is not None:
            raise error
        if cut is not None:
            batches = [(batch, cut(calls)) for batch, calls in batches]
        return self._capture.paired(batches, self.stage)

    def _attach(self) -> None:
        self._is_hooked, self._taps = True, list(self._capture.taps.values())
        for tap in self._taps:
            tap.attach_at_place()
        self._compiled.attach_for(self._copy_from_graphs)
        self._hooks.append(self._compiled)
        if self._capture.marks is not None:
            self._capture.marks.attach_to_all()
            self._hooks.append(self._capture.marks)

    def _take(self) -> Calls:
        calls, watched = {}, self._capture.taps.values()
        for tap in self._taps:
            if tap in watched:
                taken = calls[tap.location] = self._capture.take(tap)
                self._standings.setdefault(tap, []).extend(tap.standings[: len(taken)])
        return calls

    def _marked_batch(self) -> Batch:
        if (marks := self._capture.marks) is None:
            return self.batch
        return self.batch._replace(marks=marks.take(is_training=self.stage is Stage.TRAINING))

    def _drop_references(self, tap: Any, batches: list[Calls]) -> None:
        own = iter(are_own(self._standings[tap], is_training=self.stage is Stage.TRAINING))
        for calls in batches:
            calls[tap.location] = [rows for rows in calls.get(tap.location, []) if next(own)]

    def _retap(self) -> None:
        """Follow the finder, which has chosen other modules within this step."""
        before, self._taps = self._taps, list(self._capture.taps.values())
        for tap in before:
            if tap not in self._taps:
                tap.detach()
                tap.discard()
        for tap in self._taps:
            if tap not in before and self._is_hooked:
                tap.attach_at_place()
            if tap not in before and self._counts:
                tap.listen(self._only_if)

    def _catch_up(self, tap: Any, batches: list[Calls]) -> None:
        """Give a module that was chosen by this step the calls that the trace has kept."""
        assert self._trace is not None
        is_training = self.stage is Stage.TRAINING
        for index, calls in enumerate(batches):
            kept = self._trace.values_at(
                tap.place, tap.reads_input, index, live=tap.keeps_graph, is_training=is_training
            )
            tap.listen()
            for value in kept if all(value is not None for value in kept) else ():
                tap.keep(value)
            calls[tap.location] = self._capture.take(tap)

    def _let_go_of_trace(self) -> None:
        trace, self._trace = self._trace, None
        if trace is not None:
            trace.let_go()

    def _copy_from_graphs(self) -> None:
        try:
            for tap in self._taps:
                tap.copy_from_graphs()
        except Exception as error:
            self._error = error


class _AfterCompiledCalls(Hook):
    """Calls an action, outside any graph, after each call of one of the compiled `methods`.

    Under CUDA graphs, a compiled call overwrites what earlier ones returned, unless a backward pass
    is still to come. A tap cannot copy its rows in time, since it is itself part of the graph.
    """

    def __init__(self, methods: list[tuple[torch.nn.Module, str]]) -> None:
        super().__init__()
        self._methods, self.is_listening = methods, True

    def attach_for(self, action: Callable[[], None]) -> None:
        self._action = action
        for module, name in self._methods:
            self.attach(module, method=name)

    def around(self, wrapper: MethodWrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = wrapper.method(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._action()
        return output
