"""The monitor: its arguments, and the hooks that drive a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_fk._capture.host import Forward
from lightning_fk._capture.options import BatchFunction, HeadName, MaskOption, Pool, Transforms
from lightning_fk._lightning import internals
from lightning_fk._lightning.base import Callback
from lightning_fk._lightning.loggers import writers_of
from lightning_fk._lightning.monitor_run import MonitorRun
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.labels import DEFAULT_MAX_CLASSES
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH
from lightning_fk._stats.summaries import Metrics
from lightning_fk._tracking.board import log_dir_of
from lightning_fk._tracking.history import History
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import DEFAULT_MAX_DRIFT_ROWS, TrackingOptions

# By this key of a checkpoint, the logs of a resumed run lead back to those before.
_LOG_DIR = "lightning_fk_log_dir"


class FeatureKernelMonitor(Callback):
    """Logs the feature kernel's spectrum, the head's RKHS norm and the Proposition 4.1.1 bound.

    Values appear as ``fk_train/NAME`` for the training batches as they pass, and likewise as
    ``fk_val/NAME``, ``fk_test/NAME`` and ``fk_probe/NAME``. Each covers the rows of all ranks.

    Args:
        head: The module whose input is φ, named as in `named_modules()`. None finds it from the
            first step, and False watches `layers` alone. It gets norms if it is affine in φ.
        layers: More modules, whose outputs are logged as ``fk_val/LAYER/NAME`` and so on. In a
            name, * stands for any text without a dot, and ** for any text. "body[key]" takes an
            entry of an output, and "body.encode" a method. "auto" is each repeated block. None is
            the backbone, if its output is not φ already, and () is no layer.
        metrics: Which scalars to log: names, "default" or "all". A function from a FeatureKernel
            to a number, or a dict of them by name, adds to those.
        targets: A function from a batch to each row's class (integers) or regression targets
            (floats). None finds plain class labels, and False uses none.
        ignore_index: A class to leave out. Negative ones always are.
        max_classes: Labels must be below this. Each takes 8·d bytes for each source and module.
        drift: Log `cka_to_start`, the linear CKA between the probe's features now and at the
            start of training.
        max_drift_rows: How many of the probe's first rows to keep for that, also in checkpoints.
        alerts: Warn when the rank or the scale collapses, units die, or a class fails.
        transform: A function from a layer's output to features (batch, ..., d), or a dict of such
            functions by layer name.
        mask: A function from a batch to a tensor (batch, tokens) or (batch,) that is true for the
            rows that count. Or the name of an entry of the batch that holds such a mask, or the
            sequences' lengths. None uses the batch's `attention_mask`, and False no mask.
        pool: One row for each sequence: the "mean", "first" or "last" of its tokens that count.
        max_rows: Count a random choice of at most this many rows of each batch on each rank.
        max_width: Refuse wider features. None lifts the limit.
        probe: Fixed samples to run in eval mode, before the first step and at each report. A number
            draws that many from the training set. A DataLoader must be the same on every rank.
        probe_forward: A function (module, batch) that runs the model on a batch of the probe. None
            calls `forward` on the batch's inputs, or repeats how a training step ran its modules.
        ridge: The λ of eq. 4.4. By default, `relative_ridge` × the mean eigenvalue of Σφᵢφᵢᵀ.
        centered: Take the spectrum of the covariance. The head's norms are never centred.
        normalize: Take the spectrum of the unit-length features φ/‖φ‖. The norms do not change.
        every_n_steps: Report `fk_train` and run the probe every n optimiser steps, in place of
            every epoch.
        num_eigenvalues: How many leading eigenvalues get a curve of their own.
        figures: Log pictures, in at most 2% of the time and when the run ends.
        name: Replaces ``fk`` in the logged names, for a second monitor.
    """

    __module__ = "lightning_fk"

    def __init__(
        self,
        head: HeadName = None,
        *,
        layers: Sequence[str] | None = None,
        metrics: Metrics = None,
        targets: BatchFunction = None,
        ignore_index: int | None = None,
        max_classes: int = DEFAULT_MAX_CLASSES,
        drift: bool = False,
        max_drift_rows: int = DEFAULT_MAX_DRIFT_ROWS,
        alerts: bool = True,
        transform: Transforms = None,
        mask: MaskOption = None,
        pool: Pool | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        # LightningCLI can build only a plain class.
        probe: int | DataLoader | Iterable[Any] | None = None,  # type: ignore[type-arg]
        probe_forward: Forward | None = None,
        ridge: float | None = None,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        centered: bool = False,
        normalize: bool = False,
        every_n_steps: int | None = None,
        num_eigenvalues: int = 3,
        figures: bool = True,
        name: str = "fk",
    ) -> None:
        self._configure(locals())

    def _configure(self, arguments: dict[str, Any]) -> None:
        super()._configure(arguments)
        self._options = TrackingOptions(**self._arguments)
        self._memory = Memory(self._warn)
        self._run: MonitorRun | None = None
        self._earlier_log: str | None = None  # of the checkpoint that was loaded

    @property
    def latest(self) -> Mapping[str, FeatureKernel]:
        """The last result under "train", "val", "test", "probe", "val/LAYER" and so on."""
        return dict(self._memory.latest)

    @property
    def history(self) -> History:
        """All that has been reported so far, with the part before a resume."""
        return self._memory.history(self._options.name)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self._options.name)

    def state_dict(self) -> dict[str, Any]:
        """The features that drift is measured from, if there are any."""
        return self._memory.state_dict()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if log_dir := log_dir_of(writers_of(trainer)):
            checkpoint[_LOG_DIR] = log_dir

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # `load_state_dict` follows only if the checkpoint has a state for this monitor.
        self._memory.baseline, self._earlier_log = None, checkpoint.get(_LOG_DIR)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._memory.load_state_dict(state_dict)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        internals.check_strategy(trainer)
        self._memory.turn_to(pl_module, trains=stage == "fit")
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(callback.state_key == self.state_key for callback in callbacks) > 1:
            raise ValueError(
                f"Two monitors are called {self._options.name!r}, and their values would be "
                "mixed. Give each its own `name=`."
            )
        if trainer.world_size > 1:
            internals.refuse_empty_ranks(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer)

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).core.probe.try_early()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step == 0:
            self._memory.baseline = None
        earlier_log, self._earlier_log = self._earlier_log, None
        self._current_run(trainer).start_training(earlier_log)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._run is not None:
            self._run.core.give_verdict()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._current_run(trainer).start_train_batch(batch, batch_idx)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Any
    ) -> None:
        # LBFGS runs the same rows again in its later closures, and so may a compiled backward.
        self._current_run(trainer).core.reader.pause()

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not pl_module.automatic_optimization:
            self._current_run(trainer).listen_after_manual_backward()

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._current_run(trainer).end_train_batch(batch_idx)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).end_train_epoch()

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer)

    def on_validation_batch_start(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._current_run(trainer).start_evaluation_batch(batch)

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._current_run(trainer).end_evaluation_batch(batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).end_evaluation()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).sink.flush()

    on_train_epoch_start = on_train_end = on_test_end = on_validation_end
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _stored(self) -> dict[str, Any]:
        return self._memory.as_data()

    def _restore(self, stored: dict[str, Any]) -> None:
        self._memory.load(stored)

    def _current_run(self, trainer: pl.Trainer) -> MonitorRun:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is None:
            self._run = MonitorRun(type(self).__name__, trainer, self._options, self._memory)
        return self._run

    def _end_run(self, trainer: pl.Trainer) -> None:
        internals.restore_loops(trainer)
        run, self._run = self._run, None
        if run is not None:
            run.core.close()
