"""Where a Trainer's reports go: all to TensorBoard, and numbers to its other loggers too."""

from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from lightning_fk._huggingface import internals
from lightning_fk._output.outputs import Outputs


class CallbackOutputs(Outputs):
    """Takes the Trainer, and then the arguments of `Outputs`."""

    def __init__(self, trainer: Trainer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trainer = trainer

    def _write_numbers(self, values: Mapping[str, float], step: int) -> None:
        super()._write_numbers(values, step)
        for logger in internals.other_loggers(self._trainer) if values else ():
            with self._warn.instead_of_failing(f"Writing to {type(logger).__name__}"):
                internals.write_to_logger(self._trainer, logger, values, step)
