"""Read one step of a Trainer, with the mask and the labels of each call of the model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._features.capture import Step
from lightning_fk._features.hooks import Hook
from lightning_fk._features.references import is_within_generate


class ModelInputs(Hook):
    """A hook before the whole model, which one step on `inputs` may call several times."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        super().__init__()
        self._model, self._step_inputs = model, dict(inputs) if isinstance(inputs, Mapping) else {}
        self._can_generate = callable(getattr(model, "generate", None))
        self._is_generating = False

    def feed(self, step: Step) -> None:
        """Give `step` the inputs of each call as its batch, until this hook is detached."""
        self._step, self.is_listening = step, True
        self.attach(self._model, before=True)

    def are_data(self) -> bool:
        """Whether the call that is running is on data, unlike one on generated tokens."""
        if torch.compiler.is_compiling() or not self._can_generate:
            return not self._is_generating
        return not is_within_generate()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._is_generating = self._can_generate and is_within_generate()
        if self._is_generating or not self.is_listening:
            return
        names = inspect.signature(model.forward).parameters if args else ()
        inputs = dict(zip(names, args, strict=False)) | kwargs
        # A loss function of the Trainer's own keeps the labels from the model.
        of_step = self._step_inputs
        shared = [key for key in inputs if isinstance(of_step.get(key), Tensor)]
        is_steps = shared and all(inputs[key] is of_step[key] for key in shared)
        self._step.next_batch({**of_step, **inputs} if is_steps else inputs)
