"""One call of `fit`, `validate` or `test` under a monitor: which rows count, and its reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pytorch_lightning as pl
from torch.utils.hooks import RemovableHandle

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.drift import Drift
from lightning_fk._callbacks.linear_probes import LinearProbes
from lightning_fk._callbacks.prober import ProbeForward, ProbePass, Prober
from lightning_fk._callbacks.recorder import HEAD, Recorder, Watched
from lightning_fk._callbacks.reporter import Memory, Reported, Reporter
from lightning_fk._capture.isolation import weights_checksum
from lightning_fk._capture.padding import find_padding
from lightning_fk._stats.head import Head
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.summaries import OF_LINEAR_PROBE


@dataclass(frozen=True)
class Settings:
    watched: Watched
    probe: Iterable[Any] | None
    probe_forward: ProbeForward | None
    drift_rows: int | None  # None for no drift
    every_n_steps: int | None
    reported: Reported


@dataclass
class _Evaluation:
    """What one validation or test pass saw. The weights are noted during its first batch, because
    weight averaging may have swapped them back by the time that the pass ends."""

    head: Head | None = None
    checksum: int | None = None
    has_begun: bool = False
    has_fitted: bool = False
    probe_pass: ProbePass | None = None  # if the linear probe needed it first


class MonitorRun:
    def __init__(self, trainer: pl.Trainer, settings: Settings, memory: Memory) -> None:
        self._trainer = trainer
        self._settings = settings
        self._memory = memory
        self._warn = memory.warn
        self.recorder = Recorder(trainer, settings.watched, memory.warn)
        self.reporter = Reporter(trainer, self.recorder, settings.reported, memory)
        self._prober: Prober | None = None
        self._drift: Drift | None = None
        self._linear_probes: LinearProbes | None = None
        is_picked = settings.reported.selection.has_any(OF_LINEAR_PROBE)
        if is_picked and settings.watched.targets is not False:
            self._linear_probes = LinearProbes(trainer, self.recorder, self.reporter, memory.warn)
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
            if rows := self._settings.drift_rows:
                self._drift = Drift(self._trainer, self.recorder, self._prober, rows, self._memory)

    def start_training(self) -> None:
        if self._trainer.global_step == 0:
            self._memory.start = None
        if self._drift is not None:
            self._drift.start()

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
        if self._linear_probes is not None:
            self._linear_probes.note_trained_weights()
        if not self._has_trained:
            self._has_trained = True
            self.recorder.warn_of_idle_modules()
            self.reporter.note_first_batch()
            self.try_probe()

        n = self._settings.every_n_steps
        if n is None:
            self._train_is_due = self._probe_is_due = True
        elif self._trainer.global_step // n > self._step_before_batch // n:
            self._report_train()
            self._probe_is_due = True
            # If validation follows, the probe waits for it and gains a holdout, unless a
            # checkpoint of this step is to be ranked by it.
            prefix = f"{self._settings.reported.name}_probe/"
            is_awaited = internals.ranks_steps_by(self._trainer, prefix)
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

    def start_evaluation_batch(self, batch: Any, batch_idx: int, dataloader_idx: int) -> None:
        # Only by now have all hooks that may swap averaged weights in had their turn.
        self._fit_linear_probes()
        self.recorder.listen_to_steps_on(batch, (dataloader_idx, batch_idx))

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
        evaluation = self._evaluation
        evaluation.head, evaluation.has_begun = self.recorder.snapshot_head(), True
        if self._prober is not None:
            evaluation.checksum = weights_checksum(trainer.lightning_module)

    def end_evaluation(self) -> None:
        self._fit_linear_probes()
        count = len(internals.evaluation_loaders(self._trainer))
        sources = map(self._evaluation_source, range(count))
        found = {source: self.recorder.drain(source) for source in sources}
        if self._trainer.sanity_checking:
            return
        head = self.recorder.share_head(self._evaluation.head)
        for source, totals in found.items():
            self.reporter.report(source, totals, head)
        if self._probe_is_due or self._trainer.state.fn == "validate":
            validation = [totals[HEAD].sample for totals in found.values() if HEAD in totals]
            self._report_probe(validation, self._evaluation.probe_pass)
        self._evaluation = _Evaluation()

    def _evaluation_source(self, dataloader_idx: int) -> str:
        stage = "test" if self._trainer.testing else "val"
        return f"{stage}/dataloader_{dataloader_idx}" if dataloader_idx else stage

    def _fit_linear_probes(self) -> None:
        """Once in a validation pass. A rank with no batches joins the others at its end."""
        evaluation = self._evaluation
        if self._linear_probes and self._trainer.validating and not evaluation.has_fitted:
            evaluation.has_fitted = True
            evaluation.probe_pass = self._linear_probes.fit(self._prober)

    def _report_train(self) -> None:
        extras = {HEAD: {"partial": float(self._train_is_partial)}}
        self._train_is_due = self._train_is_partial = False
        found = self.recorder.drain("train")
        if self._linear_probes and self._settings.every_n_steps is not None:
            self._linear_probes.last_interval = found
        self.reporter.report("train", found, self.recorder.snapshot_head(), extras=extras)

    def _report_probe(
        self, validation: Sequence[Moments] = (), done: ProbePass | None = None
    ) -> None:
        """`validation` is the probe's holdout, if it came from the very same weights."""
        self._probe_is_due = False
        if self._prober is None:
            return
        found, head, checksum = done or self._prober.run(with_checksum=bool(validation))
        changed = self._evaluation.checksum not in (None, checksum)
        if validation and internals.on_any_rank(self._trainer, changed):
            validation = ()
        holdout = reduce(Moments.merge, validation, Moments.empty())
        extras = None if self._drift is None else self._drift.measure()
        self.reporter.report("probe", found, head, holdout=holdout, extras=extras)
