"""The shaping benchmark runs, and chooses its settings without a look at the test set."""

import itertools
import math
import re
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.shaping import plasticity, tuning
from benchmarks.shaping.data import Data, Split
from benchmarks.shaping.methods import CASES, METHODS, Case, Method

NEED_MINILM = "fine-tune", "LoRA", "whole fine-tune"


def made_up(n):
    labels = torch.arange(n) % 10
    return Split(torch.randn(n, 196) + 3 * torch.eye(10, 196)[labels], labels)


def each_run():
    for scenario, methods in METHODS.items():
        for method, case in itertools.product(methods, CASES[scenario]):
            if not case.is_on_digits:
                needs_more = "rival" in method.run.keywords or case.name in NEED_MINILM
                marks = [pytest.mark.pretrained] if needs_more else []
                name = f"{scenario}-{case.name}-{method.name}"
                yield pytest.param(method, case, marks=marks, id=name)


@pytest.mark.filterwarnings("ignore:lightning_fk.*never reached its weight")
@pytest.mark.parametrize(("method", "case"), list(each_run()))
def test_every_method_runs(method, case, monkeypatch):
    monkeypatch.setattr(plasticity, "STEPS_PER_TASK", 3)
    torch.manual_seed(0)
    data = Data(made_up(140), made_up(50), made_up(50))
    figures = method.run(data, 0.01, **case.arguments, **method.settings[0])
    assert -math.inf < figures["test"] <= 100
    assert -math.inf < figures["validation"] <= 100


def test_the_digits_are_split_three_ways_with_no_image_in_two():
    images = [split.images for split in Data.digits()]
    assert [tuple(part.shape) for part in images] == [(997, 196), (400, 196), (400, 196)]
    assert len(torch.cat(images).unique(dim=0)) == 1797


def test_flipped_labels_are_all_wrong():
    split = made_up(1000)
    assert (split.with_flipped_labels(0.4).labels != split.labels).sum() == 400


def peaked(data, length, peak, knob):
    """Validation is best at `peak`, but the test score only grows with the knob."""
    return {"validation": -abs(knob - peak), "test": 10 * knob + torch.initial_seed()}


def reported_tests(method, peaks, capsys, results=None):
    options = Namespace(data=None, length=1, results=results)
    cases = [Case(str(peak), {"peak": peak}, is_on_digits=True) for peak in peaks]
    with ThreadPoolExecutor(1) as pool:
        tuning.report(pool, options, method, cases)
    return re.findall(r"test: (.*)", capsys.readouterr().out)


GRID = Method("ours", peaked, [{"knob": knob} for knob in (1, 2, 4)])


def test_settings_are_chosen_on_validation_and_reported_on_other_seeds(capsys):
    assert reported_tests(GRID, [1, 2], capsys) == [
        "12.0 ± 1.0  (11.00, 12.00, 13.00)",
        "22.0 ± 1.0  (21.00, 22.00, 23.00)",
    ]


def test_a_shared_setting_is_the_best_on_the_mean_of_all_cases(capsys):
    lines = reported_tests(GRID._replace(is_shared=True), [1, 2.1, 4], capsys)
    assert lines == 3 * ["22.0 ± 1.0  (21.00, 22.00, 23.00)"]


@pytest.mark.parametrize(("peak", "found"), [(0.1, 0.25), (2.7, 2.8), (100, 16)])
def test_further_trials_go_past_an_end_or_between_the_best(peak, found, capsys):
    (line,) = reported_tests(GRID._replace(further_trials=2), [peak], capsys)
    assert line.startswith(f"{10 * found + 2:.1f} ±")


def test_a_run_in_the_results_file_is_not_repeated(capsys, tmp_path):
    (results := tmp_path / "results.jsonl").touch()
    first = reported_tests(GRID, [1, 2], capsys, results)
    assert reported_tests(GRID._replace(run=None), [1, 2], capsys, results) == first


@pytest.mark.parametrize("scenario", METHODS)
def test_all_tuned_methods_get_as_many_trials(scenario):
    trials = {len(method.settings) + method.further_trials for method in METHODS[scenario]}
    assert len(trials - {1}) <= 1
