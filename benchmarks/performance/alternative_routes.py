"""reptrix, delve and lightning_fk on the same features, in the environment that has all three.

Both of the others work on the covariance, so ours is centred here. The reference is the float64
SVD of the centred rows, put through each library's own definition.
"""

import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import delve
import numpy as np
import torch
from delve.metrics import compute_saturation
from reptrix import rankme, utils
from torch import Tensor, nn

from benchmarks.performance.features import (
    checked_error,
    our_spectrum,
    relative_error,
    relu_features,
)
from benchmarks.performance.settings import BATCH
from benchmarks.performance.timing import race

EXPLAINED_VARIANCE = 0.99


def reptrix_rankme(batches: Sequence[Tensor]) -> float:
    return float(rankme.get_rankme(torch.cat(list(batches))))


def delve_accumulator(batches: Sequence[Tensor]) -> tuple[float, Tensor]:
    accumulator = delve.TorchCovarianceMatrix(device="cpu")
    for batch in batches:
        accumulator.update(batch, vae=False)
    covariance = accumulator.fix()
    return compute_saturation(covariance, EXPLAINED_VARIANCE), covariance


class PassThrough(nn.Linear):
    """delve watches only layers of certain classes. This one costs no time."""

    def forward(self, features: Tensor) -> Tensor:
        return features


def delve_tracker(batches: Sequence[Tensor]) -> float:
    """Version 0.1.50 starts a new covariance at each batch, so this describes the last alone."""
    model = nn.Sequential(PassThrough(1, 1))
    with tempfile.TemporaryDirectory() as folder:
        writer = delve.writers.CSVWriter(folder)
        tracker = delve.SaturationTracker(
            folder, writer, model, sat_threshold=EXPLAINED_VARIANCE, device="cpu"
        )
        for batch in batches:
            model(batch)
        tracker.add_saturations(save=False)
    ((saturation,),) = writer.value_dict.values()
    return saturation


def exact_spectrum(features: Tensor) -> np.ndarray:
    rows = features.double()
    found = torch.linalg.svdvals(rows - rows.mean(dim=0)).square() / len(rows)
    return np.pad(found.numpy(), (0, rows.shape[1] - len(found)))


def saturation_of(eigenvalues: np.ndarray) -> float:
    """delve's definition: the share of directions that stay under the explained variance."""
    explained = np.cumsum(eigenvalues) / eigenvalues.sum()
    return float(np.mean(explained < EXPLAINED_VARIANCE))


def compare(rows: int, width: int, least_repeats: int, least_seconds: float) -> dict[str, Any]:
    features = relu_features(rows, width)
    batches = features.split(BATCH)
    routes = {
        "reptrix": lambda: reptrix_rankme(batches),
        "ours": lambda: our_spectrum(batches, centered=True),
        "accumulator": lambda: delve_accumulator(batches),
        "tracker": lambda: delve_tracker(batches),
    }
    seconds, results = race(routes, least_repeats, least_seconds)

    exact = exact_spectrum(features)
    shares, saturation = exact / exact.sum(), saturation_of(exact)
    share_error = relative_error(utils.get_eigenspectrum(features.numpy()), shares)
    rankme_error = relative_error(results["reptrix"], rankme.get_rank(shares))
    accumulated, covariance = results["accumulator"]
    covariance_error = relative_error(torch.linalg.eigvalsh(covariance).flip(0), exact)

    def saturation_error(found: float) -> str:
        return (
            f"saturation {relative_error(found, saturation):.2g} ({found:.4f} for {saturation:.4f})"
        )

    others = {
        "reptrix": (
            f"reptrix {version('reptrix')}, `get_rankme`",
            f"eigenvalue shares {share_error:.0e} and RankMe {rankme_error:.0e}",
        ),
        "accumulator": (
            f"delve {version('delve')}, `TorchCovarianceMatrix` and `compute_saturation`",
            f"eigenvalues {covariance_error:.0e} and {saturation_error(accumulated)}",
        ),
        "tracker": (
            f"delve {version('delve')}, `SaturationTracker`",
            f"{saturation_error(results['tracker'])}, where the last batch alone has "
            f"{saturation_of(exact_spectrum(batches[-1])):.4f}",
        ),
    }
    return {
        "torch": torch.__version__,
        "our_seconds": seconds["ours"],
        "our_error": checked_error("the centred spectrum", results["ours"], exact, 1e-7),
        "others": [
            {"name": name, "seconds": seconds[route], "errors": errors}
            for route, (name, errors) in others.items()
        ],
    }
