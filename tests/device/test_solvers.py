"""On a simulated device, the solvers launch few operations and outlive any failure."""

import json

import pytest

from tests.support.launches import needs_a_backend_in_python
from tests.support.processes import run_python

pytestmark = [pytest.mark.slow, needs_a_backend_in_python, pytest.mark.xdist_group("solvers")]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    output = run_python("-m", "tests.device.solvers", cwd=tmp_path_factory.mktemp("solvers"))
    return json.loads(output.splitlines()[-1])


def test_the_cpu_takes_over_after_each_kind_of_failure(outcome):
    expected = pytest.approx(outcome["failing"]["expected"], rel=1e-9, abs=1e-12)
    assert outcome["failing"]["found"] == [expected] * 3


def test_the_top_eigenvector_takes_few_operations_and_one_wait(outcome):
    for name, (operations, waits, error) in outcome["iterations"].items():
        assert 100 < operations < 140, name
        assert waits == 1, name
        assert error < 1e-10, name
