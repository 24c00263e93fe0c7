"""Single out a callback's own work within a run, without knowing how the callback is built."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import pytorch_lightning as pl
from torch import nn

from benchmarks.performance.timing import Clock

# Takes the name of a hook, and is entered for each call of it.
Meter = Callable[[str], AbstractContextManager[None]]
FORWARD_HOOKS = "forward hooks"


def is_per_batch(hook: str) -> bool:
    return any(w in hook for w in (FORWARD_HOOKS, "batch", "backward", "optimizer", "zero_grad"))


class Stopwatch:
    """A meter that adds up the seconds in each hook."""

    def __init__(self, clock: Clock) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._clock = clock

    @contextmanager
    def __call__(self, hook: str) -> Iterator[None]:
        start = self._clock()
        yield
        self.seconds[hook] += self._clock() - start


def metered(callback: pl.Callback, meter: Meter) -> list[pl.Callback]:
    """The callbacks to train with, so that all of `callback`'s hooks run under `meter`."""
    for name, default in vars(pl.Callback).items():
        is_hook = name.startswith("on_") or name in ("setup", "teardown")
        if is_hook and getattr(type(callback), name) is not default:
            setattr(callback, name, _under(meter, name, getattr(callback, name)))
    return [callback, _ForwardHookMeter(meter)]


def _under(meter: Meter, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(hook)
    def metered_hook(*args: Any, **kwargs: Any) -> Any:
        with meter(name):
            return hook(*args, **kwargs)

    return metered_hook


class _ForwardHookMeter(pl.Callback):
    """For each batch, puts one hook before and one after those that a module has."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._brackets, self._has_begun = ExitStack(), False

    def on_train_batch_start(self, trainer: pl.Trainer, model: nn.Module, *_: Any) -> None:
        registrars = [m.register_forward_hook for m in model.modules() if m._forward_hooks]
        registrars += [m.register_forward_pre_hook for m in model.modules() if m._forward_pre_hooks]
        # A head is found in the first batch, and gets its hook only then.
        if self._has_begun and not registrars:
            raise RuntimeError("The callback has no forward hook, so its work cannot be found.")
        self._has_begun = True
        for register in registrars:
            self._bracket(register)

    def on_train_batch_end(self, *_: Any) -> None:
        self._brackets.close()

    on_validation_batch_start = on_train_batch_start
    on_validation_batch_end = on_train_batch_end

    def _bracket(self, register: Callable[..., Any]) -> None:
        running = ExitStack()

        def start(*_: Any) -> None:
            running.enter_context(self._meter(FORWARD_HOOKS))

        # The meter must be left also if a hook raises. Pre-hooks have no such option.
        always = {} if "pre_hook" in register.__name__ else {"always_call": True}
        self._brackets.enter_context(register(start, prepend=True))
        self._brackets.enter_context(register(lambda *_: running.close(), **always))
