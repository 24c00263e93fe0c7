"""Notice a gradient that is thrown away for another before the optimiser has used it."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from lightning_fk._capture.optimizers import OptimizerHook, parameters_of


class ReplacementWatch:
    """Follows one parameter from the end of a backward pass to its optimiser's step.

    Clipping and unscaling change a gradient with no second backward pass, and adversarial training
    adds a second one to it. Only a second pass whose gradient takes the first one's place counts.
    """

    def __init__(self, on_replaced: Callable[[], None]) -> None:
        self._on_replaced = weakref.WeakMethod(on_replaced)
        self._followed: tuple[nn.Parameter, RemovableHandle] | None = None
        self._was_cleared = False
        self._gradient_before: Tensor | None = None  # a further pass, if there was one
        self._step_hook = OptimizerHook(self._after_step, passes_call=True)

    def follow(self, parameter: nn.Parameter | None) -> None:
        """From now on, in place of any other."""
        if self._followed is not None:
            self._followed[1].remove()
        self._followed, self._was_cleared, self._gradient_before = None, False, None
        if parameter is not None:
            hook = unserializable_hook(lambda _: self._before_accumulation(parameter.grad))
            self._followed = parameter, parameter.register_hook(hook)

    def close(self) -> None:
        self.follow(None)
        self._step_hook.remove()

    def _before_accumulation(self, gradient: Tensor | None) -> None:
        self._gradient_before = gradient
        self._was_cleared |= gradient is None or not gradient.any()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._followed is None or id(self._followed[0]) not in map(id, parameters_of(optimizer)):
            return
        before, now = self._gradient_before, self._followed[0].grad
        was_replaced = self._was_cleared or not (before is None or now is None or before is now)
        self.follow(None)
        if was_replaced and (on_replaced := self._on_replaced()) is not None:
            on_replaced()
