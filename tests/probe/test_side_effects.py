"""Whatever a step does on the side, a probe that runs it changes nothing that the user can see."""

import collections
import copy
import csv
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MeanMetric

import lightning_fk as fk
from tests.support.handwritten import weights
from tests.support.models import TRAIN, VAL, Net, expected, fit, loader, make_trainer
from tests.support.reference import assert_matches


class Busy(Net):
    """Its steps first call `effect(self, x)`, whose result is added to the inputs."""

    def __init__(self, effect):
        super().__init__(noisy=True)
        self.effect, self.seen = effect, []
        self.teacher = copy.deepcopy(self.body).requires_grad_(False)
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.register_buffer("queue", torch.zeros(8, 4, dtype=torch.float64))
        self.register_buffer("place", torch.zeros((), dtype=torch.int64))
        self.count, self.hidden, self.cache, self.totals = 0, torch.zeros(4), None, {"sum": 0.0}
        self.recent, self.mean = collections.deque(maxlen=3), MeanMetric()
        self.generator = torch.Generator().manual_seed(0)
        self.numpy_generator, self.python_generator = np.random.default_rng(0), random.Random(0)
        self.schedule, self.array, self.numbers = Schedule(), np.zeros(1), itertools.count()
        self.next_number = counter()

    def loss(self, batch, name):
        x, y = batch
        loss = nn.functional.cross_entropy(self(x + self.effect(self, x)) * self.temperature, y)
        self.log(name, loss, batch_size=len(y))
        self.seen.append(loss.item())
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss(batch, "loss")

    def validation_step(self, batch, batch_idx):
        self.loss(batch, "val_loss")

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)]


class Schedule:
    value = 0.0


def counter():
    count = 0

    def next_number():
        nonlocal count
        return (count := count + 1)

    return next_number


@torch.no_grad()
def momentum_update(m, x):
    for mean, weight in zip(m.teacher.parameters(), m.body.parameters(), strict=True):
        mean.lerp_(weight, 0.1) if m.in_training_step else None
    return m.teacher[0].weight.mean()


def momentum_update_through_data(m, x):
    if m.in_training_step:
        m.teacher[0].weight.data = 0.9 * m.teacher[0].weight.data + 0.1 * m.body[0].weight.data
    return m.teacher[0].weight.mean()


def clamped_parameter(m, x):
    m.temperature.data.mul_(0.99)
    return 0


def queue(m, x):
    m.queue[m.place % 8] = x[0]
    m.place += 1
    return m.queue.mean(dim=0)


def replaced_buffer(m, x):
    m.queue = torch.cat([m.queue[1:], x[:1]])
    return m.queue.mean(dim=0)


def attribute_counter(m, x):
    m.count += 1
    return m.count / 10


def recurrent_state(m, x):
    m.hidden = 0.5 * m.hidden + x.mean(dim=0)
    return m.hidden


def recurrent_state_in_place(m, x):
    return m.hidden.add_(x.mean(dim=0).float() / 10).clone()


def cache_that_is_filled_once(m, x):
    m.cache = x.mean(dim=0) if m.cache is None else m.cache
    return m.cache


def new_attribute(m, x):
    return vars(m).setdefault("first_row", x[0].clone())


def dict_of_totals(m, x):
    m.totals["sum"] += 0.1
    return m.totals["sum"]


def deque_of_rows(m, x):
    m.recent.append(x[0])
    return m.recent[0]


def object_of_its_own(m, x):
    m.schedule.value += 0.1
    return m.schedule.value


def array_in_place(m, x):
    m.array += 0.1
    return m.array[0]


def closure(m, x):
    return m.next_number() / 10


def metric(m, x):
    m.mean.update(x)
    return m.mean.compute()


def own_generator(m, x):
    return torch.randn(4, generator=m.generator)


def numpy_generator(m, x):
    return m.numpy_generator.normal()


def python_generator(m, x):
    return m.python_generator.random()


def global_generators(m, x):
    return torch.randn(4) + random.random() + np.random.rand()


def batch_changed_in_place(m, x):
    x.mul_(2)
    return 0


def learning_rate(m, x):
    m.trainer.optimizers[0].param_groups[0]["lr"] *= 0.99
    return 0


def scheduler_step(m, x):
    m.lr_schedulers().step()
    return 0


def norms_in_training_mode(m, x):
    m.teacher.train()
    return m.teacher(torch.cat([x, -x])).mean()


def frozen_by_turns(m, x):
    m.body[0].bias.requires_grad_(not m.body[0].bias.requires_grad)
    return 0


def logged_before_the_model(m, x):
    m.log("inputs", x.mean(), batch_size=len(x), on_epoch=True)
    return 0


def written_to_the_logger(m, x):
    m.logger.log_metrics({"own": x.mean().item()}, m.global_step)
    return 0


EFFECTS = [
    *(momentum_update, momentum_update_through_data, clamped_parameter, queue, replaced_buffer),
    *(attribute_counter, recurrent_state, recurrent_state_in_place, cache_that_is_filled_once),
    *(new_attribute, dict_of_totals, deque_of_rows, object_of_its_own, closure, metric),
    *(own_generator, numpy_generator, python_generator, global_generators),
    *(batch_changed_in_place, learning_rate, scheduler_step, norms_in_training_mode),
    *(array_in_place, frozen_by_turns, logged_before_the_model, written_to_the_logger),
]


class Validated(Busy):
    in_training_step = False

    def training_step(self, batch, batch_idx):
        self.in_training_step = True
        try:
            return super().training_step(batch, batch_idx)
        finally:
            self.in_training_step = False


class Unvalidated(Validated):
    validation_step = pl.LightningModule.validation_step


def all_that_the_user_sees(kind, effect, *callbacks):
    pl.seed_everything(0, verbose=False)
    logger = pl.loggers.CSVLogger(".")
    trainer = make_trainer(*callbacks, logger=logger, log_every_n_steps=1, num_sanity_val_steps=0)
    val = loader(VAL) if kind is Validated else None
    trainer.fit(model := kind(effect), loader(TRAIN, shuffle=True), val)
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    logged = [(k, v) for row in rows for k, v in sorted(row.items()) if v and is_users(k)]
    return {"state": model.state_dict(), "seen": model.seen, "random": torch.rand(2)}, logged


def is_users(name):
    return name not in ("epoch", "step") and not name.startswith("fk_")


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("kind", [Validated, Unvalidated])
@pytest.mark.parametrize("effect", EFFECTS)
def test_the_run_is_bit_identical(effect, kind):
    monitor = fk.FeatureKernelMonitor(probe=8, drift=True, targets=False, figures=False)
    state, logged = all_that_the_user_sees(kind, effect, monitor)
    plain_state, plain_logged = all_that_the_user_sees(kind, effect)
    torch.testing.assert_close(state, plain_state, rtol=0, atol=0)
    assert logged == plain_logged
    assert monitor.history.curve("probe", "num_samples")[1].tolist() == [8, 8, 8]


def test_a_step_with_manual_optimisation_takes_no_step_for_the_probe():
    class Manual(Unvalidated):
        def __init__(self, effect):
            super().__init__(effect)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            self.toggle_optimizer(optimizer)
            optimizer.step()  # with the last batch's gradients
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.untoggle_optimizer(optimizer)

    monitor = fk.FeatureKernelMonitor(probe=8, figures=False)
    (state, logged), plain = (
        all_that_the_user_sees(Manual, global_generators, *callbacks)
        for callbacks in ([monitor], [])
    )
    torch.testing.assert_close(state, plain[0], rtol=0, atol=0)
    assert logged == plain[1]


def test_a_probe_by_the_validation_step_copies_no_weights():
    class Wide(Net):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 5))
            self.double()

    class Watching(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.largest = max(self.largest, result.numel())
            return result

    trainer = make_trainer(monitor := fk.FeatureKernelMonitor(probe=8), max_epochs=1)
    model = Wide()
    model.body[1].requires_grad_(False)  # Its gradient would be as large as a copy.
    with Watching() as watching:
        trainer.fit(model, loader(TRAIN), loader(VAL))
    assert monitor.history.curve("probe", "trace")[0].tolist() == [0, 4]
    assert watching.largest < model.body[1].weight.numel() / 10


def test_a_step_that_takes_from_an_iterator_is_refused():
    with pytest.raises(TypeError, match=r"uses an iterator.*probe_forward="):
        all_that_the_user_sees(
            Validated, lambda m, x: next(m.numbers) / 10, fk.FeatureKernelMonitor(probe=8)
        )


class Large(Net):
    """Its middle layer is too large for a copy to be made in advance."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 800), nn.Linear(800, 800), nn.Linear(800, 5))
        self.double()


def copy_into(weight, values):
    weight.data.copy_(values)


def point_to(weight, values):
    weight.data = values


@pytest.mark.parametrize("probe", [None, 8])
@pytest.mark.parametrize("swap", [copy_into, point_to])
def test_weights_that_a_validation_step_swaps_in_do_not_stay(swap, probe):
    class Swapping(Large):
        def validation_step(self, batch, batch_idx):
            weight = self.body[1].weight
            own = weight.data.clone()
            swap(weight, own / 2)
            self.example = self(batch[0]).tolist()
            swap(weight, own)

    def final_weights(*callbacks):
        trainer = fit(model := Swapping(), *callbacks, max_epochs=1)
        trainer.validate(other := Swapping(), loader(VAL), verbose=False)
        return torch.cat([weights(model), weights(other)])

    assert torch.equal(final_weights(fk.FeatureKernelMonitor(probe=probe)), final_weights())


def test_a_large_embedding_that_shortens_its_rows():
    class Embedding(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(200_000, 4, max_norm=1).double()

        def forward(self, x):
            return super().forward(self.table((1000 * x[:, 0].abs()).long()))

    def final_weights(*callbacks):
        fit(model := Embedding(), *callbacks, limit_train_batches=1, max_epochs=1)
        return weights(model)

    assert torch.equal(final_weights(fk.FeatureKernelMonitor(probe=16)), final_weights())


def test_a_validation_step_that_works_in_chunks_gives_all_rows():
    class Chunking(Net):
        def validation_step(self, batch, batch_idx):
            self.log("mean", torch.cat([self(x) for x in batch[0].split(3)]).mean())

    logged = fit(model := Chunking(), fk.FeatureKernelMonitor(probe=1024)).callback_metrics
    assert_matches(logged, expected(model, TRAIN, VAL), "fk_probe/")


@pytest.mark.filterwarnings("ignore:.*Nothing is logged in 'val'")
@pytest.mark.parametrize("part", ["body", "forward"])
def test_a_validation_step_writes_nothing_for_the_probe(part):
    class Writing(Net):
        def validation_step(self, batch, batch_idx):
            total = getattr(self, part)(batch[0]).sum().item()
            with Path("totals").open("a") as file:
                print(total, file=file)

    def written(*callbacks):
        Path("totals").write_text("")
        fit(Writing(), *callbacks)
        return Path("totals").read_text()

    assert written(fk.FeatureKernelMonitor(probe=8)) == written()


def test_the_generators_of_a_data_module_are_put_back():
    class Augmenting(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.noise = Schedule()
            self.noise.generator = torch.Generator().manual_seed(0)

        def train_dataloader(self):
            return loader(TRAIN)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + torch.randn(4, generator=self.noise.generator), batch[1]

    def final_weights(*callbacks):
        make_trainer(*callbacks, limit_val_batches=0).fit(model := Net(), Augmenting())
        return weights(model)

    assert torch.equal(final_weights(fk.FeatureKernelMonitor(probe=8)), final_weights())
