"""Values and messages that could mislead are right, or are left out with the reason."""

import enum
import io
import pickle
import sys

import numpy as np
import pytest
import torch
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torch.utils.data import TensorDataset

import lightning_fk as fk
from lightning_fk._probe.fingerprints import fingerprints
from tests.support import dense, zoo
from tests.support.models import (
    PROBE,
    TRAIN,
    VAL,
    Net,
    data,
    fit,
    loader,
    make_trainer,
    read_events,
)
from tests.support.reference import assert_matches, close


def joined(*sets):
    return TensorDataset(*map(torch.cat, zip(*(part.tensors for part in sets), strict=True)))


@pytest.mark.parametrize(
    "probe",
    [
        loader(VAL, 5, shuffle=True),
        loader(joined(PROBE, TensorDataset(*VAL[3:6]))),
        [{"x": VAL.tensors[0], "labels": VAL.tensors[1]}],
        [VAL.tensors[0]],
    ],
    ids=["all", "some", "as a dict", "unlabelled"],
)
def test_a_probe_that_holds_validation_rows(probe):
    with pytest.warns(UserWarning, match=r"probe holds (13|3) of the samples of 'val'") as caught:
        trainer = fit(
            Net(), fk.FeatureKernelMonitor(probe=probe), val=[loader(VAL), loader(data(9, 7))]
        )
    logged = trainer.callback_metrics
    assert sum("probe holds" in str(warning.message) for warning in caught) == 1
    is_fitted_on_the_probe = not isinstance(next(iter(probe)), torch.Tensor)
    assert ("fk_val/linear_probe_accuracy" in logged) != is_fitted_on_the_probe
    assert "fk_val/dataloader_1/linear_probe_accuracy" in logged
    assert logged["fk_probe/holdout_samples"] == 9


def test_one_duplicate_in_large_sets_is_no_overlap():
    val, probe = data(200, 5), data(200, 6)
    probe.tensors[0][0] = val.tensors[0][0]
    trainer = fit(Net(), fk.FeatureKernelMonitor(probe=loader(probe, 50)), val=loader(val, 50))
    assert trainer.callback_metrics["fk_probe/holdout_samples"] == 200


def test_a_sample_is_known_whatever_its_padding_and_its_batch():
    ids, mask = torch.randint(2, 9, (500, 12)), (torch.arange(12) < 9).expand(500, 12).long()
    long = fingerprints({"attention_mask": mask, "ids": ids.masked_fill(mask == 0, 1)})
    short = fingerprints({"ids": ids[:5, :9], "attention_mask": mask[:5, :9], "labels": ids[:5]})
    assert torch.equal(long[:5], short)
    assert len(long.unique()) == len(ids[:, :9].unique(dim=0))
    for x in (torch.eye(300).double(), torch.eye(300).half(), torch.rand(300, 3, 64, 64)):
        assert len(fingerprints(x).unique()) == 300


def test_no_alert_compares_validation_with_a_batch_under_dropout():
    class Dropping(Net):
        def __init__(self):
            super().__init__(lr=0)
            self.body = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 64), nn.Dropout()).double()
            self.head = nn.Linear(64, 8).double()

    rows = loader(data(256), 64)
    monitor = fk.FeatureKernelMonitor(centered=True, targets=False)
    logged = fit(Dropping(), monitor, train=rows, val=rows, max_epochs=3).callback_metrics
    assert logged["fk_val/effective_rank"] == close(1)
    assert logged["fk_train/effective_rank"] > 10


def test_a_monitor_forgets_another_model_but_not_its_own():
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), drift=True, metrics=["rankme"])
    with pytest.warns(UserWarning, match="Too few rows"):
        fit(model := Net(), monitor)
    (again,) = make_trainer(monitor).validate(model, loader(VAL), verbose=False)
    assert "fk_probe/cka_to_start" in again
    assert "train" in monitor.latest
    with pytest.warns(UserWarning, match="Too few rows"):
        (other,) = make_trainer(monitor).validate(Net(), loader(VAL), verbose=False)
    assert "fk_probe/cka_to_start" not in other
    assert monitor.latest.keys() == {"val", "probe"}


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("nc1", {"targets": lambda batch: batch[0]}, "targets are floats"),
        ("linear_probe_accuracy", {"targets": lambda batch: batch[0]}, "targets are floats"),
        ("linear_probe_r2", {}, "targets are classes"),
    ],
)
def test_a_named_metric_for_other_targets(name, options, reason):
    with pytest.warns(UserWarning, match=f"{name}.*{reason}"):
        fit(Net(), fk.FeatureKernelMonitor(metrics=[name], **options))


def test_a_named_metric_with_no_validation_or_no_head():
    with pytest.warns(UserWarning, match="linear_probe_accuracy.*needs validation"):
        fit(Net(), fk.FeatureKernelMonitor(metrics="linear_probe_accuracy"), limit_val_batches=0)
    with pytest.warns(UserWarning, match="rkhs_norm.*has no head"):
        make_trainer(fk.FeatureKernelMonitor(metrics="rkhs_norm")).fit(
            zoo.Embedder(), zoo.batches()
        )


def of_raw_rows(x, y, **options):
    model, rows = Net(lr=0), loader(TensorDataset(x, y), 16)
    model.body, model.head = nn.Identity(), nn.Linear(4, 3).double()
    monitor = fk.FeatureKernelMonitor(probe=rows, drift=True, **options)
    (trainer := make_trainer(monitor, max_epochs=1, limit_val_batches=0)).fit(model, rows)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


@pytest.mark.parametrize("scale", [1e-120, 1e-85, 1e76, 1e120])
def test_extreme_scales(scale):
    x, y = data(64).tensors
    logged, truth = of_raw_rows(scale * x, y), dense.with_labels(x, y)
    assert_matches(logged, truth, "fk_probe/")
    assert logged["fk_probe/cka_to_start"] == close(1)
    regression = of_raw_rows(scale * x, y, targets=lambda batch: batch[0][:, :2])
    assert regression["fk_probe/alignment"] == close(dense.cka(x, x[:, :2]))


def test_a_large_mean():
    x, y = data(64).tensors
    x = 1e-3 * x + 1e8
    truth = dense.with_labels(x - 1e8, y)
    assert_matches(of_raw_rows(x, y), truth, "fk_probe/")


def test_a_layer_with_the_name_of_a_loader():
    model = Net()
    model.dataloader_1 = model.body[0]
    monitor = fk.FeatureKernelMonitor(layers="dataloader_1")
    with pytest.warns(UserWarning, match="logged as 'val/dataloader_1_loader'"):
        logged = fit(model, monitor, val=[loader(VAL), loader(PROBE)]).callback_metrics
    assert logged["fk_val/dataloader_1/num_samples"] == len(VAL)
    assert logged["fk_val/dataloader_1_loader/num_samples"] == len(PROBE)


def test_false_on_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train"])
    given = "head=false", "layers=[body]", "mask=false", "targets=false"
    flags = ["--trainer.callbacks+=lightning_fk.FeatureKernelMonitor", "--trainer.max_epochs=1"]
    flags += [f"--trainer.callbacks.{flag}" for flag in given]
    cli = LightningCLI(Net, args=flags, run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, loader(TRAIN))
    assert "fk_train/body/trace" in cli.trainer.callback_metrics
    assert "fk_train/trace" not in cli.trainer.callback_metrics


@pytest.mark.parametrize("hook", ["training_step", "epoch_end"])
def test_curves_are_on_the_axis_that_the_user_logs(hook):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            if hook == "training_step":
                self.log("step", 100.0 * self.current_epoch)
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            if hook == "epoch_end":
                self.log("step", 100.0 * self.current_epoch)

        on_validation_epoch_end = on_train_epoch_end

    callbacks = fk.FeatureKernelMonitor(), fk.SpectralRegularizer("trace")
    events = read_events(fit(Counting(), *callbacks, max_epochs=3, logger=True).log_dir)
    names = ["fk_train/trace", "fk_val/trace"] + ["fk_shaping/trace/value"] * (hook != "epoch_end")
    for curve in [events["histograms"]["fk_val/spectrum"], *map(events["scalars"].get, names)]:
        assert [event.step for event in curve] == [0, 100, 200]


def test_wide_targets_are_refused_before_their_moments_are_made():
    monitor = fk.FeatureKernelMonitor(targets=lambda batch: torch.zeros(len(batch[0]), 500_000))
    with pytest.raises(ValueError, match=r"500,000 floats.*`argmax`"):
        (trainer := make_trainer(monitor)).fit(Net(), loader(TRAIN), loader(VAL))
    assert trainer.global_step == 0


class Part(str, enum.Enum):
    HEAD = "head"
    BODY = "body"


class Tagged(torch.Tensor):
    pass


def test_state_is_plain_whatever_the_types_of_the_arguments_and_the_features():
    class Tagging(Net):
        def forward(self, x):
            return super().forward(x.as_subclass(Tagged))

    places = {
        "head": Part.HEAD,
        "centered": np.True_,
        "max_rows": np.int64(9),
        "name": np.str_("a"),
    }
    monitor = fk.FeatureKernelMonitor(
        **places, layers=np.array(["body"]), probe=[PROBE[:]], drift=True, ridge=np.float32(1)
    )
    shaping = [
        fk.SpectrumController(effective_rank=np.float32(3), **places),
        fk.SpectrumController(max_op_norm=np.float64(0.1), layers=[Part.BODY]),
    ]
    fit(Tagging(), monitor, *shaping).save_checkpoint("a.ckpt")
    assert len(torch.load("a.ckpt", weights_only=True)["callbacks"]) == 3
    monitor.latest["val"].save("kernel.pt")
    assert repr(fk.FeatureKernel.load("kernel.pt")) == repr(monitor.latest["val"])
    tools = [
        fk.RKHSNorm(np.float32(1)),
        fk.FeatureKernelSummary(np.str_("trace"), centered=np.True_),
    ]
    for tool in (monitor, *shaping):
        torch.save(tool, file := io.BytesIO())
        with torch.serialization.safe_globals([type(tool)]):
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert b"numpy" not in pickle.dumps(tools)
