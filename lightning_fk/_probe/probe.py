"""Choose how the probe's batches are run, and run them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_fk._features.batches import (
    Batch,
    count_samples,
    map_tensors,
    named_tensors,
    tensors_of_batch,
)
from lightning_fk._features.capture import Calls, Capture
from lightning_fk._features.choice import Stage
from lightning_fk._features.host import Forward, Host, ModelCall
from lightning_fk._features.inputs import Form, form_of
from lightning_fk._features.layers import has_lazy_weights
from lightning_fk._features.modules import WHOLE_MODEL
from lightning_fk._features.taps import Tap
from lightning_fk._messages import Warner
from lightning_fk._probe.drawing import Samples, peeked
from lightning_fk._probe.fingerprints import checksum_of, fingerprints, gathered, weights_checksum
from lightning_fk._probe.isolation import TraceLeftError, is_cheap_to_copy, overrides_train
from lightning_fk._probe.runner import Runner, call_on_inputs, no_safe_call
from lightning_fk._stats.decomposition import Location
from lightning_fk._torch import is_strided

_ARGUMENT = "probe_forward"
# Pixels from 0 to 255 are about 100 times as large as those that have been prepared.
_MOST_SCALE_RATIO = 20


class FirstRows(NamedTuple):
    """Each module's features (n, d) on the probe's first rows, on the CPU."""

    batches: int  # that it took to get them
    inputs_checksum: int  # of those batches
    features: dict[Location, Tensor]


class _Kind(NamedTuple):
    """What tells whether a step that was written for one batch will treat another one right."""

    form: Form
    scales: dict[str, float]  # the mean absolute value of each input of floats

    @classmethod
    def of(cls, batch: Any) -> _Kind:
        dense = {n: x for n, x in named_tensors(batch).items() if is_strided(x)}
        inputs = {n: x for n, x in dense.items() if x.is_floating_point() and x.ndim > 1}
        scales = {n: float(x.detach().abs().mean()) for n, x in inputs.items()}
        return cls(form_of(batch), {n: x for n, x in scales.items() if 0 < x < math.inf})

    def matches(self, other: _Kind | None) -> bool:
        if other is None or other.form != self.form:
            return False
        ratios = (x / other.scales[name] for name, x in self.scales.items() if name in other.scales)
        return all(1 / _MOST_SCALE_RATIO < ratio < _MOST_SCALE_RATIO for ratio in ratios)


class Probe:
    """Runs `samples` by the first of these calls that applies and reaches the watched modules:

    1. the user's `forward` function;
    2. the author's evaluation step, if the batches have the form of the evaluation batches;
    3. a module that a step was seen to give the batch's own tensors;
    4. the author's training step, if the batches have its form and the weights can be put back.

    Batches of another form or scale are the inputs of the model's `forward`. All ranks must call.
    """

    def __init__(
        self,
        samples: Samples,
        forward: Forward | None,
        capture: Capture[Tap],
        runner: Runner,
        warn: Warner,
    ) -> None:
        self._host = capture.host
        if custom := overrides_train(self._host.model):
            warn(
                f"{custom} overrides `train()`. The probe switches to eval mode without calling "
                "it, so as not to disturb training. If it prepares anything for evaluation, "
                "`fk_probe` is wrong: rely on `fk_val`, and leave `probe=` out."
            )
        self.samples, self._forward = samples, forward
        self.call: ModelCall | None = None  # once `prepare` has found one
        self.unmatched: set[Location] = set()  # whose rows are not the batch's samples or tokens
        self._capture, self._runner, self._warn = capture, runner, warn
        self._kinds: dict[bool, _Kind | None] = {}  # of the training and the evaluation batches
        self._prepared_for: object = None
        self._fingerprints: Tensor | None = None

    def note_evaluation_batch(self, batch: Any) -> None:
        if self.call is None and self._kinds.get(False) is None and batch is not None:
            self._kinds[False] = _Kind.of(batch)

    def prepare(self) -> bool:
        """Choose the call for the modules that are watched now, or if need be those modules too.

        Returns False if only a training step can show how to run the model, and raises if none can.
        """
        if self._prepared_for == self._situation():
            return True
        if has_lazy_weights(self._host.model):
            return False
        with self._isolated(None):
            batch = self._first_batch(self.samples)
        if batch is None:
            raise ValueError("The probe has no batches. Check its data set and `drop_last`.")
        if not (calls := self._calls_for(batch)):
            return False
        self._choose_modules(calls, batch)
        self.call = self._first_that_reaches(self._calls_for(batch), batch)
        if self.call.name == "forward" and self._host.call_of(True) is None:
            self._check_inputs_are_unchanged(batch)
        self._capture.finder.look(self.call, Batch.of(batch, self._capture.options), Stage.PROBE)
        self._prepared_for = self._situation()
        return True

    def run(self, on_batch: Callable[[Calls, int], None]) -> None:
        """Run this rank's share of the batches, and give `on_batch` each one's rows and number."""
        own = []
        with self._isolated(self.call):
            for batch, number in self.samples.share(self._host.ranks):
                calls = self._run(batch := self._on_device(batch, self.samples))
                if number is not None:
                    on_batch(calls, number)
                    own.append(fingerprints(batch))
        before = self._fingerprints
        self._fingerprints = gathered(own, self._host.ranks).sort().values
        if before is not None and not torch.equal(before, self._fingerprints):
            self._warn(
                "The probe's samples are not those of its last pass, so its curves no longer "
                "follow the same rows. Pass `probe=` a list of batches that nothing changes."
            )

    def run_first_batch(self) -> Calls:
        """Run it on every rank, so that any error comes on all alike."""
        with self._isolated(self.call):
            return self._run(self._first_batch(self.samples))

    def first_rows(self, max_rows: int, batches: int | None = None) -> FirstRows:
        """At most `max_rows` rows of each module, from `batches` batches or as many as it takes.

        Each rank runs them all, so that the rows do not depend on the number of ranks.
        """
        checksum = done = 0
        parts: dict[Location, list[Tensor]] = defaultdict(list)
        with self._isolated(self.call):
            for batch in islice(self.samples.batches(), batches):
                checksum, done = checksum_of([batch], checksum), done + 1
                calls = self._run(batch := self._on_device(batch, self.samples))
                for location, its_calls in calls.items():
                    kept = parts[location.unlabelled]
                    for rows in its_calls:
                        kept.append(rows.kept()[: max_rows - _count(kept)].to("cpu", copy=True))
                        if not _has_rows_of(batch, rows.features):
                            self.unmatched.add(location.unlabelled)
                counts = [_count(kept) for kept in parts.values() if kept]
                if batches is None and min(counts, default=0) == max_rows:
                    break
        features = {at: torch.cat(kept) for at, kept in parts.items() if kept}
        return FirstRows(done, checksum, features)

    def fingerprints(self) -> Tensor:
        """A hash of each of the probe's samples, on the CPU."""
        if self._fingerprints is not None:
            return self._fingerprints
        with self._isolated(None):
            share = (x for x, number in self.samples.share(self._host.ranks) if number is not None)
            own = [fingerprints(self._on_device(batch, self.samples)) for batch in share]
        return gathered(own, self._host.ranks)

    def weights_checksum(self) -> int:
        """The checksum of the weights that a pass runs on, which has the first rank's buffers."""
        with self._isolated(None):
            return weights_checksum(self._host.model)

    def _situation(self) -> object:
        plan = self._capture.finder.plan
        choice = plan and (plan.direct_call, plan.stage > Stage.PROBE)
        return list(self._capture.taps.values()), choice

    def _calls_for(self, batch: Any) -> list[ModelCall]:
        """The calls that are known to suit `batch`, the best first."""
        host, plan, kind = self._host, self._capture.finder.plan, _Kind.of(batch)
        if self._forward is not None:
            return [ModelCall(_ARGUMENT, self._forward)]
        calls, evaluation, training = [], host.call_of(False), host.call_of(True)
        # The same call must serve the whole run, for its curves to be of one kind.
        if evaluation and self.call in (None, evaluation) and self._is_like(kind, False):
            calls.append(evaluation)
        if plan and plan.direct_call and plan.form == kind.form:
            name = "forward" if plan.direct_call.path == WHOLE_MODEL else plan.direct_call.path
            calls.append(ModelCall(name, plan.direct_call.run))
        if training is None or not self._is_like(kind, True):
            return calls or [call_on_inputs(_ARGUMENT)]
        if not training.may_change_weights or is_cheap_to_copy(host.model):
            calls.append(training)
        elif not calls and self._capture.finder.has_seen_training:
            raise no_safe_call(
                "The probe cannot run this model: it has no validation step for these batches, its "
                "training step does not pass them to a module as they are, and its weights are "
                "sharded or too large to copy.",
                _ARGUMENT,
                batch,
            )
        return calls

    def _is_like(self, kind: _Kind, is_training: bool) -> bool:
        """Whether the training or the evaluation batches are known to be of this `kind`."""
        if self.samples.are_training_batches and (is_training or self._host.has_one_form):
            return True
        if self._kinds.get(is_training) is None:
            loaders = self._host.loaders(is_training or self._host.has_one_form)
            if loaders and (samples := peeked(loaders[0])) is not None:
                with self._runner.isolated(None, samples.state):
                    batch = self._first_batch(samples)
                self._kinds[is_training] = None if batch is None else _Kind.of(batch)
        return kind.matches(self._kinds.get(is_training))

    def _choose_modules(self, calls: list[ModelCall], batch: Any) -> None:
        """Before training, choose by the first call, and by the training step if it runs more."""
        finder, prepared = self._capture.finder, Batch.of(batch, self._capture.options)
        if not finder.is_settled:
            finder.look(calls[0], prepared, Stage.PROBE)
        is_partial = finder.plan is None or finder.plan.has_idle_layers
        if is_partial and not finder.is_settled and calls[-1] is not calls[0]:
            finder.look(calls[-1], prepared, Stage.UNCONFIRMED)

    def _first_that_reaches(self, calls: list[ModelCall], batch: Any) -> ModelCall:
        """The first of `calls` that runs all watched modules, or else the one that runs most."""
        counts: list[tuple[int, ModelCall]] = []
        errors: list[tuple[Exception, ModelCall]] = []
        for call in calls if len(calls) > 1 or calls[0].step else ():
            try:
                with self._isolated(call):
                    count = self._runner.count_reached(self._capture, call, batch)
            except (TraceLeftError, torch.cuda.OutOfMemoryError):
                raise
            except Exception as error:  # A step may need what only the loop's hooks set up.
                errors.append((error, call))
                continue
            if count == len(self._capture.taps):
                return call
            counts.append((count, call))
        if errors and not counts:
            error_, call = errors[0]
            problem = f"The probe could not run `{call.name}` apart from training ({error_!r})."
            raise no_safe_call(problem, _ARGUMENT, batch) from error_
        return max(counts, key=lambda pair: pair[0])[1] if counts else calls[0]

    def _check_inputs_are_unchanged(self, batch: Any) -> None:
        """In a plain loop, see whether the model is given batches of this form as they come."""
        plan = self._capture.finder.plan
        is_seen = plan and plan.stage > Stage.PROBE and plan.form == form_of(batch)
        if not (plan and is_seen) or plan.direct_call:
            return
        problem = (
            "The loop changes a batch before it runs the model, as by scaling it, and the probe "
            "would call `forward` on its batches as they come."
        )
        error = no_safe_call(problem, _ARGUMENT, batch)
        if self.samples.are_training_batches:
            raise error
        self._warn(f"{error} For batches that are prepared already, pass that very function.")

    @contextmanager
    def _isolated(self, call: ModelCall | None) -> Iterator[None]:
        with self._runner.isolated(call, self.samples.state):
            _share_buffers(self._host)
            yield

    def _first_batch(self, samples: Samples) -> Any:
        batch = samples.first_batch()
        return None if batch is None else self._on_device(batch, samples)

    def _on_device(self, batch: Any, samples: Samples) -> Any:
        """A copy of `batch`, since the loop's hooks may change it in place."""
        batch = map_tensors(torch.clone, batch)
        return self._host.on_device(batch) if samples.are_prepared else self._host.transfer(batch)

    def _run(self, batch: Any) -> Calls:
        assert self.call is not None
        self._host.ranks.check()  # A rank that could not read its batch will not join a collective.
        return self._runner.run(self._capture, self.call, batch)


def _share_buffers(host: Host) -> None:
    """Give all ranks the buffers of the first, as DDP does before validation. All must call.

    DDP's own broadcast allocates as it goes, so a rank with no memory would leave the rest waiting.
    """
    ddp = host.wrapper
    if isinstance(ddp, DistributedDataParallel) and ddp.broadcast_buffers and ddp.modules_buffers:
        ignored = ddp.parameters_to_ignore
        own = [x for name, x in ddp.module.named_buffers() if x.numel() and name not in ignored]
        # As bytes, since a pickle of a view holds its whole storage, and some dtypes have none.
        own_of_first = () if host.ranks.rank else map(Tensor.detach, own)
        sent = [x.new_empty(x.numel(), device="cpu").copy_(x.flatten()) for x in own_of_first]
        first = host.ranks.from_rank(0, [x.view(torch.uint8) for x in sent])
        for buffer, values in zip(own, first, strict=True):
            buffer.data.copy_(values.view(buffer.dtype).view(buffer.shape))


def _has_rows_of(batch: Any, features: Tensor) -> bool:
    """Whether the rows are the batch's samples or tokens, and so the same ones in every pass.

    Other rows, such as a detector's proposals, may be chosen and ordered by the weights.
    """
    tensors = [tensor for tensor in tensors_of_batch(batch) if tensor.ndim and not tensor.is_nested]
    counts = {count_samples(batch), *map(len, tensors)}
    counts |= {x.shape[:2].numel() for x in tensors if not x.is_floating_point()}
    return features.ndim > 2 or not tensors or len(features) in counts


def _count(parts: list[Tensor]) -> int:
    return sum(map(len, parts))
