"""Learn of optimiser steps, in a loop that does not say which optimisers it has."""

import weakref
from collections.abc import Callable

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class OptimizerHook:
    """Calls `method` after the step of any optimiser, or `before` it, while this object lives."""

    def __init__(self, method: Callable[[], None], *, before: bool = False) -> None:
        # torch keeps these hooks for the whole process, and must not keep a model with them.
        reference = weakref.WeakMethod(method)

        def hook(*_: object) -> None:
            if (alive := reference()) is not None:
                alive()

        register = register_optimizer_step_pre_hook if before else register_optimizer_step_post_hook
        self.remove = weakref.finalize(self, register(hook).remove)
