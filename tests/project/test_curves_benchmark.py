"""The benchmark of the curves runs, and its table ranks as it says."""

import math

import pytest

from benchmarks.curves import data, runs
from benchmarks.curves.__main__ import table


@pytest.mark.parametrize("train", [runs.supervised, runs.self_supervised])
def test_a_run_gives_each_curve_beside_the_plain_norm(train):
    outcome = train(data.digits(), seed=0, epochs=2)
    assert "norm of all weights" in outcome.curves
    assert all(map(math.isfinite, [outcome.truth, *outcome.curves.values()]))


def test_the_table_holds_kendalls_tau():
    curves = [{"same": 1, "one swap": 2}, {"same": 5, "one swap": 1}, {"same": 9, "one swap": 3}]
    found = [runs.Outcome({}, truth, last, {}, [], (0, 0)) for truth, last in enumerate(curves)]
    assert table({"set": found}).splitlines()[2:] == ["| same | 1.00 |", "| one swap | 0.33 |"]
