"""All ranks watch the same modules, from the first batch on."""

import pytest
import torch

from tests.support.reference import close


@pytest.mark.parametrize("scenario", ["ranks_that_would_choose_apart", "head_and_backbone"])
def test_the_values_are_those_of_one_module_on_all_ranks(launch, scenario):
    results = launch.results(scenario)
    logged = results[0]["logged"]
    assert all(result["logged"] == logged for result in results)
    for layer in results[0]["seen"]:
        rows = torch.cat([result["seen"][layer] for result in results])
        squares, prefix = rows.square().sum(dim=1), f"fk_train/{layer}".rstrip("/")
        assert logged[f"{prefix}/num_samples"] == len(rows)
        assert logged[f"{prefix}/trace"] == close(squares.mean().item())
        share = squares.mean() ** 2 / squares.square().mean()
        assert logged[f"{prefix}/effective_rows"] == close(share.item())
