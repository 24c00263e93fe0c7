"""The controller holds what the monitor logs, and its state survives a checkpoint."""

import math

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import lightning_fk as fk
from tests.support import reference
from tests.support.handwritten import Edited, assert_same_weights, migrated, weights
from tests.support.models import TRAIN, Net, fp16, loader, make_trainer, trained
from tests.support.processes import ROOT

images, labels = map(torch.tensor, load_digits(return_X_y=True))
DIGITS = TensorDataset(images / 16, labels)


class Digits(Net):
    def __init__(self, optimizer=torch.optim.Adam, lr=5e-3, loss_scale=1.0):
        super().__init__(lr)
        self.body = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU())
        self.head = nn.Linear(24, 10)
        self.optimizer, self.loss_scale = optimizer, loss_scale
        self.double()

    def training_step(self, batch, batch_idx):
        return self.loss_scale * super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)


def monitored(model, *callbacks, centered=False, batch_size=128, steps=600):
    batches = BatchSampler(RandomSampler(DIGITS), batch_size, drop_last=False)
    train = DataLoader(DIGITS, sampler=batches, batch_size=None)
    make_trainer(*callbacks, max_epochs=-1, max_steps=steps, limit_val_batches=0).fit(model, train)
    monitor = fk.FeatureKernelMonitor(layers=["body.0"], centered=centered)
    return make_trainer(monitor).validate(model, loader(DIGITS, 600), verbose=False)[0]


@pytest.fixture(scope="module")
def natural():
    return {centered: monitored(Digits(), centered=centered) for centered in (False, True)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "centered", "batch_size"), [(0.6, False, 128), (2, False, 32), (1.4, True, 128)]
)
def test_the_rank_is_held_within_five_percent(natural, factor, centered, batch_size):
    target = factor * natural[centered]["fk_val/effective_rank"]
    controller = fk.SpectrumController(effective_rank=target, centered=centered)
    found = monitored(Digits(), controller, centered=centered, batch_size=batch_size)
    assert found["fk_val/effective_rank"] == pytest.approx(target, rel=0.05)


def test_a_cap_is_at_most_ten_percent_over_on_each_layer(natural):
    cap = natural[False]["fk_val/body.0/op_norm"] / 5
    assert natural[False]["fk_val/op_norm"] > 5 * cap
    found = monitored(Digits(), fk.SpectrumController(max_op_norm=cap, layers=["body.0", "body"]))
    assert found["fk_val/op_norm"] <= 1.1 * cap
    assert found["fk_val/body.0/op_norm"] <= 1.1 * cap


def test_a_cap_that_is_never_met_changes_no_bit():
    capped = trained(Net(), fk.SpectrumController(max_op_norm=1e3))
    assert torch.equal(weights(capped), weights(trained(Net())))


def test_the_scale_of_the_loss_does_not_matter():
    def run(scale, *callbacks):
        model = Digits(torch.optim.SGD, lr=0.1 / scale, loss_scale=scale)
        monitored(model, *callbacks, steps=20)
        return model

    small, large = (run(scale, fk.SpectrumController(effective_rank=9)) for scale in (0.03, 30))
    assert_same_weights(small, large, unlike=run(1))


@pytest.mark.parametrize("centered", [False, True])
def test_its_statistic_is_that_of_the_rows_with_decaying_weights(centered):
    """Small batches of 8, 8 and 3 rows, so each fades the past by exp(−rows/300)."""
    model = Net(lr=0)
    trainer = make_trainer(
        fk.SpectrumController(max_op_norm=1, centered=centered), max_epochs=1, limit_val_batches=0
    )
    trainer.fit(model, loader(TRAIN, 8))
    rows_since = torch.tensor([11.0] * 8 + [3.0] * 8 + [0.0] * 3, dtype=torch.float64)
    shares = (-rows_since / 300).softmax(dim=0)
    features = model.body(TRAIN.tensors[0])
    features = features - shares @ features if centered else features
    truth = reference.spectrum(features * (len(shares) * shares[:, None]).sqrt())["op_norm"]
    assert trainer.callback_metrics["fk_shaping/max_op_norm/value"].item() == reference.close(truth)


def test_a_line_search_sees_one_function_and_the_batch_counts_once():
    class Probing(torch.optim.SGD):
        """Checks the closure's gradient against its values, along one direction."""

        def step(self, closure):
            weight = self.param_groups[0]["params"][0]
            values = []
            for move in (0.0, 1e-6, -2e-6, 1e-6):
                weight.data[0, 0] += move
                values.append(closure().item())
            slope = (values[1] - values[2]) / 2e-6
            assert weight.grad[0, 0].item() == pytest.approx(slope, abs=1e-8)
            super().step()

    class Probed(Net):
        def configure_optimizers(self):
            return Probing(self.parameters(), lr=self.lr, momentum=0.5)

    probed, plain = (
        trained(kind(), fk.SpectrumController(effective_rank=4.9), max_epochs=6)
        for kind in (Probed, Net)
    )
    assert_same_weights(probed, plain, unlike=trained(Net(), max_epochs=6))


def test_a_gradient_that_overflows_leaves_the_state_empty():
    controller = fk.SpectrumController(effective_rank=3)
    trained(Edited().float(), controller, plugins=[fp16(2.0**40)], max_steps=2)
    assert controller.state_dict()["modules"] == {}


@pytest.mark.parametrize(
    "make",
    [
        lambda: [fk.SpectralRegularizer("capacity", warmup=0.8)],
        lambda: [
            fk.SpectrumController(effective_rank=4.5, centered=True),
            fk.SpectrumController(max_op_norm=0.1, layers=["body.0", "body"]),
        ],
    ],
    ids=["regularizer", "controllers"],
)
def test_a_resumed_run_ends_as_an_unbroken_one(make, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = trained(Net(), *make(), saver, max_epochs=5, enable_checkpointing=True)
    path = tmp_path / "epoch=1.ckpt"
    assert torch.load(path, weights_only=True)["epoch"] == 1

    resumed = Net()
    trainer = make_trainer(*make(), max_epochs=5, limit_val_batches=0, enable_checkpointing=True)
    trainer.fit(resumed, loader(TRAIN, 8), ckpt_path=path)
    assert_same_weights(resumed, unbroken, unlike=trained(Net(), max_epochs=5), tolerance=0)


def test_a_new_trainer_starts_afresh_and_the_same_one_goes_on():
    controller = fk.SpectrumController(effective_rank=4.5)
    first = trained(Net(), controller)
    trainer = make_trainer(controller, limit_val_batches=0)
    trainer.fit(second := Net(), loader(TRAIN, 8))
    assert torch.equal(weights(second), weights(first))

    rows = controller.state_dict()["modules"]["head"]["rows"]
    trainer.fit_loop.max_epochs = 3
    trainer.fit(second, loader(TRAIN, 8))
    assert controller.state_dict()["modules"]["head"]["rows"] > rows


def test_the_stored_state_of_format_1_opens_whole():
    stored = torch.load(ROOT / "tests/formats/controller-1.pt", weights_only=True)
    controller = fk.SpectrumController(effective_rank=4.5)
    (state,) = stored.values()
    controller.load_state_dict(stored[controller.state_key])
    torch.testing.assert_close(controller.state_dict(), migrated(state), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        controller.load_state_dict({"version": 3})


def test_a_run_goes_on_from_a_checkpoint_of_format_1():
    def trainer(epochs):
        controller = fk.SpectrumController(effective_rank=4.5)
        return make_trainer(controller, max_epochs=epochs, limit_val_batches=0)

    (first := trainer(1)).fit(Net(), loader(TRAIN, 19))
    first.save_checkpoint("last.ckpt")
    stored = torch.load(ROOT / "tests/formats/controller-1.pt", weights_only=True)
    torch.save(torch.load("last.ckpt") | {"callbacks": stored}, "last.ckpt")
    (second := trainer(2)).fit(model := Net(), loader(TRAIN, 19), ckpt_path="last.ckpt")

    (old,) = (state["modules"]["head"] for state in stored.values())
    model.load_state_dict(torch.load("last.ckpt")["state_dict"])
    rows = model.body(TRAIN.tensors[0]).detach()
    past = old["scatter"] + old["rows"] * torch.outer(old["mean"], old["mean"])
    spectrum = torch.linalg.eigvalsh(math.exp(-19 / 300) * past + rows.T @ rows)
    rank = torch.special.entr(spectrum / spectrum.sum()).sum().exp()
    logged = {name.split("/")[-1]: x.item() for name, x in second.callback_metrics.items()}
    assert logged["value"] == pytest.approx(rank.item(), rel=1e-9)
    assert logged["grad_ratio"] > 0


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({}, "needs one target"),
        ({"effective_rank": 3, "max_op_norm": 1}, "use two controllers"),
        ({"effective_rank": 0.5}, "cannot be reached"),
        ({"effective_rank": torch.inf}, "cannot be reached"),
        ({"max_op_norm": 0}, "cannot be reached"),
        ({"effective_rank": 5.5}, "have only 5 dimensions"),
    ],
)
def test_a_target_that_cannot_be_reached(targets, message):
    with pytest.raises(ValueError, match=message):
        trained(Net(), fk.SpectrumController(**targets), max_steps=1)


def test_a_target_that_the_model_keeps_out_of_reach_is_warned_of():
    controller = fk.SpectrumController(effective_rank=6, layers=["body.0"], centered=True)
    with pytest.warns(UserWarning, match="off its target for 500 batches"):  # There are 4 inputs.
        trained(Net(lr=0.01), controller, batch_size=2, max_epochs=50)
