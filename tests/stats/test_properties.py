"""What must hold for any features and head, on seeded random problems."""

import pytest
import torch

import lightning_fk as fk
from tests.support.problems import Problem
from tests.support.reference import assert_matches, close

pytestmark = pytest.mark.parametrize("seed", range(25))


def test_batch_size_does_not_matter(seed):
    problem = Problem(seed)
    for size in (1, 2, 7):
        problem.assert_same_as_one_batch(
            problem.metrics(problem.features.split(size), problem.holdout)
        )


def test_row_order_does_not_matter(seed):
    problem = Problem(seed)
    shuffled = problem.features[torch.randperm(len(problem.features))]
    problem.assert_same_as_one_batch(problem.metrics(shuffled.split(5), problem.holdout.flip(0)))


def test_merging_shards_gives_the_whole(seed):
    """Dealing rows to real ranks is in tracking/test_distributed.py."""
    problem = Problem(seed)
    owner = torch.randint(4, (len(problem.features),))
    merged = problem.metrics([], problem.holdout)
    for rank in range(5):
        shard = problem.metrics(problem.features[owner == rank].split(3))
        for whole, part in zip(merged, shard, strict=True):
            whole.merge_state(part)
    merged[0].merge_state(fk.FeatureKernelSpectrum())
    problem.assert_same_as_one_batch(merged)


def test_rotating_features_and_head_together_does_not_matter(seed):
    problem = Problem(seed)
    d = problem.features.shape[1]
    rotation, _ = torch.linalg.qr(torch.randn(d, d, dtype=torch.float64))
    unrotated = problem.summary()
    del unrotated["dead_units"]  # Units are axes.
    assert_matches(problem.summary(rotation), unrotated)


def test_gap_residual_and_bound_are_in_order(seed):
    summary = Problem(seed).summary()
    # At rank 1 the three are equal, up to rounding.
    slack = 1 + 1e-12
    assert 0 < summary["norm_gap"] <= summary["norm_residual"] * slack
    assert summary["norm_residual"] <= summary["norm_bound"] * slack


def test_rademacher_ignores_rescaling_features_against_a_head_without_bias(seed):
    problem = Problem(seed)
    plain, rescaled = (
        fk.FeatureKernel.from_features(problem.features * c, weight=problem.weight / c).summary()
        for c in (1, 1e4)
    )
    assert rescaled["rademacher"] == close(plain["rademacher"])
    assert rescaled["rkhs_norm"] == close(plain["rkhs_norm"] / 1e4)
