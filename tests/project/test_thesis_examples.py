"""The scripts behind docs/thesis.md draw their figures, and print what that page says."""

import re
import sys

import numpy as np
import pytest

from examples.thesis import arc_cosine, importance, polynomial, xor


def figures_of(example, capsys, tmp_path):
    """The decimal numbers that follow each label."""
    example.main()
    assert (tmp_path / f"{example.__name__.split('.')[-1]}.png").stat().st_size > 10_000
    rows = (
        re.match(r"(\S.*?)  +([-\d. %]+)$", line) for line in capsys.readouterr().out.splitlines()
    )
    return {row[1]: [float(x) for x in row[2].replace("%", "").split()] for row in rows if row}


def test_example_4_1(capsys, tmp_path):
    on_a_grid = figures_of(polynomial, capsys, tmp_path)["an even grid"]
    assert [round(value, 2) for value in on_a_grid[:3]] == [1.12, 0.67, 0.08]
    assert max(on_a_grid[3:]) < 0.01


def test_example_4_2(capsys, tmp_path):
    found = figures_of(xor, capsys, tmp_path)
    for accuracy, first, second, *correlations in (found["ReLU"], found["Tanh"]):
        assert accuracy >= 97
        assert first > second
        assert max(map(abs, correlations)) > 0.5


def test_random_features_approach_the_arc_cosine_spectrum(capsys, tmp_path):
    errors = [error for (error,) in figures_of(arc_cosine, capsys, tmp_path).values()]
    assert len(errors) == 6
    assert errors == sorted(errors, reverse=True)
    assert errors[-2] < 5


def test_figure_4_3_on_another_data_set(capsys, tmp_path, monkeypatch):
    """Colour images, each a noisy copy of one of four patterns."""
    random = np.random.default_rng(0)
    patterns, labels = random.integers(128, size=(4, 8, 8, 3)), random.integers(4, size=1200)
    images = patterns[labels] + random.integers(128, size=(1200, 8, 8, 3))
    np.savez(
        "data", x_train=images[200:], y_train=labels[200:], x_test=images[:200], y_test=labels[:200]
    )
    monkeypatch.setattr(sys, "argv", ["importance", "--data", "data.npz", "--no-resnet"])
    found = figures_of(importance, capsys, tmp_path)
    assert found["k"][1] == 5
    assert found["first k"][1] > 90 > 50 > found["last k"][1]
    assert found["first k"][-1] == pytest.approx(found["last k"][-1])
