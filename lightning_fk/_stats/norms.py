"""The RKHS norm of the projected head, and the chain of Proposition 4.1.1 (Marshall 2023).

The thesis works on the n×n Gram matrix K = FᵀF. With S = FFᵀ = Σφᵢφᵢᵀ and ridge ρ, eq. 4.4 and
4.5 give ŵ = F(K + ρI)⁻¹Fᵀw = S(S + ρI)⁻¹w, so the d×d matrix S is enough. A bias is one more
feature, constant 1, and nothing is centred.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lightning_fk._stats.head import Head, Ridge
from lightning_fk._stats.moments import Moments
from lightning_fk._stats.span import Span, eigenpairs_of_sum, span_of
from lightning_fk._stats.spectrum import ratio

# The ridge of the steady chain, against the mean eigenvalue of S.
_STEADY_RIDGE = 0.1


def head_norms(
    sample: Moments, head: Head, ridge: Ridge, holdout: Moments | None
) -> dict[str, Tensor]:
    """Project `head` on `sample`. With T = S + S_holdout, P the projection on its range, and
    r = Pw − ŵ, and with squares summed over outputs:

        rkhs_norm = ‖ŵ‖      rademacher = ‖ŵ‖·√(tr S)/n      head_outside_span = ‖w − Pw‖/‖w‖
        norm_gap = ‖Pw‖ − ‖ŵ‖      norm_residual = ‖r‖      norm_bound = √(rᵀT⁺r)·√λ₁(T)
        gram_op_norm = λ₁(T)

    With a holdout, it also has the `_steady_chain`.
    """
    has_bias, device = head.bias is not None, sample.mean.device
    head, mean_eigenvalue = head.condensed(device), _mean_eigenvalue(sample, head)
    of_sample = of_all = span_of(sample, with_constant=has_bias)
    steady = {}
    if holdout is not None and holdout.num_samples > 0:
        of_all = span_of(sample.merge(holdout), with_constant=has_bias)
        growth = 1 + holdout.num_samples.double() / sample.num_samples
        rho = _STEADY_RIDGE * mean_eigenvalue
        steady = _steady_chain(head.blocks(device), of_sample, of_all, rho, rho * growth)

    largest = of_all.largest  # Before the next factor, which would add to its peak of memory.
    split = of_sample.split_by(ridge.given(mean_eigenvalue))

    def squares(block: Tensor) -> list[Tensor]:
        # Under a small ridge w and ŵ nearly cancel, so w − ŵ gets a formula of its own.
        fitted, r = split(w := of_sample.coordinates(block))
        if not of_all.has_basis_of(of_sample):
            w = of_all.coordinates(block)
            r = of_all.coordinates(of_sample.vectors(r) + of_sample.outside(block))
        parts = w, fitted, r, of_all.whitened(r), of_all.outside(block)
        return [*map(_squared, parts), (r * w).sum()]

    whole, fitted, residual, bound, outside, overlap = _summed(squares, head.blocks(device))
    rkhs_norm, trace = fitted.sqrt(), mean_eigenvalue * (sample.width + has_bias)
    return {
        "rkhs_norm": rkhs_norm,
        "rademacher": rkhs_norm * trace.sqrt() / sample.num_samples,
        "norm_gap": ratio((2 * overlap - residual).abs(), whole.sqrt() + rkhs_norm),
        "norm_residual": residual.sqrt(),
        "norm_bound": bound.sqrt(),
        "gram_op_norm": largest,
        "head_outside_span": ratio(outside, whole + outside).sqrt(),
        **steady,
    }


def output_norms(sample: Moments, head: Head, ridge: Ridge) -> Tensor:
    """(k,), ‖ŵ‖₂ for each output."""
    span = span_of(sample, with_constant=head.bias is not None)
    split = span.split_by(ridge.given(_mean_eigenvalue(sample, head)))
    blocks = head.blocks(sample.mean.device)
    return torch.cat([split(span.coordinates(block))[0].norm(dim=1) for block in blocks])


def head_energy(sample: Moments, head: Head) -> tuple[Tensor, Tensor]:
    """The eigenvalues of S, and ‖Wvⱼ‖² for the eigenvector of each."""
    values, vectors = eigenpairs_of_sum(sample, with_constant=head.bias is not None)
    blocks = head.condensed(values.device).blocks(values.device)
    return values, torch.stack([(w @ vectors).square().sum(dim=0) for w in blocks]).sum(dim=0)


def _steady_chain(
    blocks: Iterator[Tensor], of_sample: Span, of_all: Span, ridge: Tensor, grown_ridge: Tensor
) -> dict[str, Tensor]:
    """Proposition 4.1.1 for ŵ_S = S(S + `ridge`·I)⁻¹w and ŵ_T = T(T + `grown_ridge`·I)⁻¹w.

    With r = ŵ_T − ŵ_S:

    steady_gap = |‖ŵ_T‖ − ‖ŵ_S‖|      steady_residual = ‖r‖      steady_bound = √(rᵀT⁺r)·√λ₁(T)
    """
    by_sample, by_all = of_sample.split_by(ridge), of_all.split_by(grown_ridge)

    def squares(block: Tensor) -> list[Tensor]:
        on_s, _ = by_sample(w := of_sample.coordinates(block))
        if not of_all.has_basis_of(of_sample):
            w, on_s = of_all.coordinates(block), of_all.coordinates(of_sample.vectors(on_s))
        on_t, _ = by_all(w)
        r = on_t - on_s
        return [*map(_squared, (on_s, on_t, r, of_all.whitened(r))), (r * (on_t + on_s)).sum()]

    of_s, of_t, residual, bound, difference = _summed(squares, blocks)
    return {
        "steady_gap": ratio(difference.abs(), of_s.sqrt() + of_t.sqrt()),
        "steady_residual": residual.sqrt(),
        "steady_bound": bound.sqrt(),
    }


def _mean_eigenvalue(sample: Moments, head: Head) -> Tensor:
    """That of S."""
    has_bias = head.bias is not None
    return (sample.mean_square() + has_bias) * sample.num_samples / (sample.width + has_bias)


def _summed(terms: Callable[[Tensor], list[Tensor]], blocks: Iterator[Tensor]) -> Tensor:
    return torch.stack([torch.stack(terms(block)) for block in blocks]).sum(dim=0)


def _squared(tensor: Tensor) -> Tensor:
    norm: Tensor = tensor.norm()
    return norm.square()
