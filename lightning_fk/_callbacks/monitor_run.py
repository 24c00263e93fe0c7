"""One call of `fit`, `validate` or `test` under a monitor: which rows count, and its reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pytorch_lightning as pl
from torch.utils.hooks import RemovableHandle

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.prober import ProbeForward, Prober
from lightning_fk._callbacks.publisher import Publisher
from lightning_fk._callbacks.recorder import HEAD, UNIT_HEAD, Recorder, Watched
from lightning_fk._capture.isolation import weights_checksum
from lightning_fk._capture.padding import find_padding
from lightning_fk._math.head import Head, Ridge
from lightning_fk._math.kernel import FeatureKernel
from lightning_fk._math.moments import Moments
from lightning_fk._messages import Warner


@dataclass(frozen=True)
class Settings:
    watched: Watched
    probe: Iterable[Any] | None
    probe_forward: ProbeForward | None
    ridge: Ridge
    centered: bool
    every_n_steps: int | None
    num_eigenvalues: int
    figures: bool
    name: str


@dataclass
class _Evaluation:
    """What one validation or test pass saw. The weights are noted during its first batch, because
    weight averaging may have swapped them back by the time that the pass ends."""

    head: Head | None = None
    checksum: int | None = None
    has_begun: bool = False


class MonitorRun:
    def __init__(
        self,
        trainer: pl.Trainer,
        settings: Settings,
        latest: dict[str, FeatureKernel],
        warn: Warner,
    ) -> None:
        self._trainer = trainer
        self._settings = settings
        self._latest = latest
        self._warn = warn
        self.recorder = Recorder(trainer, settings.watched, warn)
        self.publisher = Publisher(trainer, settings.num_eigenvalues, settings.figures, warn)
        self._prober: Prober | None = None
        self._evaluation = _Evaluation()
        self._step_before_batch = 0
        self._first_batch: int | None = None  # of this epoch; above 0 after a resume
        self._batch_is_open = False
        self._step_hooks: list[RemovableHandle] = []
        self._has_trained = False
        self._train_is_partial = False
        self._train_is_due = False
        self._probe_is_due = False

    def prepare_probe(self) -> None:
        probe, forward = self._settings.probe, self._settings.probe_forward
        if probe is not None and not self._trainer.testing:
            self._prober = Prober(self._trainer, self.recorder, probe, forward, self._warn)

    def try_probe(self) -> None:
        if self._prober is not None:
            self._prober.try_once()

    def start_train_batch(self, batch: Any, batch_idx: int) -> None:
        trainer, n = self._trainer, self._settings.every_n_steps
        if self._first_batch is None:
            self._first_batch = batch_idx
            internals.compare_emptiness(trainer, "training", is_empty=False)
        if not self._has_trained and (batch_idx if n is None else trainer.global_step % n):
            self._train_is_partial = True
        self._step_before_batch, self._batch_is_open = trainer.global_step, True
        self.recorder.listen_to_steps_on(batch, (trainer.current_epoch, batch_idx))

    def listen_after_manual_backward(self) -> None:
        """At once, or if this was in an optimiser's closure, once that has stopped repeating."""

        def listen(*_: object) -> None:
            self.recorder.listen_to = "steps"

        if internals.in_manual_optimizer_step(self._trainer):
            self._step_hooks += [
                o.register_step_post_hook(listen) for o in self._trainer.optimizers
            ]
        else:
            listen()

    def end_train_batch(self, batch_idx: int) -> None:
        self._batch_is_open = False
        while self._step_hooks:
            self._step_hooks.pop().remove()
        loaders = internals.train_loaders(self._trainer)
        # A resumed loader starts again from its first batch, unless it has saved its own place.
        if not any(hasattr(loader, "load_state_dict") for loader in loaders):
            batch_idx -= self._first_batch or 0
        self.recorder.accumulate("train", find_padding(loaders, batch_idx))
        if not self._has_trained:
            self._has_trained = True
            self.recorder.warn_of_idle_modules()
            self.try_probe()

        n = self._settings.every_n_steps
        if n is None:
            self._train_is_due = self._probe_is_due = True
        elif self._trainer.global_step // n > self._step_before_batch // n:
            self._report_train()
            self._probe_is_due = True
            # If validation follows, the probe waits for it and gains a holdout, unless a
            # checkpoint of this step is to be ranked by it.
            is_awaited = internals.ranks_steps_by(self._trainer, f"{self._settings.name}_probe/")
            if self._prober and (is_awaited or not internals.validation_follows(self._trainer)):
                self._report_probe()

    def end_train_epoch(self) -> None:
        if self._first_batch is None:
            # A loader with no length shows only now that it is empty, while the other ranks are
            # at their first batch.
            internals.compare_emptiness(self._trainer, "training", is_empty=True)
        self._first_batch = None
        if self._train_is_due:
            # A module skips the rest of an epoch by ending a batch at its start.
            was_cut = self._batch_is_open or internals.epoch_was_cut_short(self._trainer)
            self._train_is_partial |= was_cut
            self._report_train()
        if self._probe_is_due:
            self._report_probe()

    def start_evaluation(self) -> None:
        self._evaluation = _Evaluation()

    def end_evaluation_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        trainer = self._trainer
        padding = find_padding(internals.evaluation_loaders(trainer)[dataloader_idx], batch_idx)
        self.recorder.accumulate(self._evaluation_source(dataloader_idx), padding)
        if self._evaluation.has_begun or trainer.sanity_checking:
            return
        if (skipped := internals.evaluation_batches_begun(trainer) - 1) and trainer.is_global_zero:
            self._warn(
                f"This validation pass was resumed after {skipped} batches, so its report covers "
                "only a part of the rows, as `num_samples` shows. The next pass is whole again."
            )
        checksum = None if self._prober is None else weights_checksum(trainer.lightning_module)
        self._evaluation = _Evaluation(self.recorder.snapshot_head(), checksum, has_begun=True)

    def end_evaluation(self) -> None:
        count = len(internals.evaluation_loaders(self._trainer))
        sources = map(self._evaluation_source, range(count))
        found = {source: self.recorder.drain(source) for source in sources}
        if self._trainer.sanity_checking:
            return
        head = self.recorder.share_head(self._evaluation.head)
        for source, moments in found.items():
            self._report(source, moments, head)
        if self._probe_is_due or self._trainer.state.fn == "validate":
            self._report_probe([moments[HEAD] for moments in found.values() if HEAD in moments])

    def _evaluation_source(self, dataloader_idx: int) -> str:
        stage = "test" if self._trainer.testing else "val"
        return f"{stage}/dataloader_{dataloader_idx}" if dataloader_idx else stage

    def _report_train(self) -> None:
        partial = {f"{self._settings.name}_train/partial": float(self._train_is_partial)}
        self._train_is_due = self._train_is_partial = False
        found = self.recorder.drain("train")
        self._report("train", found, self.recorder.snapshot_head(), extras=partial)

    def _report_probe(self, validation: Sequence[Moments] = ()) -> None:
        """Run the probe. `validation` is its holdout, if it came from the very same weights."""
        self._probe_is_due = False
        if self._prober is None:
            return
        found, changed = self._prober.run(self._evaluation.checksum if validation else None)
        if validation and internals.on_any_rank(self._trainer, changed):
            validation = ()
        holdout = reduce(Moments.merge, validation, Moments.empty())
        self._report("probe", found, self.recorder.snapshot_head(), holdout)

    def _report(
        self,
        source: str,
        found: dict[str, Moments],
        head: Head | None,
        holdout: Moments | None = None,
        extras: dict[str, float] | None = None,
    ) -> None:
        self.recorder.explain_missing(source, found)
        ridge, centered = self._settings.ridge, self._settings.centered
        kernels = {}
        unit_head = found.pop(UNIT_HEAD, None)
        for key, moments in found.items():
            place = self.recorder.source_of(key)
            if key == HEAD:
                kernel = FeatureKernel(moments, head, holdout, ridge, centered, unit_head, place)
            else:
                unit = moments if self._settings.watched.normalize else None
                kernel = FeatureKernel(moments, None, None, ridge, centered, unit, place)
            kernels[f"{source}/{key}" if key else source] = kernel
        self._latest.update(kernels)
        if kernels:
            prefixed = {f"{self._settings.name}_{key}": kernel for key, kernel in kernels.items()}
            self.publisher.publish(prefixed, extras or {})
