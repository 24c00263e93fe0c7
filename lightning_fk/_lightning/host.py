"""How a LightningModule is run apart from its Trainer's loops."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers.logger import DummyLogger

from lightning_fk._features.host import Host, ModelCall, check_deepspeed, with_attributes
from lightning_fk._features.sharding import as_one_call
from lightning_fk._lightning import internals

# The module's methods by which a step would reach the logs or the optimisers.
_MUTED = (
    *("log", "log_dict", "print"),
    *("manual_backward", "clip_gradients", "toggle_optimizer", "untoggle_optimizer"),
)


class LightningHost(Host):
    """Takes a batch through the conversions, hooks and precision that Lightning's loops apply."""

    shows_losses = True

    def __init__(self, trainer: pl.Trainer) -> None:
        group, peer_group = internals.ranks_of(trainer)
        super().__init__(trainer.lightning_module, group, peer_group=peer_group)
        self._trainer = trainer
        check_deepspeed(self.wrapper)
        self._calls: dict[str, ModelCall | None] = {}
        self.is_trial = bool(trainer.fast_dev_run)  # type: ignore[attr-defined]

    @property
    def device(self) -> torch.device:
        return self._trainer.strategy.root_device

    @property
    def wrapper(self) -> object:
        return self._trainer.strategy.model

    @property
    def is_ending(self) -> bool:
        return self._trainer.received_sigterm

    def transfer(self, batch: Any) -> Any:
        return internals.transferred(self._trainer, batch)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with self._trainer.precision_plugin.val_step_context(), as_one_call(self.model):
            yield

    def call_of(self, is_training: bool) -> ModelCall | None:
        evaluation = "test_step" if self._trainer.state.fn == "test" else "validation_step"
        name = "training_step" if is_training else evaluation
        if name not in self._calls:
            self._calls[name] = _call_of_step(self.model, name)
        return self._calls[name]

    def loaders(self, is_training: bool) -> list[Any]:
        if is_training:
            batches = [internals.train_loaders(self._trainer)]
        else:
            batches = internals.evaluation_loaders(self._trainer)
        # A batch that is put together from several loaders has the form of none of them.
        return [loaders[0] for loaders in batches if len(loaders) == 1]

    def parameter_groups(self) -> list[dict[str, Any]] | None:
        optimizers = self._trainer.optimizers
        return [group for optimizer in optimizers for group in optimizer.param_groups] or None

    def state_of_loop(self) -> list[Any]:
        trainer = self._trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        holders = trainer, *schedulers
        return [*map(vars, holders), *(optimizer.param_groups for optimizer in trainer.optimizers)]

    def batch_preparers(self) -> list[Any]:
        return [self._trainer.datamodule]  # type: ignore[attr-defined]

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Also set the stage, by which hooks such as `on_after_batch_transfer` go."""
        trainer, module = self._trainer, self._trainer.lightning_module
        stand_ins: dict[str, Any] = dict.fromkeys(_MUTED, _do_nothing)
        for name in ("optimizers", "lr_schedulers"):
            stand_ins[name] = partial(_idle_ones, getattr(module, name))
        with ExitStack() as stack:
            stack.enter_context(with_attributes(module, stand_ins))
            stack.enter_context(with_attributes(trainer.strategy, {"barrier": _do_nothing}))
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [DummyLogger() for _ in trainer.loggers]
            stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
            if not trainer.testing:
                trainer.validating = True
            yield


def _call_of_step(module: Any, name: str) -> ModelCall | None:
    """The call of the module's step `name`, if it has one of its own that is given a batch."""
    step = getattr(module, name)
    if step is None or getattr(step, "__qualname__", "") == f"LightningModule.{name}":
        return None
    parameters = list(inspect.signature(step).parameters.values())
    if "dataloader_iter" in (parameter.name for parameter in parameters):
        return None
    # The batch's number is given wherever it is taken, and its loader's only where it is needed.
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
    takes_number = len(positional) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    numbers = [0] * max(sum(p.default is p.empty for p in positional) - 1, takes_number)

    def run(model: Any, batch: Any) -> Any:
        return getattr(model, name)(batch, *numbers)

    return ModelCall(name, run, step, may_change_weights=name == "training_step")


class _Idle:
    """Stands in for an optimiser or a scheduler, and never steps."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def step(self, closure: Any = None, *_: Any, **__: Any) -> Any:
        return closure() if callable(closure) else None

    def zero_grad(self, *_: Any, **__: Any) -> None:
        """The gradients may be those of an accumulation that goes on."""

    @contextmanager
    def toggle_model(self, *_: Any, **__: Any) -> Iterator[None]:
        yield


def _idle_ones(get_real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    real = get_real(*args, **kwargs)
    return [_Idle(one) for one in real] if isinstance(real, list) else real and _Idle(real)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
