"""The overview picture, of made-up runs."""

import math
from dataclasses import replace

import pytest
from matplotlib import pyplot

import lightning_fk as fk
from lightning_fk._output.curves import Curves
from tests.support.reports import CAUSE, ODD_NAMES, SYMPTOM, history_of, panels

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

RISING = {10: 1.0, 20: 2.0, 30: 4.0}
TITLE = r"exploding at '$\\frac_$', step 20"


def drawn(*histories, **options):
    figure = fk.History.plot(*histories, **options)
    figure.canvas.draw()
    pyplot.close(figure)
    return figure


def banner(figure):
    return [text.get_text().strip() for text in figure.texts]


def points(axes, label):
    (line,) = [line for line in axes.lines if line.get_label() == label]
    return [tuple(point) for point in line.get_xydata()]


def marked_steps(axes):
    return [line.get_xdata()[0] for line in axes.lines if line.get_label().startswith("_")]


def test_findings_lead_and_their_step_is_marked():
    figure = drawn(history_of(RISING, {20: [CAUSE], 30: [CAUSE, SYMPTOM, SYMPTOM]}))
    assert banner(figure)[:3] == [TITLE, "Its trace rose 2.5e+06 times.", "Symptoms: dead_units."]
    marked = {title: at for title, axes in panels(figure).items() if (at := marked_steps(axes))}
    assert marked == {title: [20] for title in ("Loss", "Usefulness", "Rank", "trace")}


def test_only_a_run_that_was_checked_is_said_to_have_no_findings():
    assert banner(drawn(history_of(RISING))) == ["The features on the val rows"]
    assert banner(drawn(history_of(RISING, {10: []})))[0].startswith("No findings.")


def test_many_long_findings_stay_in_the_picture_and_off_the_panels():
    long = replace(CAUSE, module=40 * "encoder.", message=90 * "A long sentence ")
    figure = drawn(history_of(RISING, {30: 9 * [long]}))
    assert "And 6 more: exploding" in banner(figure)
    top = figure.axes[0].title.get_window_extent().y1
    for box in (text.get_window_extent() for text in figure.texts):
        assert top < box.y0 < box.y1 < figure.bbox.y1
        assert box.x1 < figure.bbox.x1


def test_each_of_several_runs_has_one_line():
    broken = history_of(RISING, {30: [CAUSE, SYMPTOM, CAUSE]}, layers=["body", ""])
    figure = drawn(history_of(RISING, {10: []}), broken, labels=["a", "b"])
    assert banner(figure) == ["a (val rows): no findings", f"b (val rows): {TITLE}, and 1 more"]
    assert marked_steps(panels(figure)["Loss"]) == [20]


def test_the_losses_come_first_and_layers_and_blocks_are_in_order():
    found = panels(drawn(history_of(RISING, layers=["a", "b", ""])))
    assert list(found)[:4] == ["Loss", "Usefulness", "Rank", "steady_residual"]
    assert points(found["Loss"], "val/loss") == [(10, 2), (20, 4), (30, 8)]
    assert points(found["trace by layer"], "first report") == [(0, 1), (1, 2), (2, 4)]
    assert points(found["trace by layer"], "last report") == [(0, 4), (1, 8), (2, 16)]
    blocks = found["weight_change by block"]
    assert tuple(text.get_text() for text in blocks.get_xticklabels()) == ODD_NAMES
    assert [y for _, y in points(blocks, "last report")] == [4, 2, 1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("other", "order"), [("abcd", "abcd"), ("xb", "axb"), ("ba", "ab")], ids=lambda layers: layers
)
def test_the_layers_of_two_runs_share_one_order(other, order):
    runs = (history_of(RISING, layers=[*layers, ""]) for layers in ("ab", other))
    axes = panels(drawn(*runs))["trace by layer"]
    names = [text.get_text() for text in axes.get_xticklabels()]
    assert names == [*order, "head's input"]
    found = [(names[int(x)], y) for x, y in axes.lines[-1].get_xydata()]
    first_report = {layer: 2**place for place, layer in enumerate([*other, "head's input"])}
    assert found == [(name, first_report[name]) for name in names if name in first_report]


def test_values_that_a_log_axis_cannot_show_are_marked():
    found = panels(drawn(history_of({10: 1.0, 20: math.inf, 30: 0.0})))
    assert points(found["trace"], "NaN or inf") == [(20, 1)]
    assert len(points(found["weight_change by block"], "0")) == len(ODD_NAMES)
    assert found["trace"].get_xlim()[1] >= 30


def test_a_negative_loss_has_a_plain_axis():
    loss = panels(drawn(history_of({10: 1.0, 20: -1.0})))["Loss"]
    assert (loss.get_yscale(), points(loss, "train/loss")) == ("linear", [(10, 1), (20, -1)])


@pytest.mark.parametrize("values", [(math.nan, math.nan), (0, 0), (1e-300, 1e307), (1, -math.inf)])
def test_a_run_with_hardly_a_value_to_show_is_drawn(values):
    history = history_of(dict(enumerate(values)), {1: [CAUSE]}, layers=["a", ""])
    figure = drawn(history)
    assert banner(figure)[0] == TITLE
    assert panels(figure)["Loss"].lines


def test_a_run_with_nothing_but_a_finding_is_drawn():
    assert banner(drawn(fk.History(Curves(findings=[(20, (CAUSE,))]))))[0] == TITLE
