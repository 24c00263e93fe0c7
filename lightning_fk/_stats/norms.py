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

# The ridge of the steady chain, against the mean eigenvalue of S.
_STEADY_RIDGE = 0.1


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

    With a holdout, it also has the `_steady_chain`.
    """
    s_values, s_vectors = decompose(sample, head)
    t_values, s_to_t, steady = s_values, None, {}
    if holdout is not None and holdout.num_samples > 0:
        t_values, t_vectors = decompose(sample.merge(holdout), head)
        s_to_t = s_vectors.T @ t_vectors
        growth = 1 + holdout.num_samples.double() / sample.num_samples
        steady = _steady_chain(head, s_values, s_vectors, t_values, s_to_t, growth)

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
            **steady,
        },
        s_values,
        energy,
    )


def _steady_chain(
    head: Head,
    s_values: Tensor,
    s_vectors: Tensor,
    t_values: Tensor,
    s_to_t: Tensor,
    growth: Tensor,
) -> dict[str, Tensor]:
    """Proposition 4.1.1 for ŵ_S = S(S + ρI)⁻¹w and ŵ_T = T(T + ρ·`growth`·I)⁻¹w.

    With r = ŵ_T − ŵ_S:

    steady_gap = |‖ŵ_T‖ − ‖ŵ_S‖|      steady_residual = ‖r‖      steady_bound = √(rᵀT⁺r)·√λ₁(T)
    """
    rho = _STEADY_RIDGE * s_values.mean()
    kept_by_s = ratio(s_values, s_values + rho)
    kept_by_t = ratio(t_values, t_values + rho * growth)
    # Along each eigenvector of T, summed over outputs: ŵ_S², ŵ_T², r², and ŵ_T² − ŵ_S².
    sums = s_values.new_zeros(4, len(s_values))
    for block in head.blocks(s_values.device):
        w = block @ s_vectors
        on_s, on_t = (w * kept_by_s) @ s_to_t, (w @ s_to_t) * kept_by_t
        r = on_t - on_s
        sums += torch.stack([x.sum(dim=0) for x in (on_s**2, on_t**2, r**2, r * (on_t + on_s))])
    of_s, of_t, residual, difference = sums.sum(dim=1)
    return {
        "steady_gap": ratio(difference.abs(), of_s.sqrt() + of_t.sqrt()),
        "steady_residual": residual.sqrt(),
        "steady_bound": (sums[2] * ratio(t_values[0], t_values)).sum().sqrt(),
    }


def decompose(moments: Moments, head: Head) -> tuple[Tensor, Tensor]:
    """The eigenpairs of Σφᵢφᵢᵀ, with the constant feature if the head has a bias."""
    values, vectors = eigenpairs(moments.second_moment(with_constant=head.bias is not None))
    return values * moments.num_samples, vectors
