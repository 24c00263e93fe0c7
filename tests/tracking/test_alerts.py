"""Real runs on scikit-learn's digits that should raise an alert, and runs that should not."""

import re
import warnings

import pytest
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support.models import loader, make_trainer, read_tensors

PIXELS, DIGITS = (torch.tensor(part) for part in load_digits(return_X_y=True))
IMAGES = PIXELS.float() / 16


class Task(pl.LightningModule):
    def __init__(self, loss, outputs, lr=1e-2, activation=nn.ReLU):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32), activation())
        self.head = nn.Linear(32, outputs)
        self.loss, self.lr = loss, lr

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        return self.loss(self, *batch)

    def validation_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def classify(net, x, y):
    return cross_entropy(net(x), y)


def regress(net, x, y):
    return mse_loss(net(x), y[:, None].expand(-1, net.head.out_features))


def views(net, x):
    return (net(x + 0.2 * torch.randn_like(x)) for _ in range(2))


def agree(net, x, y):
    return mse_loss(*views(net, x))


def contrast(net, x, y):
    one, other = map(normalize, views(net, x))
    return cross_entropy(5 * one @ other.T, torch.arange(len(x)))


def agree_and_vary(net, x, y):
    """VICReg without its covariance term, which lets all outputs copy one another."""
    one, other = views(net, x)
    return 5 * mse_loss(one, other) + (1 - one.std(dim=0)).relu().mean()


def alerts(model, labels=DIGITS, *others, settings=(), **options):
    train, val = (
        TensorDataset(IMAGES[rows], labels[rows]) for rows in (slice(1400), slice(1400, None))
    )
    monitor = fk.FeatureKernelMonitor(figures=False, **options)
    trainer = make_trainer(monitor, *others, **{"max_epochs": 12, **dict(settings)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, loader(train, 128, shuffle=True), loader(val, 400))
    return [str(w.message) for w in caught if str(w.message).startswith("lightning_fk")]


HEALTHY = {
    "ten classes": (classify, 10, DIGITS),
    "three classes": (classify, 3, DIGITS % 3),
    "two classes": (classify, 2, DIGITS % 2),
    "one common class of ten": (classify, 10, DIGITS * (DIGITS < 2)),
    "ten ordered classes": (classify, 10, IMAGES.sum(dim=1).argsort().argsort() // 180),
    "regression": (regress, 1, DIGITS.float()),
    "contrastive": (contrast, 16, DIGITS),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", HEALTHY)
def test_healthy_training_raises_none(task):
    loss, outputs, targets = HEALTHY[task]
    assert alerts(Task(loss, outputs), targets, layers=["body.*", "head"]) == []


def test_a_collapse_of_scale_is_said_once_and_in_the_text_tab():
    model = Task(agree, 16, activation=nn.Identity)
    (message,) = alerts(model, settings={"logger": True}, head=False, layers="head")
    assert "At the output of 'head', the scale has collapsed" in message
    assert "SpectralRegularizer('isotropy', weight=9, layers=['head'], centered=True)" in message
    (text,) = read_tensors(model.trainer.log_dir, "fk_alerts/text_summary")
    assert text.decode().split() == message.split()[1:]


def test_a_collapse_before_the_head_is_cured_where_the_loss_compares_the_views():
    (message,) = alerts(Task(agree, 16, activation=nn.Identity), layers=())
    assert "At the input of 'head'" in message
    assert "SpectralRegularizer('isotropy', weight=9, layers=['head'], centered=True)" in message
    cure = fk.SpectralRegularizer("isotropy", weight=9, layers=["head"], centered=True)
    assert alerts(Task(agree, 16, activation=nn.Identity), DIGITS, cure, layers="head") == []


@pytest.mark.parametrize("targets", [None, False, lambda batch: batch[1]])
def test_a_collapse_of_rank(targets):
    (message,) = alerts(Task(agree_and_vary, 16), head=False, layers="head", targets=targets)
    assert "the rank has collapsed" in message


@pytest.mark.parametrize("loss", [agree, agree_and_vary])
def test_the_advised_penalty_prevents_it(loss):
    cure = fk.SpectralRegularizer("isotropy", weight=9, layers=["head"], centered=True)
    assert alerts(Task(loss, 16), DIGITS, cure, head=False, layers="head") == []


@pytest.mark.parametrize("settings", [{}, {"limit_val_batches": 0}])
def test_units_that_die_within_the_first_epoch(settings):
    (message,) = alerts(Task(classify, 10, lr=0.5), settings=settings | {"max_epochs": 4})
    assert "At the input of 'head', units have died" in message


def test_a_classifier_whose_rank_collapses_within_the_first_epoch():
    def broken(net, x, y):
        if net.global_step == 5:
            layer = net.body[2].requires_grad_(False)
            layer.weight.copy_(torch.randn(32, 1) * layer.weight[:1])
        return classify(net, x, y)

    model = Task(broken, 10, lr=1e-4, activation=nn.Identity)
    (message,) = alerts(model, settings={"max_epochs": 4})
    assert "the rank has collapsed" in message


def test_a_layer_that_never_varied_has_not_died():
    def with_constant(net, x, y):
        return cross_entropy(net(x) + net.offset(0 * y), y)

    model = Task(with_constant, 10)
    model.offset = nn.Embedding(1, 10)
    assert alerts(model, settings={"max_epochs": 3, "limit_val_batches": 0}, layers="offset") == []


def test_alerts_can_be_turned_off():
    assert alerts(Task(classify, 10, lr=0.5), settings={"max_epochs": 4}, alerts=False) == []


def test_an_alert_quotes_a_curve_that_is_logged_and_ends_up_in_the_verdict(information):
    model = Task(classify, 10, lr=0.5)
    (message,) = alerts(model, settings={"max_epochs": 4}, metrics=["trace"])
    curve = re.search(r"fk_\w+/dead_units", message)[0]
    assert model.trainer.callback_metrics[curve] > 0.75
    assert "Alert: At the input of 'head', units have died" in information[-1]


def test_a_penalty_that_is_on_is_not_advised():
    too_weak = fk.SpectralRegularizer("isotropy", 1e-9, layers=["head"], centered=True)
    (message,) = alerts(Task(agree_and_vary, 16), DIGITS, too_weak, head=False, layers="head")
    assert "acts there already" in message
    assert "Try" not in message


@pytest.mark.parametrize(("ranks", "count"), [([10] * 3, 1), ([10, 10, 200], 0), ([60] * 3, 0)])
def test_a_large_fall_in_rank_that_lasts(ranks, count):
    model = nn.Sequential(nn.Identity())
    tracker = fk.Tracker(model, head=False, layers="0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rank in [200, *ranks]:
            with tracker.watch("train"):
                model(
                    torch.randn(1000, 200) * (torch.arange(200) < rank) + torch.rand(1000, 200) / 50
                )
            tracker.report("train")
    tracker.close()
    assert ["has fallen and stayed low" in str(w.message) for w in caught] == [True] * count


def test_a_class_that_is_never_recognised_is_named():
    labels = DIGITS.clone()
    labels[torch.randperm(len(labels))[:90]] = 10
    (message,) = alerts(Task(classify, 11), labels, settings={"max_epochs": 5})
    assert "never recognises class 10: fk_val/linear_probe_worst_recall is 0." in message


def test_a_class_that_has_collapsed_is_named():
    class WithCopies(Task):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            x, y = batch
            return torch.where(y[:, None] == 3, IMAGES[3], x), y

    (message,) = alerts(WithCopies(classify, 10), settings={"max_epochs": 3})
    assert "class 3 has collapsed to a point: fk_val/min_class_spread" in message
