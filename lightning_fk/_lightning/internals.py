"""All that leans on Lightning's internals, so that a new version is checked in one file."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch

from lightning_fk._lightning.loggers import write_to_loggers
from lightning_fk._messages import Warner
from lightning_fk._ranks import ProcessGroup, Ranks
from lightning_fk._shaping.measurement import as_floats
from lightning_fk._shaping.rule import Progress

_WORDS_AROUND_A_LOSS = {"val", "valid", "validation", "eval", "dev", "total", "epoch"}


def ranks_of(trainer: pl.Trainer) -> tuple[ProcessGroup, Any]:
    """The group of ranks to pool over, and under tensor parallelism that of this rank's peers."""
    mesh = getattr(trainer.strategy, "device_mesh", None)
    if mesh is not None and mesh["tensor_parallel"].size() > 1:
        return mesh.get_group("data_parallel"), mesh.get_group("tensor_parallel")
    # A process group can outlive its Trainer, so its mere existence is no reason to pool.
    return None if trainer.world_size > 1 else False, None


def transferred(trainer: pl.Trainer, batch: Any) -> Any:
    """`batch` after the conversions and hooks that Lightning's loops apply."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)


def check_strategy(trainer: pl.Trainer) -> None:
    """Refuse a strategy that has not been shown to give each row to one rank, and whole."""
    strategy: Any = trainer.strategy
    lineage = {cls.__name__ for cls in type(strategy).__mro__}
    is_known = lineage & {"DDPStrategy", "ModelParallelStrategy"} or trainer.world_size == 1
    if not is_known or "FSDPStrategy" in lineage:
        raise ValueError(
            f"{type(strategy).__name__} is not supported as set up: its ranks may share rows or "
            "hold parts of the head, and a sum over them would be wrong. Use `strategy='ddp'`, "
            "DeepSpeed, or `ModelParallelStrategy` for FSDP2 and tensor parallelism."
        )


def in_step(module: pl.LightningModule) -> bool:
    """Whether one of the module's steps is running, as against another callback's hook."""
    return module._current_fx_name in ("training_step", "validation_step", "test_step")


class Fetches(NamedTuple):
    count_so_far: int
    latest: Any
    has_ended: bool


def fetches_by_step(trainer: pl.Trainer) -> Fetches | None:
    """The batches that steps have taken from `dataloader_iter`, if that is what they are given."""
    loop = trainer.fit_loop if trainer.training else trainer._evaluation_loop
    fetcher: Any = loop._data_fetcher
    if type(fetcher).__name__ != "_DataLoaderIterDataFetcher":
        return None
    return Fetches(fetcher.fetched, fetcher._batch, fetcher.done)


def train_loaders(trainer: pl.Trainer) -> list[Any]:
    """The loaders that a training batch is put together from."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def evaluation_loaders(trainer: pl.Trainer) -> list[list[Any]]:
    """For each `dataloader_idx`, the loaders that its batches are put together from."""
    loop = trainer._evaluation_loop
    if loop._combined_loader is None:
        return []
    loaders = loop._combined_loader.flattened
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


def compare_emptiness(trainer: pl.Trainer, kind: str, is_empty: bool) -> None:
    """Raise on all ranks if the `kind` loader is empty on only some of them."""
    ranks = Ranks.of(ranks_of(trainer)[0], trainer.strategy.root_device)
    (flags,) = ranks.gather(int(is_empty))
    if any(flags) and not all(flags):
        empty = [rank for rank, flag in enumerate(flags) if flag]
        raise RuntimeError(
            f"The {kind} loader is empty on rank {empty} but not "
            "on the others, which would wait for ever. Give every rank at least one batch, "
            "as Lightning's DistributedSampler does; its padding is not counted."
        )


def skips_overflow(trainer: pl.Trainer) -> bool:
    """Whether a GradScaler will skip a step whose gradients are not finite."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler is not None and scaler.is_enabled()


def progress_of(trainer: pl.Trainer) -> Progress:
    return Progress(trainer.global_step, functools.partial(_total_steps, trainer))


def _total_steps(trainer: pl.Trainer) -> float:
    """Under manual optimisation a batch has any number of steps, so their rate so far is used."""
    estimate, loop = trainer.estimated_stepping_batches, trainer.fit_loop
    done = loop.epoch_loop.batch_progress.total.completed
    if trainer.lightning_module.automatic_optimization or not (done and trainer.global_step):
        return estimate
    steps_in_batch = trainer.global_step / done
    by_epochs = steps_in_batch * trainer.num_training_batches * (loop.max_epochs or -1)
    return min((limit for limit in (by_epochs, trainer.max_steps) if limit > 0), default=math.inf)


def logging_step(trainer: pl.Trainer) -> int:
    """The step that Lightning will give to scalars logged in the current hook."""
    step = trainer.fit_loop.epoch_loop._batches_that_stepped
    has_counted_it = trainer.lightning_module._current_fx_name in (
        "on_train_epoch_end",
        "on_train_end",
    )
    return step - 1 if has_counted_it else step


def length_of(trainer: pl.Trainer) -> tuple[int, float, float, float]:
    """The steps done, those of an epoch, and the most epochs and steps. Any may be inf."""
    batches, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
    epoch_steps = math.ceil(batches / accumulated) if batches < math.inf else batches
    # Under manual optimisation, `max_steps` counts the steps of each optimiser.
    optimizers = 1 if trainer.lightning_module.automatic_optimization else len(trainer.optimizers)
    epochs, steps = trainer.max_epochs or -1, trainer.max_steps / (optimizers or 1)
    done = trainer.fit_loop.epoch_loop._batches_that_stepped
    return done, epoch_steps, epochs if epochs > 0 else math.inf, steps if steps > 0 else math.inf


def logged_loss(trainer: pl.Trainer, dataloader_idx: int) -> float | None:
    """What the steps of the validation pass that ends have logged as "val_loss" or the like."""
    results = trainer.fit_loop.epoch_loop.val_loop._results
    logged = results.metrics(on_step=False)["callback"]
    for name, value in logged.items():
        name, _, index = name.lower().partition("/dataloader_idx_")
        words = set(re.split(r"[\W_]+", name)) - _WORDS_AROUND_A_LOSS
        if words == {"loss"} and int(index or 0) == dataloader_idx and value.numel() == 1:
            return float(value)
    return None


def users_step(trainer: pl.Trainer) -> int | None:
    """What the module last logged as "step", which Lightning takes as the axis of its curves."""
    step = trainer.callback_metrics.get("step")
    return None if step is None else int(step)


def is_at_an_epochs_end(trainer: pl.Trainer) -> bool:
    return str(trainer.lightning_module._current_fx_name).endswith("_epoch_end")


def summary_writers(loggers: Sequence[Any]) -> list[Any]:
    """Told by a method, since the two Lightnings share no logger class."""
    experiments = (getattr(logger, "experiment", None) for logger in loggers)
    return [writer for writer in experiments if hasattr(type(writer), "add_histogram")]


def show_to_callbacks(trainer: pl.Trainer, scalars: Mapping[str, float]) -> None:
    """`scalars` are the same on all ranks. Outside `fit`, this also takes them to the loggers."""
    values = _as_tensors(scalars)
    if trainer.state.fn == "fit":
        trainer.callback_metrics.update(values)
        trainer.logged_metrics.update(values)
    else:
        # This puts them in what `validate` and `test` print and return. Together the flags mean
        # "already reduced": no collective, and no advice to add one.
        trainer.lightning_module.log_dict(values, sync_dist=True, rank_zero_only=True)


def step_logs(trainer: pl.Trainer) -> bool:
    """Whether loggers get this batch's scalars: every `log_every_n_steps`, and at epoch ends."""
    is_due = trainer._logger_connector.should_update_logs or trainer.is_last_batch
    return is_due and not trainer.fit_loop._should_accumulate()


def log_step_scalars(
    trainer: pl.Trainer, scalars: Mapping[str, torch.Tensor], warn: Warner
) -> None:
    """Callbacks get them at once, and loggers if the `step_logs`. NaN stands for no value."""
    if step_logs(trainer):
        show_to_callbacks(trainer, floats := as_floats(scalars))
        step = users_step(trainer)
        step = logging_step(trainer) if step is None else step
        write_to_loggers(trainer, {**floats, "epoch": trainer.current_epoch}, step, warn)
    else:  # To look for NaN on a GPU would make its host wait.
        known = {name: x for name, x in scalars.items() if not (x.is_cpu and x.isnan())}
        trainer.callback_metrics.update(known)


def _as_tensors(scalars: Mapping[str, float]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in scalars.items()}
