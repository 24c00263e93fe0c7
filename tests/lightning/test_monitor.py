"""What the monitor measures, against features collected without it."""

import logging
import math

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support import reference
from tests.support.models import PROBE, TRAIN, VAL, Net, expected, fit, loader, make_trainer
from tests.support.reference import assert_matches, close


def test_one_line_reports_validation_and_names_the_head(caplog):
    model, monitor = Net(noisy=True), fk.FeatureKernelMonitor()
    with caplog.at_level(logging.INFO):
        logged = fit(model, monitor).callback_metrics
    truth = expected(model, VAL)
    assert_matches(logged, truth, "fk_val/")
    leading = [logged[f"fk_val/eigenvalue_{i}"].item() for i in range(1, 4)]
    assert leading == close(truth["eigenvalues"][:3])
    assert logged["fk_val/nonfinite_rows"] == 0
    assert monitor.latest.keys() == {"train", "val"}
    assert monitor.latest["val"].eigenvalues.tolist() == close(truth["eigenvalues"])
    assert "the head is 'head'" in caplog.text


def test_train_is_the_last_epochs_batches_as_they_passed():
    class Keeping(Net):
        def on_train_epoch_start(self):
            self.seen = []

        def training_step(self, batch, batch_idx):
            self.seen.append(self.body(batch[0]))
            return nn.functional.cross_entropy(self.head(input=self.seen[-1]), batch[1])

    model = Keeping(noisy=True)
    trainer = fit(model, fk.FeatureKernelMonitor(), accumulate_grad_batches=2)
    seen = torch.cat(model.seen)
    truth = reference.spectrum(seen) | reference.norms(seen, model.head.weight, model.head.bias)
    assert_matches(trainer.callback_metrics, truth, "fk_train/")


def test_options_reach_the_numbers():
    model = Net()
    other = fk.FeatureKernelMonitor("head", ridge=0.5, centered=True, num_eigenvalues=1, name="b")
    logged = fit(model, fk.FeatureKernelMonitor(probe=loader(PROBE)), other).callback_metrics
    assert_matches(logged, expected(model, VAL), "fk_val/")
    assert_matches(logged, expected(model, VAL, ridge=0.5, centered=True), "b_val/")
    assert [key for key in logged if key.startswith("b_val/eigen")] == ["b_val/eigenvalue_1"]


def test_a_layer_is_read_before_an_in_place_activation():
    model, monitor = Net(), fk.FeatureKernelMonitor(layers=["body.0"], probe=loader(PROBE))
    logged = fit(model, monitor).callback_metrics
    for source, dataset in (("val", VAL), ("probe", PROBE)):
        truth = reference.spectrum(model.body[0](dataset.tensors[0]))
        assert_matches(logged, truth, f"fk_{source}/body.0/")
        assert_matches(monitor.latest[f"{source}/body.0"].summary(), truth)
    assert "fk_train/body.0/trace" in logged
    assert "fk_val/body.0/rkhs_norm" not in logged


@pytest.mark.parametrize(
    ("shape", "layer", "to_rows"),
    [
        ((2, 2), lambda: nn.Linear(2, 3), lambda out: out.flatten(0, 1)),
        ((2, 2), lambda: nn.Conv1d(2, 3, 1), lambda out: out.mean(dim=2)),
        ((1, 2, 2), lambda: nn.Conv2d(1, 3, 1), lambda out: out.mean(dim=(2, 3))),
    ],
    ids=["tokens", "1d map", "2d map"],
)
def test_layers_without_a_head(shape, layer, to_rows):
    model = Net()
    model.body = nn.Sequential(nn.Unflatten(1, shape), layer().double())
    model.head = nn.Flatten()
    logged = fit(model, fk.FeatureKernelMonitor(False, layers="body.1")).callback_metrics
    truth = reference.spectrum(to_rows(model.body(VAL.tensors[0])))
    assert_matches(logged, truth, "fk_val/body.1/")
    assert "fk_val/trace" not in logged


def test_each_validation_loader_is_reported_on_its_own():
    model = Net()
    trainer = fit(model, fk.FeatureKernelMonitor(), val=[loader(VAL), loader(PROBE)])
    assert_matches(trainer.callback_metrics, expected(model, VAL), "fk_val/")
    assert_matches(trainer.callback_metrics, expected(model, PROBE), "fk_val/dataloader_1/")


def test_validate_before_and_after_fit():
    model, monitor = Net(noisy=True), fk.FeatureKernelMonitor(probe=loader(PROBE))
    trainer = make_trainer(monitor)
    (before,) = trainer.validate(model, loader(VAL), verbose=False)
    truth, first = expected(model, VAL), monitor.latest["val"]
    assert_matches(before, truth, "fk_val/")
    trainer.fit(model.train(), loader(TRAIN), loader(VAL))
    (after,) = trainer.validate(model, loader(VAL), verbose=False)
    assert_matches(after, expected(model, PROBE, holdout=VAL), "fk_probe/")
    assert_matches(first.summary(), truth)


class TwoViews(Net):
    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - self(-batch[0])).square().mean()


class Checkpointed(Net):
    def forward(self, x):
        return checkpoint(lambda x: self.head(self.body(x)).tanh(), x, use_reentrant=False)


class LBFGS(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3)


class Manual(Checkpointed):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()


class Jacobian(Net):
    def training_step(self, batch, batch_idx):
        slopes = torch.func.vmap(torch.func.jacrev(self))(batch[0])
        return super().training_step(batch, batch_idx) + slopes.square().mean()


class Peeking(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self(batch[0])


@pytest.mark.parametrize(
    ("kind", "passes"),
    [(TwoViews, 2), (Checkpointed, 1), (LBFGS, 1), (Manual, 2), (Jacobian, 1), (Peeking, 1)],
)
def test_only_the_forward_calls_of_a_step_count(kind, passes):
    logged = fit(kind(), fk.FeatureKernelMonitor()).callback_metrics
    assert logged["fk_train/num_samples"] == passes * len(TRAIN)


def test_a_compiled_model():
    model = Net()
    model.forward = torch.compile(model.forward, backend="eager")
    logged = fit(model, fk.FeatureKernelMonitor(probe=loader(PROBE))).callback_metrics
    assert_matches(logged, expected(model, VAL), "fk_val/")
    assert_matches(logged, expected(model, PROBE, VAL), "fk_probe/")
    assert logged["fk_train/num_samples"] == len(TRAIN)


def test_a_compiled_graph_that_reuses_its_outputs_memory():
    """CUDA graphs do, as under `mode="reduce-overhead"`."""

    def with_fixed_outputs(graph, _):
        held = {}

        def run(*inputs):
            outputs = enumerate(graph(*inputs))
            return [held.setdefault((i, x.shape), x.clone()).copy_(x) for i, x in outputs]

        return run

    model = Net()
    model.forward = torch.compile(model.forward, backend=with_fixed_outputs)
    trainer = make_trainer(fk.FeatureKernelMonitor())
    trainer.validate(model, loader(VAL, 2), verbose=False)
    assert_matches(trainer.callback_metrics, expected(model, VAL), "fk_val/")


def test_the_lightning_pytorch_namespace():
    class Unified(lightning.pytorch.LightningModule):
        forward, training_step = Net.forward, Net.training_step
        validation_step, configure_optimizers = Net.validation_step, Net.configure_optimizers

    model, parts = Unified(), Net()
    model.body, model.head, model.lr = parts.body, parts.head, parts.lr
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE))
    trainer = fit(model, monitor, trainer_class=lightning.pytorch.Trainer)
    assert_matches(trainer.callback_metrics, expected(model, PROBE, VAL), "fk_probe/")


def test_weights_swapped_in_for_validation_are_measured_and_give_no_holdout():
    class Swap(pl.Callback):
        def on_validation_epoch_start(self, trainer, module):
            for parameter in module.parameters():
                parameter.data.neg_()

        on_validation_epoch_end = on_validation_epoch_start

    model, swap = Net(), Swap()
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), targets=False)
    logged = fit(model, swap, monitor).callback_metrics
    assert logged["fk_probe/holdout_samples"] == 0
    assert_matches(logged, expected(model, PROBE), "fk_probe/")
    swap.on_validation_epoch_start(None, model)
    assert_matches(logged, expected(model, VAL), "fk_val/")


def spoilt(dataset, rows):
    x, y = dataset.tensors
    return TensorDataset(torch.cat([x, torch.full((rows, 4), torch.nan)]), torch.cat([y, y[:rows]]))


def test_nonfinite_rows_are_counted_and_warned_of_once():
    model = Net()
    with pytest.warns(UserWarning, match="NaN or inf") as caught:
        trainer = fit(model, fk.FeatureKernelMonitor(), val=loader(spoilt(VAL, 2)))
    assert sum("NaN or inf" in str(warning.message) for warning in caught) == 1
    assert trainer.callback_metrics["fk_val/nonfinite_rows"] == 2
    assert_matches(trainer.callback_metrics, expected(model, VAL), "fk_val/")


def test_a_diverged_run_goes_on():
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE))
    with pytest.warns(UserWarning, match="NaN or inf"):
        trainer = fit(Net(), monitor, train=loader(spoilt(TRAIN, 1)), logger=True)
    logged = trainer.callback_metrics
    assert trainer.current_epoch == 2
    assert (logged["fk_val/num_samples"], logged["fk_val/nonfinite_rows"]) == (0, len(VAL))
    for name in ("op_norm", "effective_rank", "rkhs_norm", "norm_bound", "head_outside_span"):
        assert math.isnan(logged[f"fk_val/{name}"]), name


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_nested_tensors_of_a_transformer_encoder():
    class Encoding(Net):
        def forward(self, x):
            tokens = torch.stack([x, -x, 2 * x], dim=1)
            padded = torch.tensor([False, False, True]).expand(len(x), 3)
            return self.body(tokens, src_key_padding_mask=padded)

    model = Encoding()
    model.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    monitor = fk.FeatureKernelMonitor(False, layers=["body.layers.0"])
    (logged,) = make_trainer(monitor).validate(model.double(), loader(VAL), verbose=False)
    with torch.no_grad():
        rows = model.eval()(VAL.tensors[0])[:, :2].flatten(0, 1)
    assert logged["fk_val/body.layers.0/num_samples"] == len(rows)
    assert logged["fk_val/body.layers.0/op_norm"] == close(reference.spectrum(rows)["op_norm"])


def test_an_activation_has_the_feature_axis_of_the_layer_before_it():
    model = Net()
    model.body = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 7, 1).double(), nn.ReLU())
    model.head = nn.Flatten()
    logged = fit(model, fk.FeatureKernelMonitor(False, layers=["body.2"])).callback_metrics
    truth = reference.spectrum(model.body(VAL.tensors[0]).mean(dim=2))
    assert_matches(logged, truth, "fk_val/body.2/")


def test_an_unclear_feature_axis_is_warned_of_and_the_remedy_works():
    model = Net()
    model.body = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 4, 1).double(), nn.ReLU())
    model.head = nn.Flatten()
    with pytest.warns(UserWarning, match=r"'body\.2' is read as \(batch, tokens, d\).*dim=2"):
        fit(model, fk.FeatureKernelMonitor(False, layers=["body.2"]))
    transform = {"body.2": lambda out: out.mean(dim=2)}
    trainer = fit(model, fk.FeatureKernelMonitor(False, layers=["body.2"], transform=transform))
    truth = reference.spectrum(model.body(VAL.tensors[0]).mean(dim=2))
    assert_matches(trainer.callback_metrics, truth, "fk_val/body.2/")
