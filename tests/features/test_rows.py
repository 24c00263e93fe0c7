"""Which rows count: tokens, padding masks, the cap on rows, and the limit on the width."""

from collections import UserDict, namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import lightning_fk as fk
from tests.support import reference
from tests.support.handwritten import Edited, assert_same_weights, penalty
from tests.support.models import Net, count_hooks, loader, make_trainer
from tests.support.reference import assert_matches
from tests.support.tokens import MASK, REAL, TOKENS


class Tagger(Edited):
    """Ignores its batch, whose only job is to carry a mask."""

    tokens = TOKENS

    def training_step(self, batch, batch_idx):
        features = self.body(self.tokens)
        return self.plus_extra(self.head(features).sin().mean(), features)

    validation_step = training_step


def batches(*each):
    return loader(each, None, collate_fn=lambda batch: batch)


def validated(batch, model=None, **options):
    trainer = make_trainer(fk.FeatureKernelMonitor(**options))
    return trainer.validate(model or Tagger(), batches(batch), verbose=False)[0]


@torch.no_grad()
def assert_counts(logged, tokens):
    model = Net()
    features = model.body(tokens.reshape(-1, 4))
    truth = reference.spectrum(features) | reference.norms(features, *model.head.parameters())
    assert_matches(logged, truth, "fk_val/")


@pytest.mark.parametrize(
    "batch",
    [
        {"attention_mask": MASK},
        UserDict(attention_mask=MASK.bool()),
        ({"input_ids": MASK, "attention_mask": MASK.float()}, torch.zeros(3)),
        namedtuple("Batch", "ids attention_mask")(MASK, MASK),
        SimpleNamespace(attention_mask=MASK),
        make_dataclass("Nested", ["text"])({"attention_mask": MASK}),
        {"attention_mask": MASK[:, None, None]},
        {"attention_mask": MASK[None]},
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_an_attention_mask_leaves_padding_out(batch):
    assert_counts(validated(batch), REAL)


@pytest.mark.parametrize(
    ("mask", "tokens"),
    [
        (lambda batch: batch["labels"] != -100, TOKENS[:, 0]),
        (lambda batch: torch.tensor([False, True, True]), TOKENS[1:]),
        (lambda batch: None, TOKENS),
        (False, TOKENS),
    ],
)
def test_the_users_mask_replaces_it(mask, tokens):
    labels = torch.tensor([[1, -100, -100, -100, -100]]).expand(3, 5)
    assert_counts(validated({"attention_mask": MASK, "labels": labels}, mask=mask), tokens)


@pytest.mark.parametrize(
    ("tokens", "counted"), [(TOKENS.flatten(end_dim=1), REAL), (TOKENS[:, 0], TOKENS[:, 0])]
)
def test_flattened_tokens_are_masked_and_pooled_ones_are_not(tokens, counted):
    model = Tagger()
    model.tokens = tokens
    assert_counts(validated({"attention_mask": MASK}, model), counted)


def test_nan_in_the_padding_is_no_fault_and_a_step_may_pop_the_mask():
    class Popping(Tagger):
        tokens = TOKENS.masked_fill(MASK[..., None] == 0, torch.nan)

        def validation_step(self, batch, batch_idx):
            batch.pop("attention_mask")
            self(self.tokens)

    logged = validated({"attention_mask": MASK}, Popping())
    assert_counts(logged, REAL)
    assert logged["fk_val/nonfinite_rows"] == 0


@pytest.mark.parametrize(
    ("batch", "is_encoder_decoder", "message"),
    [
        ({"attention_mask": MASK.T}, False, r"\(3, 5, 5\) does not fit a mask \(5, 3\)"),
        ({"attention_mask": MASK, "decoder_attention_mask": MASK}, False, "several sequences"),
        ({"attention_mask": MASK}, True, "several sequences"),
    ],
)
def test_a_mask_that_cannot_be_used_is_warned_of(batch, is_encoder_decoder, message):
    model = Tagger()
    model.body.config = SimpleNamespace(is_encoder_decoder=is_encoder_decoder)
    with pytest.warns(UserWarning, match=f"Padding counts as rows.*{message}.*`mask=`"):
        assert_counts(validated(batch, model), TOKENS)


@pytest.mark.parametrize(
    ("tokens", "batch_first", "message"),
    [(TOKENS[:, :-1], True, "does not fit"), (TOKENS.transpose(0, 1), False, "time before batch")],
)
def test_flattened_tokens_that_may_not_line_up_are_warned_of(tokens, batch_first, message):
    model = Tagger()
    model.tokens, model.rnn = tokens.reshape(-1, 4), nn.GRU(1, 1, batch_first=batch_first)
    with pytest.warns(UserWarning, match=message):
        assert_counts(validated({"attention_mask": MASK}, model), tokens)


def test_training_and_the_probe_are_masked_too():
    batch = {"attention_mask": MASK}
    monitor = fk.FeatureKernelMonitor(probe=[batch], probe_forward=lambda model, _: model(TOKENS))
    make_trainer(monitor, limit_val_batches=0).fit(Tagger(lr=0), batches(batch))
    truth = reference.spectrum(Net().body(REAL).detach())
    assert_matches(monitor.latest["train"].summary(), truth)
    assert_matches(monitor.latest["probe"].summary(), truth)


def shaped(model, *callbacks, mask=MASK):
    make_trainer(*callbacks, limit_val_batches=0, max_epochs=9).fit(
        model, batches({"attention_mask": mask})
    )
    return model


def test_the_regularizer_leaves_padding_out():
    by_hand = Tagger(lambda model, features: penalty("op_norm", features[MASK.bool()]))
    ours = shaped(Tagger(), fk.SpectralRegularizer("op_norm", 1))
    unmasked = shaped(Tagger(), fk.SpectralRegularizer("op_norm", 1, mask=False))
    assert_same_weights(ours, shaped(by_hand), unlike=unmasked)


def test_the_controller_leaves_padding_out():
    model = shaped(Tagger(lr=0), fk.SpectrumController(effective_rank=2))
    held = model.trainer.callback_metrics["fk_shaping/effective_rank/value"].item()
    assert held == reference.close(reference.spectrum(model.body(REAL))["effective_rank"])


class OneHot(Tagger):
    """Each token has a direction of its own, so the spectrum's mean tells which were counted."""

    def __init__(self):
        super().__init__(lr=0)
        self.tokens = torch.eye(15).double().view(3, 5, 15)
        self.body, self.head = nn.Identity(), nn.Linear(15, 2).double()


def test_the_cap_draws_evenly_from_the_rows_that_count_and_leaves_the_generators_alone():
    monitor, model = fk.FeatureKernelMonitor(max_rows=4), OneHot()
    state = torch.get_rng_state()
    data = loader([{"attention_mask": MASK}] * 500, None, generator=torch.Generator())
    make_trainer(monitor).validate(model, data, verbose=False)
    assert torch.equal(torch.get_rng_state(), state)

    kernel = monitor.latest["val"]
    assert kernel.num_samples == 2000
    # Each of the 10 real tokens is in a batch with probability 0.4, so 200 ± 11 times.
    assert (2000 * kernel.eigenvalues).tolist() == pytest.approx([200] * 10 + [0] * 5, abs=45)
    assert not kernel.eigenfunctions(model.tokens[MASK == 0]).abs().gt(1e-9).any()


def test_a_cap_above_the_rows_that_count_takes_them_all():
    assert_counts(validated({"attention_mask": MASK}, max_rows=12), REAL)


def test_the_regularizers_cap_counts_that_many_real_rows_and_repeats():
    seen = []

    def spy(moment):
        seen.append(moment.diagonal().detach())
        return moment.trace()

    for _ in range(2):
        model = OneHot()
        model.tokens.requires_grad_()
        shaped(model, fk.SpectralRegularizer(spy, max_rows=4))
    chosen = torch.stack(seen).gt(0.2)
    assert chosen.sum(dim=1).eq(4).all()
    assert not chosen[:, MASK.flatten() == 0].any()
    assert torch.equal(chosen[:9], chosen[9:])
    assert len(chosen.unique(dim=0)) > 1


WIDE = torch.zeros(1, 1).expand(2, 200_000)  # Its d×d matrix could not be allocated.
TOO_WIDE = r"width 200,000, over the limit of 16,384.*298 GiB.*max_width=None"


@pytest.mark.parametrize(
    "use",
    [
        lambda: fk.FeatureKernelSpectrum().update(WIDE),
        lambda: fk.FeatureKernelSpectrum(num_features=200_000),
        lambda: fk.RKHSNorm().update(WIDE, WIDE),
        lambda: fk.OperatorNormBound()(WIDE, WIDE),
        lambda: fk.FeatureKernel.from_features(WIDE),
        lambda: fk.penalties.isotropy(WIDE),
        lambda: fk.penalties.second_moment(WIDE),
    ],
)
def test_wide_features_are_refused(use):
    with pytest.raises(ValueError, match=TOO_WIDE):
        use()


@pytest.mark.parametrize(
    "kind", [fk.FeatureKernelMonitor, fk.SpectralRegularizer, fk.SpectrumController]
)
def test_a_wide_layer_is_refused(kind):
    model = Tagger()
    model.head = nn.Linear(5, 200_000).double()
    target = {"max_op_norm": 1} if kind is fk.SpectrumController else {}
    with pytest.raises(ValueError, match=TOO_WIDE):
        shaped(model, kind(layers="head", **target))
    assert count_hooks(model) == 0


def test_the_limit_is_an_argument():
    with pytest.raises(ValueError, match="over the limit of 4"):
        validated({}, head="head", max_width=4)
    with pytest.warns(UserWarning, match="'head' is not watched.*over the limit of 4"):
        assert not validated({}, max_width=4)
    for max_width in (5, None):
        assert_counts(validated({}, max_width=max_width), TOKENS)
    assert fk.FeatureKernelSpectrum(num_features=200_000, max_width=None).num_features == 200_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK}, "must be a function"),
        ({"mask": lambda batch: [1, 1, 0]}, "`mask` returned list"),
        ({"max_rows": 0}, "`max_rows` must be an integer"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        validated({}, **options)
