"""Finding the head, and what is said when the monitor is given something it cannot use."""

import pytest
import torch
from torch import nn

import lightning_fk as fk
from lightning_fk._capture.heads import guess_head
from tests.models import PROBE, TRAIN, VAL, Net, count_hooks, fit, loader, make_trainer


class Declaring(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.auxiliary = nn.Linear(2, 2), nn.Linear(2, 2)

    def get_classifier(self):
        return self.fc


class Headless(nn.Module):
    def get_output_embeddings(self):
        return None


def frozen(module):
    return module.requires_grad_(False)


@pytest.mark.parametrize(
    ("modules", "head"),
    [
        (lambda: [nn.Linear(2, 2), nn.Linear(2, 2), nn.ReLU()], "1"),
        (lambda: [nn.Linear(2, 2), frozen(nn.Linear(2, 2))], "0"),
        (lambda: [frozen(nn.Linear(2, 2)), frozen(nn.Linear(2, 2))], "1"),
        (lambda: [Declaring(), nn.Linear(2, 2)], "0.fc"),
        (lambda: [Declaring(), frozen(Declaring())], "0.fc"),
        (lambda: [nn.Linear(2, 2), frozen(Declaring())], "0"),
        (lambda: [frozen(Declaring())], "0.fc"),
        (lambda: [nn.Linear(2, 2), Headless()], "0"),
    ],
)
def test_which_head_is_chosen(modules, head):
    assert guess_head(nn.Sequential(*modules()), torch.device("cpu")) == head


def without_linear():
    model = Net()
    model.body, model.head = nn.Identity(), nn.PReLU().double()
    return model


class WithoutForward(Net):
    forward = Net.__base__.forward


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Net, {"head": "haed"}, "no module 'haed'.*Did you mean 'head'"),
        (Net, {"layers": ["body.0", "bdy.2"]}, "`layers=`. Did you mean 'body.2'"),
        (Net, {"head": "xyz"}, "It has 'body', 'body.0'"),
        (Net, {"head": "body"}, "must be an nn.Linear.*'body.2'"),
        (without_linear, {}, "No head found.*head=False.*layers="),
        (WithoutForward, {"probe": loader(PROBE)}, "has none.*probe_forward="),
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
        return nn.functional.linear(self.body(x), self.head.weight, self.head.bias)


@pytest.mark.parametrize("arguments", [{"head": "head"}, {"head": False, "layers": ["head"]}])
@pytest.mark.parametrize("limit_val_batches", [0, 1.0])
def test_a_named_module_that_never_ran_is_an_error(arguments, limit_val_batches):
    with (
        pytest.warns(UserWarning, match="first training batch"),
        pytest.raises(RuntimeError, match=r"'head' never ran.*F\.linear"),
    ):
        fit(Functional(), fk.FeatureKernelMonitor(**arguments), limit_val_batches=limit_val_batches)


def test_a_guessed_head_that_never_ran_warns_once():
    with pytest.warns(UserWarning, match="did not run.*`head=` or `layers=`") as caught:
        trainer = fit(Functional(), fk.FeatureKernelMonitor(layers=["body"]))
    assert sum("did not run" in str(warning.message) for warning in caught) == 1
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
