"""Tell a model's own calls from those of a reference, target or teacher through the same module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_fk._features.layers import has_adapter
from lightning_fk._torch import is_in_custom_function

_HAS_OWN_WEIGHTS, _MAY_HAVE_GRAPH, _HAS_GRAPH = 1, 2, 4


def adapter_in(model: nn.Module) -> nn.Module | None:
    """One of peft's layers, all of which are switched together."""
    switched = (module for module in model.modules() if "_disable_adapters" in vars(module))
    return next(filter(has_adapter, switched), None)


def standing_of_this_call(adapter: nn.Module | None, output: Any = None) -> int:
    """Higher for a call that is more likely the model's own."""
    # Reentrant checkpointing turns gradients off, and makes the call again in backward.
    is_deferred = not torch.compiler.is_compiling() and is_in_custom_function()
    standing = _MAY_HAVE_GRAPH if torch.is_grad_enabled() or is_deferred else 0
    # A target network may run with gradients on, but with detached weights.
    if is_deferred or (standing and isinstance(output, torch.Tensor) and output.requires_grad):
        standing += _HAS_GRAPH
    if adapter is None:
        return standing + _HAS_OWN_WEIGHTS
    names: Sequence[str] = adapter.active_adapters  # type: ignore[assignment]
    is_reference = adapter.disable_adapters or any(name.startswith("ref") for name in names)
    return standing + (0 if is_reference else _HAS_OWN_WEIGHTS)


def are_own(standings: Sequence[int], *, is_training: bool) -> list[bool]:
    """For the calls of one module in a step, whether each has the highest standing.

    A module that only ever runs without gradients is frozen, and so all its calls are its own.
    In evaluation, gradients say nothing.
    """
    ranks = [standing if is_training else standing & _HAS_OWN_WEIGHTS for standing in standings]
    highest = max(ranks, default=0)
    return [rank == highest for rank in ranks]
