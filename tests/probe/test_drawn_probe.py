"""`probe=N`, the report before the first step, and models that have no usable `forward`."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import SubsetRandomSampler, TensorDataset

import lightning_fk as fk
from tests.support import reference
from tests.support.handwritten import weights
from tests.support.models import PROBE, TRAIN, VAL, Net, Stream, expected, fit, loader, make_trainer
from tests.support.reference import assert_matches, close
from tests.support.special_models import WithTeacher


class Recording:
    """A `probe_forward` that keeps the inputs of the last whole pass."""

    def __init__(self):
        self.batches = []

    def __call__(self, module, batch):
        self.batches.append(batch[0])
        module(batch[0])

    def rows(self, count):
        return torch.cat(self.batches)[-count:]


def drawn(count, train=None, ckpt_path=None, **settings):
    monitor = fk.FeatureKernelMonitor(probe=count, probe_forward=(seen := Recording()))
    trainer = make_trainer(monitor, **settings)
    trainer.fit(model := Net(), train or loader(TRAIN, shuffle=True), loader(VAL), None, ckpt_path)
    return trainer, model, seen.rows(count)


def first_report(monitor, layer=""):
    frame = monitor.history.to_dataframe().query("source == 'probe' and layer == @layer")
    assert frame.step.iloc[0] == 0
    return dict(frame.drop_duplicates("name")[["name", "value"]].to_numpy())


def test_it_is_that_many_distinct_training_samples():
    trainer, model, rows = drawn(10)
    assert len(rows.unique(dim=0)) == 10
    assert (rows[:, None] == TRAIN.tensors[0]).all(dim=2).any(dim=1).all()
    truth = expected(model, TensorDataset(rows), VAL)
    assert_matches(trainer.callback_metrics, truth, "fk_probe/")


def test_they_are_the_same_after_a_resume_and_no_checkpoint_holds_them():
    trainer, _, rows = drawn(10)
    trainer.save_checkpoint("run.ckpt")
    assert not torch.load("run.ckpt", weights_only=True)["callbacks"]
    torch.manual_seed(5)
    other_batches = loader(TRAIN, 3, shuffle=True)
    assert torch.equal(drawn(10, other_batches, "run.ckpt", max_epochs=3)[2], rows)


def test_a_small_training_set_is_taken_whole():
    trainer = fit(model := Net(), fk.FeatureKernelMonitor(probe=1024))
    assert_matches(trainer.callback_metrics, expected(model, TRAIN, VAL), "fk_probe/")


def test_the_loaders_sampler_and_collation_hold():
    def doubled(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return 2 * inputs, labels

    _, _, rows = drawn(6, loader(TRAIN, sampler=SubsetRandomSampler(range(6)), collate_fn=doubled))
    assert torch.equal(rows.unique(dim=0), 2 * TRAIN.tensors[0][:6].unique(dim=0))


def test_training_is_bit_identical():
    def train(*callbacks):
        shuffled = loader(TRAIN, shuffle=True, generator=torch.Generator().manual_seed(0))
        fit(model := Net(noisy=True), *callbacks, train=shuffled)
        return weights(model), *model.buffers(), torch.rand(3)

    pairs = zip(train(), train(fk.FeatureKernelMonitor(probe=8, drift=True)), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


def test_of_a_stream_it_is_the_first_batches():
    def train(*callbacks):
        trainer = make_trainer(*callbacks)
        trainer.fit(model := Net(noisy=True), loader(Stream(TRAIN)), loader(VAL))
        return trainer.callback_metrics, model

    size = 2 * loader(TRAIN).batch_size
    logged, model = train(fk.FeatureKernelMonitor(probe=size))
    assert_matches(logged, expected(model, TensorDataset(*TRAIN[:size]), VAL), "fk_probe/")
    assert torch.equal(weights(model), weights(train()[1]))


def test_validate_has_the_probe_only_after_a_fit(information):
    trainer = make_trainer(fk.FeatureKernelMonitor(probe=1024))
    (logged,) = trainer.validate(model := Net(), loader(VAL), verbose=False)
    assert "fk_probe/trace" not in logged
    assert any("is drawn when training starts" in line for line in information)
    trainer.fit(model, loader(TRAIN), loader(VAL))
    (logged,) = trainer.validate(model, loader(VAL), verbose=False)
    assert_matches(logged, expected(model, TRAIN, VAL), "fk_probe/")


def test_a_tracker_draws_from_the_loader_that_it_is_given():
    tracker = fk.Tracker(model := Net(), probe=1024, loader=loader(TRAIN, shuffle=True))
    assert_matches(tracker.report("probe"), expected(model, TRAIN), "fk_probe/")
    with pytest.raises(TypeError, match="loader=train_loader"):
        fk.Tracker(Net(), probe=8)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_the_first_report_is_of_the_weights_before_training(sanity_steps):
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), drift=True)
    fit(Net(lr=1, noisy=True), monitor, num_sanity_val_steps=sanity_steps)
    assert_matches(first_report(monitor), expected(Net(noisy=True), PROBE) | {"cka_to_start": 1})


def test_no_checkpoint_is_ranked_by_the_first_report():
    class Looking(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            assert "fk_probe/trace" not in trainer.callback_metrics

    fit(Net(), monitor := fk.FeatureKernelMonitor(probe=8), Looking(), max_epochs=1)
    assert monitor.history.curve("probe", "trace")[0].tolist() == [0, 4]


class SetUpByItsFirstBatch(Net):
    def __init__(self):
        super().__init__()
        self.is_set_up = False

    def forward(self, x):
        if not self.is_set_up:
            self.body[0].bias.data -= self.body[0](x).mean(dim=0).detach()
            self.is_set_up = True
        return super().forward(x)


def test_the_probe_does_not_set_up_a_model():
    settings = {"num_sanity_val_steps": 0}
    fit(model := SetUpByItsFirstBatch(), fk.FeatureKernelMonitor(probe=loader(PROBE)), **settings)
    fit(plain := SetUpByItsFirstBatch(), **settings)
    assert torch.equal(weights(model), weights(plain))


@pytest.mark.parametrize(("probe", "rows"), [(1024, TRAIN), (loader(PROBE), PROBE)])
def test_a_module_with_no_forward(probe, rows):
    trainer = make_trainer(monitor := fk.FeatureKernelMonitor(probe=probe, drift=True))
    trainer.fit(model := WithTeacher(), loader(TRAIN))
    make_trainer().fit(plain := WithTeacher(), loader(TRAIN))
    assert all(map(torch.equal, model.state_dict().values(), plain.state_dict().values()))
    halved = TensorDataset(rows.tensors[0] / 2)
    assert_matches(trainer.callback_metrics, expected(model, halved), "fk_probe/")
    assert_matches(first_report(monitor), expected(WithTeacher(), halved))


def test_a_forward_that_stops_short_of_the_head():
    class Embedding(Net):
        def forward(self, x):
            return self.body(x)

        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self.head(self(batch[0])), batch[1])

    trainer = fit(model := Embedding(), fk.FeatureKernelMonitor(probe=1024), limit_val_batches=0)
    assert_matches(trainer.callback_metrics, expected(model, TRAIN), "fk_probe/")


def test_a_step_that_counts_is_run_and_its_count_put_back():
    class Counting(WithTeacher):
        def training_step(self, batch):
            return self.head(self.body(batch[0] * self.steps.add_(1))).sum()

    trainer = make_trainer(monitor := fk.FeatureKernelMonitor(probe=1024))
    trainer.fit(model := Counting(), loader(TRAIN, len(TRAIN)))
    assert model.steps == trainer.global_step
    assert_matches(first_report(monitor), expected(Counting(), TRAIN))


def changing(change):
    class Changing(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step((change(batch[0]), batch[1]), batch_idx)

    return Changing()


@pytest.mark.parametrize("validates", [False, True], ids=["alone", "prepared validation rows"])
def test_a_step_that_scales_its_inputs_scales_the_probes(validates):
    raw = loader(TensorDataset(255 * TRAIN.tensors[0], TRAIN.tensors[1]))
    model, monitor = changing(lambda x: x / 255), fk.FeatureKernelMonitor(probe=1024)
    logged = fit(model, monitor, train=raw, limit_val_batches=float(validates)).callback_metrics
    assert logged["fk_probe/trace"] == close(expected(model, TRAIN)["trace"])


def test_a_probe_that_was_scaled_beforehand_is_not_scaled_again():
    raw = loader(TensorDataset(255 * TRAIN.tensors[0], TRAIN.tensors[1]))
    model, monitor = changing(lambda x: x / 255), fk.FeatureKernelMonitor(probe=loader(PROBE))
    logged = fit(model, monitor, train=raw, limit_val_batches=0).callback_metrics
    assert logged["fk_probe/trace"] == close(expected(model, PROBE)["trace"])


def test_the_noise_of_a_training_step_is_left_out():
    model = changing(lambda x: x + torch.randn_like(x))
    logged = fit(model, fk.FeatureKernelMonitor(probe=1024)).callback_metrics
    assert logged["fk_probe/trace"] == close(expected(model, TRAIN)["trace"])


def test_of_a_batch_of_views_the_first_is_taken():
    class Siamese(Net):
        def training_step(self, batch, batch_idx):
            one, other = map(self, batch[0])
            return (one - other).square().mean()

    pairs = [((x, -x), label) for x, label in TRAIN]
    trainer = make_trainer(fk.FeatureKernelMonitor(probe=1024), limit_val_batches=0)
    trainer.fit(model := Siamese(), loader(pairs))
    truth = reference.spectrum(model.body(TRAIN.tensors[0]).detach())
    assert_matches(trainer.callback_metrics, truth, "fk_probe/")


def test_a_score_by_name_needs_no_labels_on_the_training_rows():
    class TwoViews(Net):
        def training_step(self, batch, batch_idx):
            return (self(batch[0]) - self(batch[0].flip(1))).square().mean()

    monitor = fk.FeatureKernelMonitor(probe=1024, metrics=["default", "knn_accuracy"])
    logged = fit(TwoViews(), monitor, limit_val_batches=0).callback_metrics
    assert "fk_probe/knn_accuracy" in logged
    assert "fk_train/alignment" not in logged
