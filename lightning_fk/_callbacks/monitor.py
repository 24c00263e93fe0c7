"""The monitor: its arguments, and the hooks that drive a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import pytorch_lightning as pl
from pytorch_lightning.utilities import rank_zero_info
from torch.utils.data import DataLoader

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.arguments import (
    check_count,
    check_row_options,
    check_target_options,
    checked_layers,
    checked_transforms,
)
from lightning_fk._callbacks.drift import DEFAULT_MAX_DRIFT_ROWS
from lightning_fk._callbacks.monitor_run import MonitorRun, Settings
from lightning_fk._callbacks.prober import ProbeForward
from lightning_fk._callbacks.recorder import Watched
from lightning_fk._callbacks.reporter import Memory, Reported
from lightning_fk._capture.probe import check_probe
from lightning_fk._capture.rows import MaskFunction
from lightning_fk._capture.snapshot import Snapshot
from lightning_fk._capture.targets import TargetFunction
from lightning_fk._stats.head import DEFAULT_RELATIVE_RIDGE, Ridge
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.labels import DEFAULT_MAX_CLASSES
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH
from lightning_fk._stats.summaries import OF_FEATURES, OF_HEAD, OF_LABELS, Metrics, Selection

Transform = Callable[[Any], Any]  # As loose as MaskFunction, for LightningCLI.


class FeatureKernelMonitor(internals.Callback):
    """Logs the feature kernel's spectrum, the head's RKHS norm and the Proposition 4.1.1 bound.

    Values appear as ``fk_train/NAME`` for the training batches as they pass, and likewise as
    ``fk_val/NAME``, ``fk_test/NAME`` and ``fk_probe/NAME``. Each covers the rows of all ranks.

    Args:
        head: The nn.Linear or 1×1 convolution whose input is φ, named as in `named_modules()`.
            None finds it, and False watches `layers` alone.
        layers: More modules, whose outputs are logged as ``fk_val/LAYER/NAME`` and so on. In a
            name, * stands for any text without a dot, and ** for any text.
        metrics: Which scalars to log: names, "default" or "all". A function from a FeatureKernel
            to a number, or a dict of them by name, adds to those.
        targets: A function from a batch to each row's class (integers) or regression targets
            (floats). None finds plain class labels, and False uses none.
        ignore_index: A class to leave out. Negative ones always are.
        max_classes: Labels must be below this. Each takes 8·d bytes for each source and module.
        drift: Log `cka_to_start`, the linear CKA between the probe's features now and at the
            start of training.
        max_drift_rows: How many of the probe's first rows to keep for that, also in checkpoints.
        alerts: Warn when the rank or the scale collapses, or units die.
        transform: A function from a layer's output to features (batch, ..., d), or a dict of such
            functions by layer name.
        mask: A function from a batch to a tensor (batch, tokens) or (batch,) that is true for the
            rows that count. None uses the batch's `attention_mask`, and False no mask.
        max_rows: Count a random choice of at most this many rows of each batch on each rank.
        max_width: Refuse wider features. None lifts the limit.
        probe: A DataLoader, the same on every rank, to run in eval mode at each report.
        probe_forward: A function (module, batch) that runs the model on a batch of the probe, if
            `forward` on the batch's inputs does not.
        ridge: The λ of eq. 4.4. By default, `relative_ridge` × the mean eigenvalue of Σφᵢφᵢᵀ.
        centered: Take the spectrum of the covariance. The head's norms are never centred.
        normalize: Take the spectrum of the unit-length features φ/‖φ‖. The norms do not change.
        every_n_steps: Report `fk_train` and run the probe every n optimiser steps, in place of
            every epoch.
        num_eigenvalues: How many leading eigenvalues get a curve of their own.
        figures: Draw pictures into TensorBoard, in at most 2% of the time and when the run ends.
        name: Replaces ``fk`` in the logged names, for a second monitor.
    """

    def __init__(
        self,
        head: str | Literal[False] | None = None,
        *,
        layers: Sequence[str] = (),
        metrics: Metrics = None,
        targets: TargetFunction | Literal[False] | None = None,
        ignore_index: int | None = None,
        max_classes: int = DEFAULT_MAX_CLASSES,
        drift: bool = False,
        max_drift_rows: int = DEFAULT_MAX_DRIFT_ROWS,
        alerts: bool = True,
        transform: Transform | Mapping[str, Transform] | None = None,
        mask: MaskFunction | Literal[False] | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        # LightningCLI can build only a plain class.
        probe: DataLoader | Iterable[Any] | None = None,  # type: ignore[type-arg]
        probe_forward: ProbeForward | None = None,
        ridge: float | None = None,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        centered: bool = False,
        normalize: bool = False,
        every_n_steps: int | None = None,
        num_eigenvalues: int = 3,
        figures: bool = True,
        name: str = "fk",
    ) -> None:
        layers = checked_layers(head, layers)
        transforms = checked_transforms(transform, layers)
        check_row_options(mask, max_rows, max_width)
        if probe is not None:
            check_probe(probe)
        elif probe_forward is not None:
            raise ValueError("`probe_forward` has no batches to run on. Pass `probe=` too.")
        elif drift:
            raise ValueError("`drift` compares features on fixed rows. Pass those as `probe=`.")
        check_count("max_drift_rows", max_drift_rows, least=2)
        check_target_options(targets, ignore_index, max_classes)
        selection = Selection.of(metrics, (*OF_FEATURES, *OF_HEAD, *OF_LABELS))
        _check_can_be_logged(selection, head is not False, targets is not False)
        if every_n_steps is not None:
            check_count("every_n_steps", every_n_steps, least=1)
        check_count("num_eigenvalues", num_eigenvalues, least=0)

        watched = Watched(
            head,
            layers,
            transforms,
            mask,
            max_rows,
            max_width,
            normalize,
            targets if selection.has_any(OF_LABELS) else False,
            ignore_index,
            max_classes,
        )
        projection = Ridge(ridge, relative_ridge)
        reported = Reported(
            selection,
            projection,
            centered,
            num_eigenvalues,
            alerts,
            figures,
            probe is not None,
            name,
        )
        drift_rows = max_drift_rows if drift else None
        self._settings = Settings(
            watched, probe, probe_forward, drift_rows, every_n_steps, reported
        )
        self._name = name
        self._memory = Memory()
        self._run: MonitorRun | None = None

    @property
    def latest(self) -> Mapping[str, FeatureKernel]:
        """The last result under "train", "val", "test", "probe", "val/LAYER" and so on."""
        return dict(self._memory.latest)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self._name)

    def state_dict(self) -> dict[str, Any]:
        """The features that drift is measured from, if there are any."""
        return {} if self._memory.start is None else self._memory.start.as_data()

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # `load_state_dict` follows only if the checkpoint has a state for this monitor.
        self._memory.start = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._memory.start = Snapshot.from_data(state_dict) if state_dict else None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        internals.check_strategy(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(callback.state_key == self.state_key for callback in callbacks) > 1:
            raise ValueError(
                f"Two monitors are called {self._name!r}, and their values would be "
                "mixed. Give each its own `name=`."
            )
        if trainer.world_size > 1:
            internals.refuse_empty_ranks(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer)

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).try_probe()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).start_training()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._current_run(trainer).start_train_batch(batch, batch_idx)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Any
    ) -> None:
        # LBFGS runs the same rows again in its later closures, and so may a compiled backward.
        self._current_run(trainer).recorder.listen_to = "nothing"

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
        self._current_run(trainer).start_evaluation()

    def on_validation_batch_start(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._current_run(trainer).start_evaluation_batch(batch, batch_idx, dataloader_idx)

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

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end_run(trainer)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end_run(trainer)

    def __getstate__(self) -> dict[str, Any]:
        return internals.own_attributes(self) | {"_run": None}

    def _current_run(self, trainer: pl.Trainer) -> MonitorRun:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is None:
            self._run = MonitorRun(trainer, self._settings, self._memory)
            recorder, is_guessed = self._run.recorder, self._settings.watched.head is None
            if recorder.head is not None:
                rank_zero_info(
                    f"{type(self).__name__}: the head is {recorder.head_name!r}, {recorder.head}."
                    + (" Pass `head=` to choose another." if is_guessed else "")
                )
            self._run.prepare_probe()
        return self._run

    def _end_run(self, trainer: pl.Trainer) -> None:
        internals.restore_loops(trainer)
        run, self._run = self._run, None
        if run is not None:
            run.recorder.remove_hooks()
            run.reporter.publisher.draw(is_last=True)


def _check_can_be_logged(selection: Selection, has_head: bool, has_targets: bool) -> None:
    for names, is_there, argument in (
        (OF_HEAD, has_head, "head"),
        (OF_LABELS, has_targets, "targets"),
    ):
        if not is_there and (asked := sorted(selection.spelled_out & {*names})):
            raise ValueError(
                f"`metrics` names {asked}, which `{argument}=False` rules out. Drop one."
            )
