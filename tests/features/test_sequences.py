"""Tokens: pooled, padded, packed, reordered or dominant, against rows picked by hand."""

from contextlib import nullcontext

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import lightning_fk as fk
from tests.support import dense
from tests.support.handwritten import assert_same_weights, penalty
from tests.support.models import make_trainer
from tests.support.reference import close
from tests.support.zoo import assert_kernel_of, batches

_generator = torch.Generator().manual_seed(0)
LENGTHS = torch.tensor([3, 8, 1, 5, 8, 2, 6, 4, 7, 3])
RIGHT = torch.arange(8) < LENGTHS[:, None]
IDS = torch.randint(1, 20, RIGHT.shape, generator=_generator)
LABELS = torch.arange(len(IDS)) % 3


def padded(mask=RIGHT, name="attention_mask", marks=None):
    parts = (tensor.split(5) for tensor in (IDS * mask, mask if marks is None else marks, LABELS))
    return [{"ids": i, name: m, "labels": y} for i, m, y in zip(*parts, strict=True)]


class Text(pl.LightningModule):
    """`between(self, tokens, batch)` takes the embeddings through `layer`."""

    def __init__(self, between=None, layer=None, extra=None, lr=0.0):
        super().__init__()
        torch.manual_seed(1)
        self.embed, self.head = nn.Embedding(20, 4), nn.Linear(4, 3)
        self.layer = layer() if layer else nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.between = between or (lambda self, tokens, batch: self.layer(tokens))
        self.extra, self.lr = extra, lr
        self.double()

    def training_step(self, batch):
        tokens = self.between(self, self.embed(batch["ids"]), batch)
        loss = cross_entropy(self.head(tokens.mean(dim=1)), batch["labels"])
        return loss + self.extra(tokens, batch) if self.extra else loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    @torch.no_grad()
    def tokens(self, mask=RIGHT):
        return self.layer(self.embed(IDS * mask))


def watched(model, data, **options):
    monitor = fk.FeatureKernelMonitor(**{"head": False, "layers": ["layer"]} | options)
    (logged,) = make_trainer(monitor).validate(model, batches(data), verbose=False)
    return monitor.latest.get("val/layer") or monitor.latest["val"], logged


def pooled(tokens, mask, pool):
    pick = {"mean": lambda x: x.mean(dim=0), "first": lambda x: x[0], "last": lambda x: x[-1]}[pool]
    return torch.stack([pick(row[keep]) for row, keep in zip(tokens, mask, strict=True)])


each_pool = pytest.mark.parametrize("pool", ["mean", "first", "last"])
either_side = pytest.mark.parametrize("mask", [RIGHT, RIGHT.flip(1)], ids=["right", "left"])


@each_pool
@either_side
def test_pooled_rows_have_the_labels_of_their_sequences(pool, mask):
    kernel, logged = watched(model := Text(), padded(mask), pool=pool)
    assert_kernel_of(kernel, rows := pooled(model.tokens(mask), mask, pool))
    assert logged["fk_val/layer/alignment"] == close(dense.with_labels(rows, LABELS)["alignment"])
    options = {"layer": "layer", "forward": Text.training_step, "pool": pool, "progress": False}
    assert_kernel_of(fk.feature_kernel(model, padded(mask), **options), rows)


@each_pool
@either_side
def test_pooled_rows_are_shaped(pool, mask):
    def by_hand(tokens, batch):
        return 2 * penalty("trace", pooled(tokens, batch["attention_mask"], pool))

    def trained(*callbacks, extra=None):
        model = Text(extra=extra, lr=0.1)
        make_trainer(*callbacks, limit_val_batches=0).fit(model, batches(padded(mask)))
        return model

    ours = trained(fk.SpectralRegularizer("trace", 2, layers=["layer"], pool=pool))
    assert_same_weights(ours, trained(extra=by_hand), unlike=trained())


def test_pooled_rows_drift():
    options = {"probe": padded(), "probe_forward": Text.training_step, "drift": True}
    trainer = make_trainer(fk.FeatureKernelMonitor(layers="layer", pool="last", **options))
    trainer.fit(model := Text(lr=1), batches(padded()))
    truth = dense.unbiased_cka(*(pooled(one.tokens(), RIGHT, "last") for one in (Text(), model)))
    assert trainer.callback_metrics["fk_probe/layer/cka_to_start"].item() == close(truth)


def test_an_unknown_pool():
    with pytest.raises(ValueError, match="'mean', 'first', 'last'"):
        fk.FeatureKernelMonitor(pool="max")


@pytest.mark.parametrize(
    ("name", "marks"), [("lengths", LENGTHS), ("sizes", LENGTHS), ("valid", RIGHT)]
)
def test_padding_under_another_name_is_named_and_the_remedies_work(name, marks):
    model, data = Text(), padded(name=name, marks=marks)
    with pytest.warns(UserWarning, match=f"Padding counts.*`mask='{name}'`.*`mask=False`"):
        watched(model, data)
    assert_kernel_of(watched(model, data, mask=name)[0], model.tokens()[RIGHT])
    assert_kernel_of(watched(model, data, mask=False)[0], model.tokens().flatten(0, 1))
    with pytest.raises(ValueError, match=f"must name one tensor.*'{name}'"):
        watched(model, data, mask="nothing")


def test_no_word_of_padding_where_none_was_counted():
    full = torch.ones_like(RIGHT)
    assert watched(Text(), padded(full, "lengths", full.sum(dim=1)))[0].num_samples == IDS.numel()
    kernel, _ = watched(Text(), padded(name="lengths", marks=LENGTHS), head=None, layers=())
    assert kernel.num_samples == len(IDS)


def test_lengths_are_not_taken_for_labels():
    class Pairs(Text):
        def validation_step(self, batch):
            self.head(self.embed(batch[0]).mean(dim=1))

    _, logged = watched(Pairs(), [(IDS * RIGHT, LENGTHS)], head=None, layers=())
    assert "fk_val/alignment" not in logged
    _, logged = watched(Pairs(), [(IDS * RIGHT, LABELS + 1)], head=None, layers=())
    assert "fk_val/alignment" in logged


@pytest.mark.parametrize("mask", [None, lambda batch: batch["attention_mask"] & (batch["ids"] > 5)])
def test_packed_sequences(mask):
    def packed(self, tokens, batch):
        lengths = batch["attention_mask"].sum(dim=1)
        sequences = pack_padded_sequence(tokens, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.layer(sequences)[0], batch_first=True)[0]

    model = Text(packed, lambda: nn.GRU(4, 4, batch_first=True))
    states, keep = model.tokens()[0], RIGHT if mask is None else RIGHT & (IDS > 5)
    assert_kernel_of(watched(model, padded(), mask=mask)[0], states[keep])
    kernel, logged = watched(model, padded(), pool="last")
    assert_kernel_of(kernel, rows := pooled(states, RIGHT, "last"))
    assert logged["fk_val/layer/alignment"] == close(dense.with_labels(rows, LABELS)["alignment"])


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_a_mask_on_nested_tensors():
    def encoder():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)

    def encoded(self, tokens, batch):
        return self.layer(tokens, src_key_padding_mask=~batch["attention_mask"])

    def later_tokens(batch):
        return batch["attention_mask"] & (torch.arange(8) > 0)

    model = Text(encoded, encoder).eval()
    monitor = fk.FeatureKernelMonitor(False, layers=["layer.layers.0"], mask=later_tokens)
    make_trainer(monitor).validate(model, batches(padded()), verbose=False)
    whole = {"attention_mask": RIGHT}
    tokens = encoded(model, model.embed(IDS * RIGHT), whole)
    assert_kernel_of(monitor.latest["val/layer.layers.0"], tokens[later_tokens(whole)])


@pytest.mark.parametrize("count", [5, 8], ids=["oblong", "square"])
@pytest.mark.parametrize("swaps_ids", [False, True])
def test_time_first(count, swaps_ids):
    def swapped(self, tokens, batch):
        tokens = self.embed(batch["ids"].T.contiguous()) if swaps_ids else tokens.transpose(0, 1)
        return self.layer(tokens).transpose(0, 1)

    data = [
        {"ids": (IDS * RIGHT)[:count], "attention_mask": RIGHT[:count], "labels": LABELS[:count]}
    ]
    model = Text(swapped)
    assert_kernel_of(watched(model, data)[0], model.tokens()[:count][RIGHT[:count]])
    rows = pooled(model.tokens(), RIGHT, "last")[:count]
    assert_kernel_of(watched(model, data, pool="last")[0], rows)


def by_length(self, tokens, batch):
    order = batch["attention_mask"].sum(dim=1).argsort()
    return self.layer(tokens[order])[order.argsort()]


@pytest.mark.parametrize(
    "between",
    [
        by_length,
        lambda self, tokens, batch: self.layer(tokens.flip(1)),
        lambda self, tokens, batch: self.layer(tokens.roll(2, 1)),
        lambda self, tokens, batch: self.layer(tokens.view(-1, 2, 4)).view_as(tokens),
        lambda self, tokens, batch: self.layer(
            tokens.view(5, 2, 4, 4).transpose(1, 2).reshape(5, 8, 4)
        ),
    ],
    ids=["sorted", "reversed", "shifted", "windows", "interleaved"],
)
def test_a_mask_is_not_laid_over_rows_that_have_moved(between):
    with pytest.warns(UserWarning, match="Padding counts as rows at 'layer'"):
        kernel, _ = watched(Text(between), padded())
    assert kernel.num_samples == IDS.numel()


def test_rows_that_are_put_back_have_their_labels():
    model = Text(by_length)
    _, logged = watched(model, padded(), head=None, layers=())
    truth = dense.with_labels(model.tokens().mean(dim=1), LABELS)
    assert logged["fk_val/alignment"] == close(truth["alignment"])


def test_rows_that_stay_sorted_get_no_labels_unless_they_are_given_in_that_order():
    def order(batch):
        return batch["ids"][:, 0].argsort(stable=True)

    model = Text(lambda self, tokens, batch: self.layer(tokens[order(batch)]))
    with pytest.warns(UserWarning, match="reorders the rows at 'head'.*`targets=`"):
        _, logged = watched(model, padded(), head=None, layers=())
    assert "fk_val/alignment" not in logged
    in_that_order = {"targets": lambda b: b["labels"][order(b)], "metrics": "alignment"}
    with pytest.warns(UserWarning, match="applied as it is"):
        _, logged = watched(model, padded(), head=None, layers=(), **in_that_order)
    truth = dense.with_labels(model.tokens().mean(dim=1), LABELS)
    assert logged["fk_val/alignment"] == close(truth["alignment"])


@pytest.mark.parametrize(
    ("regroup", "moves"),
    [
        (lambda x, y: torch.cat([x[y == 1], x[y != 1]]), True),
        (lambda x, y: torch.cat(x.chunk(2)[::-1]), True),
        (lambda x, y: x[torch.tensor([0, 0, 3, 1, 1])], True),
        (lambda x, y: torch.cat([part.tanh() for part in x.split(2)]), False),
    ],
    ids=["by class", "swapped halves", "drawn again", "in pieces"],
)
def test_a_batch_that_is_taken_apart_and_joined(regroup, moves):
    model = Text(lambda self, tokens, batch: self.layer(regroup(tokens, batch["labels"])))
    with pytest.warns(UserWarning, match="reorders the rows") if moves else nullcontext():
        _, logged = watched(model, padded(), head=None, layers=())
    assert ("fk_val/alignment" in logged) != moves


def test_the_mask_of_a_text_is_not_for_an_image():
    def two_towers(self, tokens, batch):
        return tokens + self.layer(batch["pixels"])

    pixels = torch.randn(10, 8, 4, dtype=torch.float64)
    data = [batch | {"pixels": part} for batch, part in zip(padded(), pixels.split(5), strict=True)]
    kernel, _ = watched(model := Text(two_towers), data)
    assert_kernel_of(kernel, model.layer(pixels).flatten(0, 1))


def test_a_channels_last_map():
    def as_map(self, tokens, batch):
        return self.layer(tokens.view(5, 2, 4, 4)).flatten(1, 2)[..., :4]

    model = Text(as_map, lambda: nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh()))
    assert_kernel_of(watched(model, padded(), mask=False)[0], model.tokens().mean(dim=1))


class Iterating(Text):
    fetches = 1

    def training_step(self, dataloader_iter):
        steps = [next(dataloader_iter)[0] for _ in range(self.fetches)]
        return sum(Text.training_step(self, batch) for batch in steps)

    validation_step = training_step


@pytest.mark.filterwarnings("ignore:.*dataloader_iter.*experimental")
def test_a_step_that_fetches_its_own_batch():
    def run(kind):
        monitor = fk.FeatureKernelMonitor(layers="layer")
        shaping = fk.SpectralRegularizer("trace", 2, layers="layer")
        trainer = make_trainer(monitor, shaping)
        trainer.fit(kind(lr=0.1), batches(padded()), batches(padded()))
        return {name: value.item() for name, value in trainer.callback_metrics.items()}

    assert run(Iterating) == run(Text)


@pytest.mark.filterwarnings("ignore:.*dataloader_iter.*experimental")
def test_a_step_that_fetches_two_batches():
    model = Iterating()
    model.fetches = 2
    with pytest.warns(UserWarning, match="`dataloader_iter`.*no mask and no labels"):
        _, logged = watched(model, padded(), head=None)
    assert "fk_val/alignment" not in logged
    kernel, _ = watched(model, padded(), mask=False, targets=False)
    assert_kernel_of(kernel, model.tokens().flatten(0, 1))


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_effective_rows(scale):
    model = Text(lambda self, tokens, batch: self.layer(scale * tokens), nn.Identity)
    _, logged = watched(model, padded(), metrics="effective_rows")
    squares = model.tokens()[RIGHT].square().sum(dim=1)
    truth = squares.sum() ** 2 / (len(squares) * squares.square().sum())
    assert logged["fk_val/layer/effective_rows"] == close(truth.item())


def test_dominant_rows_are_warned_of_once_and_the_remedies_work():
    def loud_start(self, tokens, batch):
        return self.layer(tokens * torch.tensor([100.0] + [1] * 15)[:, None])

    ids = torch.randint(1, 20, (10, 16))
    model, data = Text(loud_start, nn.Identity), [{"ids": ids, "labels": LABELS}]
    with pytest.warns(UserWarning, match="hold its energy.*`normalize=True`.*`mask=`") as caught:
        watched(model, data, head=None)
    assert sum("energy" in str(warning.message) for warning in caught) == 1
    tokens = model.embed(ids)
    kernel, _ = watched(model, data, mask=lambda batch: (torch.arange(16) > 0).expand(10, 16))
    assert_kernel_of(kernel, tokens[:, 1:].flatten(0, 1))
    kernel, logged = watched(model, data, normalize=True)
    assert_kernel_of(kernel, nn.functional.normalize(tokens.flatten(0, 1)))
    assert logged["fk_val/layer/effective_rows"] == close(1)
