"""The shaping benchmark runs, and chooses its settings without a look at the test set."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.shaping import tuning
from benchmarks.shaping.data import Data, Split
from benchmarks.shaping.methods import METHODS, Method


def made_up(n):
    labels = torch.arange(n) % 10
    return Split(torch.randn(n, 196) + 3 * torch.eye(10, 196)[labels], labels)


@pytest.mark.parametrize("scenario", METHODS)
def test_every_method_runs(scenario):
    data = Data(made_up(140), made_up(50), made_up(50))
    for method in METHODS[scenario]:
        figures = method.run(data, 0.01, **method.settings[0])
        assert 0 <= figures["test"] <= 100
        assert 0 <= figures["validation"] <= 100


def test_flipped_labels_are_all_wrong():
    split = made_up(1000)
    assert (split.with_flipped_labels(0.4).labels != split.labels).sum() == 400


def test_settings_are_chosen_on_validation_and_reported_on_other_seeds(capsys, monkeypatch):
    def run(data, length, knob):
        return {"validation": -abs(knob - 2), "test": 10 * knob + torch.initial_seed()}

    monkeypatch.setattr(tuning, "read_data", lambda folder: None)
    method = Method("ours", run, [{"knob": knob} for knob in (1, 2, 3)])
    with ThreadPoolExecutor(1) as pool:
        tuning.report(pool, Namespace(data=None, length=1), method)
    assert "test: 22.0 ± 1.0  (21.00, 22.00, 23.00)" in capsys.readouterr().out
