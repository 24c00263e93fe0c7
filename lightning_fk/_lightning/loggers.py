"""What a Trainer's loggers take beyond scalars. The two Lightnings share no logger class."""

from functools import partial
from typing import Any

import pytorch_lightning as pl

from lightning_fk._lightning import internals
from lightning_fk._tracking.pictures import Outlet


def writers_of(trainer: pl.Trainer) -> list[Any]:
    """The SummaryWriters of this rank."""
    return internals.summary_writers(trainer.loggers if trainer.is_global_zero else [])


def picture_outlets(trainer: pl.Trainer) -> list[Outlet]:
    """Those of this rank's loggers other than TensorBoard's."""
    return [
        partial(_BY_CLASS[kind.__name__], logger)
        for logger in (trainer.loggers if trainer.is_global_zero else [])
        for kind in type(logger).__mro__
        if kind.__name__ in _BY_CLASS
    ]


def _to_wandb(logger: Any, name: str, pixels: Any, step: int) -> None:
    logger.log_image(name, [pixels], step)


def _to_mlflow(logger: Any, name: str, pixels: Any, step: int) -> None:
    logger.experiment.log_image(logger.run_id, pixels, key=name, step=step, synchronous=True)


_BY_CLASS = {"WandbLogger": _to_wandb, "MLFlowLogger": _to_mlflow}
