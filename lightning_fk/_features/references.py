"""Tell a model's own calls from those of a reference, target or teacher through the same module."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_fk._features.layers import has_adapter
from lightning_fk._torch import is_in_custom_function

# Of one call: whether it made a graph, which a target network with detached weights does not;
# whether gradients were on; and whether it was on the data and with the weights that train, unlike
# a reference or a generation. The model's own calls have the highest standing. It is a plain tuple,
# since torch 2.5 cannot compile a hook that keeps a named one.
Standing = tuple[bool, bool, bool]
OWN: Standing = True, True, True


class Referee:
    """Gives each call within `model` its standing."""

    def __init__(self, model: nn.Module) -> None:
        switched = (module for module in model.modules() if "_disable_adapters" in vars(module))
        self._adapter: Any = next(filter(has_adapter, switched), None)  # peft switches all at once.
        self._can_generate = any(hasattr(type(module), "generate") for module in model.modules())

    def standing(self, output: Any = None) -> Standing:
        """That of the call that is running, or that has just returned `output`."""
        adapter, is_eager = self._adapter, not torch.compiler.is_compiling()
        is_reference = adapter is not None and (
            adapter.disable_adapters or any(x.startswith("ref") for x in adapter.active_adapters)
        )
        is_generating = self._can_generate and is_eager and is_within_generate()
        is_on_data = not (is_reference or is_generating)
        # Reentrant checkpointing turns gradients off, and makes the call again in backward.
        if is_eager and is_in_custom_function():
            return True, True, is_on_data
        is_on = torch.is_grad_enabled()
        return is_on and getattr(output, "requires_grad", False), is_on, is_on_data


def are_own(standings: Sequence[Standing], *, is_training: bool) -> list[bool]:
    """For the calls of one module in a step, whether each has the highest standing.

    A module that only ever runs without gradients is frozen, and so all its calls are its own.
    In evaluation, gradients say nothing.
    """
    ranks = [standing if is_training else standing[-1:] for standing in standings]
    highest = max(ranks, default=())
    return [rank == highest for rank in ranks]


def is_within_generate() -> bool:
    """Whether a module's method `generate` is running."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "generate" and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False
