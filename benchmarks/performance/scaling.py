"""Time and peak memory of a spectrum, as the rows grow."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

from benchmarks.performance import memory, processes
from benchmarks.performance.features import checked_error, our_spectrum, relu_features
from benchmarks.performance.settings import BATCH, Settings
from benchmarks.performance.table import Row, at_most, duration, mebibytes
from benchmarks.performance.timing import race, ratios

# How far over "linear" and "flat" a measurement may lie.
ALLOWANCE = 1.1


def peak_rises(rows: int, width: int, factors: Sequence[int]) -> list[int]:
    batches = relu_features(rows, width).split(BATCH)
    our_spectrum(batches)  # The BLAS keeps the buffers that it allocates on first use.
    rises: list[int] = []
    for factor in factors:
        with memory.noting_rise(rises):
            # New tensors, so that keeping them would show.
            our_spectrum(batch.clone() for _ in range(factor) for batch in batches)
    return rises


def rows(settings: Settings) -> Iterator[Row]:
    yield from _time_rows(settings)
    yield from _memory_rows(settings)


def _size(settings: Settings, factor: int = 1) -> str:
    return f"{factor * settings.rows:,} × {settings.widths[0]:,}"


def _time_rows(settings: Settings) -> Iterator[Row]:
    batches = relu_features(settings.rows, settings.widths[0]).split(BATCH)
    routes = {str(f): partial(our_spectrum, batches * f) for f in (1, *settings.row_factors)}
    seconds, spectra = race(routes, settings.least_repeats)
    for factor in settings.row_factors:
        checked_error("the spectrum of repeated rows", spectra[str(factor)], spectra["1"], 1e-7)
        usual, longer = seconds["1"], seconds[str(factor)]
        yield at_most(ALLOWANCE * factor).row(
            f"time for {_size(settings, factor)}",
            _size(settings),
            ratios(longer, usual),
            f"{duration(median(longer))} against {duration(median(usual))}",
        )


def _memory_rows(settings: Settings) -> Iterator[Row]:
    if not memory.IS_MEASURABLE:
        yield memory.not_measured("peak memory for more rows")
        return
    usual, *larger = processes.call_for_memory(
        "scaling.peak_rises", settings.rows, settings.widths[0], [1, *settings.row_factors]
    )
    # Linux updates its count in steps, so that a smaller rise can read as 0.
    resolution = 2**20
    for factor, rise in zip(settings.row_factors, larger, strict=True):
        yield at_most(ALLOWANCE).row(
            f"peak memory for {_size(settings, factor)}",
            _size(settings),
            [max(rise, resolution) / max(usual, resolution)],
            f"{mebibytes(rise)} against {mebibytes(usual)}, over what was resident before",
        )
