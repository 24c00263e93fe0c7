"""Learn of optimiser steps, in a loop that does not say which optimisers it has."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class OptimizerHook:
    """Calls `method` after the step of any optimiser, or `before` it, while this object lives.

    If it `passes_call`, the method gets the optimiser and the step's args and kwargs. Before the
    step, it may return others for those two.
    """

    def __init__(
        self, method: Callable[..., Any], *, before: bool = False, passes_call: bool = False
    ) -> None:
        # torch keeps these hooks for the whole process, and must not keep a model with them.
        reference = weakref.WeakMethod(method)

        def hook(*call: Any) -> Any:
            if (alive := reference()) is not None and passes_call:
                return alive(*call)
            if alive is not None:
                alive()
            return None

        register = register_optimizer_step_pre_hook if before else register_optimizer_step_post_hook
        self.remove = weakref.finalize(self, register(hook).remove)


def parameters_of(*optimizers: Optimizer) -> Iterator[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return (parameter for group in groups for parameter in group["params"])
