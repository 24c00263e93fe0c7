"""Linear CKA to the start of training, against the n×n formula."""

import zlib

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

import lightning_fk as fk
from lightning_fk._probe.fingerprints import checksum_of
from lightning_fk._stats.similarity import linear_cka
from tests.support.dense import cka, unbiased_cka
from tests.support.drift import truth
from tests.support.handwritten import weights
from tests.support.models import PROBE, TRAIN, VAL, Net, data, fit, loader, make_trainer
from tests.support.processes import ROOT
from tests.support.reference import close

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming")


def monitor(probe=None, **options):
    return fk.FeatureKernelMonitor(probe=probe or loader(PROBE), drift=True, **options)


def found(trainer, layer=""):
    return trainer.callback_metrics[f"fk_probe/{layer}cka_to_start"].item()


@pytest.mark.parametrize("rows", [4, 6, 2048])
def test_the_value_at_the_head_and_a_layer(rows):
    trainer = fit(model := Net(lr=1), monitor(layers="body.0", max_drift_rows=rows))
    assert found(trainer) == truth(model, rows=rows)
    assert found(trainer, "body.0/") == truth(model, rows=rows, part=lambda net: net.body[0])


def test_three_rows_are_too_few():
    with pytest.warns(UserWarning, match="`cka_to_start` is left out: it needs 4 rows"):
        assert "fk_probe/cka_to_start" not in fit(Net(), monitor(max_drift_rows=3)).callback_metrics


@pytest.mark.parametrize(("rows", "width"), [(256, 192), (100, 300)])
def test_independent_features_are_not_alike(rows, width):
    one, other = torch.randn(2, rows, width)
    assert linear_cka(one, other).item() == close(unbiased_cka(one, other))
    assert abs(linear_cka(one, other)) < 0.05 < 0.4 < cka(one, other)


def test_frozen_features_have_not_moved():
    assert found(fit(Net(lr=0), monitor(loader(PROBE, shuffle=True)))) == close(1)


def test_normalised_features():
    trainer = fit(model := Net(lr=1), monitor(normalize=True))
    assert found(trainer) == truth(model, then=nn.functional.normalize)


@pytest.mark.parametrize("settings", [{}, {"limit_val_batches": 0}])
def test_training_is_unchanged_and_the_start_is_before_the_first_batch(settings):
    trainer = fit(model := Net(noisy=True), monitor(), **settings)
    fit(plain := Net(noisy=True), **settings)
    assert torch.equal(weights(model), weights(plain))
    assert found(trainer) == truth(model, Net(noisy=True))


def saved(*callbacks):
    fit(Net(lr=1), ModelCheckpoint("saved", "last"), *callbacks, enable_checkpointing=True)
    return "saved/last.ckpt"


def resumed(path, *callbacks):
    trainer = make_trainer(*callbacks, max_epochs=4)
    trainer.fit(Net(lr=1), loader(TRAIN), loader(VAL), ckpt_path=path)
    return trainer


def test_it_survives_a_resume_and_is_bounded():
    path = saved(monitor(max_drift_rows=6))
    states = torch.load(path, weights_only=True)["callbacks"]
    (module,) = states[monitor().state_key]["features"]
    assert module["features"].untyped_storage().nbytes() == 6 * 5 * 8
    trainer = resumed(path, monitor())
    assert found(trainer) == truth(trainer.lightning_module, rows=6)


def test_a_checkpoint_without_the_start_moves_it_and_says_so():
    path, used = saved(), monitor()
    fit(Net(), used)
    with pytest.warns(UserWarning, match="measured from step 10"):
        trainer = resumed(path, used)
    assert found(trainer) == truth(trainer.lightning_module, Net.load_from_checkpoint(path))


def test_a_new_trainer_starts_afresh():
    fit(model := Net(lr=1), used := monitor())
    start = Net()
    start.load_state_dict(model.state_dict())
    assert found(fit(model, used)) == truth(model, start)


@pytest.mark.parametrize(
    ("changed", "message", "key"),
    [
        ({"probe": loader(data(11, seed=9))}, "not those that it gave", "cka_to_start"),
        ({"layers": "body.0"}, "'body.0' does not give the rows", "body.0/cka_to_start"),
    ],
)
def test_other_rows_after_a_resume_give_no_value(changed, message, key):
    path = saved(monitor())
    with pytest.warns(UserWarning, match=message):
        assert f"fk_probe/{key}" not in resumed(path, monitor(**changed)).callback_metrics


def test_a_probe_that_reorders_itself_gives_no_value():
    class Turning(list):
        def __iter__(self):
            self.reverse()
            self.append(self.pop(1))
            return iter(self[:])

    with pytest.warns(UserWarning, match="not those that it gave"):
        fit(Net(), monitor(Turning(loader(PROBE, 2))))


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_state_of_each_format_opens_whole(version):
    """It holds the features of PROBE under the weights of a new Net."""
    stored = torch.load(ROOT / f"tests/formats/monitor-{version}.pt", weights_only=True)
    (loaded := monitor()).load_state_dict(stored)
    fit(model := Net(lr=1))
    (logged,) = make_trainer(loaded).validate(model, loader(VAL), verbose=False)
    assert logged["fk_probe/cka_to_start"] == truth(model)
    modules = [{**module, "recipe": module.get("recipe")} for module in stored["features"]]
    assert repr(loaded.state_dict()) == repr(stored | {"features": modules, "version": 2})
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        loaded.load_state_dict(stored | {"version": 3})


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x, id="whole"),
        pytest.param(lambda x: x.T, id="transposed"),
        pytest.param(lambda x: x[1:], id="offset"),
        pytest.param(lambda x: x[:, 1], id="column"),
        pytest.param(lambda x: x[:1, 1], id="one element with a stride"),
        pytest.param(lambda x: x[1, 1], id="scalar"),
        pytest.param(lambda x: (1j * x).conj(), id="conjugate"),
        pytest.param(lambda x: (1j * x).conj().imag, id="negative"),
    ],
)
def test_the_stored_checksum_depends_on_values_and_not_on_their_layout(view):
    values = np.arange(1.0, 13).reshape(3, 4)
    assert checksum_of([view(torch.from_numpy(values))]) == zlib.crc32(view(values).tobytes())


def test_it_needs_a_probe_and_weights():
    with pytest.raises(ValueError, match="`probe=`"):
        fk.FeatureKernelMonitor(drift=True)
    model = Net()
    model.head = nn.LazyLinear(3, dtype=torch.float64)
    with pytest.raises(ValueError, match="lazy weights"):
        fit(model, monitor(), limit_val_batches=0)
