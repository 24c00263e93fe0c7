"""The RKHS norm of the projected head, and the chain of Proposition 4.1.1 (Marshall 2023).

The thesis works on the n×n Gram matrix K = FᵀF. With S = FFᵀ = Σφᵢφᵢᵀ and ridge ρ, eq. 4.4 and
4.5 give ŵ = F(K + ρI)⁻¹Fᵀw = S(S + ρI)⁻¹w, so the d×d matrix S is enough. A bias is one more
feature, constant 1, and nothing is centred.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fk._stats.head import Head, Ridge
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.spectrum import eigenpairs, ratio


class HeadNorms(NamedTuple):
    per_output: Tensor  # (k,) ‖ŵ‖₂ for each output
    scalars: dict[str, Tensor]  # by logged name
    eigenvalues: Tensor  # of S, with the constant feature if the head has a bias
    energy: Tensor  # ‖Wvⱼ‖² for the eigenvector of each


def head_norms(sample: Moments, head: Head, ridge: Ridge, holdout: Moments | None) -> HeadNorms:
    """Project `head` on `sample`. With T = S + S_holdout, P the projection on its range, and
    r = Pw − ŵ, and with squares summed over outputs:

        rkhs_norm = ‖ŵ‖      rademacher = ‖ŵ‖·√(tr S)/n      head_outside_span = ‖w − Pw‖/‖w‖
        norm_gap = ‖Pw‖ − ‖ŵ‖      norm_residual = ‖r‖      norm_bound = √(rᵀT⁺r)·√λ₁(T)
        gram_op_norm = λ₁(T)
    """
    s_values, s_vectors = decompose(sample, head)
    t_values, s_to_t = s_values, None
    if holdout is not None and holdout.num_samples > 0:
        t_values, t_vectors = decompose(sample.merge(holdout), head)
        s_to_t = s_vectors.T @ t_vectors

    # Under a small ridge w and ŵ nearly cancel, so w − ŵ gets a formula of its own.
    rho = ridge.given(s_values)
    kept = torch.where(s_values == 0, 0.0, s_values / (s_values + rho))
    lost = torch.where(s_values == 0, 1.0, rho / (s_values + rho))

    # Along each eigenvector of T, summed over outputs: w², (w − ŵ)², and w² − ŵ².
    whole, missed, shortfall, energy = s_values.new_zeros(4, len(s_values))
    norms = []
    for block in head.blocks(s_values.device):
        w = block @ s_vectors
        squares = w.square()
        norms.append((squares @ kept.square()).sqrt())
        energy += squares.sum(dim=0)
        if s_to_t is not None:
            w, r = w @ s_to_t, w * lost @ s_to_t
            whole += w.square().sum(dim=0)
            missed += r.square().sum(dim=0)
            shortfall += (r * (2 * w - r)).sum(dim=0)
    if s_to_t is None:
        whole, missed, shortfall = energy, energy * lost.square(), energy * lost * (2 - lost)

    per_output = torch.cat(norms)
    rkhs_norm = per_output.norm()
    span = t_values != 0
    return HeadNorms(
        per_output,
        {
            "rkhs_norm": rkhs_norm,
            "rademacher": rkhs_norm * s_values.sum().sqrt() / sample.num_samples,
            "norm_gap": ratio(shortfall[span].sum().abs(), whole[span].sum().sqrt() + rkhs_norm),
            "norm_residual": missed[span].sum().sqrt(),
            "norm_bound": (missed * (t_values[0] / t_values))[span].sum().sqrt(),
            "gram_op_norm": t_values[0],
            "head_outside_span": ratio(whole[~span].sum(), whole.sum()).sqrt(),
        },
        s_values,
        energy,
    )


def decompose(moments: Moments, head: Head) -> tuple[Tensor, Tensor]:
    """The eigenpairs of Σφᵢφᵢᵀ, with the constant feature if the head has a bias."""
    values, vectors = eigenpairs(moments.second_moment(with_constant=head.bias is not None))
    return values * moments.num_samples, vectors
