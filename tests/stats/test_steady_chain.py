"""The steady chain, against the n×n formulas."""

import pytest
import torch

import lightning_fk as fk
from tests.support.models import PROBE, VAL, Net, fit, loader
from tests.support.reference import assert_matches, steady_chain


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(("rows", "width", "dead"), [(9, 4, 0), (9, 5, 2), (3, 12, 0), (4, 6, 1)])
def test_it_is_proposition_4_1_1(rows, width, dead, has_bias):
    features, holdout, weight = (torch.randn(n, width).double() for n in (rows, 5, 3))
    features[:, :dead] = holdout[:, :dead] = 0
    bias = torch.randn(3).double() if has_bias else None
    found = fk.FeatureKernel.from_features(features, weight=weight, bias=bias, holdout=holdout)
    assert_matches(values := found.summary(), steady_chain(features, weight, bias, holdout))
    assert values["steady_gap"] <= values["steady_residual"] <= values["steady_bound"]


def test_the_fainter_a_unit_fires_the_higher_the_raw_bound_but_not_the_steady_one():
    features, holdout, weight = (torch.randn(n, 6).double() for n in (200, 100, 3))
    features[:, 0] = holdout[:, 0] = 0

    def bounds(value):
        holdout[0, 0] = value
        kernel = fk.FeatureKernel.from_features(features, weight=weight, holdout=holdout)
        return torch.tensor([kernel.summary()[name] for name in ("norm_bound", "steady_bound")])

    assert (bounds(1e-5) / bounds(1e-3)).tolist() == pytest.approx([100, 1], rel=1e-2)


def test_it_is_logged_wherever_there_is_a_holdout():
    logged = fit(model := Net(), fk.FeatureKernelMonitor(probe=loader(PROBE))).callback_metrics
    with torch.no_grad():
        features, holdout = (model.body(rows.tensors[0]) for rows in (PROBE, VAL))
    truth = steady_chain(features, model.head.weight, model.head.bias, holdout)
    assert_matches(logged, truth, "fk_probe/")
    assert {name for name in logged if "steady" in name} == {f"fk_probe/{name}" for name in truth}


def test_asking_for_it_with_no_probe():
    with pytest.raises(ValueError, match=r"steady_bound.*needs a probe"):
        fk.FeatureKernelMonitor(metrics="steady_bound")
