"""What is drawn, when, and the layout of TensorBoard's Custom Scalars tab."""

import io
import re
import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.plugins.custom_scalar import layout_pb2
from torch.utils.tensorboard import SummaryWriter

import lightning_fk as fk
from lightning_fk._output import board
from lightning_fk._output.curves import Report
from lightning_fk._output.pictures import Gallery, keep_evenly
from tests.support.models import (
    PROBE,
    VAL,
    Net,
    fit,
    loader,
    make_trainer,
    read_events,
    read_tensors,
)
from tests.support.reference import close
from tests.support.reports import history_of


@pytest.mark.parametrize(
    ("source", "probe", "settings"),
    [
        ("val", loader(PROBE), {}),
        ("probe", loader(PROBE), {"limit_val_batches": 0}),
        ("train", None, {"limit_val_batches": 0}),
    ],
)
def test_one_source_is_drawn_up_to_the_last_epoch(source, probe, settings):
    monitor = fk.FeatureKernelMonitor(layers="body.0", probe=probe)
    images = read_events(fit(Net(), monitor, logger=True, **settings).log_dir)["images"]
    names = ("spectrum_plot", "body.0/spectrum_plot", "head_energy_plot", "depth_plot")
    assert images.keys() == {f"fk_{source}/{name}" for name in names} | {"fk_overview"}
    for *_, last in images.values():
        assert last.step == 9
        pixels = np.asarray(Image.open(io.BytesIO(last.encoded_image_string)))
        assert (pixels == (31, 119, 180)).all(axis=2).any(), "no blue line"


def test_an_interrupted_run_is_drawn_too():
    class Failing(Net):
        def on_train_epoch_start(self):
            assert self.current_epoch < 1

    with pytest.raises(AssertionError):
        fit(model := Failing(), fk.FeatureKernelMonitor(), logger=True)
    assert read_events(model.trainer.log_dir)["images"]["fk_val/spectrum_plot"][-1].step == 4


def lines_of(gallery, tag):
    (draw,) = [draw for name, _, draw in gallery.due(is_last=True) if name == tag]
    draw(figure := Figure())
    return {line.get_label(): line for line in figure.axes[0].lines}


def test_the_heads_energy_and_the_ranks_by_depth():
    features, weight = torch.diag(torch.tensor([1.0, 2.0])), torch.tensor([[4.0, 3.0]])
    head = fk.FeatureKernel.from_features(features, weight=weight)
    kernels = {"first": fk.FeatureKernel.from_features(torch.eye(3)), "": head}
    (gallery := Gallery()).add("val", kernels, 0, has_norms=True)
    lines = lines_of(gallery, "val/head_energy_plot")
    assert list(lines["weights"].get_ydata()) == close([9 / 25, 1])
    assert list(lines["output"].get_ydata()) == close([36 / 52, 1])
    gallery.add("val", kernels, 1, has_norms=True)
    ranks = lines_of(gallery, "val/depth_plot")["rankme"].get_xdata()
    assert list(ranks) == close([3, 3 / 2 ** (2 / 3)])


@pytest.mark.parametrize(("epoch", "drawn"), [(0.01, 0), (1, 19), (100, 1000)])
def test_drawing_is_rationed(epoch, drawn):
    """On a made-up clock, by which a picture takes 1."""
    now, steps = [0.0], []
    gallery, kernels = Gallery(lambda: now[0]), {"": fk.FeatureKernel.from_features(torch.eye(2))}
    for step in range(1000):
        now[0] += epoch
        gallery.add("val", kernels, step, has_norms=False)
        for _, at, _ in gallery.due(is_last=False):
            now[0] += 1
            steps.append(at)
    assert drawn <= len(steps) <= 0.02 * now[0]
    assert [*steps, *(at for _, at, _ in gallery.due(is_last=True))][-1] == 999


def test_the_history_behind_the_picture_is_bounded_and_even():
    kept = {}
    for step in range(1000):
        kept = keep_evenly(kept, step)
        assert min(step + 1, 8) <= len(kept) <= 13
    assert [*kept.values()] == [*range(0, 1000, 128), 999]


def test_the_users_matplotlib_state_is_left_alone():
    def state():
        return (
            pyplot.get_fignums(),
            pyplot.gcf(),
            matplotlib.get_backend(),
            dict(matplotlib.rcParams),
        )

    figure = pyplot.figure()
    before = state()
    assert read_events(fit(Net(), fk.FeatureKernelMonitor(), logger=True).log_dir)["images"]
    assert state() == before
    assert not figure.axes
    pyplot.close(figure)


def test_without_matplotlib_it_is_said_once_how_to_get_pictures(monkeypatch, information):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    trainer = fit(Net(), fk.FeatureKernelMonitor(), logger=True)
    assert sum("pip install matplotlib" in line for line in information) == 1
    assert not read_events(trainer.log_dir)["images"]
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        fk.FeatureKernelSpectrum().plot(torch.ones(2))


def test_the_metrics_plot():
    features, weight = torch.diag(torch.tensor([1.0, 2.0])), torch.tensor([[4.0, 3.0]])
    spectrum = fk.FeatureKernelSpectrum()
    values = spectrum(features)
    figure, axes = spectrum.plot()
    assert axes.figure is figure
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert list(axes.lines[0].get_ydata()) == [2, 0.5]
    assert len(spectrum.plot([2 * values, values], ax=Figure().subplots())[1].lines) == 2

    for metric, arguments in [
        (fk.RKHSNorm(), [weight]),
        (fk.RKHSNorm(reduction="none"), [weight]),
        (fk.OperatorNormBound(), [weight]),
    ]:
        value = metric(features, *arguments)
        assert metric.plot()[1].lines[0].get_ydata().item() == value.item()
    (summary := fk.FeatureKernelSummary(["trace", "op_norm"])).update(features)
    drawn = {line.get_label(): line.get_ydata().item() for line in summary.plot()[1].lines}
    assert drawn == {"trace": 2.5, "op_norm": 2}
    pyplot.close("all")


def charts(trainer):
    """The tags that each chart of the last layout shows."""
    layout = read_tensors(trainer.log_dir, "custom_scalars__config__")[-1]
    tags = read_events(trainer.log_dir)["scalars"]
    return {
        (section.title, chart.title): {
            tag for tag in tags if any(re.match(p, tag) for p in chart.multiline.tag)
        }
        for section in layout_pb2.Layout.FromString(layout).category
        for chart in section.chart
    }


def test_the_layout_serves_two_monitors_and_a_later_test():
    class Twins(Net):
        test_step = Net.validation_step

        def __init__(self):
            super().__init__()
            self.body_0 = torch.nn.Identity()  # which the pattern body.0 would match

        def forward(self, x):
            return super().forward(self.body_0(x))

    trainer = make_trainer(
        fk.FeatureKernelMonitor(layers=["body.0", "body_0"], figures=False),
        fk.FeatureKernelMonitor(name="other", figures=False),
        logger=True,
    )
    trainer.fit(model := Twins(), loader(PROBE), loader(VAL))
    trainer.test(model, loader(VAL), verbose=False)
    found = charts(trainer)
    assert all(found.values())
    assert found["fk: At a glance", "rankme"] == {"fk_val/rankme"}
    assert found["other: The head's norm and its bound", "rkhs_norm"] == {"other_val/rkhs_norm"}
    layers = {f"fk_val/{layer}effective_rank" for layer in ("body.0/", "body_0/", "")}
    assert found["fk: By layer", "effective_rank"] == layers


def test_the_first_charts_and_the_first_group_have_the_trusted_curves():
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), layers="body.*", figures=False)
    found = charts(trainer := fit(Net(), monitor, logger=True))
    score = "linear_probe_accuracy"
    first = [(title, tags) for (at, title), tags in found.items() if at == "fk: At a glance"]
    assert first[-3:] == [
        (score, {f"fk_probe/{score}", f"fk_val/{score}"}),
        *((name, {f"fk_probe/{name}"}) for name in ("rankme", "steady_residual")),
    ]
    assert max(map(len, found.values())) == 4
    scalars = read_events(trainer.log_dir)["scalars"]
    assert min(tag for tag in scalars if tag.startswith("fk_")).startswith("fk_dashboard/")
    copies = {
        re.sub(r"dashboard/trusted/([a-z]+)_", r"\1/", tag): points
        for tag, points in scalars.items()
        if tag.startswith("fk_dashboard/") and "/losses/" not in tag
    }
    assert copies.keys() == set().union(*(tags for _, tags in first[-3:]))
    for tag, points in copies.items():
        assert [(e.step, e.value) for e in points] == [(e.step, e.value) for e in scalars[tag]]


def test_the_losses_lead_the_layout_and_a_few_blocks_follow():
    with SummaryWriter("run") as writer:
        history_of({1: 1.0}, writer=writer, blocks=[f"block.{i}" for i in range(49)])
    found = charts(writer)
    losses = {f"fk_dashboard/losses/{source}_loss" for source in ("train", "val")}
    assert next(iter(found.items())) == (("fk: At a glance", "loss"), losses)
    blocks = {f"fk_train/block.{i}/weight_change" for i in (0, 16, 32, 48)}
    assert found["fk: Is it broken?", "weight_change"] == blocks
    assert found["fk: Is it broken?", "feature_shift"] == {"fk_val/feature_shift"}


def test_a_run_with_no_finite_features_has_its_losses_charted():
    with SummaryWriter("run") as writer:
        history_of({1: float("nan")}, writer=writer, layers=[])
    assert [title for _, title in charts(writer)] == ["loss", "weight_change"]


def test_a_copy_goes_on_after_a_more_telling_source_has_reported():
    with SummaryWriter("run") as writer:
        for step, source in enumerate(["train", "val", "train", "test"]):
            board.write_layout(writer, Report("fk", source, step, {"": {"rankme": 1.0}}, {}, {}))
    scalars = read_events("run")["scalars"]
    steps = {tag.split("/")[-1]: [event.step for event in scalars[tag]] for tag in scalars}
    assert steps == {"train_rankme": [0, 2], "val_rankme": [1]}


def test_further_loaders_do_not_rewrite_the_layout():
    def layouts(count):
        monitor = fk.FeatureKernelMonitor(figures=False)
        trainer = fit(Net(), monitor, val=[loader(VAL)] * count, logger=True)
        return read_tensors(trainer.log_dir, "custom_scalars__config__")

    assert layouts(12) == layouts(1)
