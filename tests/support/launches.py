"""What the ranks of one launch found, and how to compare it with one process."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils import backend_registration

from tests.support.models import Net
from tests.support.processes import run_python
from tests.support.reference import assert_matches

needs_a_backend_in_python = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="This torch has no backend in Python.",
)
needs_fsdp2_on_the_cpu = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="It needs CUDA there."
)


def assert_like(found, alone):
    torch.testing.assert_close(found["weights"], alone["weights"], rtol=1e-9, atol=1e-12)
    assert found["logged"].keys() == alone["logged"].keys()
    assert_matches(found["logged"], alone["logged"])


@dataclass
class Launch:
    folder: Path
    ranks: list

    @classmethod
    def of(cls, module, count, folder, *arguments, **environment):
        environments = [
            environment | {"LOCAL_RANK": str(r), "WORLD_SIZE": str(count)} for r in range(count)
        ]
        run_python("-m", module, *arguments, cwd=folder, environments=environments)
        return cls(folder, [torch.load(folder / f"rank_{rank}.pt") for rank in range(count)])

    def outcomes(self, scenario):
        return [rank[scenario] for rank in self.ranks]

    def results(self, scenario):
        """The result of each rank, given that none failed or was warned by us."""
        for outcome in self.outcomes(scenario):
            assert "error" not in outcome, outcome["error"]
            warned = [w for w in outcome["warnings"] if "Too few rows" not in w]
            assert not [w for w in warned if "lightning_fk" in w or "sync_dist" in w]
        return [outcome["result"] for outcome in self.outcomes(scenario)]

    def logged_and_model(self, scenario, **model_options):
        """The logged values, given that they are the same on all ranks, and rank 0's model."""
        zero, *others = self.results(scenario)
        assert all(other["logged"] == zero["logged"] for other in others)
        model = Net(**model_options)
        model.load_state_dict(zero["weights"])
        return zero["logged"], model
