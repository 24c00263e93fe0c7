import gc
import logging
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack

from lightning_fk._capture.compilation import UNCOMPILED
from tests.models import Net
from tests.processes import run_python


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_survey_outlives_its_step():
    yield
    assert not any("FlowTracer" in repr(mode) for mode in _get_current_function_mode_stack())
    assert not UNCOMPILED._holders


@pytest.fixture(autouse=True, scope="module")
def _without_hooks_of_other_modules():
    """A Tracker that a test left open holds a setting of torch.compile until it is collected."""
    for _ in range(2):  # Collecting a Tracker is what lets go of its hooks.
        if not torch._dynamo.config.skip_nnmodule_hook_guards:
            gc.collect()


@pytest.fixture
def information():
    """The lines that go to Lightning's log."""
    lines, handler, log = [], logging.Handler(), logging.getLogger("pytorch_lightning")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)


@dataclass
class Launch:
    folder: Path
    ranks: list

    @classmethod
    def of(cls, module, count, folder):
        environments = [{"LOCAL_RANK": str(r), "WORLD_SIZE": str(count)} for r in range(count)]
        run_python("-m", module, cwd=folder, environments=environments)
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


@pytest.fixture(scope="session", params=[2, 3], ids=lambda ranks: f"{ranks} ranks")
def launch(request, tmp_path_factory):
    return Launch.of("tests.ddp_scenarios", request.param, tmp_path_factory.mktemp("ddp"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests of one launch on one worker, so that it is started once."""
    for item in items:
        if "launch" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group(f"{item.callspec.params['launch']} ranks"))
