"""The monitor: which rows count, and when to report them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import pytorch_lightning as pl
from pytorch_lightning.utilities import rank_zero_info

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.arguments import check_count, checked_layers
from lightning_fk._callbacks.prober import ProbeForward, Prober
from lightning_fk._callbacks.publisher import Publisher
from lightning_fk._callbacks.recorder import HEAD, Recorder
from lightning_fk._capture.isolation import weights_checksum
from lightning_fk._capture.padding import find_padding
from lightning_fk._capture.probe import check_probe
from lightning_fk._math.head import DEFAULT_RELATIVE_RIDGE, Head, Ridge
from lightning_fk._math.kernel import FeatureKernel
from lightning_fk._math.moments import Moments
from lightning_fk._messages import Warner


@dataclass
class _ValidationPass:
    """What one validation pass saw. The weights are noted during its first batch, because weight
    averaging may have swapped them back by the time that the pass ends."""

    head: Head | None = None
    checksum: int | None = None
    has_begun: bool = False


@dataclass
class _Run:
    """All that lasts for one call of `fit` or `validate`."""

    recorder: Recorder
    publisher: Publisher
    prober: Prober | None
    validation: _ValidationPass = field(default_factory=_ValidationPass)
    step_before_batch: int = 0
    has_trained: bool = False
    epoch_has_batches: bool = False
    train_is_due: bool = False
    probe_is_due: bool = False

    def try_probe(self) -> None:
        if self.prober is not None:
            self.prober.try_once()


class FeatureKernelMonitor(internals.Callback):
    """Logs the feature kernel's spectrum, the head's RKHS norm and the Proposition 4.1.1 bound.

    Values appear as ``fk_train/NAME`` for the training batches as they pass, ``fk_val/NAME`` for
    the validation batches, and ``fk_probe/NAME``. Each covers the rows of all ranks.

    Args:
        head: The nn.Linear whose input is φ, named as in `named_modules()`. None finds it, and
            False watches `layers` alone.
        layers: More modules, whose outputs are logged as ``fk_val/LAYER/NAME`` and so on.
        probe: A DataLoader, the same on every rank, to run in eval mode at each report.
        probe_forward: A function (module, batch) that runs the model on a batch of the probe, if
            `forward` on the batch's inputs does not.
        ridge: The λ of eq. 4.4. By default, `relative_ridge` × the mean eigenvalue of Σφᵢφᵢᵀ.
        centered: Take the spectrum of the covariance. The head's norms are never centred.
        every_n_steps: Report `fk_train` and run the probe every n optimiser steps, in place of
            every epoch.
        num_eigenvalues: How many leading eigenvalues get a curve of their own.
        figures: Draw each spectrum's course into TensorBoard when the run ends.
        name: Replaces ``fk`` in the logged names, for a second monitor.
    """

    def __init__(
        self,
        head: str | Literal[False] | None = None,
        *,
        layers: Sequence[str] = (),
        probe: Iterable[Any] | None = None,
        probe_forward: ProbeForward | None = None,
        ridge: float | None = None,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        centered: bool = False,
        every_n_steps: int | None = None,
        num_eigenvalues: int = 5,
        figures: bool = True,
        name: str = "fk",
    ) -> None:
        self._layers = checked_layers(head, layers)
        if probe is not None:
            check_probe(probe)
        elif probe_forward is not None:
            raise ValueError("`probe_forward` has no batches to run on. Pass `probe=` too.")
        if every_n_steps is not None:
            check_count("every_n_steps", every_n_steps, least=1)
        check_count("num_eigenvalues", num_eigenvalues, least=0)

        self._head = head
        self._probe = probe
        self._probe_forward = probe_forward
        self._ridge = Ridge(ridge, relative_ridge)
        self._centered = centered
        self._every_n_steps = every_n_steps
        self._num_eigenvalues = num_eigenvalues
        self._figures = figures
        self._name = name
        self._warn = Warner()
        self._latest: dict[str, FeatureKernel] = {}
        self._run: _Run | None = None

    @property
    def latest(self) -> Mapping[str, FeatureKernel]:
        """The last result under "train", "val" and "probe", and under "val/LAYER" and so on."""
        return dict(self._latest)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self._name)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage not in ("fit", "validate"):
            return
        internals.check_strategy(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(callback.state_key == self.state_key for callback in callbacks) > 1:
            raise ValueError(
                f"Two monitors are called {self._name!r}, and their values would be mixed. "
                "Give each its own `name=`."
            )
        if trainer.world_size > 1:
            internals.refuse_empty_ranks(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer)

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).try_probe()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        run = self._current_run(trainer)
        if not run.epoch_has_batches:
            run.epoch_has_batches = True
            internals.compare_emptiness(trainer, "training", is_empty=False)
        run.step_before_batch = trainer.global_step
        run.recorder.listen_to = "steps"

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Any
    ) -> None:
        # Activation checkpointing runs the same rows again in backward, and so does LBFGS in its
        # later closures.
        self._current_run(trainer).recorder.listen_to = "nothing"

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not pl_module.automatic_optimization:
            self._current_run(trainer).recorder.listen_to = "steps"

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        run = self._current_run(trainer)
        run.recorder.listen_to = "nothing"
        run.recorder.accumulate("train", find_padding(internals.train_loaders(trainer), batch_idx))
        if not run.has_trained:
            run.has_trained = True
            run.recorder.warn_of_idle_modules()
            run.try_probe()

        n = self._every_n_steps
        if n is None:
            run.train_is_due = run.probe_is_due = True
        elif trainer.global_step // n > run.step_before_batch // n:
            self._report_train(run)
            run.probe_is_due = True
            # If validation follows, the probe waits for it and gains a holdout.
            if run.prober is not None and not internals.validation_follows(trainer):
                self._report_probe(run)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        run = self._current_run(trainer)
        if not run.epoch_has_batches:
            # A loader with no length shows only now that it is empty, while the other ranks are
            # at their first batch.
            internals.compare_emptiness(trainer, "training", is_empty=True)
        run.epoch_has_batches = False
        if run.train_is_due:
            self._report_train(run)
        if run.probe_is_due:
            self._report_probe(run)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).validation = _ValidationPass()

    def on_validation_batch_start(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._current_run(trainer).recorder.listen_to = "steps"

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        run = self._current_run(trainer)
        run.recorder.listen_to = "nothing"
        padding = find_padding(internals.val_loaders(trainer)[dataloader_idx], batch_idx)
        run.recorder.accumulate(_val_source(dataloader_idx), padding)
        if not run.validation.has_begun and not trainer.sanity_checking:
            checksum = None if run.prober is None else weights_checksum(pl_module)
            run.validation = _ValidationPass(run.recorder.snapshot_head(), checksum, has_begun=True)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        run = self._current_run(trainer)
        sources = map(_val_source, range(len(internals.val_loaders(trainer))))
        found = {source: run.recorder.drain(source) for source in sources}
        if trainer.sanity_checking:
            return
        head = run.recorder.share_head(run.validation.head)
        for source, moments in found.items():
            self._report(run, source, moments, head)
        if run.probe_is_due or trainer.state.fn == "validate":
            self._report_probe(
                run, [moments[HEAD] for moments in found.values() if HEAD in moments]
            )

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        run = self._run
        self._end_run(trainer)
        if run is not None:
            run.publisher.draw()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end_run(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return internals.own_attributes(self) | {"_run": None}

    def _current_run(self, trainer: pl.Trainer) -> _Run:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is None:
            recorder = Recorder(trainer, self._head, self._layers, self._warn)
            publisher = Publisher(trainer, self._num_eigenvalues, self._figures, self._warn)
            self._run = _Run(recorder, publisher, prober=None)
            if recorder.head is not None:
                rank_zero_info(
                    f"{type(self).__name__}: the head is {recorder.head_name!r}, {recorder.head}."
                    + (" Pass `head=` to choose another." if self._head is None else "")
                )
            if self._probe is not None:
                self._run.prober = Prober(
                    trainer, recorder, self._probe, self._probe_forward, self._warn
                )
        return self._run

    def _end_run(self, trainer: pl.Trainer) -> None:
        internals.restore_loops(trainer)
        if self._run is not None:
            self._run.recorder.remove_hooks()
            self._run = None

    def _report_train(self, run: _Run) -> None:
        run.train_is_due = False
        self._report(run, "train", run.recorder.drain("train"), run.recorder.snapshot_head())

    def _report_probe(self, run: _Run, validation: Sequence[Moments] = ()) -> None:
        """Run the probe. `validation` is its holdout, if it came from the very same weights."""
        run.probe_is_due = False
        if run.prober is None:
            return
        found, changed = run.prober.run(run.validation.checksum if validation else None)
        if validation and run.recorder.on_any_rank(changed):
            validation = ()
        holdout = reduce(Moments.merge, validation, Moments.empty())
        self._report(run, "probe", found, run.recorder.snapshot_head(), holdout)

    def _report(
        self,
        run: _Run,
        source: str,
        found: dict[str, Moments],
        head: Head | None,
        holdout: Moments | None = None,
    ) -> None:
        run.recorder.explain_missing(source, found)
        kernels = {}
        for key, moments in found.items():
            if key == HEAD:
                kernels[source] = FeatureKernel(moments, head, holdout, self._ridge, self._centered)
            else:
                kernels[f"{source}/{key}"] = FeatureKernel(moments, centered=self._centered)
        self._latest |= kernels
        run.publisher.publish({f"{self._name}_{key}": kernel for key, kernel in kernels.items()})


def _val_source(dataloader_idx: int) -> str:
    return f"val/dataloader_{dataloader_idx}" if dataloader_idx else "val"
