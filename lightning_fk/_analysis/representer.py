"""The head as a sum over the sample, f̂(z) = Σᵢ bᵢ*K(xᵢ, z) (eq. 4.4, 4.5).

As in the RKHS norm, a bias is one more feature, constant 1, and nothing is centred or normalised.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._analysis.mercer_features import check_how_many
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.head import Ridge
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.norms import head_energy
from lightning_fk._stats.rows import as_rows, check_width, float64_device


def representer_coefficients(kernel: FeatureKernel, features: Tensor) -> Tensor:
    """b* = φᵀ(S + ρI)⁻¹w for rows `features` (m, d) of the kernel's sample: (m, outputs).

    That is their part of (K + ρI)⁻¹Fᵀw, with no n×n matrix. It means nothing for other rows.
    """
    inside = decomposition_of(kernel)
    blocks = inside.required_head.blocks(inside.origin.device)
    solved = _solved(inside, _rows(inside, features))
    return torch.cat([solved @ block.T for block in blocks], dim=1).to(_home_of(features))


class Influence(NamedTuple):
    indices: Tensor  # (count,) rows of the sample, by falling size of their contribution
    contributions: Tensor  # (count,) bᵢ*K(xᵢ, z), negative for a row that speaks against
    output: int


def influential_samples(
    kernel: FeatureKernel,
    features: Tensor,
    query: Tensor,
    *,
    output: int | None = None,
    count: int = 8,
) -> Influence:
    """The rows of the kernel's sample `features` (n, d) that add most to one prediction.

    `query` is the features (d,) of the input z, and `output` is by default the head's largest
    there. Over the whole sample the contributions sum to f̂(z).
    """
    inside = decomposition_of(kernel)
    head, z = inside.required_head, _rows(inside, torch.atleast_2d(query))
    if len(z) != 1:
        raise ValueError(f"`query` has {len(z)} rows. Pass the features (d,) of one input.")
    weights = torch.cat(list(head.blocks(z.device)))
    output = int((weights @ z[0]).argmax()) if output is None else output
    if not 0 <= output < len(weights):
        raise ValueError(f"There is no output {output}. Pass one from 0 to {len(weights) - 1}.")
    check_how_many(count)
    rows = _rows(inside, features)
    if len(rows) != kernel.num_samples + inside.sample.nonfinite_rows:
        Warner()(
            f"`features` has {len(rows)} rows, but the kernel's sample had {kernel.num_samples}. "
            "Only rows of that sample have a contribution: collect them with its loader and mask."
        )
    contributions = (rows @ _solved(inside, weights[output])) * (rows @ z[0])
    indices = contributions.abs().nan_to_num(-1).argsort(descending=True, stable=True)[:count]
    return Influence(
        indices.to(features.device), contributions[indices].to(_home_of(features)), output
    )


def norm_path(kernel: FeatureKernel, ridges: Sequence[float] | Tensor) -> Tensor:
    """`rkhs_norm` = ‖S(S + ρI)⁻¹w‖ for each ρ of `ridges`, from one decomposition.

    >>> kernel = FeatureKernel.from_features(torch.eye(2), weight=torch.tensor([12.0, 16.0]))
    >>> norm_path(kernel, [1, 3]).tolist()
    [10.0, 5.0]
    """
    inside = decomposition_of(kernel)
    values, energy = head_energy(inside.sample, inside.required_head)
    given = ridges if isinstance(ridges, Tensor) else torch.tensor(ridges, dtype=torch.float64)
    rho = given.to(values.device).double()
    for ridge in rho.flatten().tolist():
        Ridge(absolute=ridge)
    return ((values / (values + rho[..., None])).square() @ energy).sqrt().to(_home_of(given))


def _home_of(given: Tensor) -> torch.device:
    """A result goes where its input was, wherever the kernel is."""
    return float64_device(given.device)


def _solved(inside: Decomposition, rows: Tensor) -> Tensor:
    """`rows` times (S + ρI)⁻¹, on the sample's span. Outside it, 1/ρ would magnify rounding."""
    values, vectors = inside.head_basis
    inverse = torch.where(values == 0, 0.0, 1 / (values + inside.ridge.given(values.mean())))
    return (rows @ vectors * inverse) @ vectors.T


def _rows(inside: Decomposition, features: Tensor) -> Tensor:
    rows = as_rows(features).detach().to(inside.origin.device)
    check_width(rows.shape[1], inside.sample.width)
    has_bias = inside.required_head.bias is not None
    return torch.nn.functional.pad(rows, (0, 1), value=1.0) if has_bias else rows
