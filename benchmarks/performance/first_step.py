"""The first training step, in which the monitor finds the head: its peak of memory and its time."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import lightning_fk as fk
from benchmarks.performance import memory, processes
from benchmarks.performance.own_work import Stopwatch
from benchmarks.performance.scaling import ALLOWANCE
from benchmarks.performance.settings import Settings
from benchmarks.performance.table import Row, at_most, duration, mebibytes
from benchmarks.performance.timing import clock_for, in_turns, ratios
from benchmarks.performance.training import Workload, ready_batches, seconds_to_fit

CALLS_PER_TOKEN = 3


class Unrolled(nn.Module):
    """An RNN so narrow that the number of calls decides its time."""

    def __init__(self) -> None:
        super().__init__()
        self.inner, self.state, self.out = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, logits = tokens.new_zeros(len(tokens), 16), []
        for token in tokens.unbind(1):
            hidden = torch.tanh(self.inner(token) + self.state(hidden))
            logits.append(self.out(hidden))
        return torch.stack(logits, -1)


def unrolled(tokens: int) -> Workload:
    def batch() -> tuple[Tensor, Tensor]:
        return torch.randn(8, tokens, 8), torch.randint(4, (8, tokens))

    return Workload("an unrolled RNN", Unrolled, ready_batches(batch, 1))


def fit_under(meter: AbstractContextManager[None], workload: Workload, is_monitored: bool) -> None:
    """Fit, with `meter` around all from the start of training to the end of the first step."""
    monitor, running = fk.FeatureKernelMonitor(), ExitStack()

    class Start(pl.Callback):
        def on_train_start(self, *_: Any) -> None:
            running.enter_context(meter)

    class End(pl.Callback):
        def on_train_batch_end(self, *_: Any) -> None:
            running.close()

    seconds_to_fit(workload, Start(), *([monitor] if is_monitored else []), End())
    if is_monitored and "train" not in monitor.latest:
        raise RuntimeError("The monitor took no rows from the first step.")


def accelerator_row(workload: Workload) -> Row:
    """The first step's time, and on CUDA its peak of memory."""
    one_step = replace(workload, train=DataLoader([next(iter(workload.train))], None), val=None)
    seconds, peaks = [], []
    for is_monitored in (True, False):
        stopwatch = Stopwatch(clock_for(workload.device))
        if workload.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        fit_under(stopwatch("step"), one_step, is_monitored)
        seconds.append(stopwatch.seconds["step"])
        peaks += [mebibytes(torch.cuda.max_memory_allocated())] if workload.device == "cuda" else []
    detail = "; ".join(filter(None, map(" against ".join, (map(duration, seconds), peaks))))
    work, ratio = f"first step, {workload.name}", f"{seconds[0] / seconds[1]:.2f}×"
    return Row(work, "no callback", "", ratio, None, detail)


def peak_rise(workload: str, shape: list[int], is_monitored: bool) -> int:
    """After a fit on a tiny batch, so that lazy imports are not counted."""
    rises: list[int] = []
    for size in ((2, 32), shape):
        fit_under(memory.noting_rise(rises), processes.call_here(workload, *size), is_monitored)
    return rises[-1]


def memory_row(workload: Callable[[int, int], Workload], shape: tuple[int, int]) -> Row:
    """`workload` is a function of this package, which makes one batch of `shape`."""
    work = f"peak memory of the first step, default monitor, {workload(*shape).name}"
    if not memory.IS_MEASURABLE:
        return memory.not_measured(work)
    name = f"{workload.__module__.rpartition('.')[2]}.{workload.__name__}"
    monitored, plain = (
        processes.call_for_memory("first_step.peak_rise", name, shape, is_monitored)
        for is_monitored in (True, False)
    )
    detail = f"{mebibytes(monitored)} against {mebibytes(plain)}, over what was resident before"
    return at_most(1.1).row(work, "no callback", [monitored / max(plain, 1)], detail)


def cpu_seconds(workload: Workload, is_monitored: bool) -> float:
    stopwatch = Stopwatch(time.process_time)
    fit_under(stopwatch("step"), workload, is_monitored)
    return stopwatch.seconds["step"]


def time_rows(settings: Settings) -> Iterator[Row]:
    fewest, *more = lengths = settings.unrolled_tokens
    cpu_seconds(unrolled(2), True)  # Pays for lazy imports.
    measures = {
        f"{side} {tokens}": partial(cpu_seconds, unrolled(tokens), side == "with")
        for tokens in lengths
        for side in ("with", "without")
    }
    seconds = in_turns(measures, settings.least_repeats, settings.seconds_per_comparison)

    def both(side: str, tokens: int) -> str:
        return " against ".join(duration(median(seconds[f"{side} {n}"])) for n in (tokens, fewest))

    for tokens in more:
        yield at_most(ALLOWANCE * tokens / fewest).row(
            f"CPU time of the first step, default monitor, {CALLS_PER_TOKEN * tokens:,} calls",
            f"{CALLS_PER_TOKEN * fewest:,} calls of the same unrolled RNN",
            ratios(seconds[f"with {tokens}"], seconds[f"with {fewest}"]),
            f"{both('with', tokens)}; with no callback, {both('without', tokens)}",
        )
