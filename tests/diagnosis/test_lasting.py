"""Findings on several ranks, in the logs, and after a resume."""

import pickle

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import TensorDataset

import lightning_fk as fk
from tests.support.digits import TRAINING, Task, diagnose, in_a_plain_loop
from tests.support.models import loader, make_trainer, read_tensors
from tests.support.processes import ROOT


def test_a_nan_on_the_last_rank_is_found_alike_on_all(launch):
    first, *others = launch.results("nan_on_the_last_rank")
    assert all(other == first for other in others)
    ((kind, module, step, message),) = first
    assert (kind, module, step) == ("nonfinite", "body.2", 7)
    assert "in the output of 'body.2'" in message


def test_a_shift_is_found_alike_on_all_ranks_which_may_watch_any_number_of_batches(launch):
    first, *others = launch.results("shift_with_uneven_batches")
    assert all(other == first for other in others)
    assert [kind for kind, *_ in first] == ["shift"]


def test_findings_outlast_a_resume_and_are_not_warned_of_again():
    saver = ModelCheckpoint("saved", save_last=True)
    settings = {"logger": True, "enable_checkpointing": True}
    before = diagnose(model := Task(lr=1), others=[saver], **settings).watcher
    assert pickle.loads(pickle.dumps(before)).findings == before.findings != []
    after = diagnose(model := Task(lr=1), epochs=5, path="saved/last.ckpt", logger=True)
    assert (after.watcher.findings, after.warnings) == (before.findings, [])
    assert after.watcher.history.findings == before.findings
    assert fk.History.load(model.trainer.log_dir).findings == before.findings
    text = read_tensors(model.trainer.log_dir, "fk_findings/text_summary")[-1]
    assert b"exploding at 'body.0'" in text
    # Loading weights to evaluate them does not change what was found.
    make_trainer(before).validate(model, loader(TensorDataset(*TRAINING), 704), "saved/last.ckpt")


def test_weight_change_goes_on_from_the_weights_before_a_resume():
    start = (model := Task()).head.weight.detach().clone()
    saver = ModelCheckpoint("saved", save_last=True)
    diagnose(model, epochs=1, others=[saver], enable_checkpointing=True)
    monitor = diagnose(model := Task(), epochs=2, path="saved/last.ckpt").watcher
    change = (model.head.weight - start).norm() / start.norm()
    assert monitor.history.curve("train", "weight_change", "head")[1][-1] == pytest.approx(
        change.item()
    )


def test_a_new_training_starts_with_no_findings():
    monitor = diagnose(model := Task(lr=3e-7)).watcher
    assert monitor.findings
    model.lr = 3e-3
    make_trainer(monitor, limit_val_batches=0).fit(model, loader(TensorDataset(*TRAINING), 704))
    assert monitor.findings == monitor.history.findings == []


def test_a_trackers_state_holds_its_findings():
    tracker = diagnose(model := Task(lr=1), loop=in_a_plain_loop).watcher
    torch.save(tracker.state_dict(), "state.pt")
    (resumed := fk.Tracker(model)).load_state_dict(torch.load("state.pt", weights_only=True))
    assert resumed.findings == resumed.history.findings == tracker.findings != []


def test_version_1_of_the_stored_diagnosis():
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3))
    tracker = fk.Tracker(model, head="1", metrics="weight_change")
    tracker.load_state_dict(torch.load(ROOT / "tests/formats/diagnosis-1.pt", weights_only=True))
    assert [(x.kind, x.module, x.step) for x in tracker.findings] == [("nonfinite", "0", 0)]
    nn.init.constant_(model[1].weight, 3)  # It was stored as 1.
    with tracker.watch("train"):
        model(torch.ones(1, 2))
    assert tracker.report("train")["fk_train/1/weight_change"] == 2
