"""Run the probe through the model, the way that a validation batch goes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from torch import Tensor

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.recorder import Recorder
from lightning_fk._capture.isolation import (
    checksum_of,
    eval_mode,
    fixed_randomness,
    overrides_train,
    scratch_buffers,
    weights_checksum,
)
from lightning_fk._capture.probe import draw_indices, forward_on_inputs, shard
from lightning_fk._capture.snapshot import Snapshot
from lightning_fk._messages import Warner
from lightning_fk._stats.accumulator import Totals
from lightning_fk._stats.decomposition import Location
from lightning_fk._stats.head import Head

ProbeForward = Callable[[Any, Any], Any]


class ProbePass(NamedTuple):
    found: dict[str, Totals]  # over all ranks
    head: Head | None
    checksum: int | None  # of this rank's weights


class Prober:
    """The probe of one run. Its indices are drawn once, so that every pass sees the same rows."""

    def __init__(
        self,
        trainer: pl.Trainer,
        recorder: Recorder,
        probe: Iterable[Any],
        forward: ProbeForward | None,
        warn: Warner,
    ) -> None:
        if internals.shards_weights(trainer):
            raise ValueError(
                "A probe cannot run under FSDP2, where all ranks must make each forward pass "
                "together. Leave `probe=` out, and pass those rows as a validation loader."
            )
        if forward is None and not internals.has_forward(trainer.lightning_module):
            raise TypeError(
                f"The probe needs a `forward`, and {type(trainer.lightning_module).__name__} has "
                "none. Pass `probe_forward=`, a function (module, batch) that runs the model."
            )
        if trainer.is_global_zero and (custom := overrides_train(trainer.lightning_module)):
            warn(
                f"{custom} overrides `train()`. The probe switches to eval mode without calling "
                "it, so as not to disturb training. If it prepares anything for evaluation, "
                "`fk_probe` is wrong: rely on `fk_val`, and leave `probe=` out."
            )
        self._trainer = trainer
        self._recorder = recorder
        self._probe = probe
        self._forward = forward or forward_on_inputs
        self._was_tried = False
        self.may_have_labels = recorder.watched.targets is not False
        with fixed_randomness(trainer.strategy.root_device):
            # A sampler's own generator may differ between the ranks, so rank 0 decides.
            self._indices = trainer.strategy.broadcast(draw_indices(probe))
        if self._indices == []:
            raise ValueError("The probe has no batches. Check its data set and `drop_last`.")

    def try_once(self) -> None:
        """Bring out any error of the probe early, on all ranks alike.

        Call it only after the model has run: a first call may initialise weights from its data.
        """
        if not self._was_tried:
            self._was_tried = True
            with self._isolated():
                self._feed(islice(shard(self._probe, self._indices, rank=0, ranks=1), 1))
            self._recorder.explain_missing("probe", self._drain())

    def run(self, *, with_checksum: bool) -> ProbePass:
        trainer = self._trainer
        with self._isolated():
            checksum = weights_checksum(trainer.lightning_module) if with_checksum else None
            self._feed(shard(self._probe, self._indices, trainer.global_rank, trainer.world_size))
        return ProbePass(self._drain(), self._recorder.snapshot_head(), checksum)

    def snapshot(self, max_rows: int, batches: int | None = None) -> Snapshot:
        """The first rows, from `batches` batches or as many as it takes. All ranks must call.

        Each rank runs them all, so that the rows do not depend on the number of ranks.
        """
        recorder, checksum, done = self._recorder, 0, 0
        parts: dict[Location, list[Tensor]] = defaultdict(list)
        with self._isolated():
            for batch in islice(shard(self._probe, self._indices, rank=0, ranks=1), batches):
                checksum = checksum_of([batch], checksum)
                self._run_model(batch, done)
                done += 1
                for key, calls in recorder.take().items():
                    for call in calls:
                        kept = parts[recorder.module_of(key)]
                        room = max_rows - _count_rows(kept)
                        kept.append(call.kept()[:room].to("cpu", copy=True))
                if batches is None and min(map(_count_rows, parts.values()), default=0) == max_rows:
                    break
        features = {module: torch.cat(kept) for module, kept in parts.items()}
        return Snapshot(self._trainer.global_step, done, checksum, features)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        model = self._trainer.lightning_module
        with (
            eval_mode(model),
            scratch_buffers(model),
            fixed_randomness(self._trainer.strategy.root_device),
            internals.as_validation(self._trainer),
        ):
            yield

    def _feed(self, batches: Iterable[Any]) -> None:
        for index, batch in enumerate(batches):
            self._run_model(batch, index)
            self._recorder.accumulate("probe")

    def _drain(self) -> dict[str, Totals]:
        found = self._recorder.drain("probe")
        self.may_have_labels = any(totals.labelled for totals in found.values())
        return found

    def _run_model(self, batch: Any, index: int) -> None:
        batch = internals.transfer_batch(self._trainer, batch)
        self._recorder.listen_to_steps_on(batch, (index,))
        self._recorder.listen_to = "everything"
        with self._trainer.precision_plugin.val_step_context():
            self._forward(self._trainer.lightning_module, batch)


def _count_rows(parts: list[Tensor]) -> int:
    return sum(map(len, parts))
