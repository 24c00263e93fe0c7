"""The curves of the diagnosis against their formulas, and the rules on rows that are made up."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import lightning_fk as fk
from lightning_fk._diagnosis.blocks import main_blocks
from tests.support.digits import TRAINING, VALIDATION, Task, diagnose
from tests.support.language import built
from tests.support.models import VAL, Net, fit


def reported(tracker, source, model, *batches):
    for batch in batches:
        with tracker.watch(source):
            model(batch)
    return tracker.report(source)


def test_weight_change_is_exact_for_small_matrices_and_close_for_large_ones():
    model = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512), nn.Linear(512, 2))
    nn.init.zeros_(model[2].weight)
    model[0].requires_grad_(False)
    start, tracker = copy.deepcopy(model), fk.Tracker(model, alerts=False, metrics="weight_change")
    reported(tracker, "train", model, torch.randn(4, 8))
    with torch.no_grad():
        # Only some columns move, which a sample of evenly spaced entries could miss.
        model[1].weight[:, 100:300] += 0.05 * torch.randn(512, 200)
        model[2].weight += torch.randn(2, 512)
    values = reported(tracker, "train", model, torch.randn(4, 8))
    truth = (model[1].weight - start[1].weight).norm() / start[1].weight.norm()
    assert values["fk_train/1/weight_change"] == pytest.approx(truth.item(), rel=0.1)
    assert values["fk_train/2/weight_change"] == pytest.approx(
        model[2].weight.norm().item() / 2**0.5
    )
    assert "fk_train/0/weight_change" not in values


@pytest.mark.parametrize("unit", [False, True])
def test_feature_shift_is_against_the_last_1000_training_rows(unit):
    model = nn.Sequential(nn.Identity())
    tracker = fk.Tracker(model, head=False, layers="0", normalize=unit)
    training, validation = (
        torch.randn(1500, 5) + torch.arange(1500)[:, None] / 500,
        torch.rand(99, 5),
    )
    reported(tracker, "train", model, *training.split(100))
    value = reported(tracker, "val", model, validation)["fk_val/0/feature_shift"]
    recent, rows = (
        normalize(x.double()) if unit else x.double() for x in (training[500:], validation)
    )
    distance = (rows.mean(dim=0) - recent.mean(dim=0)).square().sum()
    assert value == pytest.approx((distance / recent.T.cov(correction=0).trace()).item(), rel=1e-9)


def test_dormant_units_are_logged_on_request():
    model = nn.Sequential(nn.Identity())
    rows = torch.randn(500, 8) * torch.tensor([1, 1, 1, 1, 1, 0.2, 0.01, 0])
    for metrics, expected in ((None, None), ("dormant_units", 0.25)):
        tracker = fk.Tracker(model, head=False, layers="0", metrics=metrics)
        assert (
            reported(tracker, "val", model, *rows.split(64)).get("fk_val/0/dormant_units")
            == expected
        )


@pytest.mark.parametrize("accumulated", [1, 2])
def test_the_users_own_losses_are_kept(accumulated):
    monitor = diagnose(model := Task(lr=0), epochs=1, accumulate_grad_batches=accumulated).watcher
    losses = monitor.history._curves.losses
    for source, (x, y) in (("train", TRAINING), ("val", VALIDATION)):
        ((_, loss),) = losses[f"{source}/loss"]
        assert loss == pytest.approx(cross_entropy(model(x), y).item(), rel=1e-5)


def test_main_blocks_of_a_language_model_and_of_torchs_encoder():
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=9, n_positions=4)
    names = [
        name.removeprefix("transformer.")
        for name in main_blocks(transformers.GPT2LMHeadModel(config))
    ]
    assert names == ["wte", "wpe", "h.0", "h.1", "ln_f", "lm_head"]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 2)
    assert list(main_blocks(nn.Sequential(encoder, nn.Linear(4, 2)))) == [
        "0.layers.0",
        "0.layers.1",
        "1",
    ]


def test_a_fused_layer_stays_fused():
    layer = nn.TransformerEncoderLayer(16, 2, batch_first=True)
    model, x = nn.Sequential(layer, nn.Linear(16, 2)).eval(), torch.randn(4, 6, 16)
    tracker = fk.Tracker(model, head="1", layers=())
    with torch.no_grad():
        for _ in range(3):
            with tracker.watch("train"), torch.profiler.profile() as profile:
                model(x)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def kinds_of(batches):
    model = nn.Sequential(nn.Identity())
    tracker = fk.Tracker(model, head=False, layers="0")
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        for batch in batches:
            reported(tracker, "train", model, batch)
        tracker.close()
    return [(finding.kind, finding.message) for finding in tracker.findings]


@pytest.mark.parametrize(("ranks", "count"), [([10] * 3, 1), ([10, 10, 200], 0), ([60] * 3, 0)])
def test_a_large_fall_in_rank_that_lasts(ranks, count):
    def rows(rank):
        return torch.randn(1000, 200) * (torch.arange(200) < rank) + torch.rand(1000, 200) / 50

    found = kinds_of(map(rows, [200, *ranks]))
    assert ["stayed low" in message for _, message in found] == [True] * count


@pytest.mark.parametrize(("offsets", "count"), [([0, 1, 12, 12], 1), ([12] * 4, 0)])
def test_embeddings_that_come_to_point_one_way(offsets, count):
    found = kinds_of(normalize(torch.randn(512, 64) + offset) for offset in offsets)
    assert ["with a mean cosine of 0.993" in message for _, message in found] == [True] * count


@pytest.mark.parametrize("returns_loss", [False, True])
def test_a_language_model_that_memorises_in_a_plain_loop(returns_loss):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.body = nn.Embedding(20, 64), nn.GRU(64, 64, batch_first=True)
            self.head = nn.Linear(64, 20)

        def forward(self, ids):
            logits = self.head(self.body(self.tokens(ids[:, :-1]))[0])
            return {"loss": cross_entropy(logits.mT, ids[:, 1:])} if returns_loss else logits

    model, (training, validation) = Model(), torch.randint(3, (2, 32, 13)).cumsum(dim=2) % 20
    tracker, optimizer = fk.Tracker(model), torch.optim.Adam(model.parameters(), 1e-2)
    with pytest.warns(UserWarning, match="overfitting at 'head'"):  # noqa: PT031
        for step in range(80):
            with tracker.watch("train", training):
                output = model(training)
            optimizer.zero_grad()
            (
                output["loss"] if returns_loss else cross_entropy(output.mT, training[:, 1:])
            ).backward()
            optimizer.step()
            if step % 5 == 4:
                tracker.report("train", step)
                with tracker.watch("val", validation):
                    model(validation)
                tracker.report("val", step)
        tracker.close()
    assert [finding.kind for finding in tracker.findings] == ["overfitting"]


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_verdict_says_if_only_batch_norms_statistics_have_moved(information, is_frozen):
    model = Task(norm=nn.BatchNorm1d)
    model.body.requires_grad_(not is_frozen)
    diagnose(model, options={"probe": [VALIDATION], "drift": True})
    verdict = " ".join(information[-1].split())
    assert "the lowest cka_to_start" in verdict
    assert ("BatchNorm's running statistics alone" in verdict) == is_frozen


def test_the_verdict_leads_with_the_findings_and_says_what_it_could_not_check(information):
    diagnose(Task(lr=1), limit_val_batches=0)
    lines = information[-1].splitlines()
    assert lines[1] == "  Findings:"
    assert lines[2].startswith("    exploding at 'body.0', step ")
    lacking = (
        "Not checked: overfitting, for lack of two validation passes with a loss or with labels;"
    )
    assert lacking in " ".join(information[-1].split())
    fit(
        Net(),
        fk.FeatureKernelMonitor(alerts=False, figures=False),
        val=[torch.utils.data.DataLoader(VAL)],
    )
    assert "Findings" not in information[-1]


@pytest.mark.filterwarnings("ignore:lightning_fk")
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_signal_in_a_language_model_whose_labels_are_found(is_compiled):
    def batch():
        ids = torch.randint(12, (32, 16))
        # A few repeats lift the alignment above chance, though they teach next to nothing.
        ids = ids.where(torch.rand(32, 16) > 0.06, ids.roll(1, dims=1))
        return {"input_ids": ids, "labels": ids}

    if is_compiled and torch.__version__ < "2.6":
        pytest.skip("This torch cannot compile transformers' Llama, with or without a Tracker.")
    model = built("LlamaForCausalLM").train()
    model = torch.compile(model, backend="eager") if is_compiled else model
    tracker, optimizer = fk.Tracker(model), torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        with tracker.watch("train", inputs := batch()):
            model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad(), tracker.watch("val", inputs := batch()):
        model(**inputs)
    assert "fk_train/alignment" in tracker.report("train")
    tracker.report("val")
    tracker.close()
    assert tracker.findings[0].kind == "no_signal"
    assert "all tokens get the same prediction" in tracker.findings[0].message
