"""Shaping for one run, with no framework: features go in, and terms of the loss come out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_fk._capture.gradient_tap import GradientTap
from lightning_fk._capture.gradients import GradientMeter
from lightning_fk._capture.graphs import parameters_behind
from lightning_fk._capture.host import Host
from lightning_fk._capture.options import CaptureOptions
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.replacement import ReplacementWatch
from lightning_fk._messages import NEVER_RAN_REMEDY, Warner
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.masking import Masked, stacked
from lightning_fk._shaping.measurement import Measurement
from lightning_fk._shaping.readings import Readings
from lightning_fk._shaping.rule import Context, Progress, Rule
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import Rows, flat_rows

# A module may be skipped in some steps, as in multi-task training, but not in this many.
_BATCHES_TO_FIRST_RUN = 100
USED_UP = (
    "a backward pass within the step had used up their graph. Leave backward to the loss that gets "
    "the term, or add a function from `lightning_fk.penalties` to the step's own."
)


@dataclass
class Pass:
    """One forward and backward pass."""

    meters: dict[Location, GradientMeter]
    losses: list[Tensor] = field(default_factory=list)  # to be added to the task's
    measurements: dict[str, Measurement] = field(default_factory=dict)
    constants: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # of each `Context`


class ShaperCore:
    """Adapters have `reader` listen to a forward pass, and then call the methods in their order.

    All ranks must call each, whether or not the modules ran on them.
    """

    def __init__(self, host: Host, rule: Rule, options: CaptureOptions, warn: Warner) -> None:
        self._host, self._rule = host, rule
        self._warn = warn.only_if(host.ranks.is_first)
        self.reader = FeatureReader(host, options, warn, GradientTap)
        self._batches = 0
        self._have_run: set[Location] = set()
        self._readings = Readings(rule, self._warn)
        self._replacement = ReplacementWatch(self._on_replaced)
        self._has_had_a_loss = self._was_replaced = False
        # Since `warn_of_missed_modules`, the modules that had a term and the meters of the others.
        self._shaped: set[Location] = set()
        self._missed: dict[Location, GradientMeter] = {}

    def after_forward(
        self,
        place: tuple[int, ...],
        progress: Progress,
        has_scaler: bool,
        loss: Tensor | None = None,
        first: Pass | None = None,
    ) -> Pass:
        """The terms for the batch at `place`, whose task has the `loss`, if that is known.

        With a scaler, a step with NaN in it is skipped. If the batch is being run again, as by a
        line search, give its `first` pass.
        """
        rule, ranks = self._rule, self._host.ranks
        calls, self._has_had_a_loss = self.reader.take(loss), True
        if self.reader.announce(rule):
            for tap in self.reader.taps.values():
                tap.rule = repr(rule)
        meters = {at: tap.meter for at, tap in self.reader.taps.items()}
        self._have_run |= {at for at, meter in meters.items() if meter.has_run}
        found = Pass(meters, constants=first.constants if first else {})
        for at, rows in self.reader.select(calls, place).items():
            masked = Masked.of(rows, rule.centered, ranks) if rows and self._masks(at) else None
            batch = masked.batch if masked else self._batch_of(rows)
            if not batch.size:
                continue
            if not masked and batch.has_overflowed:
                return Pass(meters, self._for_an_overflow(at, batch, has_scaler))
            measurement = Measurement(batch, meters[at], ranks)
            constants = found.constants.setdefault(at.name, {})
            head, norm_of = self.reader.head, measurement.norm_of
            term = rule.term(batch, Context(at.name, len(rows), head, progress, norm_of, constants))
            if masked:
                term = masked.guarded(term, has_scaler)
            elif not term.value.isfinite():
                return Pass(meters, self._for_an_overflow(at, batch, has_scaler))
            measurement.follow(term)
            self._replacement.follow(None)  # The pass to come has a term of its own.
            found.losses.append(term.loss)
            found.measurements[at.name] = measurement
        return found

    def after_backward(self, done: Pass, loss_scale: Tensor) -> None:
        """`loss_scale` is the factor on that backward pass, from a scaler and accumulation."""
        self.reader.pause()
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
        if done.losses:
            behind = parameters_behind(loss.grad_fn for loss in done.losses)
            self._replacement.follow(next(behind, None))

    def warn_of_missed_modules(self, cause: str) -> bool:
        """Of those that have run since the last call and had no term. Return whether any had one.

        `cause` explains features that had gradients when they were made.
        """
        unseen = {at: tap.meter for at, tap in self.reader.taps.items() if tap.meter.has_run}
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

    def end_batch(self, done: Pass | None, *, will_log: bool) -> dict[str, Tensor]:
        """Learn from the batch's pass, if it had one, and return its scalars, as `Readings.add`."""
        scalars = {}
        if done and done.measurements:
            scalars = self._readings.add(done.measurements, self._host.ranks, will_log=will_log)
        if scalars and self._was_replaced:
            scalars["grad_ratio"] = torch.tensor(torch.nan, dtype=torch.float64)
        self._was_replaced = False
        self._batches += 1
        if self._batches == _BATCHES_TO_FIRST_RUN:
            self._check_have_run()
        return scalars

    def warn_of_idle_modules(self, remedy: str) -> None:
        """After the first batch, say what would otherwise come out only much later."""
        for name in self._idle_modules():
            self._warn(f"{self._rule} has not seen {name} run in its first batch. {remedy}")

    def end_epoch(self) -> None:
        self.read()
        if 0 < self._batches < _BATCHES_TO_FIRST_RUN:
            self._check_have_run()

    def read(self) -> None:
        """Give the warnings that a GPU has put off."""
        self._readings.read()

    def close(self) -> None:
        self.reader.close()
        self._replacement.close()

    def _on_replaced(self) -> None:
        self._was_replaced = True
        self._warn(
            f"{self._rule} was not applied: before the optimiser's step, the gradient with its "
            "term gave way to that of another backward pass, as in sharpness-aware training. Give "
            "that pass the term too. In a callback, take its loss from "
            "`trainer.strategy.training_step(batch, batch_idx)`; in a loop of your own, `watch` "
            "it; with several optimisers, detach the features in the loss of the other one."
        )

    def _for_an_overflow(self, at: Location, batch: Batch, has_scaler: bool) -> list[Tensor]:
        if has_scaler:
            return [batch.not_a_number()]
        # With no GradScaler to skip the step, a NaN of ours would reach the weights.
        self._readings.warn_of_overflow(at.name)
        return []

    def _batch_of(self, calls: list[Rows]) -> Batch:
        ranks, parts = self._host.ranks, [flat_rows(call.kept()) for call in calls]
        rows = stacked(parts or [torch.zeros(0, 0, device=ranks.device, requires_grad=True)])
        return Batch.of(rows, self._rule.centered, ranks)

    def _masks(self, at: Location) -> bool:
        """Whether to deal with padding and overflow without asking the device if there is any.

        Asking is free on the CPU and among ranks, which wait anyway. A user's function could turn
        even a gradient of 0 into NaN, and so must stay out of the graph.
        """
        ranks, transform = self._host.ranks, self.reader.taps[at].transform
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
                + self.reader.those_that_ran()
            )

    def _idle_modules(self) -> list[str]:
        taps, ranks = self.reader.taps, self._host.ranks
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
    options = CaptureOptions(layers=arguments["layers"] or (), **given)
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
