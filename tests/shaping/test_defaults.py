"""Defaults and the manual's advice leave a healthy run healthy, and a penalty acts or says so."""

import logging
import warnings
from statistics import mean, median

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support.handwritten import NAMES, Edited, adding, assert_same_weights, penalty, weights
from tests.support.models import TRAIN, Net, loader, make_trainer, trained

X, Y = map(torch.tensor, load_digits(return_X_y=True))
X = ((X - X.mean()) / X.std()).float()
FOR_PLASTICITY = {"penalty": "isotropy", "grad_ratio": 0.6, "layers": "auto"}


def train(model, draw, criterion, steps, rate=3e-3, **shaping):
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    shaper = fk.Shaper(model, **shaping or {"penalty": "trace", "weight": 0}, max_steps=steps)
    for step in range(steps):
        inputs, targets = draw()
        with shaper.watch():
            loss = criterion(model(inputs), targets)
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimizer.zero_grad()
        (loss + shaper.loss()).backward()
        optimizer.step()
    shaper.close()
    return model


def digits():
    at = torch.randint(1400, (128,))
    return X[at], Y[at]


def accuracy(model):
    return (model(X[1400:]).argmax(1) == Y[1400:]).double().mean().item()


def mlp(depth):
    hidden = [nn.Linear(64, 64) for _ in range(depth)]
    for layer in hidden:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*(m for layer in hidden for m in (layer, nn.ReLU())), nn.Linear(64, 10))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_no_default_costs_a_hundred_classes_more_than_a_point(name):
    """A fixed default weight cost `capacity` over twenty points here."""

    def pairs(n=64, low=0, high=1400):
        at = torch.randint(low, high, (n, 2))
        return X[at].flatten(1), 10 * Y[at[:, 0]] + Y[at[:, 1]]

    def score(**shaping):
        torch.manual_seed(0)
        layers = nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64), nn.LayerNorm(64)
        model = nn.Sequential(*layers, nn.Linear(64, 100))
        train(model, pairs, F.cross_entropy, 400, **shaping)
        inputs, labels = pairs(5000, 1400, 1797)
        return (model(inputs).argmax(1) == labels).double().mean().item()

    assert score(penalty=name) > score() - 0.01 > 0.7


def test_the_default_does_not_overwhelm_a_small_loss():
    """A fixed default weight made this error five times as large."""

    def points():
        x = torch.randn(32, 2)
        return x, 0.3 * x.sum(dim=1, keepdim=True).sin()

    def error(**shaping):
        torch.manual_seed(0)
        layers = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        model = train(nn.Sequential(*layers), points, F.mse_loss, 200, 1e-2, **shaping)
        return mean(F.mse_loss(model(x), y).item() for x, y in (points() for _ in range(50)))

    assert error(penalty="isotropy") < 1.2 * error() < error(penalty="isotropy", weight=0.3)


@pytest.mark.slow
def test_the_line_for_plasticity_leaves_twelve_layers_as_good():
    """With 0.3 for each layer, it cost about forty points."""

    def score(seed, **shaping):
        torch.manual_seed(seed)
        return accuracy(train(mlp(12), digits, F.cross_entropy, 200, 2e-3, **shaping))

    assert mean(score(seed, **FOR_PLASTICITY) - score(seed) for seed in range(3)) > -0.02


@pytest.mark.parametrize("depth", [2, 12])
def test_the_logged_ratio_is_near_that_of_the_whole_term_at_the_weights(depth):
    torch.manual_seed(0)
    shaper, logged, true = fk.Shaper(model := mlp(depth), **FOR_PLASTICITY, floor=0), [], []
    optimizer, hidden = torch.optim.AdamW(model.parameters(), 2e-3), [*model[:-1].parameters()]
    for _ in range(30):
        inputs, labels = digits()
        with shaper.watch():
            task = F.cross_entropy(model(inputs), labels)
        term = shaper.loss()
        optimizer.zero_grad()
        (task + term).backward()
        logged.append(shaper.latest["fk_shaping/isotropy/grad_ratio"])
        alone = torch.autograd.grad(F.cross_entropy(model(inputs), labels), hidden)
        of_term = torch.cat([(w.grad - g).flatten() for w, g in zip(hidden, alone, strict=True)])
        true.append((of_term.norm() / torch.cat([g.flatten() for g in alone]).norm()).item())
        optimizer.step()
    assert median(logged[10:]) == pytest.approx(0.6, rel=0.25)
    assert 1 / 2 < median(true[10:]) / median(logged[10:]) < 2


def test_a_floor_at_the_start_is_the_median_of_the_first_nine_values():
    values = []

    def excess(model, features):
        value = penalty("trace", features)
        values.append(value.item())
        first = sorted(values[:9])
        return 20 * (value - first[(len(first) - 1) // 2]).relu()

    ours = trained(Net(), fk.SpectralRegularizer("trace", 20, floor="start"), max_epochs=6)
    by_hand = trained(Edited(excess), max_epochs=6)
    assert_same_weights(ours, by_hand, unlike=trained(Net(), max_epochs=6))


@pytest.mark.parametrize("layers", ["auto", ["0", "2"]])
@pytest.mark.parametrize("is_pretrained", [False, True])
@pytest.mark.slow
def test_the_default_floor_on_hidden_layers(layers, is_pretrained, caplog):
    def run(**floor):
        torch.manual_seed(0)
        model = train(mlp(2), digits, F.cross_entropy, 40, 5e-2) if is_pretrained else mlp(2)
        shaping = FOR_PLASTICITY | {"layers": layers} | floor
        return weights(train(model, digits, F.cross_entropy, 12, **shaping))

    with caplog.at_level(logging.INFO, "lightning_fk"):
        logging.getLogger("lightning_fk").addHandler(caplog.handler)
        default = run()
        logging.getLogger("lightning_fk").removeHandler(caplog.handler)
    assert ("starts on trained weights" in caplog.text) == is_pretrained
    assert torch.equal(default, run(floor="start")) == is_pretrained
    if not is_pretrained:  # 128 rows fill a width of 64.
        assert torch.equal(default, run(floor=4.6 - 1.3 if layers == "auto" else 0))
    assert torch.equal(default, run(floor=0)) == (layers != "auto" and not is_pretrained)


@pytest.mark.parametrize(("rows", "floor"), [(16, 4.275), (32, 3.95)])
@pytest.mark.slow
def test_the_floor_on_random_weights_allows_for_few_rows(rows, floor):
    def run(**given):
        torch.manual_seed(0)
        draw, shaping = lambda: [part[:rows] for part in digits()], FOR_PLASTICITY | given
        return weights(train(mlp(2), draw, F.cross_entropy, 60, 1e-2, **shaping))

    assert torch.equal(run(), run(floor=floor))
    assert not torch.equal(run(), run(floor=floor - 0.1))


class Digits(pl.LightningModule):
    """In float32, where the order of a sum shows. The features have a second use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = mlp(2)

    def training_step(self, batch):
        features = self.net[:-1](batch[0])
        return features.sin().mean() / 10 + F.cross_entropy(self.net[-1](features), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [fk.SpectrumController(effective_rank=3)],
        lambda: [fk.SpectrumController(max_op_norm=1), fk.SpectralRegularizer()],
        lambda: [fk.SpectralRegularizer(**FOR_PLASTICITY)],
        lambda: [fk.SpectralRegularizer("trace", 0.1, layers="auto", floor="start", warmup=12)],
    ],
    ids=["controller", "two", "plasticity", "fixed weight"],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(make, tmp_path):
    """The first step after a resume finds the modules again, and the weights now look trained."""

    def run(path):
        saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        trainer = make_trainer(*make(), saver, max_epochs=4, enable_checkpointing=True)
        trainer.fit(model := Digits(), loader(TensorDataset(X[:128], Y[:128]), 32), ckpt_path=path)
        return weights(model)

    assert torch.equal(run(None), run(tmp_path / "epoch=1.ckpt"))


@pytest.mark.parametrize("warmup", [6, 2 / 3])
def test_a_penalty_that_is_added_on_a_resume_warms_up_from_there(warmup):
    """It joins at step 6 of 15, and the run is resumed once more within its warm-up."""

    def ramped(model, features):
        share = min(max(model.global_step - 6, 0) / 6, 1)
        return share * adding("isotropy", 0.5)(model, features)

    def go_on(path, *callbacks):
        saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1, enable_version_counter=False)
        settings = {"max_epochs": 5, "limit_val_batches": 0, "enable_checkpointing": True}
        make_trainer(*callbacks, saver, **settings).fit(
            model := Net(), loader(TRAIN, 8), ckpt_path=path
        )
        return model

    plain, by_hand = go_on(None), trained(Edited(ramped), max_epochs=5)
    for path in ("epoch=1.ckpt", "epoch=2.ckpt"):
        ours = go_on(path, fk.SpectralRegularizer("isotropy", 0.5, warmup=warmup))
        assert_same_weights(ours, by_hand, unlike=plain)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_on_tiny_batches_a_penalty_either_acts_or_says_that_it_cannot(name, centered, rows):
    regularizer = fk.SpectralRegularizer(name, centered=centered, warmup=0)
    settings = {"batch_size": rows, "max_epochs": 1, "limit_train_batches": 5}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = trained(Net(), regularizer, **settings)
    has_said = any("cannot act on batches of fewer" in str(w.message) for w in caught)
    assert has_said == torch.equal(weights(ours), weights(trained(Net(), **settings)))
