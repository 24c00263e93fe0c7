"""Learn of optimisers' steps, and of whether the gradient with a term lasts until then."""

from __future__ import annotations

import gc
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a step; the first is the optimiser
# torch wraps the `step` of every optimiser in this function, which runs the hooks.
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class OptimizerHooks:
    """Calls the methods `before` and `after` each step of the optimisers that are added.

    Both get the optimiser and the step's `Arguments`, and `before` may return others. Neither the
    optimisers nor the methods' object are kept alive.
    """

    def __init__(
        self, after: Callable[..., None], before: Callable[..., Arguments] | None = None
    ) -> None:
        self._after, self._before = _weakly(after), before and _weakly(before)
        self._handles: weakref.WeakKeyDictionary[Optimizer, list[RemovableHandle]]
        self._handles = weakref.WeakKeyDictionary()

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._handles)

    def add(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in optimizers:
            # A wrapper that skips `Optimizer.__init__` has no hooks of its own.
            if "_optimizer_step_post_hooks" in vars(optimizer) and optimizer not in self._handles:
                self._handles[optimizer] = [optimizer.register_step_post_hook(self._after)]
                if self._before is not None:
                    self._handles[optimizer].append(optimizer.register_step_pre_hook(self._before))

    def remove(self) -> None:
        while self._handles:
            for handle in self._handles.popitem()[1]:
                handle.remove()


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    reference = weakref.WeakMethod(method)

    def hook(*call: Any) -> Any:
        alive = reference()
        return None if alive is None else alive(*call)

    return hook


def optimizers_within(*holders: object) -> list[Optimizer]:
    """The optimisers among `holders` and among their attributes, as Lookahead holds another."""
    found: dict[int, Optimizer] = {}
    queue: list[Any] = [*holders, *(value for x in holders for value in vars(x).values())]
    while queue:
        if issubclass(type(value := queue.pop()), Optimizer) and id(value) not in found:
            found[id(value)] = value
            for attribute in vars(value).values():
                queue += attribute if isinstance(attribute, list | tuple) else [attribute]
    return list(found.values())


def running_optimizer() -> Optimizer | None:
    """The innermost optimiser whose step is on the call stack, as it is during a closure."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _STEP_WRAPPER:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def search_for_optimizers(model: nn.Module) -> list[Optimizer]:
    """Those that train `model`, among all objects of the process. It takes up to 0.2 s."""
    classes: list[type] = [Optimizer]
    for parent in classes:
        classes += parent.__subclasses__()
    # An instance refers to its class. `gc.get_objects` would also take hold of the tuples that
    # other threads are still building, which makes those threads fail.
    instances = (x for x in gc.get_referrers(*classes) if issubclass(type(x), Optimizer))
    weights = set(map(id, model.parameters()))
    return [x for x in instances if "param_groups" in vars(x) and weights & parameter_ids_of(x)]


def parameter_ids_of(*optimizers: Optimizer) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"]}


def nodes_behind(roots: Iterable[Node | None]) -> Iterator[Node]:
    """`roots` and all that they send gradients to, each once and the nearest first."""
    queue, seen = deque(roots), set()
    while queue:
        if (node := queue.popleft()) is not None and node not in seen:
            seen.add(node)
            queue.extend(earlier for earlier, _ in node.next_functions)
            yield node


def parameters_behind(roots: Iterable[Node | None]) -> Iterator[nn.Parameter]:
    """Those that `roots` send gradients to, the nearest first, unless they were frozen since."""
    leaves = (getattr(node, "variable", None) for node in nodes_behind(roots))
    return (leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and leaf.requires_grad)


class GradientWatch:
    """Follows the gradient of `parameter` from the end of a backward pass until `remove`.

    Clipping and unscaling change a gradient with no second backward pass, and adversarial training
    adds a second one to it. Only a second pass whose gradient takes the first one's place counts.
    """

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        self._was_cleared = False
        self._before_second_pass: Tensor | None = None
        hook = unserializable_hook(lambda _: self._note_pass())
        self.remove = parameter.register_hook(hook).remove

    @property
    def was_replaced(self) -> bool:
        before, now = self._before_second_pass, self.parameter.grad
        return self._was_cleared or not (before is None or now is None or before is now)

    def _note_pass(self) -> None:
        self._before_second_pass = gradient = self.parameter.grad
        self._was_cleared |= gradient is None or not gradient.any()
