"""`suspect_labels`, against scikit-learn refitted without each sample."""

from functools import partial

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import lightning_fk as fk
from tests.support.dense import ridge
from tests.support.labelled import Frozen, amounts, batches, classes, features

close = partial(pytest.approx, rel=1e-8, abs=1e-10)
X, Y = classes(60, 1)


def suspects(loader, model=None, **options):
    return fk.analysis.suspect_labels(model or Frozen(), loader, progress=False, **options)


def left_out(rows, targets):
    return cross_val_predict(ridge(Ridge, rows, targets), rows, targets, cv=LeaveOneOut())


@pytest.mark.parametrize("n", [30, 200])
def test_the_score_is_the_residual_of_a_fit_without_the_sample(n):
    rows, labels = features(pair := classes(n, 1))
    is_given = labels[:, None] == np.unique(labels)
    scores = left_out(rows, is_given.astype(float))
    shares = scores.clip(min=0) / scores.clip(min=0).sum(axis=1, keepdims=True)
    residuals = np.linalg.norm(shares - is_given, axis=1)
    found = suspects(batches(pair, 7))
    assert found.scores.numpy() == close(residuals)
    assert residuals[found.indices] == close(np.sort(residuals)[::-1])
    assert found.labels.tolist() == labels.tolist()
    assert found.suggested.tolist() == np.unique(labels)[scores.argmax(axis=1)].tolist()
    worst = found.indices[0]
    shown = [worst, found.labels[worst], found.suggested[worst]]
    assert list(map(int, str(found).splitlines()[1].split()[:3])) == shown


@pytest.mark.parametrize("column", [slice(None), 1])
def test_regression_is_ranked_by_the_left_out_residual(column):
    x, y = amounts(50, 1)
    rows, targets = features(pair := (x, y[:, column]))
    predicted = left_out(rows, targets)
    found = suspects(batches(pair), targets=lambda batch: batch[1])
    assert found.suggested.numpy() == close(predicted)
    residuals = np.linalg.norm((predicted - targets).reshape(50, -1), axis=1)
    assert found.scores.numpy() == close(residuals)


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(TensorDataset(X, Y), 16, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(X, Y), batch_sampler=[[*range(59, 29, -1)], [*range(30)]]),
        DataLoader(TensorDataset(X, Y), None, sampler=[[*range(59, 29, -1)], [*range(30)]]),
        DataLoader(list(zip(X.split(7), Y.split(7), strict=True)), None, shuffle=True),
        DataLoader(TensorDataset(X, Y), 59),
        [(X[:59].numpy(), Y[:59].numpy()), (X[59:].numpy(), Y[59:].numpy())],
    ],
    ids=[
        "shuffled",
        "in an order of its own",
        "indexed by lists",
        "shuffled batches",
        "a last batch of one",
        "NumPy",
    ],
)
def test_entries_are_in_the_order_of_the_data_set(loader):
    assert_close(vars(suspects(loader)), vars(suspects([(X, Y)])))


def test_samples_that_are_not_judged_keep_their_place():
    x, labels = X.clone(), Y.clone()
    x[3], labels[4], labels[5] = torch.nan, -100, 255
    loader = DataLoader(TensorDataset(x, labels), 3, sampler=SubsetRandomSampler(range(3, 58)))
    with pytest.warns(UserWarning, match="NaN or inf"):
        found = suspects(loader, ignore_index=255)
    expected = suspects([(X[6:58], Y[6:58])])
    assert_close(found.scores[6:58], expected.scores)
    assert (len(found.scores), found.scores.isnan().sum()) == (60, 8)
    assert found.indices.tolist() == (expected.indices + 6).tolist()


def test_a_layer_of_sequences_after_preparation():
    def prepare(batch):
        tokens = torch.stack([batch[0], batch[0] + 1, torch.rand_like(batch[0])], dim=1)
        mask = (torch.arange(3) < 2).expand(len(tokens), 3)
        return {"input": tokens, "attention_mask": mask, "labels": batch[1]}

    model = nn.Sequential(nn.Identity())
    found = suspects(batches((X, Y)), model, layer="0", prepare=prepare)
    assert_close(found.scores, suspects([(X, Y)], model, layer="0").scores)


class Unsteady:
    def __iter__(self):
        order = torch.randperm(60)
        yield X[order], Y[order]


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (Unsteady(), {}, "another order"),
        ([X], {}, "no labels to judge.*`targets=`"),
        ([(X, 0 * Y)], {}, "one class"),
        ([(X, Y)], {"max_classes": 5}, "not below `max_classes=5`"),
        ([(X.view(20, 3, 4), Y[:20])], {"pool": None}, "one row for each"),
        ([(X, Y)], {"head": "head", "layer": "body"}, "not both"),
    ],
)
def test_bad_input(loader, options, message):
    with pytest.raises(ValueError, match=message):
        suspects(loader, **options)


PIXELS = torch.arange(60 * 3 * 25).view(60, 3, 5, 5) ** 2 % 251


@pytest.mark.parametrize(
    "item",
    [
        lambda index: (PIXELS[index] / 9 - 3, 0),
        lambda index: {"label": 0, "image": PIXELS[index].permute(1, 2, 0).numpy()},
        lambda index: Image.fromarray(PIXELS[index].permute(1, 2, 0).byte().numpy()),
    ],
    ids=["a normalised tensor", "an array in a dict", "PIL"],
)
def test_the_grid_shows_the_worst_images(item):
    found = suspects([(X, Y)])
    figure = found.plot(list(map(item, range(60))), count=2, classes="abcdefgh")
    pyplot.close(figure)
    for axes, index in zip(figure.axes, found.indices[:2], strict=True):
        image = PIXELS[index].permute(1, 2, 0) - PIXELS[index].min()
        assert axes.images[0].get_array().data == pytest.approx(image / image.max(), abs=1e-5)
        given, suggested = ("abcdefgh"[x[index]] for x in (found.labels, found.suggested))
        assert axes.get_title() == f"#{index}: {given}\n→ {suggested}?"


def test_texts_stay_text_and_other_samples_are_refused():
    found = suspects([(X, Y)])
    (figure := found.plot([(f"$^$ {n}", 0) for n in range(60)], count=3)).savefig("texts.png")
    pyplot.close(figure)
    assert [x.get_text() for x in figure.texts[1::2]] == [f"$^$ {n}" for n in found.indices[:3]]
    with pytest.raises(TypeError, match="no image and no text"):
        found.plot(TensorDataset(X, Y))
