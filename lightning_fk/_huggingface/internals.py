"""All that leans on how `transformers.Trainer` is built, so that it is checked in one file."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer

from lightning_fk._capture.accelerate import is_prepared, repeats_in_last_batch
from lightning_fk._capture.repeats import Repeats


def caller() -> Mapping[str, Any]:
    """The variables of the Trainer's method that has called a callback, with the Trainer as `self`.

    A callback is told neither of its Trainer, nor of a batch, nor that an evaluation begins.
    """
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise TypeError("FeatureKernelCallback is for `transformers.Trainer`. Use `fk.Tracker`.")
    return frame.f_locals


def surround(trainer: Trainer, method: str, function: Callable[..., Any]) -> None:
    """Have this Trainer call `function(method, *args, **kwargs)` in place of `method`."""
    vars(trainer)[method] = functools.partial(function, getattr(trainer, method))


def check_parallelism(trainer: Trainer) -> None:
    """Refuse a set-up that has not been shown to give each row to one rank, and whole."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    shares_rows = getattr(config, "non_data_parallel_size", 1) > 1
    shares_rows |= (getattr(trainer.model, "tp_size", None) or 1) > 1
    if (
        trainer.args.n_gpu > 1
        or trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or shares_rows
    ):
        raise ValueError(
            "FeatureKernelCallback supports one device for each process, and DDP. Under "
            "DataParallel, DeepSpeed, FSDP or tensor parallelism its sums would be wrong. Start "
            "the script with `torchrun`, or show it one GPU with CUDA_VISIBLE_DEVICES."
        )


def train_loader(trainer: Trainer) -> Any:
    """The one in use. In the epoch of a resume, that is not the one that callbacks are given."""
    given: Any = trainer.callback_handler.train_dataloader
    active = trainer.accelerator.gradient_state.active_dataloader
    return active if active is not None and active.dataset is given.dataset else given


def unsharded_train_loader(trainer: Trainer) -> Any:
    """One on the training set that collates as the Trainer's does, and is the same on all ranks."""
    given: Any = trainer.callback_handler.train_dataloader
    if not isinstance(given, DataLoader):
        return given
    return DataLoader(given.dataset, trainer._train_batch_size, collate_fn=given.collate_fn)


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
