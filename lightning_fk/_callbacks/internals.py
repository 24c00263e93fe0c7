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

from lightning_fk._messages import Warner
from lightning_fk._stats.ranks import Ranks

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
    """Refuse a strategy that has not been shown to give each row to one rank, and whole."""
    strategy: Any = trainer.strategy
    lineage = {cls.__name__ for cls in type(strategy).__mro__}
    if shards_weights(trainer):
        is_known = strategy.device_mesh["tensor_parallel"].size() == 1
    else:
        is_known = "DDPStrategy" in lineage or trainer.world_size == 1
    if not is_known or lineage & {"DeepSpeedStrategy", "FSDPStrategy"}:
        raise ValueError(
            f"{type(strategy).__name__} is not supported as set up: its ranks may share rows or "
            "hold parts of the head, and a sum over them would be wrong. Use `strategy='ddp'`, or "
            "FSDP2 through `ModelParallelStrategy(tensor_parallel_size=1)`."
        )


def shards_weights(trainer: pl.Trainer) -> bool:
    return any(cls.__name__ == "ModelParallelStrategy" for cls in type(trainer.strategy).__mro__)


def in_step(module: pl.LightningModule) -> bool:
    """Whether one of the module's steps is running, as against another callback's hook."""
    return module._current_fx_name in ("training_step", "validation_step", "test_step")


def has_forward(module: pl.LightningModule) -> bool:
    return getattr(module.forward, "__qualname__", "") != "LightningModule.forward"


def train_loaders(trainer: pl.Trainer) -> list[Any]:
    """The loaders that a training batch is put together from."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def evaluation_loaders(trainer: pl.Trainer) -> list[list[Any]]:
    """For each `dataloader_idx`, the loaders that its batches are put together from."""
    loop = trainer._evaluation_loop
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened
    return [[loader] for loader in loaders] if loop._is_sequential else [loaders]


def evaluation_batches_begun(trainer: pl.Trainer) -> int:
    """The batches begun in this validation or test pass, counting those from before a resume."""
    return trainer._evaluation_loop.batch_progress.current.ready


def validation_follows(trainer: pl.Trainer) -> bool:
    """In `on_train_batch_end`, whether the validation loop runs next. All ranks must call."""
    fetcher = trainer.fit_loop._data_fetcher
    follows = fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)
    # An interval in seconds is read off each rank's own clock.
    return trainer.strategy.reduce_boolean_decision(follows, all=True)


def validation_may_follow(trainer: pl.Trainer) -> bool:
    """False only if `validation_follows` is, but quick enough to ask after every batch."""
    loop, interval = trainer.fit_loop.epoch_loop, trainer.val_check_batch
    if (
        trainer.is_last_batch
        or trainer.should_stop
        or not isinstance(interval, int)
        or not interval
    ):
        return True
    return any((i + 1) % interval == 0 for i in (loop.batch_idx, loop.total_batch_idx))


def ranks_steps_by(trainer: pl.Trainer, prefix: str) -> bool:
    """Whether a checkpoint that is saved after a batch monitors a name with this prefix."""
    return any(
        str(getattr(saver, "monitor", "")).startswith(prefix)
        and bool(getattr(saver, "_every_n_train_steps", 0))
        for saver in trainer.checkpoint_callbacks
    )


def in_manual_optimizer_step(trainer: pl.Trainer) -> bool:
    steps = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    return steps.ready > steps.completed


def epoch_was_cut_short(trainer: pl.Trainer) -> bool:
    """In `on_train_epoch_end`, whether a step or time limit or an early stop ended the epoch."""
    loop = trainer.fit_loop.epoch_loop
    was_stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    return was_stopped and not loop._num_ready_batches_reached()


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
        ("test", trainer.test_loop),
    ]


def _set_up_and_compare(kind: str, loop: Any) -> None:
    type(loop).setup_data(loop)
    is_empty = loop.max_batches == 0 if kind == "training" else loop.skip
    compare_emptiness(loop.trainer, kind, is_empty)


def ranks_of(trainer: pl.Trainer) -> Ranks:
    # A process group can outlive its Trainer, so its mere existence is no reason to pool.
    return Ranks.of(None if trainer.world_size > 1 else False, trainer.strategy.root_device)


def on_any_rank(trainer: pl.Trainer, condition: bool) -> bool:
    """All ranks must call."""
    return ranks_of(trainer).any(condition)


def compare_emptiness(trainer: pl.Trainer, kind: str, is_empty: bool) -> None:
    """Raise on all ranks if the `kind` loader is empty on only some of them."""
    (flags,) = ranks_of(trainer).gather(int(is_empty))
    if any(flags) and not all(flags):
        empty = [rank for rank, flag in enumerate(flags) if flag]
        raise RuntimeError(
            f"The {kind} loader is empty on rank {empty} but not "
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


def log_scalars(trainer: pl.Trainer, scalars: Mapping[str, float], warn: Warner) -> None:
    """Give `scalars`, which are the same on all ranks, to every logger and monitoring callback."""
    values = _as_tensors(scalars)
    if trainer.state.fn != "fit":
        # This puts them in what `validate` and `test` print and return. Together the flags mean
        # "already reduced": no collective, and no advice to add one.
        trainer.lightning_module.log_dict(values, sync_dist=True, rank_zero_only=True)
        return
    # Through `log`, a logger's failure would end the run, and values logged after a batch would
    # be dropped or repeated according to `log_every_n_steps`.
    trainer.callback_metrics.update(values)
    trainer.logged_metrics.update(values)
    for logger in trainer.loggers:
        with warn.instead_of_failing(f"Writing to {type(logger).__name__}"):
            logger.log_metrics({**scalars, "epoch": trainer.current_epoch}, logging_step(trainer))
            logger.save()


def log_step_scalars(trainer: pl.Trainer, scalars: Mapping[str, float], warn: Warner) -> None:
    """As `log_scalars`, but loggers get them only every `log_every_n_steps` and at epoch ends."""
    is_due = trainer._logger_connector.should_update_logs or trainer.is_last_batch
    if is_due and not trainer.fit_loop._should_accumulate():
        log_scalars(trainer, scalars, warn)
    else:
        trainer.callback_metrics.update(_as_tensors(scalars))


def _as_tensors(scalars: Mapping[str, float]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in scalars.items()}
