"""Shaping on 2 and 3 real processes, against one process on the joined batch."""

import pytest
import torch

from tests import handwritten
from tests.ddp_shaping import JOINED, SHAPERS, Branches, SumLoss, run
from tests.models import Net, make_trainer


def assert_all_like(results, alone, unshaped):
    assert (alone["weights"] - unshaped["weights"]).abs().max() > 1e-4
    for result in results:
        assert torch.equal(result["weights"], results[0]["weights"])
        torch.testing.assert_close(result, alone, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", SHAPERS)
@pytest.mark.parametrize("centered", [False, True])
def test_ranks_train_and_log_as_one_process(launch, name, centered):
    def alone(*callbacks):
        return run(make_trainer(*callbacks, accumulate_grad_batches=2, max_epochs=3), Net(), JOINED)

    results = [result[name, centered] for result in launch.results("even_shards")]
    assert_all_like(results, alone(*SHAPERS[name](centered=centered)), alone())


@pytest.mark.parametrize("name", SHAPERS)
def test_uneven_and_empty_shards(launch, name):
    results = [result[name] for result in launch.results("uneven_shards")]
    alone = run(make_trainer(*SHAPERS[name](centered=True)), SumLoss(), JOINED)
    assert_all_like(results, alone, run(make_trainer(), SumLoss(), JOINED))


def test_plain_functions_give_the_joined_batchs_gradient(launch):
    for results in launch.results("plain_functions"):
        assert len(results) == 2 * len(handwritten.NAMES)
        for (name, centered), (value, gradients) in results.items():
            model = Net()
            truth = handwritten.penalty(name, model.body(JOINED[0][0]), model.head, centered)
            truth.backward()
            assert value == pytest.approx(truth.item(), rel=1e-9)
            expected = [parameter.grad for parameter in model.parameters()]
            torch.testing.assert_close(gradients, expected, rtol=1e-7, atol=1e-9)


def test_a_plain_function_can_keep_to_its_rank(launch):
    assert launch.results("rank_alone")[1] == pytest.approx(JOINED[1][0].square().mean().item())


def test_a_branch_that_only_the_penalty_uses_on_only_one_rank(launch):
    def extra(model, features):
        return 0.3 * handwritten.penalty("op_norm", model.side_features)

    results = [{"weights": result["weights"]} for result in launch.results("a_branch_on_one_rank")]
    by_hand = {"weights": run(make_trainer(), Branches(extra), JOINED)["weights"]}
    assert_all_like(results, by_hand, run(make_trainer(), Branches(), JOINED))


def test_an_overflow_on_one_rank_is_skipped_on_all_and_leaves_the_averages_alone(launch):
    for (*before, scale), (*after, new_scale) in launch.results("overflow_on_one_rank"):
        assert before[1]["modules"]["pre"]["rows"] > 12
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert new_scale == scale / 2


def test_a_module_that_runs_on_no_rank_is_refused_on_all(launch):
    for outcome in launch.outcomes("a_module_that_runs_on_no_rank"):
        assert "'spare' never ran" in outcome["error"]
