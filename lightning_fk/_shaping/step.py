"""The shaping step, with no framework: features go in, and terms of the loss come out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_fk._features.capture import Capture, Step
from lightning_fk._features.choice import Stage
from lightning_fk._features.host import Host
from lightning_fk._features.options import CaptureOptions
from lightning_fk._features.watchlist import note_shaping
from lightning_fk._messages import NEVER_RAN_REMEDY, Warner
from lightning_fk._probe.runner import Runner
from lightning_fk._ranks import Ranks
from lightning_fk._shaping.batch import Batch, with_slope
from lightning_fk._shaping.gradient_tap import GradientTap
from lightning_fk._shaping.gradients import GradientMeter
from lightning_fk._shaping.measurement import Measurement, Readings
from lightning_fk._shaping.optimizers import GradientWatch, parameter_ids_of, parameters_behind
from lightning_fk._shaping.rule import Context, Progress, Rule, Term
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows, flat_rows

Constants = dict[str, dict[str, Tensor]]  # by module, those of its `Context`
# A module may be skipped in some steps, as in multi-task training, but not in this many.
_BATCHES_TO_FIRST_RUN = 100
USED_UP = (
    "a backward pass within the step had used up their graph. Leave backward to the loss that gets "
    "the term, or add a function from `lightning_fk.penalties` to the step's own."
)


@dataclass
class Pass:
    """One forward and backward pass."""

    scope: Step
    meters: dict[Location, GradientMeter]
    terms: list[Tensor] = field(default_factory=list)  # to be added to the task's loss
    measurements: dict[str, Measurement] = field(default_factory=dict)
    constants: Constants = field(default_factory=dict)


class ShapingStep:
    """Takes each batch of a run through one rule. An adapter says when, in this order:

        begin ─► forward ─► term ─► backward ─► finish ─► end
                    ▲                              ├────► learn
                    └─────── another pass ─────────┘

    An optimiser such as LBFGS repeats its closure at weights that it may not keep, and needs the
    same function each time. So from `begin_closures` to `end_closures`, all passes use the
    constants of the first one with a term, and only that pass is learnt from.

    All ranks must call each method, whether or not the modules ran on them.
    """

    def __init__(self, host: Host, rule: Rule, options: CaptureOptions, warn: Warner) -> None:
        self._host, self._rule = host, rule
        self._warn = warn.only_if(host.ranks.is_first)
        self._capture = Capture(host, options, Runner(host), warn, GradientTap)
        self._readings = Readings(rule, self._warn)
        self._stack = ExitStack()
        self.scope: Step | None = None  # from `begin` to `end`
        self.is_in_closures = False
        self._closure_constants: Constants | None = None  # of the first closure with a term
        self._unlearnt: dict[str, Measurement] = {}
        self._gradient: GradientWatch | None = None  # from `finish` to the optimiser's step
        self._batches = 0
        self._have_run: set[Location] = set()
        self._has_had_a_loss = self._was_replaced = False
        # Since `warn_of_missed_modules`, the modules that had a term and the meters of the others.
        self._shaped: set[Location] = set()
        self._missed: dict[Location, GradientMeter] = {}

    @property
    def has_unlearnt_pass(self) -> bool:
        return bool(self._unlearnt)

    def begin(self, batch: Any, only_if: Callable[[], bool] | None = None) -> Step:
        """Count the model's calls from now on, while `only_if()` holds, as those on `batch`."""
        self.end()
        self.scope = self._stack.enter_context(self._capture.step(batch, Stage.TRAINING, only_if))
        return self.scope

    def term(
        self, place: tuple[int, ...], progress: Progress, has_scaler: bool, loss: Tensor | None
    ) -> Pass:
        """The terms for the calls since the last pass. `loss` is the task's, if that is known.

        `place` tells the batch from others. With a scaler, a step with NaN in it is skipped.
        """
        assert self.scope is not None
        rule, ranks, capture = self._rule, self._host.ranks, self._capture
        calls, self._has_had_a_loss = self.scope.rows(loss), True
        if capture.options.layers and not capture.taps and capture.finder.plan:
            raise ValueError(
                f"`layers='auto'` found no hidden layer for {rule}: none has a gradient and feeds "
                "an activation such as ReLU. Name modules from `named_modules()` instead."
            )
        rule.start_at(progress.step, self._host, self._warn)
        capture.announce(rule)
        note_shaping(self, self._host.model, repr(rule), capture.taps)
        meters = {at: tap.meter for at, tap in capture.taps.items()}
        self._have_run |= {at for at, meter in meters.items() if meter.has_run}
        found = Pass(self.scope, meters, constants=self._closure_constants or {})
        for at, rows in capture.select(calls, place).items():
            masked = _Masked.of(rows, rule.centered, ranks) if rows and self._masks(at) else None
            batch = masked.batch if masked else self._batch_of(rows)
            if not batch.size:
                continue
            if not masked and batch.has_overflowed:
                return Pass(self.scope, meters, self._terms_on_overflow(at, batch, has_scaler))
            measurement = Measurement(batch, meters[at], ranks)
            constants = found.constants.setdefault(at.name, {})
            known = len(meters), capture.head, progress, measurement.norm_of, constants
            term = rule.term(batch, Context(at.name, *known))
            if masked:
                term = masked.guarded(term, has_scaler)
            elif not term.value.isfinite():
                return Pass(self.scope, meters, self._terms_on_overflow(at, batch, has_scaler))
            measurement.follow(term)
            self.forget_gradient()  # The pass to come has a term of its own.
            found.terms.append(term.loss)
            found.measurements[at.name] = measurement
        return found

    def finish(self, done: Pass, loss_scale: Tensor, optimizers: Sequence[Optimizer]) -> None:
        """After backward. `loss_scale` is the factor on that pass, from a scaler and accumulation.

        `optimizers` are those for which the adapter will call `after_optimizer_step`.
        """
        if done.scope is self.scope:
            done.scope.pause()
        for measurement in done.measurements.values():
            measurement.note_backward(loss_scale)
        for at, meter in done.meters.items():
            replayed_by = meter.replayed_by()
            meter.close()
            if replayed_by is not None:
                raise RuntimeError(
                    f"{self._rule} cannot reach the features of {at.name!r}: they get their graph "
                    f"only during backward. {_about_a_replay(replayed_by)}"
                )
            if meter.has_features:
                self._shaped.add(at)
            elif meter.has_run:
                self._missed[at] = meter
        if done.terms:
            self.forget_gradient()
            nearest = next(parameters_behind(term.grad_fn for term in done.terms), None)
            if nearest is not None and id(nearest) in parameter_ids_of(*optimizers):
                self._gradient = GradientWatch(nearest)
        if done.measurements and self._closure_constants is None:
            self._unlearnt = done.measurements
            self._closure_constants = done.constants if self.is_in_closures else None

    def end(self, scope: Step | None = None) -> None:
        """Let go of the batch and its calls, unless another has begun since the given `scope`."""
        if scope is None or scope is self.scope:
            self.scope = None
            self._stack.close()

    def begin_closures(self) -> None:
        self.is_in_closures = True

    def end_closures(self) -> None:
        self.is_in_closures, self._closure_constants = False, None

    def learn(self, *, will_log: bool) -> dict[str, Tensor]:
        """Count a batch, learn from its pass if it had one, and return its scalars to log."""
        measurements, self._unlearnt, scalars = self._unlearnt, {}, {}
        if measurements:
            scalars = self._readings.add(measurements, self._host.ranks, will_log=will_log)
        if scalars and self._was_replaced:
            scalars["grad_ratio"] = torch.tensor(torch.nan, dtype=torch.float64)
        self._was_replaced = False
        self._batches += 1
        if self._batches == _BATCHES_TO_FIRST_RUN:
            self._check_have_run()
        return scalars

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        """Warn if `optimizer` got another gradient than the one with the term."""
        gradient = self._gradient
        if gradient is None or id(gradient.parameter) not in parameter_ids_of(optimizer):
            return
        self.forget_gradient()
        if gradient.was_replaced:
            self._was_replaced = True
            self._warn(
                f"{self._rule} was not applied: before the optimiser's step, the gradient with its "
                "term gave way to that of another backward pass, as in sharpness-aware training. "
                "Give that pass the term too. In a callback, take its loss from "
                "`trainer.strategy.training_step(batch, batch_idx)`; in a loop of your own, "
                "`watch` it; with several optimisers, detach the features in the loss of the other "
                "one."
            )

    def forget_gradient(self) -> None:
        """Take off the hook on a parameter that waits for the optimiser's step."""
        if self._gradient is not None:
            self._gradient.remove()
            self._gradient = None

    def warn_of_missed_modules(self, cause: str) -> bool:
        """Warn of modules that have run since the last call and had no term.

        `cause` explains features that had gradients when they were made. Returns whether any
        module had a term.
        """
        unseen = {at: tap.meter for at, tap in self._capture.taps.items() if tap.meter.has_run}
        missed, shaped = unseen | self._missed, self._shaped
        self._missed, self._shaped = {}, set()
        for at in (at for at in missed if at not in shaped):
            if missed[at].has_graph:
                self._warn(f"{self._rule} was not applied to the features of {at.name!r}: {cause}")
            else:
                self._warn(
                    f"{self._rule} is waiting: the features of {at.name!r} have no gradient. It "
                    "starts by itself once the backbone is unfrozen. If they are detached on "
                    "purpose, as for an online probe, name the module that makes them in `layers=`."
                )
        return bool(shaped)

    def check_has_had_a_loss(self, remedy: str) -> None:
        if not self._has_had_a_loss:
            raise RuntimeError(f"{self._rule} has seen no loss to add its term to. {remedy}")

    def warn_if_it_had_no_loss(self, remedy: str) -> None:
        if not self._has_had_a_loss:
            self._warn(f"{self._rule} was not applied: it saw no loss to add its term to. {remedy}")

    def warn_of_idle_modules(self, remedy: str) -> None:
        """After the first batch, say what would otherwise come out only much later."""
        for name in self._idle_modules():
            self._warn(f"{self._rule} has not seen {name} run in its first batch. {remedy}")

    def end_epoch(self) -> None:
        self.end()  # A batch that ends the epoch may get no hook after it.
        self.give_deferred_warnings()
        if 0 < self._batches < _BATCHES_TO_FIRST_RUN:
            self._check_have_run()

    def give_deferred_warnings(self) -> None:
        """Those that were put off so that a GPU's host need not wait."""
        self._readings.read()

    def close(self) -> None:
        self.end()
        self.forget_gradient()
        self._capture.close()
        note_shaping(self, self._host.model, repr(self._rule), ())

    def _terms_on_overflow(self, at: Location, batch: Batch, has_scaler: bool) -> list[Tensor]:
        if has_scaler:
            return [batch.not_a_number()]
        # With no GradScaler to skip the step, a NaN of ours would reach the weights.
        self._readings.warn_of_overflow(at.name)
        return []

    def _batch_of(self, calls: list[Rows]) -> Batch:
        ranks, parts = self._host.ranks, [flat_rows(call.kept()) for call in calls]
        rows = _stacked(parts or [torch.zeros(0, 0, device=ranks.device, requires_grad=True)])
        return Batch.of(rows, self._rule.centered, ranks)

    def _masks(self, at: Location) -> bool:
        """Whether to deal with padding and overflow without asking the device if there is any.

        Asking is free on the CPU and among ranks, which wait anyway. A user's function could turn
        even a gradient of 0 into NaN, and so must stay out of the graph.
        """
        ranks, transform = self._host.ranks, self._capture.taps[at].transform
        is_free = ranks.device.type == "cpu" or not ranks.is_alone
        return not (is_free or self._rule.runs_users_code or transform is not None)

    def _check_have_run(self) -> None:
        self.check_has_had_a_loss(
            "Return the loss from `training_step`. A step that runs backward itself needs "
            "`automatic_optimization = False` and `manual_backward`."
        )
        if idle := self._idle_modules():
            raise RuntimeError(
                f"{self._rule} has nothing to act on: {idle[0]} never ran in a training step. "
                + NEVER_RAN_REMEDY
                + self._capture.those_that_ran()
            )

    def _idle_modules(self) -> list[str]:
        taps, ranks = self._capture.taps, self._host.ranks
        idle = [repr(at.name) for at in taps if not ranks.any(at in self._have_run)]
        return idle if taps else ["a head"]


def _about_a_replay(node: str) -> str:
    """The cause and the remedy, given the name of the node that ran the module, if known."""
    checkpointing = (
        "Reentrant activation checkpointing does that: pass `use_reentrant=False` to `checkpoint`, "
        "or name a module outside it."
    )
    caching = (
        "Gradient caching does that: add a function from `lightning_fk.penalties` to the loss that "
        "is computed from the cached features."
    )
    if not node:
        return f"{checkpointing} {caching}"
    return checkpointing if "checkpoint" in node.lower() else caching


def shaping_options(rule: Rule, arguments: Mapping[str, Any]) -> CaptureOptions:
    """Those among `arguments`. Shaping acts on the head's input, or instead on layers' outputs."""
    names = "head", "transform", "mask", "pool", "max_rows", "max_width"
    given = {name: arguments[name] for name in names if name in arguments}
    given |= {"layers": arguments["layers"] or (), "pre_activations": rule.finds_pre_activations}
    options = CaptureOptions(**given)
    if options.head and options.layers:
        raise ValueError(
            f"{rule} acts on the input of `head` or on the outputs of `layers`, but got both. "
            "Leave one out, or use two of them."
        )
    if options.layers and rule.uses_head:
        raise ValueError(
            f"{rule.label!r} uses the head's weights, so it acts on the head's input and not on "
            "`layers`. Leave `layers` out, or use a penalty on the features alone, such as 'trace'."
        )
    return replace(options, head=False) if options.layers else options


class _Masked(NamedTuple):
    """A batch whose padding is left out by a mask, since to drop rows makes a GPU's host wait.

    It is on one device. If a row that counts is not finite, then none counts.
    """

    batch: Batch
    is_finite: Tensor
    total: Tensor  # of the rows before the mask, which lets no gradient through

    @classmethod
    def of(cls, calls: list[Rows], centered: bool, ranks: Ranks) -> _Masked:
        calls = [call.flat() for call in calls]
        rows = _stacked([call.features for call in calls])
        keep = torch.cat([_mask_of(call) for call in calls])
        largest = torch.linalg.vector_norm(rows.detach(), torch.inf, dim=1).where(keep, 0.0)
        is_finite = (rows.shape[1] * largest.double().square().sum()).isfinite()
        keep = keep & is_finite
        batch = Batch.of(rows.where(keep[:, None], 0.0), centered, ranks, keep)
        return cls(batch, is_finite, rows.sum())

    def guarded(self, term: Term, has_scaler: bool) -> Term:
        """`term` if it is sound. Otherwise its loss is 0, or NaN for a scaler to see."""
        is_finite = self.is_finite & term.value.isfinite()
        loss = term.loss.where(is_finite & (self.batch.count > 0), 0.0)
        if has_scaler:
            alarm = torch.zeros_like(loss).where(is_finite, torch.nan)
            loss = loss + with_slope(alarm, self.total, alarm)
            term = term._replace(weight=term.weight + alarm)
        return term._replace(loss=loss, value=term.value.where(is_finite, torch.nan))


def _stacked(parts: list[Tensor]) -> Tensor:
    """The rows of all `parts`, with no copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _mask_of(call: Rows) -> Tensor:
    features, keep, _ = call
    if keep is None:
        return features.new_ones(len(features), dtype=torch.bool)
    return keep.to(features.device)
