"""Checkpoints: what they hold, and what is reported after one is loaded."""

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint

import lightning_fk as fk
from tests.support import reference
from tests.support.models import PROBE, TRAIN, VAL, Net, expected, first, fit, loader, make_trainer
from tests.support.processes import ROOT
from tests.support.reference import assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Be aware that when")


class History(Callback):
    """Each distinct `fk_train` report, as (rows, partial)."""

    def __init__(self, monitor):
        self.monitor, self.kernels, self.reports = monitor, [], []

    def on_train_batch_end(self, trainer, *_):
        kernel = self.monitor.latest.get("train")
        if kernel is not None and kernel not in self.kernels:
            self.kernels.append(kernel)
            self.reports.append((kernel.num_samples, trainer.callback_metrics["fk_train/partial"]))

    on_train_epoch_end = on_train_batch_end


def checkpoint_at(step, *callbacks):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    fit(Net(lr=0), saver, *callbacks, enable_checkpointing=True)
    return f"saved/step={step}.ckpt"


def resumed(path, *callbacks, **settings):
    trainer = make_trainer(*callbacks, **{"max_epochs": 3} | settings)
    trainer.fit(Net(lr=0), loader(TRAIN), loader(VAL), ckpt_path=path)
    return trainer


@pytest.mark.parametrize(
    ("step", "every_n_steps", "reports"),
    [
        (5, None, [(19, 0), (19, 0)]),
        (7, None, [(12, 1), (19, 0)]),
        (7, 3, [(8, 1), (12, 0), (11, 0)]),
        (6, 3, [(12, 0), (12, 0), (11, 0)]),
    ],
)
def test_a_resumed_epoch_counts_only_its_new_rows_and_says_so(step, every_n_steps, reports):
    def monitor():
        return fk.FeatureKernelMonitor(every_n_steps=every_n_steps, probe=loader(PROBE))

    history = History(second := monitor())
    trainer = resumed(checkpoint_at(step, monitor()), second, history)
    assert history.reports == reports
    # The loader starts again from its first batch.
    assert_matches(history.kernels[0].summary(), expected(Net(), first(TRAIN, reports[0][0])))
    assert_matches(trainer.callback_metrics, expected(Net(), VAL), "fk_val/")


def test_an_epoch_that_a_limit_cuts_short_is_marked():
    history = History(monitor := fk.FeatureKernelMonitor())
    fit(Net(), monitor, history, max_steps=7)
    assert history.reports == [(19, 0), (8, 1)]
    history = History(monitor := fk.FeatureKernelMonitor())
    fit(Net(), monitor, history, max_steps=5)
    assert history.reports == [(19, 0)]


def test_an_epoch_that_the_module_ends_early_is_marked():
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 and self.current_epoch == 0 else None

    history = History(monitor := fk.FeatureKernelMonitor())
    fit(Skipping(), monitor, history)
    assert history.reports == [(8, 1), (19, 0)]


def test_a_resumed_validation_pass_is_warned_of():
    class Saving(Net):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.save_checkpoint("middle.ckpt")

    fit(Saving(lr=0), max_epochs=1)
    with pytest.warns(UserWarning, match="resumed after 2 batches.*only a part"):
        trainer = resumed("middle.ckpt", fk.FeatureKernelMonitor())
    assert_matches(trainer.callback_metrics, expected(Net(), VAL), "fk_val/")


def all_three():
    return fk.FeatureKernelMonitor(), fk.SpectralRegularizer(), fk.SpectrumController(max_op_norm=1)


def test_a_checkpoint_is_plain_data_and_loads_without_the_callbacks():
    path = checkpoint_at(7, *all_three())
    states = torch.load(path, weights_only=True)["callbacks"]
    assert [state["version"] for key, state in states.items() if "Checkpoint" not in key] == [3, 2]
    assert resumed(path).global_step == 15


def test_the_callbacks_can_be_added_on_resuming():
    logged = resumed(checkpoint_at(7), *all_three()).callback_metrics
    assert_matches(logged, expected(Net(), TRAIN), "fk_train/")
    assert logged["fk_shaping/max_op_norm/value"] > 0


def test_the_stored_metrics_of_format_1_open_whole():
    """They saw the features of TRAIN, and the bound those of VAL as its holdout."""
    stored = torch.load(ROOT / "tests/formats/metrics-1.pt", weights_only=True)
    metrics = torch.nn.ModuleList(
        [fk.FeatureKernelSpectrum(), fk.RKHSNorm(), fk.OperatorNormBound()]
    )
    metrics.load_state_dict(stored)
    truth = expected(Net(), TRAIN, VAL)
    for metric, name in zip(metrics, ["eigenvalues", "rkhs_norm", "norm_bound"], strict=True):
        assert metric.compute().tolist() == reference.close(truth[name], name)
        assert not metric.state_dict()
        metric.persistent(True)
    torch.testing.assert_close(dict(metrics.state_dict()), stored, rtol=0, atol=0)

    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        metrics.load_state_dict(stored | {"0.format_version": torch.tensor(2)})
