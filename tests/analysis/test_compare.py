"""`compare`, against n×n formulas, scikit-learn and the monitor."""

import pickle
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import lightning_fk as fk
from lightning_fk._analysis import row_files
from tests.support.dense import ridge, unbiased_cka
from tests.support.labelled import classes
from tests.support.models import count_hooks
from tests.support.processes import ROOT

close = partial(pytest.approx, rel=1e-8, abs=1e-10)
X, Y = classes(70, 1)
DATA = TensorDataset(X, Y)


class Network(nn.Module):
    """Its blocks run in the reverse of the order in which they are defined."""

    def __init__(self, depth=2, width=6, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.head, self.stem = nn.Linear(width, 8), nn.Linear(4, width)
        blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        self.blocks = nn.ModuleList(blocks)
        self.double()

    def features(self, x):
        found = [self.stem(x)]
        for block in reversed(self.blocks):
            found.append(block(found[-1]))
        return [*found[1:], 1 + found[-1] ** 2]

    def forward(self, x):
        return self.head(self.features(x)[-1])


def pair():
    return {"a": Network(), "b": Network(3, 5, seed=1)}


def compare(models=None, loader=None, **options):
    loader = DataLoader(DATA, 16) if loader is None else loader
    return fk.compare(pair() if models is None else models, loader, progress=False, **options)


def values_of(comparison):
    return comparison.to_dataframe().set_index(["model", "layer", "name"])["value"].to_dict()


@torch.no_grad()
def by_the_formula(one, other, then=lambda rows: rows):
    first, second = ([then(rows) for rows in model.features(X)] for model in (one, other))
    return np.array([[unbiased_cka(a, b) for b in second] for a in first])


@pytest.mark.parametrize("side", [16, 1024])
def test_the_cka_of_every_layer_with_every_layer_in_the_order_of_running(side, monkeypatch):
    monkeypatch.setattr(row_files, "_LONGEST_SIDE", side)
    comparison = compare(models := pair())
    assert comparison.layers["a"] == ["blocks.1", "blocks.0", ""]
    for names in ("ab", "ba", "bb"):
        assert comparison.cka(*names).numpy() == close(by_the_formula(*map(models.get, names)))
    assert all(model.training and not count_hooks(model) for model in models.values())


def test_normalised_features():
    expected = by_the_formula(*pair().values(), nn.functional.normalize)
    assert compare(normalize=True).cka("a", "b").numpy() == close(expected)


@pytest.mark.parametrize(("scale", "mean"), [(1, 1e4), (1e25, 0), (1e-25, 0)])
def test_float32_features_of_any_scale(scale, mean):
    rows = (scale * X + mean).float()
    models = {"a": nn.Sequential(nn.Identity(), nn.AdaptiveMaxPool1d(2))}
    found = compare(models, [rows], head=False, layers=["0", "1"]).cka("a", "a")[0, 1]
    pair = ((part.double() - mean) / scale for part in (rows, models["a"](rows)))
    assert found.item() == pytest.approx(unbiased_cka(*pair), abs=1e-6)


def test_the_values_are_the_monitors_and_the_linear_probe_is_scikit_learns():
    options = {"layers": "auto", "metrics": ["all", "knn_accuracy"]}
    found, model = values_of(compare(**options)), Network()
    tracker = fk.Tracker(model, probe=DataLoader(DATA, 16), alerts=False, **options)
    logged = {name.removeprefix("fk_probe/"): x for name, x in tracker.report("probe").items()}
    del logged["holdout_samples"]
    own = {f"{layer}/{name}".lstrip("/"): x for (at, layer, name), x in found.items() if at == "a"}
    assert own == pytest.approx(logged, rel=1e-6, abs=1e-9)
    rows, labels = model.features(X)[0].detach().numpy(), Y.numpy()
    left_out = cross_val_predict(
        ridge(RidgeClassifier, rows, labels), rows, labels, cv=LeaveOneOut()
    )
    assert found["a", "blocks.1", "linear_probe_accuracy"] == close((left_out == labels).mean())


LOADERS = {
    "one by one": DataLoader(DATA, 1),
    "shuffled, without its last batch": DataLoader(DATA, 32, shuffle=True, drop_last=True),
    "weighted": DataLoader(DATA, 9, sampler=WeightedRandomSampler(Y + 1.0, 70)),
    "NumPy": [(X[:50].numpy(), Y[:50].numpy()), (X[50:].numpy(), Y[50:].numpy())],
}


@pytest.mark.parametrize("most", [20, 100])
@pytest.mark.parametrize("name", LOADERS)
def test_the_results_do_not_depend_on_the_loader(name, most):
    models, state = pair(), torch.get_rng_state()
    found = compare(models, LOADERS[name], max_kept_rows=most)
    assert torch.equal(torch.get_rng_state(), state)
    expected = compare(max_kept_rows=most)
    assert found.cka("a", "b").numpy() == close(expected.cka("a", "b").numpy())
    assert values_of(found) == pytest.approx(values_of(expected), rel=1e-6, abs=1e-9)


def test_the_kept_rows_are_an_even_draw_with_their_own_labels(tmp_path):
    file = row_files.RowFile(tmp_path / "rows", most=300)
    for numbers in torch.arange(6000).split(500):
        file.add(row_files.Rows(numbers[:, None].float(), numbers % 2 == 0, numbers))
    kept = file.labelled()
    assert kept.features[:, 0].tolist() == kept.targets.tolist()
    assert len(kept.targets.unique()) == 300
    assert not (kept.targets % 2).any()
    assert (kept.targets // 2000).bincount().tolist() == pytest.approx([100] * 3, abs=25)


def test_one_model_is_in_memory_at_a_time():
    loaded = []

    def load():
        assert not any(reference() for reference in loaded)
        model = Network(seed=len(loaded))
        loaded.extend(weakref.ref(module) for module in model.modules())
        return model

    assert list(compare(dict.fromkeys("abc", load)).layers) == ["a", "b", "c"]


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 5, dtype=torch.float64), nn.Linear(5, 2).double()

    def forward(self, input_ids, attention_mask):
        return self.head(self.embed(input_ids)[:, 0])


def tokenizer(step):
    def tokenise(batch):
        rows = [torch.tensor(list(text.encode()[::step])) for text in batch[0]]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0}, batch[1]

    return tokenise


TEXTS = DataLoader([(str(7**n), n % 2) for n in range(3, 40)], 8, shuffle=True)
STEPS = {"every": 1, "second": 2}
OF_TEXTS = {"prepare": {name: tokenizer(step) for name, step in STEPS.items()}, "layers": "embed"}


def test_each_model_has_its_own_tokenizer_and_layers():
    models = {name: Text() for name in STEPS}
    found = compare(models, TEXTS, head={"every": False}, **OF_TEXTS)
    assert found.layers == {"every": ["embed"], "second": ["embed", ""]}
    means = (
        [
            model.embed.weight[list(x.encode()[:: STEPS[name]])].mean(0).tolist()
            for x, _ in TEXTS.dataset
        ]
        for name, model in models.items()
    )
    assert found.cka("every", "second")[0, 0].item() == close(unbiased_cka(*means))
    assert ("every", "embed", "linear_probe_accuracy") in values_of(found)


def test_other_tokens_are_not_paired():
    with pytest.warns(UserWarning, match="other rows than others"):
        found = compare({name: Text() for name in STEPS}, TEXTS, head=False, pool=None, **OF_TEXTS)
    assert found.cka("every", "second").isnan().all()
    assert found.cka("every", "every").item() == close(1)


def test_a_diverged_checkpoint_spoils_only_its_own_values():
    models = pair() | {"diverged": Network()}
    models["diverged"].stem.bias.data.fill_(torch.nan)
    with pytest.warns(UserWarning, match="NaN or inf"):
        found = compare(models)
    assert found.cka("a", "diverged").isnan().all()
    assert found.cka("a", "b").numpy() == close(compare().cka("a", "b").numpy())
    assert "diverged" in str(found)


def test_the_table_the_picture_and_a_pickle():
    found = pickle.loads(pickle.dumps(compare({"_a$^$": Network(), "b": Network(seed=1)})))
    header, *lines = str(found).splitlines()
    assert header.split()[:5] == "model layer effective_rank rankme linear_probe_accuracy".split()  # noqa: SIM905
    assert lines[-1].split()[:3] == ["b", "head's", "input"]
    assert lines[-1].split()[-1] == f"{found.cka('b', '_a$^$')[-1, -1]:.3f}"
    (figure := found.plot()).savefig("comparison.png")
    pyplot.close(figure)
    _, scores, heat, _ = figure.axes
    assert heat.images[0].get_array().tolist() == found.cka("_a$^$", "b").tolist()
    assert scores.lines[1].get_ydata()[-1] == values_of(found)["b", "", "linear_probe_accuracy"]
    assert [text.get_text() for text in scores.get_legend().texts] == ["_a$^$", "b"]


def test_stored_results_still_open():
    comparison, suspects = pickle.loads((ROOT / "tests/formats/results-1.pkl").read_bytes())
    assert values_of(comparison)["a", "", "num_samples"] == 70
    assert comparison.cka("a", "b").numpy() == close(by_the_formula(*pair().values()))
    assert (suspects.labels.tolist(), len(suspects.indices)) == (Y.tolist(), 70)


def test_progress_is_shown(capsys):
    fk.compare({"mine": Network()}, DataLoader(DATA, 16))
    assert "mine" in capsys.readouterr().err


class Unsteady(IterableDataset):
    def __iter__(self):
        for index in np.random.default_rng().permutation(70):
            yield DATA[index]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loader": DataLoader(Unsteady(), 16)}, ValueError, "another order"),
        ({"loader": iter([X])}, TypeError, "read more than once"),
        ({"loader": X}, TypeError, "must give batches"),
        ({"loader": []}, ValueError, "loader is empty"),
        ({"models": [Network()]}, TypeError, "dict from names"),
        ({"models": {"a": dict}}, TypeError, "must be a torch.nn.Module"),
        ({"layers": {"c": "stem"}}, ValueError, "the models are 'a', 'b'"),
        ({"drift": True}, TypeError, "no argument 'drift'"),
        ({"max_kept_rows": 3}, ValueError, "at least 4"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        compare(**arguments)
