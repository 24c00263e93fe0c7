"""Small models, data and Trainers for the tests."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.support import reference


class Net(pl.LightningModule):
    """In float64, so that features do not depend on how rows are batched."""

    def __init__(self, lr=0.1, noisy=False):
        super().__init__()
        torch.manual_seed(1)
        extras = [nn.BatchNorm1d(6), nn.Dropout(0.3)] if noisy else []
        self.body = nn.Sequential(
            nn.Linear(4, 6), nn.ReLU(inplace=True), *extras, nn.Linear(6, 5), nn.Tanh()
        )
        self.head = nn.Linear(5, 3)
        self.lr = lr
        self.double()

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[i] for i in range(len(self.dataset)))


def data(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(x, torch.randint(3, (n,), generator=generator))


TRAIN, VAL, PROBE = data(19, seed=1), data(13, seed=2), data(11, seed=3)


def first(dataset, n):
    return TensorDataset(*dataset[:n])


def loader(dataset, batch_size=4, **kwargs):
    return DataLoader(dataset, batch_size=batch_size, **kwargs)


def make_trainer(*callbacks, trainer_class=pl.Trainer, **kwargs):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return trainer_class(callbacks=list(callbacks), **defaults | kwargs)


def ddp_trainer(*callbacks, strategy=None, **kwargs):
    ranks = torch.distributed.get_world_size()
    return make_trainer(*callbacks, strategy=strategy or DDPStrategy(), devices=ranks, **kwargs)


def fit(model, *callbacks, train=None, val=None, **kwargs):
    trainer = make_trainer(*callbacks, **kwargs)
    trainer.fit(model, train or loader(TRAIN), val or loader(VAL))
    return trainer


def trained(model, *callbacks, batch_size=8, **settings):
    make_trainer(*callbacks, limit_val_batches=0, **settings).fit(model, loader(TRAIN, batch_size))
    return model


def fp16(init_scale=1024.0):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=init_scale))


@torch.no_grad()
def expected(model, dataset, holdout=None, ridge=None, centered=False):
    """The n×n values for `model` as it is now, in eval mode, found without any hook."""
    model.eval()
    features = model.body(dataset.tensors[0])
    held_out = None if holdout is None else model.body(holdout.tensors[0])
    norms = reference.norms(features, model.head.weight, model.head.bias, held_out, ridge)
    return reference.spectrum(features, centered) | norms


def count_hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def read_events(folder):
    """The events of a TensorBoard run, by kind and tag."""
    reader = EventAccumulator(str(folder), {"scalars": 0, "histograms": 0, "images": 0}).Reload()
    getters = {"scalars": reader.Scalars, "histograms": reader.Histograms, "images": reader.Images}
    events = {}
    for kind, get in getters.items():
        # The files of one second are read in the order of their names, where 100 is before 99.
        events[kind] = {
            tag: sorted(get(tag), key=lambda event: event.wall_time) for tag in reader.Tags()[kind]
        }
    return events


def read_tensors(folder, tag):
    """The strings under `tag`, such as text or a layout, in order."""
    reader = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    events = reader.Tensors(tag) if tag in reader.Tags()["tensors"] else []
    return [event.tensor_proto.string_val[0] for event in events]
