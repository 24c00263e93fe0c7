"""The manual's page on lightly runs as it stands."""

import pytest

from scripts import pages

pytestmark = pytest.mark.ecosystem


def test_the_backbone_is_evaluated_from_step_0_and_improves():
    history = pages.run(pages.DOCS / "lightly.md")["monitor"].history
    for name in ("linear_probe_accuracy", "knn_accuracy"):
        steps, values = history.curve("probe", name, "backbone")
        assert steps[0] == 0
        assert values[-1] > values[0]
