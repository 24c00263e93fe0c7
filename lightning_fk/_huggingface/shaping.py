"""One call of `train` under a shaping callback, which adds its terms on the way to backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from lightning_fk._features.options import CaptureOptions
from lightning_fk._huggingface import internals
from lightning_fk._huggingface.inputs import ModelInputs
from lightning_fk._messages import Warner
from lightning_fk._shaping.formulas import as_loss
from lightning_fk._shaping.measurement import as_floats
from lightning_fk._shaping.rule import Progress, Rule
from lightning_fk._shaping.step import USED_UP, ShapingStep


class ShapedRun:
    """Surrounds the Trainer's `training_step` and `log` until `end`.

    A loss that reaches `accelerator.backward` is one batch's part of an update's loss, however the
    Trainer weighs tokens. So the term is divided there by the number of batches in the update.
    """

    def __init__(
        self, trainer: Trainer, rule: Rule, options: CaptureOptions, prefix: str, warn: Warner
    ) -> None:
        self._trainer, self._prefix = trainer, prefix
        self.host = internals.TrainerHost(trainer)
        self._step = ShapingStep(self.host, rule, options, warn)
        self._scalars: dict[str, Tensor] = {}
        self._passes = 0  # in this update
        self._surroundings = [
            internals.Surrounding(trainer, "training_step", self._training_step),
            internals.Surrounding(trainer, "log", self._log),
        ]

    @property
    def latest(self) -> dict[str, float]:
        return {f"{self._prefix}/{name}": x for name, x in as_floats(self._scalars).items()}

    @property
    def progress(self) -> Progress:
        state = self._trainer.state
        return Progress(state.global_step, lambda: state.max_steps)

    def end_epoch(self) -> None:
        self._step.end_epoch()

    def end(self) -> None:
        while self._surroundings:
            self._surroundings.pop().remove()
        self._step.close()

    def _training_step(
        self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        accelerator, step = self._trainer.accelerator, self._step
        backward = internals.Surrounding(accelerator, "backward", self._backward)
        try:
            with ModelInputs(self.host.model, inputs) as hook:
                hook.feed(step.begin(inputs, hook.are_data))
                output = method(model, inputs, *args, **kwargs)
            step.check_has_had_a_loss("Have `training_step` call `self.accelerator.backward`.")
        except BaseException:  # The Trainer tells no callback of an exception.
            self.end()
            raise
        finally:
            backward.remove()
            step.end()
        self._passes = 0 if accelerator.sync_gradients else self._passes
        return output

    def _backward(self, method: Callable[..., Any], loss: Tensor, **kwargs: Any) -> Any:
        trainer, step, progress = self._trainer, self._step, self.progress
        has_scaler = trainer.accelerator.scaler is not None
        done = step.term((progress.step, self._passes), progress, has_scaler, loss)
        self._passes, scales = self._passes + 1, [torch.ones(())]
        if done.terms:
            total = torch.stack([as_loss(term, loss).to(loss.device) for term in done.terms]).sum()
            total.register_hook(lambda scale: scales.append(scale.detach()))
            loss = loss + total / internals.batches_of_update(trainer)
            self.host.show_to_ddp(loss)
        result = method(loss, **kwargs)
        step.finish(done, scales[-1], ())
        step.warn_of_missed_modules(USED_UP)
        self._scalars = step.learn(will_log=False) or self._scalars
        done.scope.resume()
        return result

    def _log(
        self, method: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        if "loss" in logs:
            self._step.give_deferred_warnings()
            logs.update(self.latest)
        return method(logs, *args, **kwargs)
