"""The time that each penalty and the controller add to a step.

Their work is spread over the step and autograd, and is too small to see beside the noise of a large
model. So it is timed on a stand-in, which replays that model's features into a head like its own.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, pairwise
from statistics import mean, median
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

import lightning_fk as fk
from benchmarks.performance.settings import Settings
from benchmarks.performance.table import Row, added_at_most, duration
from benchmarks.performance.timing import in_turns
from benchmarks.performance.training import Workload, ready_batches, seconds_to_fit

PENALTIES = [name for name in fk.penalties.__all__ if name != "second_moment"]
TARGET_RANK = 30
WARM_UP_STEPS = 2
# The controller takes the eigenvalues once in this many steps.
CYCLE = 16


class StepTimer(pl.Callback):
    """Goes last, and times all that lies between the ends of two batches."""

    def __init__(self) -> None:
        self._ends: list[float] = []
        self.gradient_ratios: list[float] = []

    @property
    def seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self._ends[WARM_UP_STEPS - 1 :])]

    def on_train_batch_end(self, *_: Any) -> None:
        self._ends.append(time.perf_counter())

    def on_train_end(self, trainer: pl.Trainer, *_: Any) -> None:
        logged = trainer.callback_metrics
        self.gradient_ratios = [float(logged[n]) for n in logged if n.endswith("/grad_ratio")]


class FeatureCollector(pl.Callback):
    def __init__(self, head_name: str) -> None:
        self._head_name = head_name
        self.features: list[Tensor] = []

    def on_fit_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        head = model.network.get_submodule(self._head_name)
        self.outputs = head.out_features
        head.register_forward_pre_hook(lambda _, args: self.features.append(args[0].detach()))


class StandIn(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))  # so that the features have a gradient
        self.head = nn.Linear(width, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(features * self.scale)


def stand_in_for(features: list[Tensor], outputs: int, steps: int) -> Workload:
    replayed, (batch, width) = cycle(features), features[0].shape
    batches = ready_batches(lambda: (next(replayed), torch.randint(outputs, (batch,))), steps)
    # With no learning the features stay the real ones, and a controller never arrives and rests.
    return Workload("stand-in", partial(StandIn, width, outputs), batches, learning_rate=0.0)


def steps_of(settings: Settings) -> int:
    """So that whole cycles are timed."""
    return WARM_UP_STEPS + CYCLE * math.ceil(settings.shaping_steps / CYCLE)


def shapers(features: list[Tensor]) -> dict[str, Callable[[], pl.Callback]]:
    cap = min(fk.FeatureKernel.from_features(f).eigenvalues[0].item() for f in features) / 2
    fixed = partial(fk.SpectralRegularizer, weight=0.01)
    return {f"`{name}` penalty": partial(fixed, name) for name in PENALTIES} | {
        f"controller, `effective_rank={TARGET_RANK}`": partial(
            fk.SpectrumController, effective_rank=TARGET_RANK
        ),
        "controller, `max_op_norm` at half of λ₁": partial(fk.SpectrumController, max_op_norm=cap),
    }


def seconds_a_step(stand_in: Workload, shaper: Callable[[], pl.Callback] | None) -> float:
    """The mean, so that work which comes only now and then is counted."""
    timer = StepTimer()
    callbacks = [] if shaper is None else [shaper()]
    seconds_to_fit(stand_in, *callbacks, timer)
    if callbacks and not any(ratio > 0 for ratio in timer.gradient_ratios):
        raise RuntimeError(f"{callbacks[0]} added no gradient, so its time would say nothing.")
    return mean(timer.seconds)


def rows(workload: Workload, head_name: str, settings: Settings) -> Iterator[Row]:
    collector, timer = FeatureCollector(head_name), StepTimer()
    seconds_to_fit(workload, collector, timer)
    real_step, features = median(timer.seconds), collector.features
    stand_in = stand_in_for(features, collector.outputs, steps_of(settings))
    for name, shaper in shapers(features).items():
        measures = {
            "with": partial(seconds_a_step, stand_in, shaper),
            "without": partial(seconds_a_step, stand_in, None),
        }
        seconds = in_turns(measures, settings.least_repeats, settings.seconds_per_comparison / 4)
        added = [a - b for a, b in zip(seconds["with"], seconds["without"], strict=True)]
        yield added_at_most(0.01 if "effective_rank" in name else 0.03).row(
            f"{name}, {workload.name}",
            "a step with no callback",
            [extra / real_step for extra in added],
            f"{duration(median(added))} a step, on its {' × '.join(map(str, features[0].shape))} "
            f"features, beside {duration(real_step)} (median of {len(timer.seconds)} steps)",
        )
