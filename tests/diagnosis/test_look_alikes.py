"""States that look like another fault, or like one at all. The losses are given by hand."""

import pytest
import torch
from torch import nn

import lightning_fk as fk
from tests.support.language import built

pytestmark = pytest.mark.filterwarnings("ignore:lightning_fk")


class Scripted(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 8), norm), nn.Linear(8, 4)
        self.requires_grad_(False)

    def forward(self, x, loss):
        return {"logits": self.head(self.body(x)), "loss": torch.tensor(loss)}


def kinds_after_each_epoch(model, losses, batch=lambda source: (torch.randn(64, 8),), steps=10):
    """The last entry is for the run's end. The training loss falls from 2, by a fifth an epoch."""
    tracker, kinds = fk.Tracker(model, "head", layers=()), []
    for epoch, loss in enumerate(losses):
        for source, value, count in ("train", 2 * 0.8**epoch, steps), ("val", loss, 8):
            for _ in range(count):
                with tracker.watch(source, given := batch(source)):
                    model(given[0], value)
            tracker.report(source)
        kinds.append([finding.kind for finding in tracker.findings])
    tracker.close()
    return [*kinds, [finding.kind for finding in tracker.findings]]


@pytest.mark.parametrize("losses", [[2.0, 2.4, 2.8, 3.0], [1.0, 1.5, 2.0, 2.5, 0.5]])
def test_a_hump_while_batch_norms_statistics_lag_is_no_overfitting(losses):
    assert not any(kinds_after_each_epoch(Scripted(nn.BatchNorm1d(8)), losses))
    assert ["overfitting"] in kinds_after_each_epoch(Scripted(nn.Identity()), losses)


def test_overfitting_with_batch_norm_is_found_once_its_statistics_have_settled():
    kinds = kinds_after_each_epoch(Scripted(nn.BatchNorm1d(8)), [1.0, 1.5, 2.0, 2.5], steps=30)
    assert kinds == [[], [], [], ["overfitting"], ["overfitting"]]


def test_overfitting_is_taken_back_at_a_new_best_and_not_before():
    kinds = kinds_after_each_epoch(Scripted(nn.Identity()), [1.0, 1.5, 2.0, 2.5, 1.01, 0.9])
    assert kinds[3:] == [["overfitting"], ["overfitting"], [], []]


@pytest.mark.parametrize(("offset", "cause"), [(0.9, "no_signal"), (3, "shift")])
def test_a_slight_shift_does_not_explain_labels_that_never_had_a_signal(offset, cause):
    def batch(source):
        return torch.randn(64, 8) + offset * (source == "val"), torch.randint(4, (64,))

    model = Scripted(nn.Identity())
    nn.init.eye_(model.body[0].weight)
    assert kinds_after_each_epoch(model, [3.0] * 2, batch, steps=25)[-1][0] == cause


@pytest.mark.slow
def test_a_head_that_predicts_in_validation_has_a_signal_whatever_the_linear_probe_says():
    starts, strides = torch.randint(1, 20, (2, 1200, 1))
    ids = (starts + torch.arange(8) * strides) % 20
    model = built("GPT2LMHeadModel", vocab_size=20, hidden_size=32).float()
    tracker, optimizer = fk.Tracker(model), torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(3):
        for source, rows in ("train", ids[:1000]), ("val", ids[1000:]):
            model.train(source == "train")
            for part in rows.split(32):
                with tracker.watch(source, batch := {"input_ids": part, "labels": part}):
                    loss = model(**batch).loss
                if source == "train":
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
            tracker.report(source)
    tracker.close()
    assert loss < 0.9 * torch.tensor(20.0).log()
    assert tracker.findings == []
