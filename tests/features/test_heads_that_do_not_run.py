"""Fused, chunked, tied, large, quantised and offloaded heads, against the same plain head."""

import accelerate
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear, one_hot
from torch.utils.checkpoint import checkpoint

import lightning_fk as fk
from tests.support.handwritten import assert_same_weights
from tests.support.language import IDS, LABELS, REAL, built, tracked
from tests.support.reference import close

BATCH = {"attention_mask": REAL}
COMPARED = "num_samples", "trace", "effective_rank", "rkhs_norm"


class FusedLoss(torch.autograd.Function):
    """As in a Triton kernel, autograd sees nothing of the inside."""

    @staticmethod
    def forward(ctx, rows, weight, labels):
        logits = linear(rows, weight)
        errors = (logits.softmax(dim=1) - one_hot(labels, len(weight))) / len(rows)
        ctx.gradients = errors @ weight, errors.T @ rows
        return cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient * part for part in ctx.gradients), None


def loss_of(logits):
    return cross_entropy(logits.mT, LABELS)


def in_chunks(project, states):
    return loss_of(torch.cat([project(part) for part in states.split(3, dim=1)], dim=1))


LOSSES = {
    "plain": lambda m, h: loss_of(m.head(h)),
    "functional": lambda m, h: loss_of(linear(h, m.head.weight)),
    "forward": lambda m, h: loss_of(m.head.forward(h)),
    "fused": lambda m, h: FusedLoss.apply(h[REAL], m.head.weight, LABELS[REAL]),
    "tied": lambda m, h: loss_of(h @ m.embed.weight.T),
    "chunked": lambda m, h: in_chunks(m.head, h),
    "checkpointed": lambda m, h: in_chunks(
        lambda x: checkpoint(linear, x, m.head.weight, use_reentrant=False), h
    ),
}


class Words(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.loss = nn.Embedding(12, 4), LOSSES.get(kind, kind)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        if kind != "tied":
            self.head = nn.Linear(4, 12, bias=False)
            self.head.weight = self.embed.weight
        self.double()

    def forward(self, ids):
        return self.loss(self, self.body(self.embed(ids)))


def values_of(model, source="train", **options):
    _, values = tracked(model, BATCH, lambda: model(IDS), source, **options)
    return {name: values.get(f"fk_{source}/{name}") for name in COMPARED}


each_kind = pytest.mark.parametrize("kind", list(LOSSES)[1:])


@each_kind
@pytest.mark.parametrize("source", ["train", "val"])
@pytest.mark.parametrize("is_named", [False, True])
def test_it_has_the_rows_and_the_norms_of_a_plain_head(kind, source, is_named):
    head = ("embed" if kind == "tied" else "head") if is_named else None
    expected = values_of(Words("plain"), source)
    assert expected["num_samples"] == 2 * REAL.sum()
    assert values_of(Words(kind), source, head=head) == pytest.approx(expected, rel=1e-9)


@each_kind
@pytest.mark.parametrize("penalty", ["trace", "rkhs_norm"])
def test_it_is_shaped_like_a_plain_head(kind, penalty):
    def trained(kind, weight):
        model = Words(kind)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        shaper = fk.Shaper(model, penalty, weight)
        for _ in range(3):
            with shaper.watch(BATCH):
                loss = model(IDS)
            (loss + shaper.loss()).backward()
            optimizer.step()
            optimizer.zero_grad()
        shaper.close()
        return nn.ModuleList([model.embed, model.body])

    assert_same_weights(trained(kind, 0.5), trained("plain", 0.5), unlike=trained("plain", 0.0))


@pytest.mark.parametrize(
    "between", [lambda h: 2 * h, lambda h: h.mean(dim=1, keepdim=True).expand_as(h)]
)
def test_no_norms_if_the_weights_get_other_rows_than_a_layer_returns(between):
    model = Words(lambda m, h: loss_of(linear(between(h), m.head.weight)))
    assert values_of(model)["rkhs_norm"] is None


def test_no_norms_if_the_product_uses_only_a_part_of_the_weights():
    model = Words(lambda m, h: linear(h, m.head.weight[:3]).sum())
    assert values_of(model)["rkhs_norm"] is None
    model = Words(LOSSES["functional"])
    model.head = nn.Linear(4, 12).double()  # whose bias is not used
    assert values_of(model)["rkhs_norm"] is None


def test_a_tied_head_on_the_last_token():
    expected = values_of(Words(lambda m, h: m.head(h[:, -1]).sin().sum()))
    assert expected["num_samples"] == 2 * len(IDS)
    found = values_of(Words(lambda m, h: (h[:, -1] @ m.embed.weight.T).sin().sum()))
    assert found == pytest.approx(expected, rel=1e-9)


def test_a_classifier_on_the_first_token_of_two_parts_of_a_batch():
    model = Words(lambda m, h: m.head(h[:2, 0]).sum() + m.head(h[2:, 0]).sin().sum())
    model.get_classifier = lambda: model.head
    assert values_of(model, mask=False)["num_samples"] == 2 * len(IDS)


@pytest.mark.parametrize("head", [None, "lm_head"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_language_model_with_a_fused_loss(head, is_frozen):
    def fused(input_ids, attention_mask):
        states = model.model(input_ids, attention_mask).last_hidden_state
        return FusedLoss.apply(states[REAL], model.lm_head.weight, LABELS[REAL])

    model = built("LlamaForCausalLM")
    model.lm_head.requires_grad_(not is_frozen)
    _, expected = tracked(model, BATCH, lambda: model(IDS, REAL).logits.sum())
    model.forward = fused
    _, values = tracked(model, BATCH, lambda: model(IDS, REAL), head=head)
    for name in COMPARED:
        assert values[f"fk_train/{name}"] == close(expected[f"fk_train/{name}"])


def test_the_unused_head_of_a_language_model_is_not_the_head():
    model = built("LlamaForCausalLM")
    _, values = tracked(model, BATCH, lambda: model.model(IDS, REAL)[0].sin().sum())
    assert values["fk_train/num_samples"] == 2 * REAL.sum()
    assert "fk_train/rkhs_norm" not in values


class Quantised(nn.Module):
    def __init__(self, plain):
        super().__init__()
        self.weight = nn.Parameter((plain.weight * 64).round().char(), requires_grad=False)
        self.bias = plain.bias

    def forward(self, x):
        return linear(x, self.weight.to(x.dtype) / 64, self.bias)


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x / 2)


class Capped(nn.Linear):
    def forward(self, x):
        return 30 * (super().forward(x) / 30).tanh()


def head_of(model, dtype=torch.float32):
    rows = torch.randn(40, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    return fk.feature_kernel(model, [rows], head="1", progress=False)


def with_head(head):
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(8, 64), nn.Tanh()), head)


def assert_same_norm(model, plain, dtype=torch.float32):
    norms = [head_of(x, dtype).summary()["rkhs_norm"] for x in (model, plain)]
    assert norms[0] == pytest.approx(norms[1], rel=4 * torch.finfo(dtype).eps)


def test_a_quantised_head():
    plain = nn.Linear(64, 5)
    quantised = Quantised(plain)
    plain.weight.data = quantised.weight / 64
    assert_same_norm(with_head(quantised), with_head(plain))


def test_an_offloaded_head(tmp_path):
    def model():
        torch.manual_seed(1)
        return with_head(nn.Linear(64, 5))

    offloaded = accelerate.dispatch_model(model(), {"0": "cpu", "1": "disk"}, offload_dir=tmp_path)
    assert_same_norm(offloaded, model())
    assert offloaded[1].weight.is_meta


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_head_that_is_too_large_to_copy(dtype):
    scaled, plain = Scaled(64, 70_000), nn.Linear(64, 70_000)
    plain.weight.data, plain.bias.data = scaled.weight.data / 2, scaled.bias.data
    assert_same_norm(with_head(scaled).to(dtype), with_head(plain).to(dtype), dtype)


def test_a_large_head_that_is_not_affine():
    with pytest.warns(UserWarning, match="not affine"):
        assert "rkhs_norm" not in head_of(with_head(Capped(64, 70_000))).summary()
