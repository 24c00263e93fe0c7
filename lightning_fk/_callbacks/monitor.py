"""The monitor: its arguments, and the hooks that drive a run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import pytorch_lightning as pl
from pytorch_lightning.utilities import rank_zero_info
from torch import Tensor

from lightning_fk._callbacks import internals
from lightning_fk._callbacks.arguments import (
    check_count,
    check_row_options,
    checked_layers,
    checked_transforms,
)
from lightning_fk._callbacks.monitor_run import MonitorRun, Settings
from lightning_fk._callbacks.prober import ProbeForward
from lightning_fk._callbacks.recorder import Watched
from lightning_fk._capture.probe import check_probe
from lightning_fk._capture.rows import MaskFunction
from lightning_fk._math.head import DEFAULT_RELATIVE_RIDGE, Ridge
from lightning_fk._math.kernel import FeatureKernel
from lightning_fk._math.moments import DEFAULT_MAX_WIDTH
from lightning_fk._messages import Warner

Transform = Callable[[Any], Tensor]


class FeatureKernelMonitor(internals.Callback):
    """Logs the feature kernel's spectrum, the head's RKHS norm and the Proposition 4.1.1 bound.

    Values appear as ``fk_train/NAME`` for the training batches as they pass, and likewise as
    ``fk_val/NAME``, ``fk_test/NAME`` and ``fk_probe/NAME``. Each covers the rows of all ranks.

    Args:
        head: The nn.Linear or 1×1 convolution whose input is φ, named as in `named_modules()`.
            None finds it, and False watches `layers` alone.
        layers: More modules, whose outputs are logged as ``fk_val/LAYER/NAME`` and so on. In a
            name, * stands for any text without a dot, and ** for any text.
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
        figures: Draw each spectrum's course into TensorBoard when the run ends.
        name: Replaces ``fk`` in the logged names, for a second monitor.
    """

    def __init__(
        self,
        head: str | Literal[False] | None = None,
        *,
        layers: Sequence[str] = (),
        transform: Transform | Mapping[str, Transform] | None = None,
        mask: MaskFunction | Literal[False] | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        probe: Iterable[Any] | None = None,
        probe_forward: ProbeForward | None = None,
        ridge: float | None = None,
        relative_ridge: float = DEFAULT_RELATIVE_RIDGE,
        centered: bool = False,
        normalize: bool = False,
        every_n_steps: int | None = None,
        num_eigenvalues: int = 5,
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
        if every_n_steps is not None:
            check_count("every_n_steps", every_n_steps, least=1)
        check_count("num_eigenvalues", num_eigenvalues, least=0)

        self._settings = Settings(
            Watched(head, layers, transforms, mask, max_rows, max_width, normalize),
            probe,
            probe_forward,
            Ridge(ridge, relative_ridge),
            centered,
            every_n_steps,
            num_eigenvalues,
            figures,
            name,
        )
        self._warn = Warner()
        self._latest: dict[str, FeatureKernel] = {}
        self._run: MonitorRun | None = None

    @property
    def latest(self) -> Mapping[str, FeatureKernel]:
        """The last result under "train", "val", "test", "probe", "val/LAYER" and so on."""
        return dict(self._latest)

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self._settings.name)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "predict":
            return
        internals.check_strategy(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(callback.state_key == self.state_key for callback in callbacks) > 1:
            raise ValueError(
                f"Two monitors are called {self._settings.name!r}, and their values would be "
                "mixed. Give each its own `name=`."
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

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._current_run(trainer).start_evaluation()

    def on_validation_batch_start(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._current_run(trainer).recorder.listen_to_steps_on(batch, (dataloader_idx, batch_idx))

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

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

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

    def _current_run(self, trainer: pl.Trainer) -> MonitorRun:
        """Start the run at whichever hook comes first. In `setup` the model may not exist yet."""
        if self._run is None:
            self._run = MonitorRun(trainer, self._settings, self._latest, self._warn)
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
        if self._run is not None:
            self._run.recorder.remove_hooks()
            self._run = None
