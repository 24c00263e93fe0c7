"""All that leans on how `transformers.Trainer` is built, so that it is checked in one file."""

import inspect
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_utils import default_compute_objective, has_length

from lightning_fk._features.host import Host, ModelCall, host_of, with_attributes
from lightning_fk._features.repeats import Repeats, is_prepared, repeats_in_last_batch
from lightning_fk._ranks import ProcessGroup


def caller() -> Mapping[str, Any]:
    """The variables of the Trainer's method that has called a callback, with the Trainer as `self`.

    A callback is told neither of its Trainer, nor of a batch, nor that an evaluation begins.
    """
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise TypeError("This is for `transformers.Trainer`. Use `fk.Tracker` or `fk.Shaper`.")
    return frame.f_locals


class Surrounding:
    """Has one object call `function(method, *args, **kwargs)` in place of its method `name`."""

    def __init__(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._function: Callable[..., Any] | None = function
        self._method, self._is_own = getattr(owner, name), name in vars(owner)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._function is None:
            return self._method(*args, **kwargs)
        return self._function(self._method, *args, **kwargs)

    def remove(self) -> None:
        """Come off the object. Under a later wrapper, only pass calls on until that has gone."""
        self._function, attributes = None, vars(self._owner)
        while isinstance(top := attributes.get(self._name), Surrounding) and not top._function:
            del attributes[self._name]
            if top._is_own:
                attributes[self._name] = top._method


class TrainerHost(Host):
    """Runs the model by the Trainer's own `prediction_step` and `compute_loss`."""

    has_one_form = shows_losses = True

    def __init__(self, trainer: Trainer) -> None:
        _check_parallelism(trainer)
        group: ProcessGroup = None if trainer.args.world_size > 1 else False
        plain, wrapped = host_of(trainer.model, group), host_of(trainer.model_wrapped, group)
        super().__init__(plain.model, group, wrapped.wrapper, plain.outermost)
        self._trainer, kind = trainer, type(trainer)
        self.evaluation_loader: Any = None  # Without training, only it shows what a batch is like.
        is_custom = kind.compute_loss is not Trainer.compute_loss
        self._calls = {
            False: ModelCall("prediction_step", self._predict, kind.prediction_step),
            True: ModelCall("compute_loss", self._compute_loss, kind.compute_loss, is_custom),
        }

    @property
    def is_compiled(self) -> bool:
        return self._trainer.args.torch_compile or super().is_compiled

    def call_of(self, is_training: bool) -> ModelCall:
        return self._calls[is_training]

    def loaders(self, is_training: bool) -> list[Any]:
        loader = self._trainer.callback_handler.train_dataloader
        if loader is not None:
            return [_unsharded(loader, self._trainer._train_batch_size)]
        return [_unsharded(self.evaluation_loader, self._trainer.args.eval_batch_size)]

    def parameter_groups(self) -> list[dict[str, Any]] | None:
        groups: list[dict[str, Any]] = getattr(self._trainer.optimizer, "param_groups", [])
        return groups if any(group["params"] for group in groups) else None

    def state_of_loop(self) -> list[Any]:
        return [vars(self._trainer), vars(self._trainer.state), vars(self._trainer.control)]

    def muted(self) -> AbstractContextManager[object]:
        return with_attributes(self._trainer, {"log": lambda *args, **kwargs: None})

    def _predict(self, model: Any, batch: Any) -> Any:
        # By the class, since the Trainer's own attribute may be a callback's wrapper.
        return type(self._trainer).prediction_step(self._trainer, model, batch, True)

    def _compute_loss(self, model: Any, batch: Any) -> Any:
        with self._trainer.compute_loss_context_manager():
            inputs: Any = self._trainer._prepare_input(batch)
            return self._trainer.compute_loss(model, inputs)


def _check_parallelism(trainer: Trainer) -> None:
    """Refuse a set-up that has not been shown to give each row to one rank, and whole."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    shares_rows = getattr(config, "non_data_parallel_size", 1) > 1
    shares_rows |= (getattr(trainer.model, "tp_size", None) or 1) > 1
    is_first_fsdp = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if trainer.args.n_gpu > 1 or is_first_fsdp or shares_rows:
        raise ValueError(
            "Each process must have one device, alone or under DDP, DeepSpeed's ZeRO or FSDP2. "
            "Under DataParallel, the first version of FSDP, or tensor or context parallelism the "
            "sums over rows would be wrong. Start the script with `torchrun`, or show it one GPU "
            "with CUDA_VISIBLE_DEVICES. For FSDP, pass `fsdp_config={'version': 2}`."
        )


def train_loader(trainer: Trainer) -> Any:
    """The one in use. In the epoch of a resume, that is not the one that callbacks are given."""
    given: Any = trainer.callback_handler.train_dataloader
    active = trainer.accelerator.gradient_state.active_dataloader
    return active if active is not None and active.dataset is given.dataset else given


def epoch_steps(trainer: Trainer) -> float:
    """The optimiser steps of an epoch, or inf if the training set has no length."""
    loader: Any = trainer.callback_handler.train_dataloader
    accumulated = trainer.args.gradient_accumulation_steps
    return math.ceil(len(loader) / accumulated) if has_length(loader) else math.inf


def batches_of_update(trainer: Trainer) -> int:
    """The number by which `training_step` has divided its loss. An epoch's last may be smaller."""
    usual = trainer.args.gradient_accumulation_steps
    return getattr(trainer, "current_gradient_accumulation_steps", usual)


def _unsharded(loader: Any, batch_size: int) -> Any:
    """A loader that collates as the Trainer's `loader` does, and is the same on all ranks."""
    if not isinstance(loader, DataLoader):
        return loader
    return DataLoader(loader.dataset, batch_size, collate_fn=loader.collate_fn)


def has_ended(loader: Any) -> bool:
    return is_prepared(loader) and bool(loader.end_of_dataloader)


def repeats_of(loader: Any) -> Repeats | None:
    """Those in the batch that `loader` gave last."""
    repeats = repeats_in_last_batch(loader) if has_ended(loader) else None
    return repeats and repeats._replace(is_batch_first=True)


def more_datasets_follow(trainer: Trainer, metric_key_prefix: str) -> bool:
    """Whether this evaluation is of one in a dict of data sets, and not of the last."""
    names = list(trainer.eval_dataset) if isinstance(trainer.eval_dataset, dict) else []
    return metric_key_prefix in [f"eval_{name}" for name in names[:-1]]


def hide_from_default_objective(trainer: Trainer, prefixes: tuple[str, ...]) -> None:
    """That of `hyperparameter_search` sums all metrics. Each search sets its objective anew.

    The metrics themselves stay whole, since `metric_for_best_model` may name one of these.
    """
    if getattr(trainer, "compute_objective", None) is default_compute_objective:
        trainer.compute_objective = partial(_default_objective_without, prefixes)


def _default_objective_without(prefixes: tuple[str, ...], metrics: dict[str, float]) -> float:
    kept = {name: value for name, value in metrics.items() if not name.startswith(prefixes)}
    return default_compute_objective(kept)


def best_metric(args: Any) -> str:
    """The key of `metric_for_best_model` among an evaluation's metrics."""
    return f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"


def is_last_log(logs: Mapping[str, Any]) -> bool:
    """Whether these are the totals that `train` logs before it tells the callbacks of its end."""
    return "train_runtime" in logs


def other_loggers(trainer: Trainer) -> list[Any]:
    """The callbacks of a kind that `report_to` can name, but for that of TensorBoard."""
    kinds, callbacks = tuple(INTEGRATION_TO_CALLBACK.values()), trainer.callback_handler.callbacks
    return [one for one in callbacks if isinstance(one, kinds) and not hasattr(one, "tb_writer")]


def write_to_logger(trainer: Trainer, logger: Any, values: Mapping[str, float], step: int) -> None:
    """`Trainer.log` would also print them, keep them in its state, and cancel a log that is due."""
    handler, state = copy(trainer.callback_handler), copy(trainer.state)
    handler.callbacks, state.global_step = [logger], step
    handler.on_log(trainer.args, state, copy(trainer.control), dict(values))


class SharedWriter:
    """The SummaryWriter of the Trainer's TensorBoard callback, or without one, a new one."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._writer: Any = None

    def __call__(self) -> list[Any]:
        if not self._trainer.is_world_process_zero():
            return []
        owner = self._owner()
        self._writer = getattr(owner, "tb_writer", None) or self._writer
        if self._writer is None:
            ours = Path(self._trainer.args.output_dir or "", "runs", time.strftime("%b%d_%H-%M-%S"))
            self._writer = SummaryWriter(getattr(owner, "logging_dir", None) or ours)
            if owner is not None:
                owner.tb_writer = self._writer
        return [self._writer]

    def release(self) -> None:
        """Close the writer, unless its owner will. It opens again if there is more to write."""
        if self._writer not in (None, getattr(self._owner(), "tb_writer", None)):
            self._writer.close()

    def _owner(self) -> Any:
        callbacks = self._trainer.callback_handler.callbacks
        return next((callback for callback in callbacks if hasattr(callback, "tb_writer")), None)
