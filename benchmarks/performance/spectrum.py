"""The spectrum of a stream of batches, beside the floor and beside storing the features."""

from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np
import torch
from torch import Tensor

from benchmarks.performance.features import checked_error, our_spectrum, relu_features
from benchmarks.performance.settings import BATCH, Settings
from benchmarks.performance.table import Row, at_most, duration, faster_by
from benchmarks.performance.timing import race, ratios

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
    for width in settings.widths:
        yield from _rows_at(width, settings)
    for width in settings.widths:
        yield _row_on_two_threads(width, settings)


def _rows_at(width: int, settings: Settings) -> Iterator[Row]:
    features = relu_features(settings.rows, width)
    batches, in_float64 = features.split(BATCH), features.double().numpy()
    routes = {
        "torch": lambda: floor(in_float64, "torch"),
        "NumPy": lambda: floor(in_float64, "NumPy"),
        "ours": lambda: our_spectrum(batches),
        "svd": lambda: store_and_svd(batches),
    }
    seconds, spectra = race(routes, settings.least_repeats, settings.seconds_per_comparison)
    typical = {name: median(samples) for name, samples in seconds.items()}
    faster = min(EIGENSOLVERS, key=typical.__getitem__)
    our_error = checked_error("the spectrum", spectra["ours"], spectra[faster], 1e-7)
    svd_error = checked_error("the spectrum", spectra["svd"], spectra[faster], 1e-2)

    work = f"spectrum of {settings.rows:,} × {width:,}"
    ours = duration(typical["ours"])
    yield at_most(1.3).row(
        work,
        f"the floor: float64 `syrk` and {faster}'s `eigvalsh`",
        ratios(seconds["ours"], seconds[faster]),
        f"{ours} against {duration(typical[faster])}; eigenvalues within {our_error:.0e}",
    )
    yield faster_by(1.5).row(
        work,
        "storing the features, and float32 `svdvals`",
        ratios(seconds["svd"], seconds["ours"]),
        f"{ours} against {duration(typical['svd'])}; its eigenvalues within {svd_error:.0e}",
    )


def _row_on_two_threads(width: int, settings: Settings) -> Row:
    """With more than one thread, our products are torch's and not NumPy's."""
    batches = relu_features(settings.rows, width).split(BATCH)
    routes = {"ours": lambda: our_spectrum(batches), "svd": lambda: store_and_svd(batches)}
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        seconds, spectra = race(routes, settings.least_repeats, settings.seconds_per_comparison)
    finally:
        torch.set_num_threads(threads)
    checked_error("the spectrum", spectra["svd"], spectra["ours"], 1e-2)
    return faster_by(1.5).row(
        f"spectrum of {settings.rows:,} × {width:,}, on two threads",
        "storing the features, and float32 `svdvals`",
        ratios(seconds["svd"], seconds["ours"]),
        f"{duration(median(seconds['ours']))} against {duration(median(seconds['svd']))}",
    )
