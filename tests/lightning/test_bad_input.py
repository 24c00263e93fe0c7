"""What is said when the monitor is given something it cannot use."""

import pytest
import torch
from torch import nn

import lightning_fk as fk
from tests.support.models import PROBE, TRAIN, VAL, Net, count_hooks, fit, loader, make_trainer


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Net, {"head": "haed"}, "no module 'haed'.*Did you mean 'head'"),
        (Net, {"layers": ["body.0", "bdy.2"]}, "`layers=`. Did you mean 'body.2'"),
        (Net, {"head": "xyz"}, "It has 'body', 'body.0'"),
        (Net, {"probe": loader(PROBE, batch_size=99, drop_last=True)}, "no batches"),
        (Net, {"probe": [PROBE.tensors[0][:, :3]]}, "Could not call.*shapes.*probe_forward="),
        (Net, {"probe": [{"image": PROBE.tensors[0]}]}, "Could not call.*probe_forward="),
    ],
)
def test_refused_before_training(model, arguments, message):
    model, trainer = model(), make_trainer(fk.FeatureKernelMonitor(**arguments))
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(model, loader(TRAIN), loader(VAL))
    assert trainer.global_step == 0
    assert count_hooks(model) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"head": nn.Linear(2, 2)}, "take names"),
        ({"layers": [""]}, "take names"),
        ({"head": False}, "layers="),
        ({"probe": iter([])}, "DataLoader"),
        ({"probe": PROBE}, "DataLoader"),
        ({"probe": PROBE.tensors[0]}, "DataLoader"),
        ({"probe_forward": print}, "probe="),
        ({"every_n_steps": 0}, "at least 1"),
        ({"num_eigenvalues": -1}, "at least 0"),
    ],
)
def test_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fk.FeatureKernelMonitor(**arguments)


def test_two_monitors_need_two_names():
    class Own(Net):
        def configure_callbacks(self):
            return [fk.FeatureKernelMonitor(), fk.FeatureKernelMonitor(centered=True)]

    with pytest.raises(ValueError, match="name="):
        fit(Own())
    # Lightning itself checks those that the Trainer is given.
    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        fit(Net(), *Own().configure_callbacks())


class Functional(Net):
    def forward(self, x):
        return nn.functional.linear(self.body(x), self.head.weight.detach())


@pytest.mark.parametrize("arguments", [{"head": "head"}, {"head": False, "layers": ["head"]}])
@pytest.mark.parametrize("limit_val_batches", [0, 1.0])
def test_a_named_module_that_never_ran_is_an_error(arguments, limit_val_batches):
    with (
        pytest.warns(UserWarning, match="first training batch"),
        pytest.raises(RuntimeError, match=r"'head' never ran.*`layers=`"),
    ):
        fit(Functional(), fk.FeatureKernelMonitor(**arguments), limit_val_batches=limit_val_batches)


def test_a_model_with_no_weighted_layer_warns_once():
    model = Net()
    model.body, model.head = nn.Identity(), nn.PReLU().double()
    with pytest.warns(UserWarning, match="No head was found.*`layers=`.*did run: 'body'") as caught:
        trainer = fit(model, fk.FeatureKernelMonitor(layers=["body"]))
    assert sum("No head" in str(warning.message) for warning in caught) == 1
    assert "fk_val/trace" not in trainer.callback_metrics
    assert "fk_val/body/trace" in trainer.callback_metrics


def test_a_named_head_that_runs_only_in_training_is_reported_there():
    class TrainOnly(Net):
        def validation_step(self, batch, batch_idx):
            self.body(batch[0])

    with pytest.warns(UserWarning, match="in 'val' for the head 'head'"):
        logged = fit(TrainOnly(), fk.FeatureKernelMonitor("head")).callback_metrics
    assert logged["fk_train/num_samples"] == len(TRAIN)


def test_a_width_that_changes_is_an_error():
    model = Net()
    model.body[1] = model.body[3]
    with pytest.raises(ValueError, match=r"width at 'body\.3' changed from 6 to 5"):
        fit(model, fk.FeatureKernelMonitor(layers=["body.3"]))


@pytest.mark.parametrize(
    ("spoil", "found"), [(str, "str"), (torch.sum, "Tensor"), (lambda x: x[:, 0], r"shape \(4,\)")]
)
def test_a_layer_that_returns_no_features_is_an_error(spoil, found):
    class Odd(Net):
        def forward(self, x):
            self.odd(spoil(x))
            return super().forward(x)

    model = Odd()
    model.odd = nn.Identity()
    with pytest.raises(TypeError, match=f"'odd' returned {found}.*`transform=`"):
        fit(model, fk.FeatureKernelMonitor(layers=["odd"]))
