"""The named summaries, and the choice among them."""

import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from torchmetrics import MetricCollection

import lightning_fk as fk
from tests.support.models import VAL, Net, data, fit, loader, make_trainer
from tests.support.reference import assert_matches, close


def summarised(features, metrics="all", **options):
    metric = fk.FeatureKernelSummary(metrics, **options)
    for batch in features.split(7):
        metric.update(batch)
    return {name: value.item() for name, value in metric.compute().items()}


def with_spectrum(eigenvalues):
    return (len(eigenvalues) * eigenvalues.double()).sqrt().diag()


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("n", "d"), [(200, 30), (12, 30)])
def test_each_summary_is_that_of_the_stored_features(n, d, centered):
    features = torch.randn(n, d, dtype=torch.float64) * 0.8 ** torch.arange(d) + 0.5
    features[:, :3] = torch.tensor([0.0, 0.0, 0.1])
    x = features.numpy() - centered * features.numpy().mean(axis=0)
    singular = np.linalg.svd(x, compute_uv=False)[: np.linalg.matrix_rank(x, 1e-9)]
    index = np.arange(1.0, len(singular) + 1)
    points = np.log(index)[:, None], np.log(singular**2), 1 / index
    line = LinearRegression().fit(*points)
    truth = {
        "stable_rank": (np.linalg.norm(x) / np.linalg.norm(x, 2)) ** 2,
        "participation_ratio": np.trace(x @ x.T) ** 2 / np.linalg.norm(x @ x.T) ** 2,
        "srank": min(k for k in range(d) if singular[:k].sum() >= 0.99 * singular.sum()),
        "saturation": PCA(0.99, svd_solver="full").fit(features.numpy()).n_components_ / d,
        "dead_units": 3 / d,
        "power_law_alpha": -line.coef_[0],
        "power_law_r2": line.score(*points),
    }
    assert_matches(summarised(features, centered=centered), truth)


@pytest.mark.parametrize("alpha", [0.5, 1, 2])
def test_an_exact_power_law(alpha):
    found = summarised(with_spectrum(torch.arange(1.0, 51, dtype=torch.float64) ** -alpha))
    assert_matches(found, {"power_law_alpha": alpha, "power_law_r2": 1})


def test_a_flat_spectrum():
    rotation, _ = torch.linalg.qr(torch.randn(100, 100, dtype=torch.float64))
    found = summarised(torch.cat([rotation, -rotation]))
    ranks = {"stable_rank": 100, "participation_ratio": 100, "srank": 99, "saturation": 0.99}
    assert_matches(found, ranks | {"power_law_alpha": 0, "power_law_r2": 1, "dead_units": 0})


def test_zero_features_have_no_rank_and_no_power_law():
    found = summarised(torch.zeros(9, 3))
    assert math.isnan(found.pop("power_law_alpha"))
    assert math.isnan(found.pop("power_law_r2"))
    assert found.pop("dead_units") == 1
    assert set(found.values()) == {0}


@pytest.mark.filterwarnings("ignore:lightning_fk.*NaN or inf", "ignore:The ``compute`` method")
@pytest.mark.parametrize("rows", [None, torch.ones(0, 3), torch.full((2, 3), torch.nan)])
def test_no_counted_rows_give_nan(rows):
    metric = fk.FeatureKernelSummary("all")
    if rows is not None:
        metric.update(rows)
    assert [value.isnan().item() for value in metric.compute().values()] == [True] * 11


def top_share(kernel):
    return kernel.eigenvalues[0] / kernel.eigenvalues.sum()


def test_the_metric_picks_adds_and_shares_a_collections_state():
    features = with_spectrum(torch.tensor([3.0, 1.0]))
    own = {"width": lambda kernel: kernel.num_features}
    assert summarised(features, ["srank", top_share, own]) == pytest.approx(
        {"srank": 2, "top_share": 0.75, "width": 2}
    )
    both = MetricCollection([fk.FeatureKernelSummary("trace"), fk.FeatureKernelSpectrum()])
    for row in features:
        both.update(features=row[None])
    assert len(both.compute_groups) == 1
    assert both.compute()["trace"].item() == close(4)


def logged_names(metrics, **options):
    monitor = fk.FeatureKernelMonitor(metrics=metrics, num_eigenvalues=0, **options)
    names = {key.removeprefix("fk_val/") for key in fit(Net(), monitor).callback_metrics}
    return {name for name in names if "/" not in name} - {"num_samples", "nonfinite_rows"}


def test_in_the_monitor_names_pick_and_functions_add():
    default = logged_names(None)
    assert "srank" not in default
    assert logged_names(["srank", "nc1", top_share]) == {"srank", "nc1", "top_share"}
    assert logged_names([top_share]) == default | {"top_share"}
    assert logged_names(["default", "srank"]) == default | {"srank"}
    assert logged_names("all") == default | set(summarised(torch.eye(2)))


def test_the_monitor_logs_the_metrics_values():
    logged = fit(
        model := Net(), fk.FeatureKernelMonitor(metrics=["all", top_share])
    ).callback_metrics
    truth = summarised(model.body(VAL.tensors[0]), ["all", top_share])
    assert_matches(logged, truth, "fk_val/")


def test_eigenvectors_are_computed_only_for_the_norms(monkeypatch):
    monkeypatch.delattr(torch.linalg, "eigh")
    assert "fk_val/rankme" in fit(Net(), fk.FeatureKernelMonitor(metrics="rankme")).callback_metrics


def test_a_function_that_fails_costs_only_its_own_curve():
    monitor = fk.FeatureKernelMonitor(metrics={"whole": lambda kernel: kernel.eigenvalues})
    with pytest.warns(UserWarning, match=r"'whole' in `metrics` returned shape \(5,\)"):
        logged = fit(Net(), monitor).callback_metrics
    assert "fk_val/trace" in logged
    assert "fk_val/whole" not in logged


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fk.FeatureKernelMonitor(metrics=["stablerank"]), ValueError, "mean 'stable_rank'"),
        (lambda: fk.FeatureKernelMonitor(metrics=[lambda k: 1]), TypeError, "my_name"),
        (lambda: fk.FeatureKernelMonitor(metrics=[3]), TypeError, "takes names"),
        (lambda: fk.FeatureKernelMonitor(metrics={"trace": top_share}), ValueError, "is taken"),
        (lambda: fk.FeatureKernelMonitor(metrics=[top_share] * 2), ValueError, "is taken"),
        (lambda: fk.FeatureKernelMonitor(metrics="nc1", targets=False), ValueError, "rules out"),
        (lambda: fk.FeatureKernelSummary("nc1"), ValueError, "needs labels"),
        (
            lambda: fk.FeatureKernel.from_features(torch.eye(2)).summary("norm_gap"),
            ValueError,
            "head",
        ),
    ],
)
def test_a_bad_choice(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.filterwarnings("error:lightning_fk. Too few rows")
def test_too_few_rows_are_warned_of_once():
    with pytest.warns(UserWarning, match="body.0 has 13 rows for 6 .*at least 24") as caught:
        fit(Net(), fk.FeatureKernelMonitor(layers="body.0", metrics=["rankme"]))
    assert sum("Too few rows" in str(warning.message) for warning in caught) == 1
    with pytest.warns(UserWarning, match="has 19 rows for 5"):
        summarised(torch.randn(19, 5))

    summarised(torch.randn(20, 5))
    summarised(torch.randn(3, 5), "trace")
    make_trainer(fk.FeatureKernelMonitor()).validate(Net(), loader(data(20)), verbose=False)
