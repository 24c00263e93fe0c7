"""Spectrum, norm and bound, beside the thesis's route through the n×n Gram matrix."""

from collections.abc import Iterator
from statistics import median

import torch
from torch import Tensor

import lightning_fk as fk
from benchmarks.performance.features import checked_error, relu_features
from benchmarks.performance.settings import Settings
from benchmarks.performance.table import Row, duration, faster_by
from benchmarks.performance.timing import timed

OUTPUTS = 10
RELATIVE_RIDGE = 1e-6


def our_route(features: Tensor, weight: Tensor) -> dict[str, Tensor | float]:
    kernel = fk.FeatureKernel.from_features(features, weight=weight, relative_ridge=RELATIVE_RIDGE)
    return kernel.summary() | {"eigenvalues": kernel.eigenvalues}


def gram_route(features: Tensor, weight: Tensor) -> dict[str, Tensor | float]:
    """Eq. 4.4 and 4.5 and Proposition 4.1.1, in float64.

    With no bias and no holdout G is K, so one decomposition serves all. That is this route's best
    case.
    """
    rows = features.double()
    n, d = rows.shape
    gram = rows @ rows.T
    ridge = RELATIVE_RIDGE * gram.trace() / d
    values, vectors = torch.linalg.eigh(gram)
    in_range = values > n * torch.finfo(torch.float64).eps * values[-1]
    kept = values[in_range, None]
    # Both in K's eigenbasis. α − β = K⁺(f − Kβ), and f − Kβ = ρβ.
    beta = (vectors.T @ (rows @ weight.double().T))[in_range] / (kept + ridge)
    alpha_less_beta = ridge * beta / kept
    return {
        "eigenvalues": values.flip(0)[:d] / n,
        "rkhs_norm": (kept * beta.square()).sum().sqrt().item(),
        "norm_bound": (alpha_less_beta.norm() * values[-1].sqrt()).item(),
    }


def rows(settings: Settings) -> Iterator[Row]:
    width = settings.widths[0]
    features = relu_features(settings.rows, width)
    weight = torch.randn(OUTPUTS, width, generator=torch.Generator().manual_seed(0))

    def time_ours() -> list[float]:
        return [timed(lambda: our_route(features, weight))[0] for _ in range(5)]

    ours = our_route(features, weight)
    our_seconds = time_ours()
    their_seconds, theirs = timed(lambda: gram_route(features, weight))
    our_seconds += time_ours()
    error = max(checked_error(name, ours[name], theirs[name], 1e-6) for name in theirs)
    yield faster_by(300).row(
        f"spectrum, norm and bound at n = {settings.rows:,}, d = {width:,}",
        "the thesis's n×n route, in float64",
        [their_seconds / median(our_seconds)],
        f"{duration(median(our_seconds))} ({duration(min(our_seconds))} to "
        f"{duration(max(our_seconds))}, {len(our_seconds)} runs) against "
        f"{duration(their_seconds)} (one run); all values within {error:.0e}",
    )
