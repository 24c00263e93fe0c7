"""The Tracker in a plain loop: the monitor's values, no harm, and clear words for misuse."""

import copy
import gc
import io
import weakref

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DistributedSampler
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from tests.support import pickled
from tests.support.drift import truth
from tests.support.handwritten import weights
from tests.support.loops import sgd, shaped, tracked
from tests.support.models import (
    PROBE,
    TRAIN,
    VAL,
    Net,
    count_hooks,
    expected,
    fit,
    loader,
    read_events,
    read_tensors,
)
from tests.support.reference import assert_matches
from tests.support.shaping import Block

X = VAL.tensors[0]


def assert_as_logged(values, trainer):
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    del logged["fk_train/partial"]  # A Tracker's reports cover what the user says.
    assert values == pytest.approx(logged, rel=1e-9, abs=1e-14)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"probe": loader(PROBE), "drift": True, "layers": "body.*", "metrics": "all"},
        {"probe": [PROBE.tensors[0]], "centered": True, "normalize": True, "ridge": 0.1},
        {"head": False, "layers": "body", "transform": pickled.doubled},
        {"mask": pickled.positive_rows, "max_rows": 3, "targets": lambda batch: batch[0][:, :2]},
    ],
    ids=["default", "labelled probe", "plain probe", "transform", "chosen rows"],
)
def test_the_values_are_the_monitors(options):
    tracker = fk.Tracker(model := Net(), **options)
    values = tracked(model, tracker, has_probe="probe" in options)
    monitor = fk.FeatureKernelMonitor(**options)
    assert_as_logged(values, fit(Net(), monitor))
    assert tracker.latest.keys() == monitor.latest.keys()
    assert any("linear_probe" in name for name in values)


def test_against_the_dense_formulas():
    tracker = fk.Tracker(model := Net(lr=1), probe=loader(PROBE), drift=True)
    values = tracked(model, tracker, has_probe=True)
    assert_matches(values, expected(model, VAL), "fk_val/")
    assert_matches(values, expected(model, PROBE, VAL), "fk_probe/")
    assert values["fk_probe/cka_to_start"] == truth(model)


def test_training_is_bit_identical_and_nothing_is_left_behind():
    train, val = list(loader(TRAIN)), list(loader(VAL))
    model = Net(noisy=True)
    tracker = fk.Tracker(model, layers="body.*", probe=loader(PROBE, shuffle=True), drift=True)
    tracked(model, tracker, train, val, has_probe=True)
    tracker.close()
    assert count_hooks(model) == 0
    assert torch.equal(weights(model), weights(shaped(Net(noisy=True), batches=train)))


def watch_all(tracker, model, source="val", rows=VAL):
    for batch in loader(rows):
        with torch.no_grad(), tracker.watch(source, batch):
            model(batch[0])


def test_only_calls_inside_a_block_count_and_a_failed_block_does_not():
    tracker = fk.Tracker(model := Net())

    def fail():
        with tracker.watch("val"):
            model(X)
            raise ZeroDivisionError

    model(X)
    with pytest.raises(ZeroDivisionError):
        fail()
    watch_all(tracker, model)
    model(X)
    assert_matches(tracker.report("val"), expected(model, VAL), "fk_val/")


def test_further_sources_and_the_holdout_of_all_of_them():
    tracker = fk.Tracker(model := Net(), probe=loader(PROBE))
    for source, rows in (("val", VAL), ("val/other", TRAIN), ("test", TRAIN)):
        watch_all(tracker, model, source, rows)
        assert_matches(tracker.report(source), expected(model, rows), f"fk_{source}/")
    assert tracker.report("probe")["fk_probe/holdout_samples"] == len(VAL) + len(TRAIN)


def test_weights_that_move_unwatched_are_never_mixed_with_earlier_ones():
    tracker = fk.Tracker(model := Net(), probe=loader(PROBE))
    for _ in range(2):
        watch_all(tracker, model)
        assert_matches(tracker.report("val"), expected(model, VAL), "fk_val/")
        shaped(model)
        values = tracker.report("probe")
        assert_matches(values, expected(model, PROBE) | {"holdout_samples": 0}, "fk_probe/")


def test_a_source_that_waits_for_its_report_keeps_its_own_weights_and_holds_no_other_back():
    tracker = fk.Tracker(model := Net())
    watch_all(tracker, model, "test")
    for _ in range(2):
        watch_all(tracker, shaped(model))
        assert_matches(tracker.report("val"), expected(model, VAL), "fk_val/")
    assert_matches(tracker.report("test"), expected(Net(), VAL), "fk_test/")


def test_weights_that_are_swapped_between_two_sources():
    def values(tracker, source):
        return {name.split("/")[-1]: value for name, value in tracker.report(source).items()}

    other = shaped(Net(lr=1), epochs=9)
    model = Net()
    tracker, alone = (fk.Tracker(net, probe=loader(TRAIN)) for net in (model, other))
    watch_all(tracker, model)
    model.load_state_dict(other.state_dict())
    watch_all(tracker, model, "val/swapped")
    watch_all(alone, other)
    assert_matches(values(tracker, "val"), expected(Net(), VAL))
    assert values(tracker, "val/swapped") == values(alone, "val")


def test_no_linear_probe_from_the_training_rows_if_other_weights_are_swapped_in():
    tracker = fk.Tracker(model := Net(), metrics="linear_probe_accuracy")
    assert "fk_val/linear_probe_accuracy" in tracked(model, tracker)
    model.load_state_dict(Net().state_dict())
    watch_all(tracker, model)
    with pytest.warns(UserWarning, match="validation uses other weights"):
        assert "fk_val/linear_probe_accuracy" not in tracker.report("val")


def test_one_trackers_probe_is_not_anothers_batch():
    model = Net()
    outer, inner = fk.Tracker(model), fk.Tracker(model, probe=loader(PROBE))
    with outer.watch("val"), inner.watch("val", VAL[:]):
        fk.feature_kernel(model, [X], progress=False)
        model(X)
    assert outer.report("val")["fk_val/num_samples"] == len(VAL)


def test_the_writer_gets_scalars_histograms_pictures_and_the_layout():
    with SummaryWriter("run") as writer:
        tracker = fk.Tracker(model := Net(), writer=writer, layers="body.0")
        values = tracked(model, tracker, epochs=3)
        tracker.close()
    events = read_events("run")
    assert {tag for tag in events["scalars"] if "dashboard" not in tag} == values.keys()
    curve = events["scalars"]["fk_val/rkhs_norm"]
    assert [event.step for event in curve] == [0, 1, 2]
    assert curve[-1].value == pytest.approx(values["fk_val/rkhs_norm"], rel=2e-7)
    assert "fk_train/body.0/spectrum" in events["histograms"]
    assert {"fk_val/spectrum_plot", "fk_val/depth_plot"} <= events["images"].keys()
    assert all(tag.startswith(("fk_val/", "fk_overview")) for tag in events["images"])
    assert read_tensors("run", "custom_scalars__config__")


def test_a_collapse_is_found():
    model, rows = Net(), torch.randn(64, 4, dtype=torch.float64)
    with SummaryWriter("run") as writer:
        tracker = fk.Tracker(model, writer=writer, figures=False)

        def report(scale):
            with tracker.watch("train"):
                model(scale * rows)
            tracker.report("train")

        report(1), report(1e-4)
        with pytest.warns(UserWarning, match="the scale has collapsed"):
            report(1e-4)
    assert b"collapsed" in read_tensors("run", "fk_findings/text_summary")[0]


def test_a_loop_that_scales_its_batches_is_asked_how_to_run_a_given_probe():
    def report(**options):
        tracker = fk.Tracker(model := Net(), probe=loader(PROBE), **options)
        with tracker.watch("train", batch := next(iter(loader(TRAIN)))):
            model(batch[0] / 255)
        return tracker.report("probe")["fk_probe/trace"]

    with pytest.warns(UserWarning, match="changes a batch.*probe_forward=.*that very function"):
        trace = report()
    assert report(probe_forward=lambda module, batch: module(batch[0])) == trace


def test_drift_goes_on_from_a_saved_state():
    def make(model):
        return fk.Tracker(model, probe=loader(PROBE), drift=True)

    tracker = make(model := Net(lr=1))
    tracked(model, tracker)
    torch.save(tracker.state_dict(), file := io.BytesIO())
    resumed = make(model := copy.deepcopy(model))
    with pytest.warns(UserWarning, match="holds no first features"):
        resumed.load_state_dict({})
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert tracked(model, resumed, has_probe=True)["fk_probe/cka_to_start"] == truth(model)


def test_a_compiled_model_keeps_its_names_and_its_graph():
    torch.compiler.reset()
    model = torch.compile(Net(), backend="aot_eager", fullgraph=True)
    tracker = fk.Tracker(model, "head", layers="body.0")
    values = tracked(model, tracker, optimizer=sgd(model))
    tracker.close()
    assert_as_logged(values, fit(Net(), fk.FeatureKernelMonitor(layers="body.0")))


def test_closing_one_tracker_leaves_another_able_to_tell_compiled_twins_apart():
    torch.compiler.reset()
    first, model = fk.Tracker(Net()), nn.Sequential(Block(), Block(), Block())
    for block in model:
        block.compile(backend="aot_eager", fullgraph=True)
    tracker = fk.Tracker(model, False, layers="1.linear")
    first.close()
    with tracker.watch("val"):
        model(X)
    assert tracker.report("val")["fk_val/1.linear/num_samples"] == len(X)
    tracker.close()


def test_fabric():
    fabric, net = Fabric(accelerator="cpu"), Net()
    model, optimizer = fabric.setup(net, sgd(net))
    train, val = fabric.setup_dataloaders(loader(TRAIN), loader(VAL))
    tracker = fk.Tracker(model, layers="body.0", probe=loader(PROBE))
    values = tracked(model, tracker, train, val, optimizer=optimizer, has_probe=True)
    monitor = fk.FeatureKernelMonitor(layers="body.0", probe=loader(PROBE))
    assert_as_logged(values, fit(Net(), monitor))
    sharded = fabric.setup_dataloaders(loader(PROBE, sampler=DistributedSampler(PROBE, 2, 0)))
    with pytest.raises(TypeError, match="before Accelerate or Fabric"):
        fk.Tracker(model, probe=sharded)


def test_a_tracker_that_is_dropped_does_not_keep_its_model():
    fk.Tracker(model := Net())
    reference = weakref.ref(model.head)
    del model
    gc.collect(), gc.collect()
    assert reference() is None


def enter(tracker, *args, **kwargs):
    with tracker.watch(*args, **kwargs):
        pass


def inside_a_block(action):
    def misuse(tracker):
        with tracker.watch("val"):
            action(tracker)

    return misuse


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda t: t.report("val"), r"nothing to report.*with tracker.watch\('val', batch\)"),
        (lambda t: (t.watch("train"), t.report("train")), "nothing to report"),
        (lambda t: (t.close(), enter(t, "val")), "`watch` was called after `close`"),
        (lambda t: (t.close(), t.close(), t.report("val")), "`report` was called after `close`"),
        (inside_a_block(lambda t: enter(t, "train")), "inside a `watch` block"),
        (inside_a_block(lambda t: t.report("val")), "inside a `watch` block"),
        (lambda t: enter(t, "validation"), "must be 'train', 'val' or 'test'"),
        (lambda t: enter(t, "val/"), "must be 'train'"),
        (lambda t: enter(t, VAL[:]), "must be 'train'"),
        (lambda t: enter(t, "probe"), "runs the probe itself"),
        (lambda t: t.report("probe"), "no probe.*`probe=`"),
        (lambda t: enter(t, "val", loader=loader(VAL)), "Pass both"),
        (lambda t: t.load_state_dict({"version": 1}), "not a Tracker's state"),
        (copy.deepcopy, r"cannot be copied.*state_dict"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        misuse(fk.Tracker(Net()))


def test_a_report_starts_afresh():
    tracker = fk.Tracker(model := Net())
    watch_all(tracker, model)
    tracker.report("val")
    with pytest.raises(RuntimeError, match="since its last report"):
        tracker.report("val")
    watch_all(tracker, model, rows=PROBE)
    assert_matches(tracker.report("val"), expected(model, PROBE), "fk_val/")


def test_a_block_in_which_the_model_never_ran():
    tracker = fk.Tracker(Net())
    enter(tracker, "val")
    with pytest.raises(RuntimeError, match=r"none of the watched modules ran.*inside the block"):
        tracker.report("val")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "body"}, "no argument 'layer'. Did you mean 'layers'"),
        ({"every_n_steps": 2}, "Call `report`"),
        ({"writer": "runs"}, "must be a SummaryWriter"),
        ({"head": "haed"}, "Did you mean 'head'"),
        ({"probe": [X[:, :3]], "drift": True}, "probe_forward="),
        ({"probe": loader(PROBE, 99, drop_last=True)}, "no batches"),
    ],
)
def test_bad_arguments_leave_no_hook(options, message):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=message):
        fk.Tracker(model, **options)
    assert count_hooks(model) == 0


def test_what_is_no_model_or_cannot_be_followed():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        fk.Tracker("head")
    with pytest.raises(ValueError, match="DataParallel is not supported"):
        fk.Tracker(nn.DataParallel(Net()))
    with pytest.raises(ValueError, match="TorchScript"):
        fk.Tracker(torch.jit.script(Net().body))
