"""The ways of setting up and calling a Trainer, on one process."""

import copy
import importlib
import io
import sys
import zipfile
from itertools import cycle

import pytest
import torch
import yaml
from pytorch_lightning import Callback, callbacks
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.tuner import Tuner
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

import lightning_fk as fk
from tests.support import reference
from tests.support.handwritten import Edited, weights
from tests.support.models import (
    PROBE,
    TRAIN,
    VAL,
    Net,
    expected,
    first,
    fit,
    loader,
    make_trainer,
    trained,
)
from tests.support.reference import assert_matches


class Reports(Callback):
    """After each validation pass, checks the monitor against the weights that were used."""

    def __init__(self, monitor):
        self.monitor, self.steps = monitor, []

    def on_validation_batch_end(self, trainer, model, *_):
        self.used = copy.deepcopy(model)

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking:
            assert_matches(self.monitor.latest["val"].summary(), expected(self.used, VAL))
            self.steps.append(trainer.global_step)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"val_check_interval": 2}, [2, 4, 7, 9]),
        ({"val_check_interval": 4, "check_val_every_n_epoch": None}, [4, 8]),
        ({"check_val_every_n_epoch": 2, "max_epochs": 4}, [10, 20]),
    ],
)
def test_each_validation_pass_is_reported(settings, steps):
    reports = Reports(monitor := fk.FeatureKernelMonitor())
    fit(Net(), monitor, reports, **settings)
    assert reports.steps == steps
    assert monitor.latest["train"].num_samples == len(TRAIN)


@pytest.mark.parametrize("kind", ["StochasticWeightAveraging", "EMAWeightAveraging"])
def test_weight_averaging(kind):
    if not hasattr(callbacks, kind):
        pytest.skip(f"This Lightning has no {kind}.")

    def averaging():
        options = {"swa_lrs": 0.05, "device": "cpu"} if kind[0] == "S" else {"decay": 0.5}
        return getattr(callbacks, kind)(**options)

    reports = Reports(monitor := fk.FeatureKernelMonitor(probe=loader(PROBE)))
    fit(watched := Net(noisy=True), averaging(), monitor, reports, max_epochs=4)
    fit(plain := Net(noisy=True), averaging(), max_epochs=4)
    assert len(reports.steps) >= 4
    assert torch.equal(weights(watched), weights(plain))


class Testable(Net):
    __test__ = False
    test_step = Net.validation_step


def test_fit_validate_and_test_in_any_order():
    model = Testable()
    trainer = make_trainer(fk.FeatureKernelMonitor(probe=loader(PROBE)), max_epochs=0)
    for stage in ("test", "validate", "fit", "test", "test", "fit", "validate", "test"):
        if stage == "fit":
            trainer.fit_loop.max_epochs += 1
            trainer.fit(model.train(), loader(TRAIN), loader(VAL))
        elif stage == "validate":
            trainer.validate(model, loader(VAL), verbose=False)
        else:
            trainer.test(model, [loader(TRAIN), loader(PROBE)], verbose=False)
        logged = trainer.callback_metrics
        if stage == "test":
            assert_matches(logged, expected(model, TRAIN), "fk_test/")
            assert_matches(logged, expected(model, PROBE), "fk_test/dataloader_1/")
            assert all(name.startswith("fk_test/") for name in logged)
        else:
            assert_matches(logged, expected(model, VAL), "fk_val/")
            assert_matches(logged, expected(model, PROBE, VAL), "fk_probe/")


def test_an_endless_stream_with_no_validation():
    class Endless(IterableDataset):
        def __iter__(self):
            return cycle(TRAIN[i] for i in range(8))

    trainer = make_trainer(
        fk.FeatureKernelMonitor(every_n_steps=2), max_epochs=-1, max_steps=7, limit_val_batches=0
    )
    trainer.fit(Net(lr=0), loader(Endless()))
    # The seventh step is reported too, though it is only half an interval.
    assert_matches(trainer.callback_metrics, expected(Net(), first(TRAIN, 4)), "fk_train/")
    steps, partial = trainer.callbacks[0].history.curve("train", "partial")
    assert (steps.tolist(), partial.tolist()) == ([1, 3, 5, 6], [0, 0, 0, 1])


class ManualLineSearch(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := Net.training_step(self, batch, batch_idx))
            return loss

        self.optimizers().step(closure)
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=3)


class CheckpointedGradientPenalty(Net):
    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        loss = checkpoint(lambda x: self(x).sin().sum(), x, use_reentrant=False)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    ("kind", "passes"), [(ManualLineSearch, 2), (CheckpointedGradientPenalty, 1)]
)
def test_repeats_within_a_step_do_not_count(kind, passes):
    logged = fit(kind(), fk.FeatureKernelMonitor()).callback_metrics
    assert logged["fk_train/num_samples"] == passes * len(TRAIN)


def test_a_checkpoint_of_a_step_is_ranked_by_that_steps_probe():
    saver = callbacks.ModelCheckpoint(
        "saved", monitor="fk_probe/trace", every_n_train_steps=5, save_top_k=-1
    )
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), every_n_steps=5)
    fit(Net(), monitor, saver, enable_checkpointing=True)
    assert len(saver.best_k_models) == 2
    for path, score in saver.best_k_models.items():
        assert score.item() == reference.close(
            expected(Net.load_from_checkpoint(path), PROBE)["trace"]
        )


def test_fast_dev_run():
    shapers = fk.SpectralRegularizer("capacity"), fk.SpectrumController(effective_rank=2)
    trainer = fit(
        model := Net(), fk.FeatureKernelMonitor(), *shapers, fast_dev_run=True, logger=True
    )
    assert_matches(trainer.callback_metrics, expected(model, first(VAL, 4)), "fk_val/")


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_the_tuner_leaves_no_trace(search):
    class Tunable(Net):
        batch_size = 4

        def train_dataloader(self):
            return loader(TRAIN, self.batch_size)

        val_dataloader = train_dataloader

    def run(tune):
        model, shaper = Tunable(), fk.SpectrumController(effective_rank=4)
        trainer = make_trainer(fk.FeatureKernelMonitor(), shaper, limit_val_batches=0)
        if tune and search == "lr_find":
            Tuner(trainer).lr_find(model, num_training=12, update_attr=False)
        elif tune:
            Tuner(trainer).scale_batch_size(model, max_trials=2)
            model.batch_size = 4
            trainer.fit_loop._combined_loader = None
        trainer.fit(model)
        return weights(model), dict(trainer.callback_metrics)

    torch.testing.assert_close(run(tune=True), run(tune=False), rtol=0, atol=0)


@pytest.mark.parametrize(
    "precision", ["64-true", "32-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed"]
)
@pytest.mark.filterwarnings("ignore:You passed `Trainer")
def test_every_precision(precision):
    class Collecting(Edited):
        def validation_step(self, batch, batch_idx):
            features = self.body(batch[0].to(self.dtype))
            self.head(features)
            self.metric.update(features)
            self.seen.append(features)

    model = Collecting().float()
    model.metric, model.seen = fk.FeatureKernelSpectrum(), []
    shapers = fk.SpectralRegularizer("isotropy"), fk.SpectrumController(effective_rank=3)
    settings = {"precision": precision, "max_epochs": 1, "num_sanity_val_steps": 0}
    logged = fit(model, fk.FeatureKernelMonitor(), *shapers, **settings).callback_metrics
    features = torch.cat(model.seen).double()
    head = (parameter.detach().double() for parameter in model.head.parameters())
    truth = reference.spectrum(features)
    assert_matches(logged, truth | reference.norms(features, *head), "fk_val/")
    assert model.metric.compute().tolist() == reference.close(truth["eigenvalues"])


class OnMps(torch.Tensor):
    """Claims to be on Apple's GPU, and like it has no float64. It needs no such hardware."""

    device, is_cpu = torch.device("mps"), False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.to and args[1:] == (torch.device("cpu"),):
            return result.as_subclass(torch.Tensor)
        assert not isinstance(result, torch.Tensor) or result.dtype != torch.float64
        return result


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("copies", [1, 2000])
def test_a_device_with_no_float64_accumulates_on_the_cpu(copies, normalize):
    features = torch.tensor([[2.0, 0.0], [0.0, 1.0]]).repeat(copies, 1).as_subclass(OnMps)
    metric = fk.FeatureKernelSpectrum(normalize=normalize)
    metric.update(features)
    kernel = fk.FeatureKernel.from_features(features, normalize=normalize)
    for eigenvalues in (metric.compute(), kernel.eigenvalues):
        assert type(eigenvalues) is torch.Tensor
        assert eigenvalues.tolist() == reference.close([0.5, 0.5] if normalize else [2, 0.5])


def test_two_monitors_at_once():
    other = fk.FeatureKernelMonitor(centered=True, probe=loader(PROBE), name="centred")
    logged = fit(model := Net(), fk.FeatureKernelMonitor(), other).callback_metrics
    assert_matches(logged, expected(model, VAL), "fk_val/")
    assert_matches(logged, expected(model, VAL, centered=True), "centred_val/")
    assert logged["fk_train/num_samples"] == logged["centred_train/num_samples"] == len(TRAIN)


def test_a_bare_callback_and_configure_callbacks():
    class Equipped(Net):
        def configure_callbacks(self):
            return fk.SpectralRegularizer("trace", 2)

    trainer = type(make_trainer())(
        callbacks=fk.FeatureKernelMonitor(),
        accelerator="cpu",
        max_epochs=2,
        enable_progress_bar=False,
    )
    trainer.fit(model := Equipped(), loader(TRAIN, 8), loader(VAL))
    assert torch.equal(weights(model), weights(trained(Net(), fk.SpectralRegularizer("trace", 2))))
    assert_matches(trainer.callback_metrics, expected(model, VAL), "fk_val/")


CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 2
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_fk.FeatureKernelMonitor
      init_args: {head: false, layers: ["net.0"], centered: true, max_width: null}
    - class_path: lightning_fk.SpectralRegularizer
      init_args: {penalty: trace, weight: 2, warmup: 3}
    - class_path: lightning_fk.SpectralRegularizer
      init_args: {penalty: isotropy, warmup: 1.0, mask: false}
    - class_path: lightning_fk.SpectrumController
      init_args: {effective_rank: 3}
"""


@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
def test_from_yaml(namespace, tmp_path, monkeypatch):
    class Module(importlib.import_module(namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(Net().body, Net().head)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "config.yaml").write_text(CONFIG)
    cli = importlib.import_module(f"{namespace}.cli").LightningCLI(
        Module, args=["--config", "config.yaml"], run=False, seed_everything_default=False
    )
    cli.trainer.fit(cli.model, loader(TRAIN, 8), loader(VAL))
    in_python = trained(
        Net(),
        fk.SpectralRegularizer("trace", 2, warmup=3),
        fk.SpectralRegularizer("isotropy", warmup=1.0),
        fk.SpectrumController(effective_rank=3),
    )
    assert torch.equal(weights(cli.model), weights(in_python))
    truth = reference.spectrum(in_python.body(VAL.tensors[0]).detach(), centered=True)
    assert_matches(cli.trainer.callback_metrics, truth, "fk_val/net.0/")


FUNCTIONS = f"""
class_path: lightning_fk.FeatureKernelMonitor
init_args:
  layers: [body]
  drift: true
  probe: {{class_path: {__name__}.ProbeLoader}}
  probe_forward: {__name__}.forward_on
  targets: {__name__}.labels_of
  mask: {__name__}.all_rows_of
  transform: {__name__}.doubled
  metrics: [default, {{width: {__name__}.width_of}}]
"""


class ProbeLoader(DataLoader):
    def __init__(self):
        super().__init__(PROBE, 4)


def forward_on(module, batch):
    module(batch[0])


def labels_of(batch):
    return batch[1]


def all_rows_of(batch):
    return torch.ones(len(batch[0]))


def doubled(output):
    return 2 * output


def width_of(kernel):
    return kernel.num_features


def test_a_probe_and_functions_with_no_annotations_from_yaml(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    trainer = {"callbacks": [yaml.safe_load(FUNCTIONS)], "max_epochs": 1, "accelerator": "cpu"}
    model = Net()

    def build() -> Net:
        return model

    cli = LightningCLI(build, args={"trainer": trainer}, run=False, seed_everything_default=False)
    cli.trainer.fit(model, loader(TRAIN, 8), loader(VAL))
    logged = cli.trainer.callback_metrics
    assert_matches(logged, expected(model, PROBE, VAL), "fk_probe/")
    assert logged["fk_val/body/trace"] == pytest.approx(4 * logged["fk_val/trace"])
    assert logged["fk_val/width"] == 5
    assert {"fk_probe/cka_to_start", "fk_val/alignment"} <= logged.keys()
    with pytest.raises(ValueError, match="In YAML"):
        fk.FeatureKernelMonitor(metrics=[f"{__name__}.width_of"])


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_and_a_copy_from_mid_run_export_and_keep_only_the_users_hooks():
    class Copier(Callback):
        def on_before_backward(self, trainer, model, loss):
            self.copy = copy.deepcopy(torch.nn.Sequential(model.body, model.head))
            with model.head.register_forward_hook(print):
                self.hooks = list(copy.deepcopy(model.head)._forward_hooks.values())
            self.saved = io.BytesIO()
            torch.save(model, self.saved)

    watching = fk.FeatureKernelMonitor(layers="body.*"), fk.SpectralRegularizer()
    model = trained(Net(), *watching, copier := Copier())
    assert copier.hooks == [print]
    archive = zipfile.ZipFile(copier.saved)
    assert b"lightning_fk" not in archive.read("archive/data.pkl")
    x = VAL.tensors[0]
    for network in (copier.copy, torch.nn.Sequential(model.body, model.head)):
        assert torch.equal(torch.jit.script(network)(x), network(x))
        assert torch.equal(torch.export.export(network, (x,)).module()(x), network(x))
