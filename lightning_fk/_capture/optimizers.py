"""Learn of optimiser steps, in a loop that does not say which optimisers it has."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class OptimizerHook:
    """Calls `method` after the step of any optimiser, or `before` it, while this object lives.

    If it `passes_optimizer`, that is the method's one argument.
    """

    def __init__(
        self, method: Callable[..., None], *, before: bool = False, passes_optimizer: bool = False
    ) -> None:
        # torch keeps these hooks for the whole process, and must not keep a model with them.
        reference = weakref.WeakMethod(method)

        def hook(optimizer: Optimizer, *_: object) -> None:
            if (alive := reference()) is not None:
                alive(optimizer) if passes_optimizer else alive()

        register = register_optimizer_step_pre_hook if before else register_optimizer_step_post_hook
        self.remove = weakref.finalize(self, register(hook).remove)


def parameters_of(*optimizers: Optimizer) -> Iterator[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return (parameter for group in groups for parameter in group["params"])
