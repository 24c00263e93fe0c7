import gc
import logging

import pytest
import torch
from torch.overrides import _get_current_function_mode_stack

from tests.support.launches import Launch


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_function_mode_outlives_a_test():
    yield
    assert not any("lightning_fk" in repr(mode) for mode in _get_current_function_mode_stack())


@pytest.fixture(autouse=True, scope="module")
def _without_hooks_of_other_modules():
    """A Tracker that a test left open holds a setting of torch.compile until it is collected."""
    for _ in range(2):  # Collecting a Tracker is what lets go of its hooks.
        if not torch._dynamo.config.skip_nnmodule_hook_guards:
            gc.collect()


@pytest.fixture
def information():
    """The lines that go to Lightning's log or to ours."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logs = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fk")]
    for log in logs:
        log.addHandler(handler)
    yield lines
    for log in logs:
        log.removeHandler(handler)


@pytest.fixture(
    scope="session",
    params=[2, pytest.param(3, marks=pytest.mark.slow)],
    ids=lambda ranks: f"{ranks} ranks",
)
def launch(request, tmp_path_factory):
    return Launch.of("tests.support.ddp_scenarios", request.param, tmp_path_factory.mktemp("ddp"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests of one launch on one worker, so that it is started once."""
    for item in items:
        if "launch" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group(f"{item.callspec.params['launch']} ranks"))
