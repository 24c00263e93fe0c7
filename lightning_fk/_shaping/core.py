"""Shaping for one run, with no framework: features go in, and terms of the loss come out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_fk._capture.gradient_tap import GradientTap
from lightning_fk._capture.gradients import GradientMeter
from lightning_fk._capture.host import Host
from lightning_fk._capture.options import CaptureOptions
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._messages import NEVER_RAN_REMEDY, Warner
from lightning_fk._shaping.batch import Batch
from lightning_fk._shaping.measurement import Measurement
from lightning_fk._shaping.rule import GradientNorms, Progress, Rule
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.rows import as_rows

# A module may be skipped in some steps, as in multi-task training, but not in this many.
_BATCHES_TO_FIRST_RUN = 100
# Features have died when their total variance stays under this share of its peak, and of 1, for a
# few batches. Adam's jitter keeps it from reaching 0.
_DEAD_SHARE = 1e-4
_DEAD_BATCHES = 3


@dataclass
class Pass:
    """One forward and backward pass."""

    meters: dict[Location, GradientMeter]
    losses: list[Tensor] = field(default_factory=list)  # to be added to the task's
    measurements: dict[Location, Measurement] = field(default_factory=dict)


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
        self._peak_variances: dict[Location, float] = defaultdict(float)
        self._dead_batches: dict[Location, int] = defaultdict(int)

    def after_forward(
        self,
        place: tuple[int, ...],
        progress: Progress,
        has_scaler: bool,
        loss: Tensor | None = None,
    ) -> Pass:
        """The terms for the batch at `place`, whose task has the `loss`, if that is known.

        With a scaler, a step with NaN in it is skipped.
        """
        rule, ranks = self._rule, self._host.ranks
        calls = self.reader.take(loss)
        if self.reader.announce(rule):
            for tap in self.reader.taps.values():
                tap.rule = repr(rule)
        meters = {at: tap.meter for at, tap in self.reader.taps.items()}
        self._have_run |= {at for at, meter in meters.items() if meter.has_run}
        found = Pass(meters)
        for at, rows in self.reader.select(calls, place).items():
            if rows:
                joined = torch.cat([as_rows(call.kept()) for call in rows])
            else:
                joined = torch.zeros(0, 0, dtype=torch.float64, device=ranks.device)
            batch = Batch.of(joined.requires_grad_(), rule.centered, ranks)
            if not batch.count:
                continue
            term = None
            if not batch.has_overflowed:
                term = rule.term(at.name, batch, self.reader.head, progress)
            if term is None or not math.isfinite(term.value):
                return Pass(meters, self._for_an_overflow(at, batch, has_scaler))
            found.losses.append(term.loss)
            found.measurements[at] = Measurement(batch, term, meters[at], ranks)
        return found

    def after_backward(self, done: Pass, loss_scale: Tensor | float) -> None:
        """`loss_scale` is the factor on that backward pass, from a scaler and accumulation."""
        self.reader.pause()
        for measurement in done.measurements.values():
            measurement.note_backward(loss_scale)
        for at, meter in done.meters.items():
            was_replayed = meter.was_replayed()
            meter.close()
            if was_replayed:
                raise RuntimeError(
                    f"{self._rule} cannot reach the features of {at.name!r}: under reentrant "
                    "activation checkpointing they get their graph only during backward. Pass "
                    "`use_reentrant=False` to `checkpoint`, or name a module outside it."
                )
            if meter.has_run and not meter.has_features:
                self._warn(
                    f"{self._rule} is waiting: the features of {at.name!r} have no gradient. It "
                    "starts by itself once the backbone is unfrozen. If they are detached on "
                    "purpose, as for an online probe, name the module that makes them in `layers=`."
                )

    def end_batch(self, done: Pass | None) -> dict[str, float]:
        """Learn from the batch's pass, if it had one, and return what to log of it."""
        scalars = self._conclude(done.measurements) if done and done.measurements else {}
        self._batches += 1
        if self._batches == _BATCHES_TO_FIRST_RUN:
            self._check_have_run()
        return scalars

    def warn_of_idle_modules(self, remedy: str) -> None:
        """After the first batch, say what would otherwise come out only much later."""
        for name in self._idle_modules():
            self._warn(f"{self._rule} has not seen {name} run in its first batch. {remedy}")

    def end_epoch(self) -> None:
        if 0 < self._batches < _BATCHES_TO_FIRST_RUN:
            self._check_have_run()

    def _for_an_overflow(self, at: Location, batch: Batch, has_scaler: bool) -> list[Tensor]:
        if has_scaler:
            return [batch.not_a_number()]
        # With no GradScaler to skip the step, a NaN of ours would reach the weights.
        self._warn(
            f"{self._rule} left out a batch, since the features of {at.name!r} or their "
            "penalty held NaN or inf. Look for bad inputs, overflow or a diverging run."
        )
        return []

    def _conclude(self, measurements: dict[Location, Measurement]) -> dict[str, float]:
        rule, terms = self._rule, [measurement.term for measurement in measurements.values()]
        squares = torch.stack([measurement.squares for measurement in measurements.values()])
        norms = [GradientNorms(*row) for row in self._host.ranks.sum(squares).sqrt().tolist()]
        scalars = dict(zip(("value", "weight"), rule.value_and_weight(terms), strict=True))
        if all(math.isfinite(norm.own + norm.task) for norm in norms):
            if ratios := [norm.own / norm.task for norm in norms if norm.task]:
                scalars["grad_ratio"] = max(ratios)
            for term, norm in zip(terms, norms, strict=True):
                if term.learn is not None:
                    term.learn(norm, self._warn)
        for at, measurement in measurements.items():
            if self._has_died(at, measurement.batch, measurement.term.squared_head_norm):
                remedy = rule.remedy_for_dead_features(measurement.term)
                self._warn(
                    f"The features of {at.name!r} have died under {rule}: what they pass on no "
                    f"longer varies with the input. {remedy}",
                    topic=f"{at.name} died",
                )
        return scalars

    def _has_died(self, at: Location, batch: Batch, factor: float) -> bool:
        """Given each batch in turn, whether `factor` × the features' variance has faded away."""
        if batch.count > 1:
            variance = factor * batch.variance
            peak = self._peak_variances[at] = max(self._peak_variances[at], variance)
            is_dead = variance < _DEAD_SHARE * min(peak, 1.0)
            self._dead_batches[at] = self._dead_batches[at] + 1 if is_dead else 0
        return self._dead_batches[at] >= _DEAD_BATCHES

    def _check_have_run(self) -> None:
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
