"""The spectrum of a stream of batches, beside the floor and beside storing the features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.performance.features import checked_error, our_spectrum, relu_features
from benchmarks.performance.settings import BATCH, Settings
from benchmarks.performance.table import Row, at_most, duration, faster_by
from benchmarks.performance.timing import race, ratios

# A library's threads spin for a while after its work, and would slow the next route.
SECONDS_FOR_THREADS_TO_REST = 0.1
EIGENSOLVERS = {
    "torch": lambda matrix: torch.linalg.eigvalsh(torch.from_numpy(matrix)).numpy(),
    "NumPy": np.linalg.eigvalsh,
}


def floor(rows: np.ndarray, eigensolver: str) -> np.ndarray:
    # NumPy calls syrk for the product of an array and its own transpose.
    return EIGENSOLVERS[eigensolver](rows.T @ rows)[::-1] / len(rows)


def store_and_svd(batches: Sequence[Tensor]) -> np.ndarray:
    stored = torch.cat(list(batches))
    return (torch.linalg.svdvals(stored).square() / len(stored)).numpy()


def rows(settings: Settings) -> Iterator[Row]:
    for threads in (1, 2):
        for width in settings.widths:
            with _using(threads):
                found = list(_rows_at(width, threads, settings))
            yield from found


@contextmanager
def _using(threads: int) -> Iterator[None]:
    """With more than one thread, our products are torch's and not NumPy's."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def _rows_at(width: int, threads: int, settings: Settings) -> Iterator[Row]:
    features = relu_features(settings.rows, width)
    batches, in_float64 = features.split(BATCH), features.double().numpy()
    routes = {
        "torch": lambda: floor(in_float64, "torch"),
        "NumPy": lambda: floor(in_float64, "NumPy"),
        "ours": lambda: our_spectrum(batches),
        "svd": lambda: store_and_svd(batches),
    }
    pause = 0 if threads == 1 else SECONDS_FOR_THREADS_TO_REST
    seconds, spectra = race(routes, settings.least_repeats, settings.seconds_per_comparison, pause)
    typical = {name: median(samples) for name, samples in seconds.items()}
    faster = min(EIGENSOLVERS, key=typical.__getitem__)
    our_error = checked_error("the spectrum", spectra["ours"], spectra[faster], 1e-7)
    svd_error = checked_error("the spectrum", spectra["svd"], spectra[faster], 1e-2)

    work = f"spectrum of {settings.rows:,} × {width:,}" + ", on two threads" * (threads == 2)
    ours = duration(typical["ours"])
    yield at_most(1.2 if threads == 1 else 1.5).row(
        work,
        f"the floor: float64 `syrk` and {faster}'s `eigvalsh`",
        ratios(seconds["ours"], seconds[faster]),
        f"{ours} against {duration(typical[faster])}; eigenvalues within {our_error:.0e}",
    )
    yield faster_by(1.8).row(
        work,
        "storing the features, and float32 `svdvals`",
        ratios(seconds["svd"], seconds["ours"]),
        f"{ours} against {duration(typical['svd'])}; its eigenvalues within {svd_error:.0e}",
    )
