"""`probe=N` from loaders and batches of every kind."""

import dataclasses
import itertools
import tracemalloc
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset, default_collate

import lightning_fk as fk
from tests.support.handwritten import weights
from tests.support.models import PROBE, TRAIN, VAL, Net, Stream, expected, fit, loader, make_trainer
from tests.support.reference import assert_matches


def batches_drawn(train, count, **settings):
    """The batches of the probe's last pass."""
    seen = []

    def forward(module, batch):
        seen.append(batch)
        module(batch[0])

    monitor = fk.FeatureKernelMonitor(probe=count, probe_forward=forward, targets=False)
    trainer = make_trainer(monitor, max_epochs=1, limit_val_batches=0, **settings)
    trainer.fit(Net(), train)
    rows, last_pass = int(trainer.callback_metrics["fk_probe/num_samples"]), []
    while sum(len(x) for x, _ in last_pass) < rows:
        last_pass.insert(0, seen.pop())
    return last_pass


def test_memory_does_not_grow_with_the_data_set():
    class Huge(Dataset):
        def __len__(self):
            return 10**10

        def __getitem__(self, index):
            return TRAIN[index % len(TRAIN)]

    tracemalloc.start()
    try:
        tracker = fk.Tracker(Net(), probe=64, loader=loader(Huge()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * 2**20
    assert tracker.report("probe")["fk_probe/num_samples"] == 64


class Endless(Sampler):
    def __iter__(self):
        return itertools.cycle(range(10))


def test_an_endless_sampler_gives_different_samples_of_its_own():
    batches = batches_drawn(loader(TRAIN, sampler=Endless()), 8, limit_train_batches=2)
    rows = torch.cat([x for x, _ in batches])
    assert len(rows.unique(dim=0)) == 8
    assert (rows[:, None] == TRAIN.tensors[0][:10]).all(dim=2).any(dim=1).all()


def test_a_given_probe_with_an_endless_sampler_is_refused_at_once():
    with pytest.raises(ValueError, match="sampler of the probe has no length"):
        fk.Tracker(Net(), probe=loader(TRAIN, sampler=Endless()))


def test_the_groups_of_a_batch_sampler_stay_whole():
    labels = TRAIN.tensors[1]
    groups = [part.tolist() for k in range(3) for part in (labels == k).nonzero()[:, 0].split(3)]
    batches = batches_drawn(DataLoader(TRAIN, batch_sampler=groups), 8)
    assert 8 <= sum(len(x) for x, _ in batches) < 11
    for x, _ in batches:
        assert any(torch.equal(x, TRAIN.tensors[0][group]) for group in groups)


def test_a_loader_that_drops_its_last_batch_gives_whole_batches():
    assert [len(x) for x, _ in batches_drawn(loader(TRAIN, drop_last=True), 6)] == [4, 4]


def test_several_loaders_give_their_first_batches():
    class OfTwo(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch["labelled"], batch_idx)

    trainer = make_trainer(fk.FeatureKernelMonitor(probe=8, targets=False))
    trainer.fit(model := OfTwo(), {"labelled": loader(TRAIN), "other": loader(VAL)})
    assert_matches(
        trainer.callback_metrics, expected(model, TensorDataset(*TRAIN[:8])), "fk_probe/"
    )


def test_a_stream_that_is_shorter_than_the_probe_is_taken_whole():
    trainer = make_trainer(fk.FeatureKernelMonitor(probe=1024))
    trainer.fit(model := Net(), loader(Stream(TRAIN)), loader(VAL))
    assert_matches(trainer.callback_metrics, expected(model, TRAIN, VAL), "fk_probe/")


def test_a_tracker_keeps_the_start_of_a_stream():
    stream = loader(Stream(TRAIN))
    tracker = fk.Tracker(model := Net(), probe=8, loader=stream)
    for batch in stream:
        with tracker.watch("train", batch):
            model(batch[0]).sum().backward()
    truth = expected(model, TensorDataset(*TRAIN[:8]))
    assert_matches(tracker.report("probe"), truth, "fk_probe/")


def test_a_data_set_with_a_generator_of_its_own_trains_as_it_would():
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn(4, generator=self.generator), y

    def train(*callbacks):
        dataset = Augmented(*TRAIN.tensors)
        dataset.generator = torch.Generator().manual_seed(0)
        fit(model := Net(), *callbacks, train=loader(dataset))
        return weights(model)

    # With drift, a pass on other rows than the first would be warned of.
    assert torch.equal(train(fk.FeatureKernelMonitor(probe=8, drift=True)), train())


def test_samples_that_change_between_passes_are_noticed():
    batches = list(loader(PROBE))
    tracker = fk.Tracker(Net(), probe=batches)
    tracker.report("probe")
    batches[0][0].add_(1)
    with pytest.warns(UserWarning, match="not those of its last pass"):
        tracker.report("probe")


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


FORMS = {
    "dataclass": (Pair, lambda batch: batch.x),
    "mapping": (lambda x, y: UserDict(x=x, y=y), lambda batch: batch["x"]),
    "packed": (lambda x, y: (pack_sequence(list(x[:, None])), y), lambda batch: batch[0].data),
}


@pytest.mark.parametrize(("make", "inputs_of"), FORMS.values(), ids=FORMS)
def test_batches_of_other_forms(make, inputs_of):
    class Unpacking(Net):
        def training_step(self, batch, batch_idx):
            return self(inputs_of(batch)).square().mean()

    train = loader(TRAIN, collate_fn=lambda samples: make(*default_collate(samples)))
    trainer = make_trainer(fk.FeatureKernelMonitor(probe=1024, targets=False), limit_val_batches=0)
    trainer.fit(model := Unpacking(), train)
    assert_matches(trainer.callback_metrics, expected(model, TRAIN), "fk_probe/")


def test_a_step_that_slices_its_tokens_is_never_given_an_index_out_of_range():
    class Slicing(Net):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(3, 4).double(), nn.Embedding(5, 4).double()

        def embedded(self, ids):
            assert ids.shape[1] <= 5 or too_long.append(ids)
            return self.tokens(ids) + self.places(torch.arange(ids.shape[1]))

        def forward(self, ids):
            return super().forward(self.embedded(ids))

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch[:, :-1]).mT, batch[:, 1:])

    too_long, ids = [], torch.randint(3, (12, 6))
    trainer = make_trainer(fk.FeatureKernelMonitor(probe=12), limit_val_batches=0)
    trainer.fit(model := Slicing(), loader(ids))
    truth = expected(model, TensorDataset(model.embedded(ids[:, :-1]).flatten(0, 1)))
    assert_matches(trainer.callback_metrics, truth, "fk_probe/")
    assert not too_long


@pytest.mark.parametrize(("limit", "call"), [(1.0, "validation_step"), (0, "forward")])
def test_the_table_says_what_runs_the_probe(limit, call, information):
    fit(Net(), fk.FeatureKernelMonitor(probe=8), limit_val_batches=limit)
    (table,) = [line for line in information if "a row is" in line]
    assert table.endswith(f"The probe is run by `{call}`.")


def test_a_loop_that_changes_its_batches_is_refused_with_a_remedy_that_works():
    def first_report(**options):
        tracker = fk.Tracker(model, probe=1024, loader=loader(PROBE), **options)
        with tracker.watch("train", batch := PROBE[:]):
            model(batch[0] / 2).sum().backward()
        return tracker.report("probe")

    model = Net()
    with pytest.warns(UserWarning, match=r"changes a batch.*probe_forward=lambda module, batch"):
        assert not first_report()
    values = first_report(probe_forward=lambda module, batch: module(batch[0] / 2))
    assert_matches(values, expected(model, TensorDataset(PROBE.tensors[0] / 2)), "fk_probe/")


def test_drift_is_left_out_after_a_resume_with_another_transform():
    def tracker_with(transform):
        options = {"layers": ["body"], "probe": loader(PROBE), "drift": True}
        return fk.Tracker(Net(), False, transform=transform, **options)

    state = tracker_with(lambda out: out[:, :3]).state_dict()
    same, other = tracker_with(lambda out: out[:, :3]), tracker_with(lambda out: out[:, 2:])
    for tracker in (same, other):
        tracker.load_state_dict(state)
    assert same.report("probe")["fk_probe/body/cka_to_start"] == pytest.approx(1)
    with pytest.warns(UserWarning, match="`cka_to_start` is left out.*`transform`"):
        assert "fk_probe/body/cka_to_start" not in other.report("probe")
