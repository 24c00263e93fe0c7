"""The head as a sum over the sample, f̂(z) = Σᵢ bᵢ*K(xᵢ, z) (eq. 4.4, 4.5).

As in the RKHS norm, a bias is one more feature, constant 1, and nothing is centred or normalised.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._arguments import check_count
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.head import Ridge
from lightning_fk._stats.kernel import FeatureKernel, decomposition_of
from lightning_fk._stats.norms import head_energy
from lightning_fk._stats.rows import Array, as_rows, as_tensor, check_width
from lightning_fk._torch import float64_device


def representer_coefficients(kernel: FeatureKernel, features: Array) -> Tensor:
    """Compute the coefficients b* that write the projected head as f̂(z) = Σᵢ bᵢ*K(xᵢ, z).

    For a row φ the coefficient is φᵀ(S + ρI)⁻¹w, with S = Σφᵢφᵢᵀ. That is its entry of
    (K + ρI)⁻¹Fᵀw (eq. 4.4), found with no n×n matrix.

    Args:
        kernel: A kernel that has a head.
        features: Rows (m, d) of the kernel's own sample. The result means nothing for other rows.

    Returns:
        A tensor (m, outputs) in float64.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features, weight = torch.eye(2), torch.tensor([[6.0, 8.0]])
        >>> kernel = fk.FeatureKernel.from_features(features, weight=weight, ridge=1.0)
        >>> fk.analysis.representer_coefficients(kernel, features).tolist()
        [[3.0], [4.0]]
    """
    inside, features = decomposition_of(kernel), as_tensor(features)
    blocks = inside.required_head.blocks(inside.origin.device)
    solved = _solved(inside, _rows(inside, features))
    return _beside(features, torch.cat([solved @ block.T for block in blocks], dim=1))


class Influence(NamedTuple):
    indices: Tensor  # (count,) rows of the sample, by falling size of their contribution
    contributions: Tensor  # (count,) bᵢ*K(xᵢ, z), negative for a row that speaks against
    output: int


def influential_samples(
    kernel: FeatureKernel,
    features: Array,
    query: Array,
    *,
    output: int | None = None,
    count: int = 8,
) -> Influence:
    """Find the rows of a kernel's sample that add most to one prediction.

    Row i contributes bᵢ*K(xᵢ, z). Over the whole sample these sum to the projected head's f̂(z).

    Args:
        kernel: A kernel that has a head.
        features: The kernel's own sample (n, d).
        query: The features (d,) of the input z.
        output: Which output of the head to explain. None takes the largest at z.
        count: How many rows to return.

    Returns:
        A named tuple. `indices` are the rows, by the falling size of their `contributions`, which
            are negative for a row that speaks against the prediction. `output` says which output.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> features, weight = torch.eye(2), torch.tensor([[6.0, 8.0]])
        >>> kernel = fk.FeatureKernel.from_features(features, weight=weight, ridge=1.0)
        >>> found = fk.analysis.influential_samples(kernel, features, query=torch.ones(2))
        >>> found.indices.tolist(), found.contributions.tolist()
        ([1, 0], [4.0, 3.0])
    """
    inside, features, query = decomposition_of(kernel), as_tensor(features), as_tensor(query)
    head, z = inside.required_head, _rows(inside, torch.atleast_2d(query))
    if len(z) != 1:
        raise ValueError(f"`query` has {len(z)} rows. Pass the features (d,) of one input.")
    weights = torch.cat(list(head.blocks(z.device)))
    output = int((weights @ z[0]).argmax()) if output is None else output
    if not 0 <= output < len(weights):
        raise ValueError(f"There is no output {output}. Pass one from 0 to {len(weights) - 1}.")
    check_count("count", count, least=1)
    rows = _rows(inside, features)
    if len(rows) != kernel.num_samples + inside.sample.nonfinite_rows:
        Warner()(
            f"`features` has {len(rows)} rows, but the kernel's sample had {kernel.num_samples}. "
            "Only rows of that sample have a contribution: collect them with its loader and mask."
        )
    contributions = (rows @ _solved(inside, weights[output])) * (rows @ z[0])
    indices = contributions.abs().nan_to_num(-1).argsort(descending=True, stable=True)[:count]
    return Influence(indices.to(features.device), _beside(features, contributions[indices]), output)


def norm_path(kernel: FeatureKernel, ridges: Array) -> Tensor:
    """Compute `rkhs_norm` = ‖S(S + ρI)⁻¹w‖ at many ridges ρ, from one decomposition of S = Σφᵢφᵢᵀ.

    Args:
        kernel: A kernel that has a head.
        ridges: The values of ρ, all positive.

    Returns:
        The norm at each ridge, in float64.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> kernel = fk.FeatureKernel.from_features(torch.eye(2), weight=torch.tensor([12.0, 16.0]))
        >>> fk.analysis.norm_path(kernel, [1, 3]).tolist()
        [10.0, 5.0]
    """
    inside = decomposition_of(kernel)
    values, energy = head_energy(inside.sample, inside.required_head)
    given = as_tensor(ridges)
    rho = given.to(values.device).double()
    for ridge in rho.flatten().tolist():
        Ridge(absolute=ridge)
    return _beside(given, ((values / (values + rho[..., None])).square() @ energy).sqrt())


def _beside(given: Tensor, result: Tensor) -> Tensor:
    """A `result` goes to the device of what was `given`, wherever the kernel is."""
    return result.to(float64_device(given.device))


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
