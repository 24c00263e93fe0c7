"""The Metrics behave as torchmetrics users expect."""

import io
import pickle

import pytest
import pytorch_lightning as pl
import torch
from torch.utils._pytree import tree_leaves
from torchmetrics import MetricCollection, MetricTracker

import lightning_fk as fk
from tests.support import reference
from tests.support.models import VAL, Net, expected, fit
from tests.support.reference import close

FEATURES = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
WEIGHT = torch.randn(2, 4, generator=torch.Generator().manual_seed(1))
NAMES = {
    fk.FeatureKernelSpectrum: "eigenvalues",
    fk.RKHSNorm: "rkhs_norm",
    fk.OperatorNormBound: "norm_bound",
}
each_metric = pytest.mark.parametrize("kind", NAMES)


def inputs(kind, features):
    return (features,) if kind is fk.FeatureKernelSpectrum else (features, WEIGHT)


def check(kind, value, features):
    truth = reference.spectrum(features) | reference.norms(features, WEIGHT)
    assert value.dtype == torch.float64
    assert value.tolist() == close(truth[NAMES[kind]], NAMES[kind])


def half_fed(kind):
    metric = kind()
    metric.update(*inputs(kind, FEATURES[:6]))
    return metric


@each_metric
def test_forward_returns_the_batch_and_accumulates(kind):
    metric = kind()
    for seen in (6, 12):
        batch = FEATURES[seen - 6 : seen]
        check(kind, metric(*inputs(kind, batch)), batch)
        check(kind, metric.compute(), FEATURES[:seen])
    assert metric.update_count == 2


@each_metric
def test_reset_forgets_rows_and_width(kind):
    metric = kind()
    metric.update(*(tensor[:, :2] for tensor in inputs(kind, FEATURES)))
    metric.reset()
    metric.update(*inputs(kind, FEATURES))
    check(kind, metric.compute(), FEATURES)


def through_state_dict(metric):
    metric.persistent(True)
    file = io.BytesIO()
    torch.save(metric.state_dict(), file)
    restored = type(metric)()
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return restored


@each_metric
@pytest.mark.parametrize(
    "duplicate",
    [lambda m: m.clone(), lambda m: pickle.loads(pickle.dumps(m)), through_state_dict],
    ids=["clone", "pickle", "state_dict"],
)
def test_a_duplicate_goes_on_independently(kind, duplicate):
    metric = half_fed(kind)
    other = duplicate(metric)
    other.update(*inputs(kind, FEATURES[6:]))
    check(kind, other.compute(), FEATURES)
    check(kind, metric.compute(), FEATURES[:6])


@each_metric
def test_memory_does_not_grow_and_no_graph_is_kept(kind):
    metric, sizes = half_fed(kind), []
    for _ in range(64):
        metric.update(*inputs(kind, torch.randn(128, 4, requires_grad=True)))
        states = tree_leaves(metric.metric_state)
        sizes.append(sum(state.untyped_storage().nbytes() for state in states))
        assert not any(state.requires_grad for state in states)
    assert max(sizes[16:]) <= max(sizes[:16])
    assert metric.state_dict() == {}


@each_metric
def test_casting_the_owner_leaves_the_state_in_float64(kind):
    metric = half_fed(kind)
    torch.nn.ModuleList([metric]).to(torch.bfloat16).half()
    metric.update(*inputs(kind, FEATURES[6:]))
    check(kind, metric.compute(), FEATURES)


@each_metric
def test_state_from_inference_mode_can_be_updated_outside_it(kind):
    with torch.inference_mode():
        metric = half_fed(kind)
    metric.update(*inputs(kind, FEATURES[6:]))
    check(kind, metric.compute(), FEATURES)


@each_metric
def test_leading_dimensions_are_rows(kind):
    check(kind, kind()(*inputs(kind, FEATURES.view(2, 3, 2, 4))), FEATURES)


def test_vectors_of_one_element_stay_vectors():
    assert fk.FeatureKernelSpectrum()(FEATURES[:, :1]).shape == (1,)
    assert fk.RKHSNorm(reduction="none")(FEATURES, WEIGHT[0]).shape == (1,)
    assert fk.RKHSNorm()(FEATURES, WEIGHT[0]).shape == ()


def test_the_last_head_is_measured_as_it_was_then():
    metric = fk.RKHSNorm()
    metric.update(FEATURES[:6], torch.ones(5, 4), torch.ones(5))
    weight = torch.nn.Parameter(WEIGHT.clone())
    metric.update(FEATURES[6:], weight)
    weight.data.zero_()
    check(fk.RKHSNorm, metric.compute(), FEATURES)
    assert not list(metric.parameters())


@pytest.mark.parametrize("method", ["update", "forward"])
def test_each_epoch_of_a_tracker_keeps_its_own_head(method):
    kinds = fk.RKHSNorm, fk.OperatorNormBound
    tracker = MetricTracker(MetricCollection([kind() for kind in kinds]), maximize=False)
    weight, bias, truths = WEIGHT.clone(), torch.ones(2), []
    for _ in range(3):
        tracker.increment()
        getattr(tracker, method)(FEATURES, weight, bias)
        truths.append(reference.norms(FEATURES, weight, bias))
        weight += 1
        bias *= 2
    found = tracker.compute_all()
    for kind in kinds:
        name = NAMES[kind]
        assert found[kind.__name__].tolist() == close([truth[name] for truth in truths], name)


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
def test_averaged_weights_are_measured_after_they_have_been_swapped_out():
    class Averaged(Net):
        def __init__(self):
            super().__init__()
            self.norm = fk.RKHSNorm()

        def validation_step(self, batch, batch_idx):
            self.norm.update(self.body(batch[0]), self.head.weight, self.head.bias)
            self.truth = expected(self, VAL)["rkhs_norm"]

        def on_validation_epoch_end(self):
            self.found, self.of_raw = self.norm.compute().item(), expected(self, VAL)["rkhs_norm"]
            self.norm.reset()

    fit(model := Averaged(), pl.callbacks.EMAWeightAveraging(decay=0.9), max_epochs=1)
    assert model.found == close(model.truth)
    assert model.found != pytest.approx(model.of_raw)


@pytest.mark.parametrize("kind", [*NAMES, fk.FeatureKernelSummary])
@pytest.mark.parametrize("method", ["script", "trace"])
def test_the_owner_can_be_exported_to_torchscript(kind, method):
    class Owner(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.head, self.unused, self.used = torch.nn.Linear(4, 2), kind(), kind()

        def forward(self, x):
            return self.head(x)

    model = Owner()
    model.used.update(FEATURES, *([WEIGHT] if hasattr(model.used, "weight") else []))
    model.to_torchscript("model.pt", method, FEATURES)
    assert torch.equal(torch.jit.load("model.pt")(FEATURES), model(FEATURES))


@pytest.mark.parametrize("scale", [1.0, 2.0**-40], ids=["usual", "tiny"])
def test_a_collection_shares_what_has_the_same_update(scale):
    features = FEATURES * scale
    collection = MetricCollection(
        {
            "raw": fk.FeatureKernelSpectrum(),
            "centred": fk.FeatureKernelSpectrum(centered=True),
            "norm": fk.RKHSNorm(),
            "ridged": fk.RKHSNorm(ridge=2.0),
            "bound": fk.OperatorNormBound(),
        }
    )
    for _ in range(2):
        collection.update(features=features[:3], weight=2 * WEIGHT)
        collection(features=features[3:6], weight=3 * WEIGHT)
        collection.update(features=features[6:], weight=WEIGHT)
        found = {name: value.tolist() for name, value in collection.compute().items()}
        collection.reset()

        # The reference takes what is under 1e-35 for zero, which these are far above.
        norms = reference.norms(features, WEIGHT)
        assert found["raw"] == close(reference.spectrum(features)["eigenvalues"])
        assert found["centred"] == close(reference.spectrum(features, True)["eigenvalues"])
        assert found["norm"] == close(norms["rkhs_norm"])
        assert found["bound"] == close(norms["norm_bound"], "norm_bound")
        assert found["ridged"] == close(reference.norms(features, WEIGHT, ridge=2.0)["rkhs_norm"])
    groups = sorted(map(sorted, collection.compute_groups.values()))
    assert groups == [["bound"], ["centred", "raw"], ["norm", "ridged"]]


def test_self_log_computes_and_resets_each_epoch():
    class Logging(Net):
        def __init__(self):
            super().__init__()
            self.norm, self.bound = fk.RKHSNorm(), fk.OperatorNormBound()

        def validation_step(self, batch, batch_idx):
            arguments = self.body(batch[0]), self.head.weight, self.head.bias
            self.norm.update(*arguments)
            self.bound(*arguments)
            self.log_dict({"rkhs_norm": self.norm, "norm_bound": self.bound})

    model = Logging()
    logged = fit(model).callback_metrics
    truth = expected(model, VAL)
    for name in ("rkhs_norm", "norm_bound"):
        assert logged[name].item() == close(truth[name], name)
    assert model.state_dict().keys() == Net().state_dict().keys()


@each_metric
def test_nonfinite_rows_are_left_out_and_warned_of_once(kind):
    bad = torch.ones(3, 4)
    bad[0, 1], bad[1, 2], bad[2, 0] = torch.nan, torch.inf, -torch.inf
    metric = kind()

    def feed():
        assert metric(*inputs(kind, bad)).isnan().all()
        metric(*inputs(kind, torch.cat([bad, FEATURES])))
        return metric.compute()

    with pytest.warns(UserWarning, match="3 feature rows .* NaN or inf") as caught:
        check(kind, feed(), FEATURES)
    assert len(caught) == 1


@each_metric
def test_no_rows_give_nan(kind):
    with pytest.warns(UserWarning, match="before the ``update``"):
        value = kind(num_features=4).compute()
    assert value.numel() > 0
    assert value.isnan().all()


@each_metric
@pytest.mark.parametrize("method", ["update", "forward"])
def test_a_changed_width_is_refused_and_loses_nothing(kind, method):
    metric = half_fed(kind)
    with pytest.raises(ValueError, match="width changed from 4 to 3"):
        getattr(metric, method)(*(tensor[:, :3] for tensor in inputs(kind, FEATURES)))
    check(kind, metric.compute(), FEATURES[:6])
    with pytest.raises(ValueError, match="from 5 to 4"):
        kind(num_features=5).update(*inputs(kind, FEATURES))


@pytest.mark.parametrize("kind", [fk.RKHSNorm, fk.OperatorNormBound, fk.FeatureKernelMonitor])
@pytest.mark.parametrize("argument", ["ridge", "relative_ridge"])
@pytest.mark.parametrize("value", [0, -1.0, float("nan"), float("inf"), "1e-3"])
def test_a_ridge_must_be_positive(kind, argument, value):
    with pytest.raises(ValueError, match=f"`{argument}` must be a positive"):
        kind(**{argument: value})


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: fk.FeatureKernelSpectrum().update(FEATURES[0]), r"features\[None\]"),
        (lambda: fk.FeatureKernelSpectrum().update(FEATURES.numpy()), "torch.as_tensor"),
        (lambda: fk.FeatureKernelSpectrum().update(FEATURES * 1j), "real"),
        (lambda: fk.FeatureKernelSpectrum(num_features=0), "positive integer"),
        (lambda: fk.FeatureKernelSpectrum(dist_sync_fn=print), "process_group"),
        (lambda: fk.RKHSNorm().update(FEATURES, WEIGHT.T), r"\(outputs, 4\)"),
        (lambda: fk.RKHSNorm().update(FEATURES, WEIGHT, torch.ones(3)), "one bias for each"),
        (lambda: fk.RKHSNorm().update(FEATURES, torch.nn.Linear(4, 2)), "linear.weight"),
        (lambda: fk.RKHSNorm(reduction="mean"), "'none'"),
    ],
)
def test_bad_input_names_the_remedy(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def test_a_holdout_in_a_collection_reaches_only_the_bound():
    sample, holdout = FEATURES[:3], FEATURES[3:]
    collection = MetricCollection([kind() for kind in NAMES])
    collection.update(features=holdout, weight=WEIGHT, holdout=True)
    collection.update(features=sample, weight=WEIGHT)
    truth = reference.spectrum(sample) | reference.norms(sample, WEIGHT, holdout=holdout)
    for kind, name in NAMES.items():
        assert collection.compute()[kind.__name__].tolist() == close(truth[name], name)


def test_a_member_of_a_collection_is_up_to_date():
    collection = MetricCollection({"a": fk.RKHSNorm(ridge=9.0), "b": fk.RKHSNorm()})
    for batch in FEATURES.split(2):
        collection.update(batch, WEIGHT)
    check(fk.RKHSNorm, collection.b.compute(), FEATURES)
