"""Training goes exactly as it would without the monitor."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import MeanMetric

import lightning_fk as fk
from tests.support.models import PROBE, TRAIN, VAL, Net, count_hooks, fit, loader
from tests.support.special_models import Counting


class Augmented(TensorDataset):
    """Draws on all three global generators."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + random.random() + np.random.rand() + torch.rand(()), y


def partly_in_eval_mode(model):
    model.body[2].eval()


def with_counter(model):
    model.body.append(Counting())


def with_spectral_norm(model):
    nn.utils.parametrizations.spectral_norm(model.head)


def with_head_factory(model):
    model.get_classifier = lambda: nn.Linear(5, 3)


def with_lazy_head(model):
    model.head = nn.LazyLinear(3, dtype=torch.float64)


def outcome(probe, change=None, every_n_steps=None, workers=0, **settings):
    """The final state of the model and of the generators. No monitor if `probe` is None."""
    pl.seed_everything(0, verbose=False)
    model = Net(noisy=True)
    if change:
        change(model)
    generator = torch.Generator().manual_seed(0)
    train = loader(
        Augmented(*TRAIN.tensors),
        shuffle=True,
        generator=generator,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    callbacks = []
    if probe is not None:
        shuffled = loader(Augmented(*PROBE.tensors), shuffle=True)
        callbacks.append(
            fk.FeatureKernelMonitor(
                layers=["body.0"],
                probe=train if probe == "the training loader" else shuffled,
                every_n_steps=every_n_steps,
            )
        )
    trainer = fit(model, *callbacks, train=train, **settings)
    assert ("fk_probe/trace" in trainer.callback_metrics) == (probe is not None)
    assert count_hooks(model) == 0
    weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    modes = [module.training for module in model.modules()]
    draws = random.random(), np.random.rand(), torch.rand(()).item()
    return weights, modes, draws, generator.get_state().tolist()


@pytest.mark.filterwarnings("ignore:Found 1 module")
@pytest.mark.parametrize("probe", ["shuffled", "the training loader"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"every_n_steps": 2},
        {"every_n_steps": 2, "workers": 1},
        {"val_check_interval": 2, "accumulate_grad_batches": 3},
        {"change": partly_in_eval_mode},
        {"change": with_counter},
        {"change": with_head_factory},
        {"change": with_spectral_norm},
        {"change": with_lazy_head, "num_sanity_val_steps": 0},
    ],
    ids=lambda settings: "-".join(getattr(v, "__name__", k) for k, v in settings.items()),
)
def test_weights_are_bit_identical(probe, settings):
    assert outcome(probe, **settings) == outcome(None, **settings)


@pytest.mark.parametrize("where", ["training_step", "validation_step", "probe"])
def test_an_exception_leaves_nothing_behind(where):
    def fail(*_):
        model(VAL.tensors[0])
        raise ZeroDivisionError

    model = Net(noisy=True)
    monitor = fk.FeatureKernelMonitor(
        layers=["body"], probe=loader(PROBE), probe_forward=fail if where == "probe" else None
    )
    if where != "probe":
        setattr(model, where, lambda batch, batch_idx: fail())
    with pytest.raises(ZeroDivisionError):
        fit(model, monitor)
    assert count_hooks(model) == 0
    assert where != "probe" or model.training


def test_the_monitor_starts_afresh_after_an_exception():
    class Failing(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            raise ZeroDivisionError

    monitor = fk.FeatureKernelMonitor()
    with pytest.raises(ZeroDivisionError):
        fit(Failing(), monitor)
    logged = fit(Net(), monitor, max_epochs=1).callback_metrics
    assert logged["fk_train/num_samples"] == len(TRAIN)


def test_copies_made_during_a_run_feed_nothing():
    monitor = fk.FeatureKernelMonitor()

    class WithTeacher(Net):
        def training_step(self, batch, batch_idx):
            file = io.BytesIO()
            torch.save(self.head, file)
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            for teacher in (copy.deepcopy(self.head), saved):
                teacher(self.body(batch[0]))
            pickle.dumps(monitor)
            return super().training_step(batch, batch_idx)

    assert fit(WithTeacher(), monitor).callback_metrics["fk_train/num_samples"] == len(TRAIN)


@pytest.mark.parametrize("num_sanity_val_steps", [0, 2])
def test_what_the_probe_logs_or_adds_to_metrics_is_dropped(num_sanity_val_steps):
    class Logging(Net):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, batch, batch_idx):
            loss = self.training_step(batch, batch_idx)
            self.mean.update(loss)
            self.log_dict({"loss": loss, "mean": self.mean})

    monitor = fk.FeatureKernelMonitor(
        probe=loader(PROBE), probe_forward=lambda module, batch: module.validation_step(batch, 0)
    )
    ours, plain = (
        fit(Logging(), *callbacks, num_sanity_val_steps=num_sanity_val_steps).callback_metrics
        for callbacks in ([monitor], [])
    )
    assert ours["fk_probe/num_samples"] == len(PROBE)
    assert {name: ours[name] for name in ("loss", "mean")} == plain


def test_an_overridden_train_is_warned_of_and_not_called():
    class Merging(Net):
        def train(self, mode=True):
            raise ZeroDivisionError

    with pytest.warns(UserWarning, match=r"Merging overrides `train\(\)`"):
        fit(Merging(), fk.FeatureKernelMonitor(probe=loader(PROBE)), limit_val_batches=0)
