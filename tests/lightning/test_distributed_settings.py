"""Launchers, FSDP2, resuming and failures on several processes, against one process."""

import pytest
import torch

from tests.support import ddp_settings, launched
from tests.support.ddp_shaping import JOINED
from tests.support.handwritten import weights
from tests.support.launches import assert_like, needs_fsdp2_on_the_cpu
from tests.support.models import TRAIN, VAL, Net, expected, first, fit, loader, make_trainer
from tests.support.processes import free_port, run_python
from tests.support.reference import assert_matches


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["ddp_spawn", "ddp_fork", "torchrun"])
def test_launchers(launcher, tmp_path):
    if launcher == "torchrun":
        shared = {
            "PET_NNODES": "2",
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(free_port()),
        }
        nodes = [shared | {"PET_NODE_RANK": node} for node in "01"]
        command = "-m", "torch.distributed.run", "-m", "tests.support.launched", "ddp", 2
        run_python(*command, cwd=tmp_path, environments=nodes)
    else:
        run_python("-m", "tests.support.launched", launcher, 1, cwd=tmp_path)
    ranks = [torch.load(f"rank_{rank}.pt") for rank in (0, 1)]
    launched.train()
    for found in ranks:
        assert_like(found, torch.load("rank_0.pt"))


def test_padding_tokens_and_a_repeated_sample_are_both_left_out_of_a_test(launch):
    real = [sentence["tokens"][sentence["attention_mask"]] for sentence in ddp_settings.SENTENCES]
    truth = expected(Net(), torch.utils.data.TensorDataset(torch.cat(real)))
    for logged in launch.results("masked_test_stage"):
        assert_matches(logged, truth, "fk_test/")


@needs_fsdp2_on_the_cpu
def test_fsdp2_trains_and_logs_as_one_process(launch):
    trainer = fit(model := Net(), *ddp_settings.callbacks(), train=loader(JOINED, None))
    for found in launch.results("fsdp2"):
        assert_like(found, {"weights": weights(model), "logged": ddp_settings.floats(trainer)})
        assert_matches(found["logged"], expected(model, VAL), "fk_val/")


@needs_fsdp2_on_the_cpu
def test_under_fsdp2_weights_are_bit_identical(launch):
    for plain, *monitored in launch.results("fsdp2_with_and_without_a_monitor"):
        assert all(torch.equal(plain, other) for other in monitored)


def test_ranks_whose_validation_steps_differ_do_not_wait_for_each_other(launch):
    assert set(launch.results("validation_in_which_one_rank_keeps_an_example")) == {len(VAL)}


def test_ranks_with_shards_of_their_own_give_the_whole_probe(launch):
    assert set(launch.results("probe_from_shards_of_unequal_length")) == {6}


def test_a_run_resumed_on_more_ranks_ends_as_an_unbroken_one(launch):
    trainer = make_trainer(*ddp_settings.holding(), max_epochs=3, limit_val_batches=0)
    trainer.fit(model := Net(), loader(JOINED, None))
    for found in launch.results("resumed_from_one_process"):
        assert_like(found, {"weights": weights(model), "logged": ddp_settings.floats(trainer)})


def test_an_epoch_resumed_on_more_ranks_is_partial_and_loses_no_row_as_padding(launch):
    rows = {2: 16, 3: 18}[len(launch.ranks)]  # 4 of 5 batches of 2 on each rank, or 3 of 4
    for logged in launch.results("resumed_in_mid_epoch"):
        assert logged["fk_train/partial"] == 1
        assert_matches(logged, expected(Net(), first(TRAIN, rows)), "fk_train/")


def test_a_report_that_fails_on_one_rank_holds_up_none(launch):
    outcomes = launch.outcomes("eigensolver_fails_on_rank_one")
    assert {outcome["result"][0] for outcome in outcomes} == {2}
    assert all("fk_val/op_norm" not in outcome["result"][1] for outcome in outcomes)
    assert any("Computing fk_probe failed" in warning for warning in outcomes[0]["warnings"])
