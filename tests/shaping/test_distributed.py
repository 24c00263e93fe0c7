"""Shaping on 2 and 3 real processes, against one process on the joined batch."""

import math

import pytest
import torch

from tests.support import handwritten
from tests.support.ddp_shaping import (
    JOINED,
    SHAPERS,
    SIZES,
    Branches,
    SumLoss,
    joined,
    near_duplicates_first,
    run,
)
from tests.support.handwritten import AtRatio, Controller, Edited, WithTerm, adding
from tests.support.models import Net, make_trainer
from tests.support.shaping import PLACES, Gan, Manual, SecondPass, replace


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
@pytest.mark.parametrize("size", SIZES)
def test_uneven_and_empty_shards(launch, name, size):
    results = [result[name, size] for result in launch.results("uneven_shards")]
    alone = run(make_trainer(*SHAPERS[name](centered=True)), SumLoss(), joined(size))
    assert_all_like(results, alone, run(make_trainer(), SumLoss(), joined(size)))


def test_plain_functions_give_the_joined_batchs_gradient(launch):
    for results in launch.results("plain_functions"):
        assert len(results) == 2 * len(handwritten.NAMES) * len(SIZES)
        for (name, size, centered), (value, gradients) in results.items():
            model = Net()
            truth = handwritten.penalty(name, model.body(JOINED[0][0][:size]), model.head, centered)
            truth.backward()
            assert value == pytest.approx(truth.item(), rel=1e-9)
            expected = [parameter.grad for parameter in model.parameters()]
            torch.testing.assert_close(gradients, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("size", SIZES)
def test_a_large_mean_constant_features_and_a_nan_on_one_rank(launch, size):
    rows = JOINED[0][0][:size].repeat(1, 2)[:, :5] + 1e6
    for result in launch.results("hard_batches"):
        far, constant, bad = result[size]
        assert far == pytest.approx(rows.var(dim=0, correction=0).mean().item(), rel=1e-9)
        assert constant == 0
        assert math.isnan(bad)


def test_the_collectives_of_a_step(launch):
    ranks, width, norms = len(launch.ranks), 5, 2
    shapes, means = 2 * ranks, ranks * (width + 1)
    for result in launch.results("collectives"):
        assert result == {
            "few rows": [shapes, 4 * width, norms],
            "many rows": [shapes, means, width**2, norms],
            "trace": [shapes, means, norms],
            "controller": [shapes, means, width**2, 1, norms],
            "two layers": [shapes, means, shapes, means, 2 * norms],
        }


def test_a_plain_function_can_keep_to_its_rank(launch):
    assert launch.results("rank_alone")[1] == pytest.approx(JOINED[1][0].square().mean().item())


def test_the_order_of_rows_in_memory_does_not_reach_other_ranks(launch):
    truth = torch.linalg.svdvals(JOINED[0][0][:3])[0].item() ** 2 / 3
    for value in launch.results("transposed_rows_on_one_rank"):
        assert value == pytest.approx(truth, rel=1e-9)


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


def assert_as_by_hand(results, by_hand, plain, *callbacks, batches=JOINED, **settings):
    """The two models train on one process, on the joined batches."""
    by_hand, plain = (
        run(make_trainer(*callbacks, **settings), model, batches) for model in (by_hand, plain)
    )
    assert all(result["logged"] == results[0]["logged"] for result in results)
    found = [{"weights": result["weights"]} for result in results]
    assert_all_like(found, {"weights": by_hand["weights"]}, plain)


def test_grad_ratio_is_the_weight_by_hand_on_all_ranks_and_resumes(launch):
    results = launch.results("at_a_ratio")
    assert_as_by_hand(results, WithTerm(AtRatio("isotropy", 0.3)), Net(), max_epochs=3)
    assert all(torch.equal(result["resumed"], result["weights"]) for result in results)


def test_manual_optimization_with_one_optimizer(launch):
    results = [result["one"] for result in launch.results("manual_optimization")]
    assert_as_by_hand(results, Manual(adding("capacity", 0.3)), Manual())


def test_manual_optimization_of_a_gan(launch):
    results = [result["two"] for result in launch.results("manual_optimization")]
    terms = {name: AtRatio("trace", 0.3) for name in PLACES}
    assert_as_by_hand(results, Gan(terms, toggles=True), Gan(toggles=True))


def test_a_replaced_gradient_is_warned_of_once_and_has_no_ratio_on_any_rank(launch):
    outcomes = launch.outcomes("a_replaced_gradient")
    said = [sum("was not applied" in text for text in outcome["warnings"]) for outcome in outcomes]
    assert said == [1] + [0] * (len(outcomes) - 1)
    for outcome in outcomes:
        assert {name.split("/")[-1] for name in outcome["result"]["logged"]} == {"value", "weight"}


def test_a_second_pass_through_the_strategy_has_the_term(launch):
    results, by_hand = (
        launch.results("a_second_pass_with_the_term"),
        Edited(adding("isotropy", 0.3)),
    )
    assert_as_by_hand(results, by_hand, Edited(), SecondPass(replace))


def test_the_controller_keeps_to_its_limit_after_near_duplicates(launch):
    results, batches = (
        launch.results("a_controller_after_near_duplicates"),
        near_duplicates_first(JOINED),
    )
    assert_as_by_hand(
        results, WithTerm(Controller(False, 4.5)), Net(), batches=batches, max_epochs=5
    )


def test_a_module_that_runs_on_no_rank_is_refused_on_all(launch):
    for outcome in launch.outcomes("a_module_that_runs_on_no_rank"):
        assert "'spare' never ran" in outcome["error"]
