"""Read one step of a Trainer, with the mask and the labels of each call of the model."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._capture.choice import Stage
from lightning_fk._capture.hooks import Hook, hooks_paused
from lightning_fk._capture.reader import FeatureReader
from lightning_fk._capture.tap import Tap


class StepReader(Hook):
    """A hook before the whole model. A step may call it several times, on different inputs."""

    def __init__(self, model: nn.Module, reader: FeatureReader[Tap]) -> None:
        super().__init__(model, before=True)
        self._reader = reader
        self._argument_names = list(inspect.signature(model.forward).parameters)
        self._model = model
        self._step_inputs: Mapping[str, Any] = {}

    @contextmanager
    def reading(self, inputs: Any, stage: Stage) -> Iterator[None]:
        """Around a step on `inputs`, and the taking of its calls."""
        self._step_inputs = dict(inputs) if isinstance(inputs, Mapping) else {}
        try:
            self.is_listening = True
            self._reader.look_at(inputs, stage)
            self._reader.listen()
            with _unseen_generation(self._model):
                yield
        finally:
            self._step_inputs, self.is_listening = {}, False
            self._reader.discard()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.is_listening:
            return
        inputs = dict(zip(self._argument_names, args, strict=False)) | kwargs
        # A loss function of the Trainer's own keeps the labels from the model.
        of_step = self._step_inputs
        shared = [key for key in inputs if isinstance(of_step.get(key), Tensor)]
        is_steps = shared and all(inputs[key] is of_step[key] for key in shared)
        self._reader.next_batch({**of_step, **inputs} if is_steps else inputs)


@contextmanager
def _unseen_generation(model: nn.Module) -> Iterator[None]:
    """Keep `model.generate` from our hooks, since its tokens are no part of the data."""
    generate, attributes = getattr(model, "generate", None), vars(model)
    own = {"generate": generate} if "generate" in attributes else {}
    if callable(generate):
        attributes["generate"] = hooks_paused(model)(generate)
    try:
        yield
    finally:
        attributes.pop("generate", None)
        attributes.update(own)
