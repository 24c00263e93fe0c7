"""The probe: its rows, its holdout, and how it reaches the model."""

import pytest
import torch
from torch.utils.data import DistributedSampler, SubsetRandomSampler

import lightning_fk as fk
from tests.support.models import PROBE, VAL, Net, Stream, data, expected, fit, loader, make_trainer
from tests.support.reference import assert_matches

X = PROBE.tensors[0]


@pytest.mark.parametrize(
    "probe",
    [
        pytest.param(lambda: loader(PROBE, shuffle=True), id="shuffled"),
        pytest.param(lambda: loader(PROBE, num_workers=1, persistent_workers=True), id="workers"),
        pytest.param(lambda: loader(PROBE, sampler=SubsetRandomSampler(range(11))), id="sampler"),
        pytest.param(lambda: loader(PROBE, sampler=DistributedSampler(PROBE, 3, 2)), id="sharded"),
        pytest.param(lambda: loader(Stream(PROBE)), id="iterable"),
        pytest.param(lambda: loader(X.split(4), batch_size=None), id="ready batches"),
        pytest.param(lambda: list(X.split(4)), id="list of tensors"),
        pytest.param(lambda: [{"x": X, "label": None}], id="dict"),
    ],
)
def test_the_probe_runs_in_eval_mode_with_validation_as_holdout(probe):
    model = Net(noisy=True)
    logged = fit(model, fk.FeatureKernelMonitor(probe=probe())).callback_metrics
    assert_matches(logged, expected(model, PROBE, holdout=VAL), "fk_probe/")
    assert logged["fk_probe/holdout_samples"] == len(VAL)


def test_the_holdout_changes_the_bound_of_a_small_probe():
    model, small = Net(), data(2)
    logged = fit(model, fk.FeatureKernelMonitor(probe=loader(small))).callback_metrics
    assert_matches(logged, expected(model, small, holdout=VAL), "fk_probe/")
    assert logged["fk_probe/norm_residual"] > 1000 * expected(model, small)["norm_residual"]


@pytest.mark.parametrize(
    ("every_n_steps", "settings", "has_holdout"),
    [
        (None, {"limit_val_batches": 0}, False),
        (None, {"val_check_interval": 3}, False),
        (None, {"val_check_interval": 1}, True),
        (None, {"check_val_every_n_epoch": 2, "max_epochs": 3}, False),
        (5, {}, True),
        (2, {"val_check_interval": 4}, False),
    ],
)
def test_there_is_a_holdout_only_from_the_same_weights(every_n_steps, settings, has_holdout):
    model = Net()
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), every_n_steps=every_n_steps)
    logged = fit(model, monitor, **settings).callback_metrics
    assert_matches(logged, expected(model, PROBE, VAL if has_holdout else None), "fk_probe/")
    assert logged["fk_probe/holdout_samples"] == has_holdout * len(VAL)


def test_a_random_probe_is_the_same_at_each_report():
    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + torch.randn(4)

    monitor = fk.FeatureKernelMonitor(probe=loader(Noisy(X), shuffle=True, drop_last=True))
    spectra = []
    for epochs in (1, 2):
        model = Net(lr=0)
        fit(model, monitor, max_epochs=epochs)
        spectra.append(monitor.latest["probe"].eigenvalues)
    assert torch.equal(*spectra)


def test_probe_forward_runs_other_models():
    class Encoder(Net):
        def forward(self, x):
            return self.body(x)

        def training_step(self, batch, batch_idx):
            return self.head(self(batch[0])).square().mean()

    model = Encoder()
    monitor = fk.FeatureKernelMonitor(
        probe=loader(PROBE), probe_forward=lambda module, batch: module.head(module(batch[0]))
    )
    logged = fit(model, monitor, limit_val_batches=0).callback_metrics
    assert_matches(logged, expected(model, PROBE), "fk_probe/")

    monitor = fk.FeatureKernelMonitor("head", probe=loader(PROBE))
    logged = fit(model := Encoder(), monitor, limit_val_batches=0).callback_metrics
    assert_matches(logged, expected(model, PROBE), "fk_probe/")

    inputs_alone = [batch[0] for batch in loader(PROBE)]
    with pytest.raises(RuntimeError, match=r"'head' never ran.*probe_forward="):
        fit(Encoder(), fk.FeatureKernelMonitor("head", probe=inputs_alone))


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_the_probe_goes_the_way_of_a_validation_batch(precision):
    class Preparing(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            x = batch[0].float() if precision == "bf16-mixed" else batch[0]
            return x * (3 if self.trainer.training else 2), batch[1]

    model, monitor = Preparing().float(), fk.FeatureKernelMonitor(probe=loader(VAL))
    fit(model, monitor, precision=precision, limit_val_batches=0)
    from_probe = monitor.latest["probe"].eigenvalues
    with pytest.warns(UserWarning, match="The probe holds 13"):
        make_trainer(monitor, precision=precision).validate(model, loader(VAL), verbose=False)
    assert torch.equal(from_probe, monitor.latest["val"].eigenvalues)
