"""Decide which steps are traced, choose by them, and have the ranks agree on the choice.

A step of the user's is traced only where it shows enough. If it is compiled or makes no graph, the
runner takes a *look*: it runs the same step apart from training, uncompiled and with a graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, Protocol

import torch
from torch import Tensor, nn

from lightning_fk._features.batches import Batch
from lightning_fk._features.calls import SampleStore
from lightning_fk._features.choice import Plan, Stage, choose
from lightning_fk._features.hooks import Hook, MethodWrapper
from lightning_fk._features.host import Host, ModelCall
from lightning_fk._features.options import CaptureOptions
from lightning_fk._features.order import Order
from lightning_fk._features.pre_activations import pre_activations
from lightning_fk._features.trace import Trace
from lightning_fk._features.watchlist import T, WatchList
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Location

# Steps may run no layer or be skipped at first, as while an agent fills its buffer.
_MOST_TRACES = 100


class Looker(Protocol):
    """The part of the runner that the finder needs."""

    def look(self, call: ModelCall, batch: Any, trace: Trace) -> list[Any] | None:
        """Run `call` on `batch` under `trace`. Returns its result in a list, or None on failure."""

    def note_compiled_code(self) -> None: ...


class Finder(Generic[T]):
    """Learns from the first step of each stage, and keeps `watched` on the best plan's modules."""

    def __init__(
        self,
        host: Host,
        options: CaptureOptions,
        watched: WatchList[T],
        runner: Looker,
        warn: Warner,
    ) -> None:
        self.modules_that_ran: list[str] = []
        self._host, self._options, self._watched = host, options, watched
        self._runner, self._warn = runner, warn
        self._has_to_choose = options.head is None or options.layers is None
        self._has_to_choose |= watched.finds_pre_activations
        self.start_over()

    def start_over(self) -> None:
        """Choose again by the next step, as after the model has changed on all ranks."""
        self.plan: Plan | None = None
        self._traces: Counter[Stage] = Counter()
        self._order_traces: dict[Stage, Trace] = {}  # that have yet to give their orders
        self._unconfirmed: Trace | None = None  # of a training step whose backward was to come
        self._agreed_stage = self._agreements = 0
        self._watched.watch(self._watched.candidates)

    @property
    def is_settled(self) -> bool:
        """Whether no later step will choose other modules."""
        return not self._chooses_in(Stage.TRAINING) or self._agreements >= _MOST_TRACES

    @property
    def has_seen_training(self) -> bool:
        return self._traces[Stage.TRAINING] > 0

    def adopt(self, plan: Plan) -> None:
        self.plan = plan
        self._watched.watch(plan.chosen)

    def before_step(self, stage: Stage, batch: Batch, *, with_graph: bool) -> Trace | None:
        """A trace for the user's step, if there is something left to learn from it."""
        if stage is Stage.TRAINING and (earlier := self._unconfirmed) is not None:
            self._unconfirmed = None
            if earlier.has_reached_loss:
                self._learn(earlier, stage, is_final=True)
        if self._traces[stage] >= _MOST_TRACES:
            return None
        if stage is Stage.PROBE:  # The runner has had its look, and runs this step itself.
            store = SampleStore(with_graph=with_graph)
            return Trace(self._host.model, batch.data, store) if self.plan is None else None
        chooses, is_compiled = self._chooses_in(stage), self._host.is_compiled
        if is_compiled and chooses and stage is Stage.TRAINING and self._settle_if_conclusive():
            return None
        needs_graph = stage is Stage.EVALUATION and self._is_unknown(stage, batch)
        if ((is_compiled and chooses) or needs_graph) and self._look_at_step(batch, stage):
            return None
        if not chooses and (is_compiled or stage is Stage.REHEARSAL):
            self._traces[stage] = _MOST_TRACES
            return None
        # Even a named head may turn out to be read at another module.
        samples = SampleStore(with_graph=with_graph) if chooses or self._options.head else None
        return Trace(self._host.model, batch.data, samples)

    def look(self, call: ModelCall, batch: Batch, stage: Stage) -> bool:
        """Learn about `stage` from the runner, if there is need. Returns whether it was learnt."""
        if not self._is_unknown(stage, batch):
            return False
        trace = Trace(self._host.model, batch.data, None)
        has_run = self._runner.look(call, batch.data, trace) is not None
        trace.let_go()
        return has_run and self._learn(trace, stage, is_final=True)

    def entrance(self, trace: Trace, stage: Stage, on_choice: Callable[[], None]) -> Hook | None:
        """A hook that looks at a compiled model as a plain loop calls it, if one is needed.

        Only then are the model's arguments known, and the taps must be on before the call runs.
        """
        host = self._host
        if stage is Stage.PROBE or not host.is_compiled or host.call_of(stage is Stage.TRAINING):
            return None

        def look_and_call(method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            found = self._runner.look(_call_of(host.model), (args, kwargs), trace)
            if found is not None and (plan := self._choose(trace, stage)):
                self._watched.watch(plan.chosen)
                on_choice()
            trace.start(is_users_step=True, but=[call.module for call in trace.calls])
            output = method(*args, **kwargs)
            trace.stand_in(output, found)
            return output

        return _Entrance(*host.entrance(), look_and_call)

    def after_step(
        self, trace: Trace | None, stage: Stage, batch: Batch, loss: Tensor | None
    ) -> None:
        """Choose by the `trace` of the user's step, if it had one. In training, all must call."""
        if trace is not None:
            self._traces[stage] += 1
            if loss is not None:
                trace.note_loss(loss)
            if not (
                self._shows_too_little(trace, stage, batch)
                and self._look_again(trace, stage, batch)
            ):
                self._learn_from_step(trace, stage)
        is_open = self._has_to_choose and self._agreements < _MOST_TRACES
        if stage is Stage.TRAINING and is_open and not self._host.is_joined:
            self._agree(unless_agreed=False)
            is_final = self._agreed_stage == Stage.TRAINING
            self._agreements = _MOST_TRACES if is_final else self._agreements + 1

    def agree(self) -> bool:
        """Take the ranks' plan, which may differ after evaluation. All must call.

        Returns whether this rank now watches other modules.
        """
        before = list(self._watched.taps)
        if self._has_to_choose and (self._agreed_stage < Stage.UNCONFIRMED or self._host.is_joined):
            self._agree(unless_agreed=True)
        return not self._watched.taps.keys() <= set(before)

    def orders(self, stage: Stage) -> dict[Location, Order | None]:
        """What the latest trace of `stage` shows of the watched rows. It is given once."""
        trace = self._order_traces.pop(stage, None)
        return {} if trace is None else self._orders_in(trace)

    def _chooses_in(self, stage: Stage) -> bool:
        return self._has_to_choose and (self.plan is None or self.plan.stage < stage)

    def _needs_order(self, batch: Batch) -> bool:
        """Whether rows are to be paired, and no step with a graph has shown them in order."""
        is_paired = batch.has_mask_or_targets or self._options.pool is not None
        return is_paired and not (self.plan and self.plan.keeps_order)

    def _is_unknown(self, stage: Stage, batch: Batch) -> bool:
        """Whether a graph has yet to show the modules, how a named head is used, or the order."""
        is_unseen = bool(self._options.head) and self.plan is None
        return self._chooses_in(stage) or is_unseen or self._needs_order(batch)

    def _shows_too_little(self, trace: Trace, stage: Stage, batch: Batch) -> bool:
        if trace.met_compiled_code:
            self._runner.note_compiled_code()
            ends = trace.calls_in(trace.outcome().last)
            return self._chooses_in(stage) and not any(call.module for call in ends)
        is_plain_loop = stage > Stage.PROBE and self._host.call_of(False) is None
        is_one_call = sum(call.outer is None for call in trace.calls) == 1
        is_unknown = self._is_unknown(stage, batch)
        return is_plain_loop and is_one_call and is_unknown and not trace.has_graph

    def _look_at_step(self, batch: Batch, stage: Stage) -> bool:
        """Look at the author's step for `stage`, if there is one. Returns whether it was learnt."""
        call = self._host.call_of(stage is Stage.TRAINING)
        return batch.data is not None and call is not None and self.look(call, batch, stage)

    def _look_again(self, trace: Trace, stage: Stage, batch: Batch) -> bool:
        """Look at the user's step, or at its first call of a module if that covers the model."""
        if self._look_at_step(batch, stage):
            return True
        if trace.first_call is None:
            return False
        module, *arguments = trace.first_call
        look = Trace(self._host.model, batch.data, None)
        has_run = self._runner.look(_call_of(module), arguments, look) is not None
        look.let_go()
        is_whole = module is self._host.model or look.has_run_all_layers
        return has_run and is_whole and self._learn(look, stage, is_final=True)

    def _learn_from_step(self, trace: Trace, stage: Stage) -> None:
        is_open = stage is Stage.TRAINING and self._chooses_in(stage) and not trace.has_reached_loss
        needs_loss = self._chooses_in(stage) or bool(self._options.head)
        if needs_loss and trace.has_graph and not trace.knows_loss:
            trace.note_held_scalars()
        self._learn(trace, stage, is_final=not is_open)
        self._unconfirmed = trace if is_open else None

    def _learn(self, trace: Trace, stage: Stage, *, is_final: bool) -> bool:
        """Adopt what `trace` shows, unless a higher stage chose. Returns whether layers ran."""
        ran = sorted((call.path for call in trace.calls), key=lambda path: path.count("."))
        self.modules_that_ran = list(dict.fromkeys([*self.modules_that_ran, *ran]))
        if stage > Stage.REHEARSAL:
            self._order_traces[stage] = trace
        if (plan := self._choose(trace, stage)) is None:
            is_done = bool(trace.calls) and not self._chooses_in(stage)
            self._traces[stage] = _MOST_TRACES if is_done else self._traces[stage]
            return is_done
        if is_final or (plan.is_conclusive and not trace.has_graph):
            self._traces[stage] = _MOST_TRACES
        else:
            plan = plan._replace(stage=Stage.UNCONFIRMED)
        if self.plan is None or self.plan.stage <= plan.stage:
            self.adopt(plan)
            orders = filter(None, self._orders_in(trace).values())
            is_plain = not trace.has_moved_data and all(order.is_plain for order in orders)
            self.plan = plan._replace(keeps_order=is_plain and stage is Stage.TRAINING)
        return True

    def _choose(self, trace: Trace, stage: Stage) -> Plan | None:
        head = True if self._options.head is None else self._options.head
        with self._warn.instead_of_failing("Finding the head"):
            plan = choose(trace, self._host, head, self._options.layers is None, stage)
            if plan is None or not self._watched.finds_pre_activations:
                return plan
            return plan._replace(chosen=pre_activations(trace, self._watched.candidates))
        return None

    def _orders_in(self, trace: Trace) -> dict[Location, Order | None]:
        orders = {}
        for location, tap in self._watched.taps.items():
            order = orders[location] = trace.order_at(tap.place, tap.reads_input)
            if order and tap.transform is not None:
                orders[location] = order._replace(places=None, has_lost_places=False, part=None)
        return orders

    def _settle_if_conclusive(self) -> bool:
        """Spare a look at the training step, which needs a copy of the weights."""
        if self.plan is None or not self.plan.is_conclusive:
            return False
        self.plan = self.plan._replace(stage=Stage.TRAINING)
        self._traces[Stage.TRAINING] = _MOST_TRACES
        return True

    def _agree(self, *, unless_agreed: bool) -> None:
        """Adopt the plan of the first rank that has seen the most telling stage."""
        ranks = self._host.ranks
        stages = ranks.gather_objects(0 if self.plan is None else int(self.plan.stage))
        if max(stages) > (self._agreed_stage if unless_agreed else 0):
            self._agreed_stage = max(stages)
            plan = ranks.from_rank(stages.index(max(stages)), self.plan)
            assert plan is not None
            self.adopt(plan)
            if plan.stage is Stage.TRAINING:
                self._unconfirmed, self._traces[Stage.TRAINING] = None, _MOST_TRACES


class _Entrance(Hook):
    """Has `function(method, args, kwargs)` make the first call of a module's method."""

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function, self.is_listening = function, True
        self.attach(module, method=name)

    def around(self, wrapper: MethodWrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return wrapper.method(*args, **kwargs)
        self.detach()
        return self._function(wrapper.method, args, kwargs)


def _call_of(module: nn.Module) -> ModelCall:
    """A call of `module` on a batch that is a pair of its positional and its keyword arguments."""
    return ModelCall("forward", lambda _, arguments: module(*arguments[0], **arguments[1]))
