"""A run's history, from the monitor and from real event files."""

import math
import pickle
import shutil
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from lightning_fk._output import board
from lightning_fk._output.board import log_dir_of
from tests.support.models import PROBE, TRAIN, VAL, Net, expected, fit, loader, make_trainer
from tests.support.processes import ROOT
from tests.support.reference import close
from tests.support.reports import CAUSE, ODD_NAMES, SYMPTOM, history_of, panels

FORMATS = ROOT / "tests" / "formats"


@pytest.fixture(autouse=True)
def _closing_figures():
    yield
    pyplot.close("all")


def new_monitor(**options):
    return fk.FeatureKernelMonitor(**{"probe": loader(PROBE), "figures": False, **options})


def table(history):
    frame = history.to_dataframe()
    return frame.sort_values(["source", "layer", "name", "step"], kind="stable", ignore_index=True)


def assert_same(found, truth, *, is_resumed=False):
    found, truth = table(found), table(truth)
    assert found.drop(columns="value").equals(truth.drop(columns="value"))
    if is_resumed:  # The last 1,000 training rows are then only those since the resume.
        found, truth = (frame[frame.name != "feature_shift"] for frame in (found, truth))
    # Event files hold float32.
    np.testing.assert_allclose(found.value, truth.value, rtol=2e-7, atol=1e-30)


def test_the_monitor_and_its_logs_give_the_same_history():
    metrics = ["default", {"my/own": lambda kernel: kernel.rank}]
    monitor = new_monitor(layers="body.0", metrics=metrics)
    others = new_monitor(name="fk_b"), fk.SpectralRegularizer("trace", 0)
    trainer = fit(model := Net(), monitor, *others, val=[loader(VAL), loader(TRAIN)], logger=True)
    loaded = fk.History.load(trainer.log_dir)
    assert_same(loaded, monitor.history)
    assert_same(fk.History.load("lightning_logs", name="fk_b"), others[0].history)
    frame = loaded.to_dataframe()
    assert list(frame.columns) == ["step", "source", "layer", "name", "value"]
    assert set(frame.source) == {"train", "val", "val/dataloader_1", "probe"}
    assert set(frame.layer) == {"", "body.0", "body.2", "head"}  # The last two are only blocks.
    for history in (loaded, monitor.history):
        first, _, last = history.spectra("probe")
        assert (first[0], last[0], last[1].tolist()) == (0, 9, [1, 2, 3, 4, 5])
        assert first[2].tolist() == close(expected(Net(), PROBE)["eigenvalues"])
        assert last[2].tolist() == close(expected(model, PROBE)["eigenvalues"])
        assert history.curve("val", "my/own", "body.0")[1].tolist() == [5, 5]


def test_a_named_loader_is_told_from_a_layer_and_a_wide_spectrum_is_thinned():
    model = torch.nn.ModuleDict({"a/b": torch.nn.Identity()})
    scales = torch.arange(600, 0, -1).double()
    with SummaryWriter("run") as writer:
        tracker = fk.Tracker(model, head=False, layers="a/b", writer=writer, figures=False)
        with tracker.watch("val/far"):
            model["a/b"](scales.diag())
        tracker.report("val/far", step=7)
        tracker.close()
    assert_same(loaded := fk.History.load("run"), tracker.history)
    ((step, indices, values),) = loaded.spectra("val/far", "a/b")
    assert (step, indices[0], indices[-1]) == (7, 1, 600)
    assert 50 < len(indices) <= 128
    assert values.tolist() == close((scales[indices - 1] ** 2 / 600).tolist())


@pytest.mark.parametrize("version", [None, "fixed"])
@pytest.mark.parametrize("is_same_monitor", [False, True])
def test_a_resumed_run_reads_as_one(version, is_same_monitor):
    """The first part went on past the checkpoint, with another learning rate."""

    class Straying(Net):
        def on_train_epoch_start(self):
            self.optimizers().param_groups[0]["lr"] = self.lr if self.current_epoch == 2 else 0.1

    def run(monitor, lr, epochs, checkpoint=None):
        saver = ModelCheckpoint("elsewhere", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        settings = {"logger": TensorBoardLogger("logs", version=version), "max_epochs": epochs}
        trainer = make_trainer(monitor, saver, enable_checkpointing=True, **settings)
        model.lr = lr
        trainer.fit(model, loader(TRAIN), loader(VAL), ckpt_path=checkpoint)
        return Path(trainer.log_dir)

    fit(Net(), whole := new_monitor(), max_epochs=4)
    model, monitor = Straying(), new_monitor()
    run(monitor, 3.0, 3)
    monitor = monitor if is_same_monitor else new_monitor()
    folder = run(monitor, 0.1, 4, "elsewhere/epoch=1.ckpt")
    assert_same(monitor.history, whole.history, is_resumed=True)
    shutil.move("logs", "moved")
    assert_same(fk.History.load(Path("moved", *folder.parts[1:])), whole.history, is_resumed=True)
    assert_same(fk.History.load("moved"), whole.history, is_resumed=True)


def test_a_resumed_run_whose_start_is_gone_says_so():
    fit(Net(), new_monitor(), logger=True).save_checkpoint("run.ckpt")
    trainer = make_trainer(monitor := new_monitor(), logger=True, max_epochs=3)
    trainer.fit(Net(), loader(TRAIN), loader(VAL), ckpt_path="run.ckpt")
    shutil.move("lightning_logs/version_0", "start")
    with pytest.warns(UserWarning, match="its start is missing"):
        assert fk.History.load(trainer.log_dir).curve("val", "trace")[0].tolist() == [14]
    with pytest.warns(UserWarning, match="starts at step 10"):
        assert monitor.history.curve("val", "trace")[0].tolist() == [14]
    both = fk.History.load("start", trainer.log_dir)
    assert both.curve("val", "trace")[0].tolist() == [4, 9, 14]


def written(folder, values, resumed=(0, None), **options):
    """Log a made-up run. Returns what its checkpoint would say of its logs, and its history."""
    with SummaryWriter(folder, **options) as writer:
        history = history_of(values, writer=writer, resumed=resumed)
    return log_dir_of([writer]), history


def traces(history):
    steps, values = history.curve("val", "trace")
    return dict(zip(steps.tolist(), values.tolist(), strict=True))


def test_a_run_that_reuses_a_folder_is_another_run():
    first, _ = written("shared", {1: 1.0, 2: 2.0})
    written("shared", {5: 7.0})
    assert traces(fk.History.load("shared")) == {5: 7}
    _, resumed = written("later", {3: 3.0}, (3, first))
    for history in (resumed, fk.History.load("later")):
        assert traces(history) == {1: 1, 2: 2, 3: 3}
    written("shared", {9: 9.0}, (9, None))  # from a checkpoint that had no logs
    assert traces(fk.History.load("shared")) == {9: 9}


def test_a_run_in_the_place_of_deleted_logs_is_not_taken_for_the_start():
    fit(Net(), new_monitor(), logger=True).save_checkpoint("run.ckpt")
    shutil.rmtree("lightning_logs")
    fit(Net(lr=1), new_monitor(), logger=True)
    trainer = make_trainer(monitor := new_monitor(), logger=True, max_epochs=3)
    trainer.fit(Net(), loader(TRAIN), loader(VAL), ckpt_path="run.ckpt")
    with pytest.warns(UserWarning, match="its start is missing"):
        assert list(traces(fk.History.load(trainer.log_dir))) == [14]
    with pytest.warns(UserWarning, match="starts at step 10"):
        assert list(traces(monitor.history)) == [14]


def test_a_branch_is_not_overwritten_by_what_its_trunk_did_later():
    trunk, _ = written("logs/trunk", {1: 1.0, 2: 2.0, 3: 3.0})
    branch, _ = written("logs/branch", {3: 30.0, 4: 40.0}, (3, trunk))
    written("logs/trunk", {2: 5.0, 3: 6.0, 4: 7.0}, (2, trunk))
    assert traces(fk.History.load("logs/trunk")) == {1: 1, 2: 5, 3: 6, 4: 7}
    for folders in (["logs/branch"], ["logs/branch", "logs/trunk"]):
        assert traces(fk.History.load(*folders)) == {1: 1, 2: 2, 3: 30, 4: 40}
    written("logs/trunk", {5: 50.0}, (5, branch))
    assert traces(fk.History.load("logs")) == {1: 1, 2: 2, 3: 30, 4: 40, 5: 50}


def test_a_monitor_that_is_reused_follows_the_checkpoint():
    fit(Net(), first := new_monitor(), logger=True).save_checkpoint("run.ckpt")
    fit(model := Net(lr=1), monitor := new_monitor(), logger=True)
    trainer = make_trainer(monitor, logger=True, max_epochs=3)
    trainer.fit(model, loader(TRAIN), loader(VAL), ckpt_path="run.ckpt")
    found = traces(monitor.history)
    assert {4: found[4], 9: found[9]} == pytest.approx(traces(first.history), rel=2e-7)


def test_two_monitors_each_find_their_start_and_a_second_fit_goes_on():
    def monitors():
        return new_monitor(), new_monitor(name="other")

    fit(Net(), *monitors(), logger=True).save_checkpoint("run.ckpt")
    trainer = make_trainer(*monitors(), logger=True, max_epochs=3)
    trainer.fit(model := Net(), loader(TRAIN), loader(VAL), ckpt_path="run.ckpt")
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, loader(TRAIN), loader(VAL))
    for name in ("fk", "other"):
        assert list(traces(fk.History.load(trainer.log_dir, name=name))) == [4, 9, 14, 19]


@pytest.mark.parametrize("source", ["train", "val"])
@pytest.mark.parametrize("later", [[], [55, 65]])
def test_purged_steps_are_gone_as_in_tensorboard(source, later):
    for number, (steps, purge) in enumerate([(range(0, 100, 10), None), (later, 45)]):
        with SummaryWriter("run", purge_step=purge, filename_suffix=f".{number}") as writer:
            tracker = fk.Tracker(model := Net(), writer=writer, figures=False, alerts=False)
            for step in steps:
                with tracker.watch(source):
                    model(VAL.tensors[0])
                tracker.report(source, step)
            tracker.close()
    assert fk.History.load("run").curve(source, "trace")[0].tolist() == [0, 10, 20, 30, 40, *later]


def tracked(folder, scales, state=None, sources=("train", "val")):
    """A closed Tracker, whose reports have a trace of scale², and its state after the second."""
    model, states = torch.nn.Sequential(torch.nn.Identity()), []
    with SummaryWriter(folder, filename_suffix=f".{scales}") as writer:
        tracker = fk.Tracker(model, False, layers="0", writer=writer, figures=False, alerts=False)
        if state is not None:
            tracker.load_state_dict(state)
        for scale in scales:
            for source in sources:
                with tracker.watch(source):
                    model(scale * torch.eye(2))
                tracker.report(source)
            states.append(tracker.state_dict())
        tracker.close()
    return tracker, states[:2][-1]


def scales(history):
    return np.sqrt(history.curve("val", "trace", "0")[1]).tolist()


# In the second, training is reported more often, so the two sources count other steps.
@pytest.mark.parametrize("sources", [("val",), ("train", "train", "val")])
@pytest.mark.parametrize("folder", ["shared", "later"])
def test_trackers_that_share_a_folder_are_two_runs_and_a_resumed_one_goes_on(folder, sources):
    _, state = tracked("shared", [1, 2], sources=sources)
    tracked("shared", [7], sources=sources)
    assert scales(fk.History.load("shared")) == [7]
    resumed, _ = tracked(folder, [3, 4], state, sources)
    for history in (resumed.history, fk.History.load(folder)):
        assert scales(history) == [1, 2, 3, 4]
        assert history.curve("val", "trace", "0")[0].tolist() == [0, 1, 2, 3]
        assert len(history.curve(sources[0], "trace", "0")[0]) == 4 * sources.count(sources[0])


@pytest.mark.parametrize("sources", [("val",), ("train", "val"), ("train", "train", "val")])
def test_what_a_tracker_reported_after_its_checkpoint_is_gone_when_it_resumes(sources):
    _, state = tracked("run", [1, 2, 9, 9], sources=sources)
    resumed, _ = tracked("run", [3], state, sources)
    assert scales(resumed.history) == scales(fk.History.load("run")) == [1, 2, 3]


def leg(state, *reports, writer=None):
    """The state and the training steps of a Tracker that goes on from `state` in "run"."""
    model = Net()
    with SummaryWriter("run", filename_suffix=f".{uuid.uuid4()}") as own:
        options = {"probe": loader(PROBE), "figures": False, "alerts": False}
        tracker = fk.Tracker(model, writer=writer or own, **options)
        tracker.load_state_dict(state)
        for source, step in reports:
            if source != "probe":
                with tracker.watch(source):
                    model(torch.randn(4, TRAIN.tensors[0].shape[1], dtype=torch.float64))
            tracker.report(source, step)
        state = tracker.state_dict()
        tracker.close()
    return state, tracker.history


def training_steps(history):
    return history.curve("train", "trace")[0].tolist()


@pytest.mark.parametrize("between", [[], [("val", None)], [("train", 250), ("probe", None)]])
def test_a_second_resume_keeps_all_curves(between):
    state, _ = leg({}, ("train", 100), ("val", None), ("train", 200))
    state, _ = leg(state, *between)
    _, history = leg(state, ("train", 300))
    steps = [100, 200, *(step for _, step in between if step), 300]
    assert training_steps(history) == training_steps(fk.History.load("run")) == steps


def test_a_tracker_that_never_reports_hides_no_run():
    leg({}, ("train", 100))
    leg({})
    assert training_steps(fk.History.load("run")) == [100]


def test_a_writer_whose_folder_cannot_be_read_costs_no_checkpoint():
    with pytest.warns(UserWarning, match="failed"):
        state, history = leg({}, ("train", 7), writer=mock.Mock())
    assert (state["run"]["step"], training_steps(history)) == (8, [7])


def test_a_tracker_goes_on_from_a_state_and_logs_with_no_identifier():
    with mock.patch.object(board, "write_start"):
        tracked("run", [1, 2], sources=["val"])
    state = fk.Tracker(Net(), probe=loader(PROBE), drift=True).state_dict()
    del state["run"]
    tracked("run", [3], state, ["val"])
    assert scales(fk.History.load("run")) == [1, 2, 3]


def test_a_step_that_is_raised_in_place():
    tracker, step = fk.Tracker(model := Net()), torch.tensor(0)
    for _ in range(3):
        with tracker.watch("val"):
            model(VAL.tensors[0])
        tracker.report("val", step.add_(1))
    tracker.close()
    assert list(traces(tracker.history)) == [1, 2, 3]


def test_runs_are_named_by_the_ends_of_their_folders():
    def names(*runs):
        return [text.get_text().partition(" (")[0] for text in fk.History.plot(*runs).texts]

    _, low = written("low/version_0", {1: 1.0})
    written("high/version_0", {1: 2.0})
    high, unnamed = pickle.loads(pickle.dumps(fk.History.load("high"))), history_of({1: 3.0})
    assert names(low, high, unnamed) == ["low/version_0", "high/version_0", "run 3"]
    assert names(low, low) == ["version_0 run 1", "version_0 run 2"]


def test_logs_whose_runs_have_identifiers():
    """Of the three runs that open `test_a_run_that_reuses_a_folder_is_another_run`."""
    assert traces(fk.History.load(FORMATS / "logs-3/later")) == {1: 1, 2: 2, 3: 3}
    assert traces(fk.History.load(FORMATS / "logs-3/shared")) == {5: 7}


def test_evaluations_join_a_run_and_a_new_run_replaces_it():
    trainer, model = make_trainer(monitor := new_monitor()), Net()
    trainer.validate(model, loader(VAL), verbose=False)
    trainer.fit(model, loader(TRAIN), loader(VAL))
    make_trainer(monitor).validate(model, loader(VAL), verbose=False)
    assert monitor.history.curve("val", "trace")[0].tolist() == [0, 4, 9, 10]
    fit(model, monitor, train=loader(TRAIN, 10))
    assert monitor.history.curve("val", "trace")[0].tolist() == [1, 3]


def test_an_epoch_of_one_batch_keeps_the_first_report():
    trainer = fit(Net(), new_monitor(), train=loader(TRAIN, 19), logger=True)
    steps, traces = fk.History.load(trainer.log_dir).curve("probe", "trace")
    assert steps.tolist() == [0, 0, 1]
    assert traces[0] == pytest.approx(expected(Net(), PROBE)["trace"], rel=2e-7)


def test_the_logs_of_release_0_1():
    """Of `fit(Net(lr=0), monitor)` with layers=["body.0"] and the loaders VAL and PROBE."""
    history, truth = fk.History.load(FORMATS / "logs-c74c7fe"), expected(Net(), PROBE)
    steps, values = history.curve("val/dataloader_1", "rkhs_norm")
    assert steps.tolist() == [4, 9]
    assert values == pytest.approx(truth["rkhs_norm"], rel=2e-7)
    assert history.curve("val/dataloader_1", "num_samples", "body.0")[1].tolist() == [11, 11]
    _, indices, values = history.spectra("val/dataloader_1")[-1]
    assert indices[-1] == 5
    assert abs(np.log10(values / np.array(truth["eigenvalues"])[indices - 1])).max() <= 1 / 8
    assert panels(history.plot())["Spectrum"].lines


def test_it_is_pickled_alone_and_with_its_monitor():
    fit(Net(lr=0), monitor := new_monitor())
    assert_same(pickle.loads(pickle.dumps(monitor)).history, monitor.history)
    assert_same(pickle.loads(pickle.dumps(monitor.history)), monitor.history)


def test_pickles_of_format_1():
    """The history and the monitor of `fit(Net(lr=0), monitor)` with probe=1024."""
    history, monitor = pickle.loads((FORMATS / "history-1-callback-1.pkl").read_bytes())
    truth = expected(Net(), TRAIN)
    for found in (history, monitor.history):
        assert found.curve("probe", "trace")[1].tolist() == close([truth["trace"]] * 3)
        assert found.spectra("probe")[0][2].tolist() == close(truth["eigenvalues"])
    assert monitor.latest["probe"].eigenvalues.tolist() == close(truth["eigenvalues"])
    assert fit(Net(), monitor).callback_metrics["fk_probe/num_samples"] == len(TRAIN)


def assert_all_same(found, truth):
    assert_same(found, truth)
    np.testing.assert_equal(found._curves.losses, truth._curves.losses)
    assert found._curves.findings == truth._curves.findings


@pytest.mark.parametrize("name", [*ODD_NAMES, "", "a, step 3, from b:"])
def test_findings_losses_and_blocks_come_back_from_the_logs_and_from_a_pickle(name):
    findings = {10: [], 20: [replace(CAUSE, module=name)], 30: [CAUSE, SYMPTOM]}
    values = {10: 0.5, 20: math.inf, 30: math.nan}
    with SummaryWriter("run") as writer:
        history = history_of(values, findings, writer, layers=["a", ""], blocks=[name, "a", "a/c"])
    assert history.findings == [CAUSE, SYMPTOM]
    assert history.curve("train", "weight_change", name)[1][:2].tolist() == [0.5, math.inf]
    assert_all_same(fk.History.load("run"), history)
    assert_all_same(pickle.loads(pickle.dumps(history)), history)


@pytest.mark.parametrize("later", [{}, {40: [CAUSE, SYMPTOM]}])
def test_findings_outlive_a_resume_unless_their_steps_are_trained_again(later):
    with SummaryWriter("first") as writer:
        undone = replace(CAUSE, kind="nonfinite")
        history_of({10: 1.0, 20: 2.0, 30: 9.0}, {20: [CAUSE], 30: [undone]}, writer)
    with SummaryWriter("second") as second:
        resumed = history_of({30: 3.0, 40: 4.0}, later, second, (21, log_dir_of([writer])))
    whole = history_of({10: 1.0, 20: 2.0, 30: 3.0, 40: 4.0}, {20: [CAUSE]} | later)
    for history in (resumed, fk.History.load("second"), pickle.loads(pickle.dumps(resumed))):
        assert_all_same(history, whole)


def test_a_pickle_of_format_2():
    history = pickle.loads((FORMATS / "history-2.pkl").read_bytes())
    assert history.findings == [CAUSE, SYMPTOM]
    assert_all_same(history, history_of({20: 1.0, 30: 2.0}, {30: [CAUSE, SYMPTOM]}))
    assert history.spectra("val")[-1][2].tolist() == close([0.5, 0.5])


def test_runs_are_laid_over_each_other_and_saved_as_pdf():
    histories = []
    for lr in (0.1, 1):
        fit(Net(lr=lr), monitor := new_monitor(layers="body.0", drift=True))
        histories.append(monitor.history)
    figure = histories[0].plot(histories[1], labels=["slow", r"$\fast_"])
    figure.savefig("runs.pdf")
    assert Path("runs.pdf").read_bytes().startswith(b"%PDF")
    found = panels(figure)
    norms = found["The head's norm and its bound"]
    assert [axes.get_yscale() for axes in (found["Spectrum"], found["Rank"], norms)] == ["log"] * 3
    assert found["Drift by layer"].get_legend()
    drawn = [list(line.get_ydata()) for line in norms.lines if line.get_label() == "rkhs_norm"]
    assert drawn == [list(history.curve("probe", "rkhs_norm")[1]) for history in histories]
    assert [text.get_text().split()[0] for text in figure.texts] == ["slow", r"$\fast_"]


def test_a_kernel_plots_its_spectrum():
    figure, axes = fk.FeatureKernel.from_features(torch.tensor([[2.0, 0], [0, 1]])).plot()
    assert axes.figure is figure
    assert list(axes.lines[0].get_ydata()) == [2, 0.5]


def test_what_is_said_of_bad_input(monkeypatch):
    for _ in range(2):
        fit(Net(), monitor := new_monitor(), logger=True, max_epochs=1)
    with pytest.raises(ValueError, match=r"holds 2 runs.*version_0.*version_1"):
        fk.History.load("lightning_logs")
    with pytest.raises(ValueError, match=r"no TensorBoard event file.*`name=`"):
        fk.History.load("lightning_logs", name="other")
    with pytest.raises(FileNotFoundError, match="no folder"):
        fk.History.load("nowhere")
    with pytest.raises(KeyError, match=r"no 'val/trce'.*val/trace"):
        monitor.history.curve("val", "trce")
    with pytest.raises(ValueError, match=r"ddp_spawn.*History.load"):
        new_monitor().history.plot()
    with pytest.raises(ValueError, match="one for each of the 2 runs"):
        monitor.history.plot(monitor.history, labels=["a"])
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        monitor.history.to_dataframe()
