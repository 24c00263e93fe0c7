"""Tensor parallelism with FSDP2, and reports shared among ranks, against one process."""

import pytest
import torch

from tests.support import ddp_mesh
from tests.support.launches import Launch, assert_like, needs_fsdp2_on_the_cpu
from tests.support.models import TRAIN, expected, first
from tests.support.reference import assert_matches

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mesh"), needs_fsdp2_on_the_cpu]


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    return Launch.of("tests.support.ddp_mesh", 4, tmp_path_factory.mktemp("mesh"))


@pytest.mark.parametrize("scenario", ddp_mesh.LIKE_ONE_PROCESS, ids=lambda run: run.__name__)
def test_a_mesh_trains_and_logs_as_one_process(mesh, scenario):
    alone = scenario(0, 1)
    assert alone["logged"]["fk_probe/holdout_samples"] > 0
    for found in mesh.results(scenario.__name__):
        assert_like(found, alone)


def test_a_bare_part_of_a_layer_is_refused_on_all_ranks(mesh):
    for outcome in mesh.outcomes("half_of_a_layer"):
        assert "'body.1' differ between the tensor-parallel ranks" in outcome["error"]


def test_a_fault_on_one_peer_is_the_same_gap_on_all_and_one_warning(mesh):
    outcomes = mesh.outcomes("fault_on_one_peer")
    plain = ddp_mesh.fitted(ddp_mesh.Even(), 0, 1)["weights"]
    for outcome in outcomes:
        assert outcome["result"]["logged"] == outcomes[0]["result"]["logged"]
        torch.testing.assert_close(outcome["result"]["weights"], plain, rtol=1e-9, atol=1e-12)
    said = [sum("planted" in text for text in outcome["warnings"]) for outcome in outcomes]
    assert said == [1, 0, 0, 0]


def test_a_plain_loop_pools_over_the_group_that_it_is_given(mesh):
    for found in mesh.results("plain_loop"):
        assert "process_group=mesh" in found["refusal"]
        assert_matches(found["logged"], expected(ddp_mesh.Even(), first(TRAIN, 16)), "fk_val/")


def test_each_rank_decomposes_its_share_of_the_layers_and_knows_them_all(mesh):
    alone = ddp_mesh.eight_layers(0, 1)
    assert alone["solved"] == len(alone["latest"]) == 8
    for found in mesh.results("eight_layers"):
        assert found["solved"] == 2
        assert found["logged"].keys() == alone["logged"].keys()
        assert_matches(found["logged"], alone["logged"])
        for part in ("latest", "copied"):
            torch.testing.assert_close(found[part], alone[part], rtol=1e-9, atol=1e-14)
