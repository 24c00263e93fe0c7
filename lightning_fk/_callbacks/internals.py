"""All that leans on Lightning's internals, so that a new version is checked in one file."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
import torch
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from lightning_fk._math.distributed import gather_integers

# `pytorch_lightning` and `lightning.pytorch` are separate copies, and each Trainer accepts only
# subclasses of its own Callback.
if TYPE_CHECKING or find_spec("lightning") is None:
    from pytorch_lightning import Callback as Callback
else:
    import lightning.pytorch

    class Callback(pl.Callback, lightning.pytorch.Callback):
        pass


def own_attributes(callback: Callback) -> dict[str, Any]:
    """What a copy of `callback` may take along: not the model's logging methods, and so not the
    model, which Lightning attaches."""
    return {key: value for key, value in vars(callback).items() if key not in ("log", "log_dict")}


def check_strategy(trainer: pl.Trainer) -> None:
    """Refuse a strategy that may shard the weights, or show the same rows to several ranks."""
    lineage = {cls.__name__ for cls in type(trainer.strategy).__mro__}
    if trainer.world_size > 1 and ("DDPStrategy" not in lineage or "DeepSpeedStrategy" in lineage):
        raise ValueError(
            f"{type(trainer.strategy).__name__} is not supported: its ranks may share rows or hold "
            "parts of the head, and a sum over them would be wrong. Use `strategy='ddp'`."
        )


def in_step(module: pl.LightningModule) -> bool:
    """Whether a training or validation step is running, as against another callback's hook."""
    return module._current_fx_name in ("training_step", "validation_step")


def has_forward(module: pl.LightningModule) -> bool:
    return getattr(module.forward, "__qualname__", "") != "LightningModule.forward"


def train_loaders(trainer: pl.Trainer) -> list[Any]:
    """The loaders that a training batch is put together from."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def val_loaders(trainer: pl.Trainer) -> list[list[Any]]:
    """For each `dataloader_idx`, the loaders that its batches are put together from."""
    fitting = trainer.state.fn == "fit"
    loop = trainer.fit_loop.epoch_loop.val_loop if fitting else trainer.validate_loop
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
    return [[loader] for loader in loaders] if loop._is_sequential else [loaders]


def validation_follows(trainer: pl.Trainer) -> bool:
    """In `on_train_batch_end`, whether the validation loop runs next."""
    fetcher = trainer.fit_loop._data_fetcher
    follows = fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)
    # An interval in seconds is read off each rank's own clock.
    return trainer.strategy.reduce_boolean_decision(follows, all=True)


def refuse_empty_ranks(trainer: pl.Trainer) -> None:
    """Have all ranks raise together as soon as a loop finds no batches on only some of them.

    Such a rank skips the loop with all its hooks, and the others would wait for it for ever. No
    hook follows the loading of data on every rank, so the method itself is wrapped.
    """
    for kind, loop in _loops(trainer):
        vars(loop)["setup_data"] = functools.partial(_set_up_and_compare, kind, loop)


def restore_loops(trainer: pl.Trainer) -> None:
    for _, loop in _loops(trainer):
        vars(loop).pop("setup_data", None)


def _loops(trainer: pl.Trainer) -> list[tuple[str, Any]]:
    return [
        ("training", trainer.fit_loop),
        ("validation", trainer.fit_loop.epoch_loop.val_loop),
        ("validation", trainer.validate_loop),
    ]


def _set_up_and_compare(kind: str, loop: Any) -> None:
    type(loop).setup_data(loop)
    is_empty = loop.max_batches == 0 if kind == "training" else loop.skip
    compare_emptiness(loop.trainer, kind, is_empty)


def compare_emptiness(trainer: pl.Trainer, kind: str, is_empty: bool) -> None:
    """Raise on all ranks if the `kind` loader is empty on only some of them."""
    if trainer.world_size == 1:
        return
    empty = gather_integers([int(is_empty)], trainer.strategy.root_device).flatten()
    if empty.any() and not empty.all():
        raise RuntimeError(
            f"The {kind} loader is empty on rank {empty.nonzero().flatten().tolist()} but not "
            "on the others, which would wait for ever. Give every rank at least one batch, "
            "as Lightning's DistributedSampler does; its padding is not counted."
        )


@contextmanager
def as_validation(trainer: pl.Trainer) -> Iterator[None]:
    """Set the stage, gradient mode and buffers as for validation. All ranks must enter."""
    model: Any = trainer.strategy.model
    is_ddp = isinstance(model, DistributedDataParallel)
    if is_ddp and model.broadcast_buffers and model.modules_buffers:
        # Each rank has updated its own batch-norm statistics since DDP last sent rank 0's.
        model._sync_buffers()
    stage = trainer.state.stage
    trainer.validating = True
    try:
        with torch.no_grad(), _unrecorded(trainer.lightning_module):
            yield
    finally:
        trainer.state.stage = stage


@contextmanager
def _unrecorded(module: pl.LightningModule) -> Iterator[None]:
    """Drop what the module logs or adds to its Metrics, which schedulers and checkpoints read."""
    metrics = [
        (child, dict(vars(child))) for child in module.modules() if isinstance(child, Metric)
    ]
    own_log = vars(module).get("log")
    try:
        vars(module)["log"] = lambda *args, **kwargs: None
        for metric, _ in metrics:
            vars(metric).update(metric._copy_state_dict())
        yield
    finally:
        del vars(module)["log"]
        if own_log is not None:
            vars(module)["log"] = own_log
        for metric, attributes in metrics:
            vars(metric).update(attributes)


def transfer_batch(trainer: pl.Trainer, batch: Any) -> Any:
    """Take a batch through the conversions and hooks that Lightning's own loops apply."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def skips_overflow(trainer: pl.Trainer) -> bool:
    """Whether a GradScaler will skip a step whose gradients are not finite."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler is not None and scaler.is_enabled()


def show_loss_to_ddp(trainer: pl.Trainer, loss: torch.Tensor) -> None:
    """Have DDP look for unused parameters again, since `loss` has grown after its forward pass."""
    model: Any = trainer.strategy.model
    searches = isinstance(model, DistributedDataParallel) and model.find_unused_parameters
    if searches and model.require_backward_grad_sync and not model.static_graph:
        model.reducer.prepare_for_backward([loss])


def logging_step(trainer: pl.Trainer) -> int:
    """The step that Lightning will give to scalars logged in the current hook."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    return step - 1 if trainer.lightning_module._current_fx_name == "on_train_epoch_end" else step


def log_scalars(trainer: pl.Trainer, scalars: Mapping[str, float]) -> None:
    """Give `scalars`, which are the same on all ranks, to every logger and monitoring callback."""
    module = trainer.lightning_module
    values = _as_tensors(scalars)
    if module._current_fx_name == "on_train_batch_end":
        # Here `log` would drop the values unless `log_every_n_steps` happened to be due, and
        # would then repeat them at every later step that is.
        trainer.callback_metrics.update(values)
        trainer._logger_connector.log_metrics(values)
    else:
        # Together the flags mean "already reduced": no collective, and no advice to add one.
        module.log_dict(values, sync_dist=True, rank_zero_only=True)


def log_step_scalars(trainer: pl.Trainer, scalars: Mapping[str, float]) -> None:
    """As `log_scalars`, but loggers get them only every `log_every_n_steps` and at epoch ends."""
    is_due = trainer._logger_connector.should_update_logs or trainer.is_last_batch
    if is_due and not trainer.fit_loop._should_accumulate():
        log_scalars(trainer, scalars)
    else:
        trainer.callback_metrics.update(_as_tensors(scalars))


def _as_tensors(scalars: Mapping[str, float]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in scalars.items()}
