"""Small runs on scikit-learn's digits, with a place for each kind of fault."""

import tempfile
import warnings
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support.models import loader, make_trainer

PIXELS, DIGITS = (torch.tensor(part) for part in load_digits(return_X_y=True))
_ORDER = torch.randperm(len(DIGITS), generator=torch.Generator().manual_seed(0))
IMAGES, DIGITS = PIXELS[_ORDER].float() / 16, DIGITS[_ORDER]
TRAINING, VALIDATION = (IMAGES[:1408], DIGITS[:1408]), (IMAGES[1408:], DIGITS[1408:])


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


class Apply(nn.Module):
    """A module without weights, whose function can be swapped."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Task(pl.LightningModule):
    """`body.2` does nothing, unless a test gives it a function."""

    def __init__(self, loss=classify, outputs=10, lr=3e-3, activation=nn.ReLU, norm=nn.Identity):
        super().__init__()
        layers = nn.Linear(64, 64), nn.ReLU(), Apply(), nn.Linear(64, 32), norm(32), activation()
        self.body, self.head = nn.Sequential(*layers), nn.Linear(32, outputs)
        self.loss, self.lr = loss, lr
        self.optimized, self.schedule = nn.Module.parameters, None
        self.steps_done, self.before_step = 0, lambda net, step: None

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        self.before_step(self, self.steps_done)
        self.steps_done += 1
        return self.loss(self, *batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(self, *batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.optimized(self), lr=self.lr)
        if self.schedule is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def accuracy(self, rows=VALIDATION):
        return (self.eval()(rows[0]).argmax(dim=1) == rows[1]).float().mean().item()


class Outcome(NamedTuple):
    watcher: object
    warnings: list  # ours

    @property
    def kinds(self):
        """Of the causes."""
        return [finding.kind for finding in self.watcher.findings if finding.cause is None]

    @property
    def first(self):
        return self.watcher.findings[0]


def in_lightning(model, train, val, epochs, options, others=(), path=None, **settings):
    monitor = fk.FeatureKernelMonitor(figures=False, **options)
    trainer = make_trainer(monitor, *others, max_epochs=epochs, **settings)
    trainer.fit(model, train, val, ckpt_path=path)
    return monitor


def in_a_plain_loop(model, train, val, epochs, options):
    tracker, optimizer = fk.Tracker(model, figures=False, **options), model.configure_optimizers()
    for _ in range(epochs):
        model.train()
        for batch in train:
            with tracker.watch("train", batch):
                loss = model.training_step(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        tracker.report("train", model.steps_done - 1)
        model.eval()
        for batch in val:
            with tracker.watch("val", batch), torch.no_grad():
                model.loss(model, *batch)
        tracker.report("val", model.steps_done - 1)
    tracker.close()
    return tracker


def in_transformers(model, train, val, epochs, options):
    from transformers import Trainer, TrainingArguments

    from lightning_fk.huggingface import FeatureKernelCallback

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = model.body, model.head

        def forward(self, x, labels):
            step = model.training_step if self.training else lambda batch: model.loss(model, *batch)
            return {"loss": step((x, labels))}

    def rows(batches):
        return [{"x": x, "labels": y} for x, y in batches.dataset]

    callback, optimizer = (
        FeatureKernelCallback(figures=False, **options),
        model.configure_optimizers(),
    )
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=train.batch_size,
            per_device_eval_batch_size=val.batch_size,
            num_train_epochs=epochs,
            max_grad_norm=0,
            eval_strategy="epoch",
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        sets = {"train_dataset": rows(train), "eval_dataset": rows(val)}
        parts = {"callbacks": [callback], "optimizers": (optimizer, constant)}
        Trainer(WithLoss(), arguments, **sets, **parts).train()
    return callback


def diagnose(
    model, train=TRAINING, val=VALIDATION, epochs=4, loop=in_lightning, options=(), **more
):
    """Train in batches of 64, of which an epoch has 22 by default."""
    loaders = loader(TensorDataset(*train), 64, shuffle=True), loader(TensorDataset(*val), 200)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watcher = loop(model, *loaders, epochs, dict(options), **more)
    texts = [str(warning.message) for warning in caught]
    return Outcome(watcher, [text for text in texts if text.startswith("lightning_fk")])
