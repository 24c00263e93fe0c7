"""The monitor: its arguments, and the hooks that drive a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
from torch.utils.data import DataLoader

from lightning_fk._features.host import Forward
from lightning_fk._features.options import BatchFunction, HeadName, MaskOption, Pool, Transforms
from lightning_fk._lightning import internals, sigterm
from lightning_fk._lightning.base import Callback
from lightning_fk._lightning.monitor_run import MonitorRun
from lightning_fk._lightning.outputs import writers_of
from lightning_fk._output.board import log_dir_of
from lightning_fk._output.findings import Finding
from lightning_fk._output.history import History
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.labels import DEFAULT_MAX_CLASSES
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH
from lightning_fk._stats.summaries import Metrics
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import DEFAULT_MAX_DRIFT_ROWS, TrackingOptions

# By this key of a checkpoint, the logs of a resumed run lead back to those before.
_LOG_DIR = "lightning_fk_log_dir"
# Not in the callback's own state, or Lightning would warn whoever loads it without a monitor.
_DIAGNOSES = "lightning_fk_diagnoses"


class FeatureKernelMonitor(Callback):
    """A Lightning callback that measures a model's features and logs what it finds.

    The features φ are the input of the model's last layer, its head. The monitor logs their
    spectrum, how useful they are for the labels, and the norms of the head. A value is called
    `fk_SOURCE/NAME`, where the source is `train`, `val`, `test` or `probe`, and it covers the rows
    of all ranks. No argument is needed.

    **What is watched**

    Args:
        head: The module whose input is φ, named as in `named_modules()`. None finds it from the
            first step, and False watches `layers` alone. If it computes Wφ + b, it gets norms too.
        layers: More modules, whose outputs are logged as `fk_SOURCE/LAYER/NAME`. In a name, `*`
            stands for any text without a dot, and `**` for any text. `"body[key]"` takes one entry
            of an output, and `"body.encode"` what a method returns. `"auto"` is each repeated
            block, and `()` is no layer. None is the backbone, unless its output is φ already.
        transform: A function from a layer's output to its features (batch, ..., d), or a dict of
            such functions by layer name. It is not applied at the head.
        mask: Which rows count. Give a function from a batch to a tensor (batch, tokens) or (batch,)
            that is true for them, or the name of an entry of the batch that holds such a mask or
            the sequences' lengths. None finds the padding by itself, and False uses no mask.
        pool: Makes one row of each sequence: the "mean", "first" or "last" of its real tokens.
        max_rows: Counts a random choice of at most this many rows of each batch on each rank.
        max_width: Features that are wider than this are refused. None lifts the limit.

    **Labels and the probe**

    Arguments:
        targets: A function from a batch to each row's class (integers) or regression targets
            (floats). None finds plain class labels by itself, and False uses none.
        ignore_index: A class to leave out. Negative classes are always left out.
        max_classes: Labels must be below this. Each class takes 8·d bytes for each source and
            module.
        probe: Fixed samples, which are run in eval mode before the first step and at each report.
            A number draws that many from the training set. A DataLoader or a list of batches must
            be the same on every rank.
        probe_forward: A function (module, batch) that runs the model on a batch of the probe. None
            runs it as the module's own steps do, by `validation_step` if that takes such batches.
        drift: Logs `cka_to_start`, which says how like the probe's features are to those at the
            start of training. It needs a `probe`.
        max_drift_rows: How many of the probe's first rows are kept for that, also in checkpoints.

    **How the values are computed**

    Parameters:
        centered: Subtracts the mean before taking the spectrum, which is then that of the
            covariance. The head's norms are never centred.
        normalize: Takes the spectrum of the unit-length features φ/‖φ‖. The norms do not change.
        ridge: The ridge ρ with which the head is projected on the rows (eq. 4.4). It is added to
            S = Σφᵢφᵢᵀ, which is not divided by the number of rows.
        relative_ridge: If `ridge` is None, ρ is this times the mean eigenvalue of S.

    **What is logged, and when**

    Params:
        metrics: Which scalars to log: a list of their names, "default" or "all". A function from a
            `FeatureKernel` to a number, or a dict of such functions by name, adds to those.
        num_eigenvalues: How many of the largest eigenvalues get a curve of their own.
        every_n_steps: Reports the training rows and runs the probe every n optimiser steps. None
            does so every epoch, and about 20 times in all if the epochs are few and long.
        figures: Logs pictures, in at most 2% of the time and when the run ends. They need
            matplotlib.
        alerts: Diagnoses the run, and warns of each fault that it finds. See `findings`.
        name: Replaces `fk` in the logged names. A second monitor needs a name of its own.

    Examples:
        >>> import pytorch_lightning as pl, lightning_fk as fk
        >>> from pytorch_lightning.demos.boring_classes import BoringModel
        >>> monitor = fk.FeatureKernelMonitor(centered=True, figures=False)
        >>> quiet = {"devices": 1, "enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = pl.Trainer(max_steps=8, val_check_interval=8, callbacks=[monitor], **quiet)
        >>> trainer.fit(BoringModel())
        >>> int(trainer.callback_metrics["fk_val/num_samples"]), monitor.latest["val"].num_features
        (64, 32)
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
        """The last `FeatureKernel` of each source, under "val", "val/LAYER" and so on."""
        return dict(self._memory.latest)

    @property
    def history(self) -> History:
        """The `History` of all reports so far, including those before a resume."""
        return self._memory.history(self._options.name)

    @property
    def findings(self) -> list[Finding]:
        """What has been found to be wrong with the run, with the likeliest cause first."""
        return list(self._memory.evidence.findings)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self._options.name)

    def state_dict(self) -> dict[str, Any]:
        """The features that drift is measured from, if there are any."""
        return self._memory.drift_data()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if log_dir := log_dir_of(writers_of(trainer)):
            checkpoint[_LOG_DIR] = log_dir
        if evidence := self._memory.evidence_data():
            checkpoint.setdefault(_DIAGNOSES, {})[self._options.name] = evidence

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # `load_state_dict` follows only if the checkpoint has a state for this monitor.
        self._memory.baseline, self._earlier_log = None, checkpoint.get(_LOG_DIR)
        if trainer.state.fn == "fit":
            self._memory.load_evidence(checkpoint.get(_DIAGNOSES, {}).get(self._options.name))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._memory.load_drift(state_dict)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        internals.check_strategy(trainer)
        sigterm.put_off_broadcast(trainer)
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

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.global_step == 0:
            self._memory.load_state_dict({})
        earlier_log, self._earlier_log = self._earlier_log, None
        self._current_run(trainer).start_training(earlier_log)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end(with_verdict=True)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._current_run(trainer).start_train_batch(batch, batch_idx)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Any
    ) -> None:
        self._current_run(trainer).before_backward(loss)

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not pl_module.automatic_optimization:
            self._current_run(trainer).after_manual_backward()

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        self._current_run(trainer).end_train_batch(batch_idx, outputs)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).end_train_epoch()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).end_training()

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
        self._current_run(trainer).start_evaluation_batch(batch, dataloader_idx)

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._current_run(trainer).end_evaluation_batch(batch_idx, dataloader_idx, outputs)

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).end_evaluation()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).flush()

    on_train_epoch_start = on_test_end = on_validation_end
    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _state_to_pickle(self) -> dict[str, Any]:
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
            run.end(with_verdict=False)
