"""Shaping where it costs most: the controller on a wide layer, and `trace` on large maps."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import lightning_fk as fk
from benchmarks.performance import memory, processes, shaping
from benchmarks.performance.features import relu_features
from benchmarks.performance.settings import BATCH, SMALL, Settings
from benchmarks.performance.table import Row, at_most, duration, mebibytes
from benchmarks.performance.timing import in_turns, ratios, timed
from benchmarks.performance.training import (
    DISTINCT_BATCHES,
    Workload,
    ready_batches,
    seconds_to_fit,
)

WIDTH, MAPS = 1024, (4, 64, 400, 400)
SMALL_WIDTH, SMALL_MAPS = 64, (2, 8, 16, 16)


def rows(settings: Settings) -> Iterator[Row]:
    is_small = settings.rows == SMALL.rows
    yield controller_row(SMALL_WIDTH if is_small else WIDTH, settings)
    yield memory_row(SMALL_MAPS if is_small else MAPS)


def controller_row(width: int, settings: Settings) -> Row:
    features = relu_features(DISTINCT_BATCHES * BATCH, width)
    moment = fk.penalties.second_moment(features)
    stand_in = shaping.stand_in_for(list(features.split(BATCH)), 10, shaping.steps_of(settings))
    controller = partial(fk.SpectrumController, effective_rank=shaping.TARGET_RANK)
    measures = {
        "with": partial(shaping.seconds_a_step, stand_in, controller),
        "without": partial(shaping.seconds_a_step, stand_in, None),
        "eigh": lambda: timed(partial(torch.linalg.eigh, moment))[0],
    }
    seconds = in_turns(measures, settings.least_repeats, settings.seconds_per_comparison / 2)
    added = [a - b for a, b in zip(seconds["with"], seconds["without"], strict=True)]
    return at_most(0.2).row(
        f"controller, `effective_rank`, a step of {BATCH} rows at d = {width:,}",
        "one float64 `eigh`",
        ratios(added, seconds["eigh"]),
        f"{duration(median(added))} against {duration(median(seconds['eigh']))}",
    )


def memory_row(shape: tuple[int, ...]) -> Row:
    work = f"peak memory that `trace` adds on {' × '.join(map(str, shape))} maps"
    if not memory.IS_MEASURABLE:
        return memory.not_measured(work)
    shaped, plain = (
        processes.call_for_memory("shaping_limits.peak_of_a_fit", shape, is_shaped)
        for is_shaped in (True, False)
    )
    size = 4 * torch.Size(shape).numel()
    detail = f"{mebibytes(shaped)} with it and {mebibytes(plain)} without"
    return at_most(3).row(
        work, f"the float32 features, {mebibytes(size)}", [(shaped - plain) / size], detail
    )


def peak_of_a_fit(shape: list[int], is_shaped: bool) -> int:
    """After a small fit, so that lazy imports are not counted."""
    rises: list[int] = []
    for maps in (SMALL_MAPS, shape):
        workload = segmentation(*maps)
        with memory.noting_rise(rises):
            seconds_to_fit(
                workload, *([fk.SpectralRegularizer("trace", 0.03)] if is_shaped else [])
            )
    return rises[-1]


def segmentation(samples: int, channels: int, *sides: int) -> Workload:
    """The head is a 1×1 convolution, so each position is a row."""

    def network() -> nn.Module:
        return nn.Sequential(nn.Conv2d(3, channels, 1), nn.ReLU(), nn.Conv2d(channels, 2, 1))

    def batch() -> tuple[Tensor, Tensor]:
        return torch.randn(samples, 3, *sides), torch.randint(2, (samples, *sides))

    return Workload("segmentation", network, ready_batches(batch, 3))
