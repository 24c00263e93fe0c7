"""The rows and labels of language models, against hidden states that are picked by hand."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

import lightning_fk as fk
from tests.support import dense
from tests.support.language import (
    IDS,
    LABELS,
    LENGTHS,
    REAL,
    UNPADDED,
    built,
    inputs_of,
    outputs_of,
    tracked,
    twice,
)
from tests.support.reference import close
from tests.support.zoo import assert_kernel_of

each_source = pytest.mark.parametrize("source", ["train", "val"])


class Recurrent(nn.Module):
    def __init__(self, padding_idx=None, batch_first=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(12, 4, padding_idx), nn.Linear(4, 12)
        self.rnn = nn.GRU(4, 4, batch_first=batch_first)
        self.double()

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


@each_source
@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_idx_marks_the_tokens_that_the_step_embeds(source, batch_first):
    model, ids = Recurrent(0, batch_first), IDS[:, :-1] if batch_first else IDS[:, :-1].T
    seen = inputs_of(model.head)
    kernels, _ = tracked(model, IDS, lambda: model(ids).sum(), source)
    assert_kernel_of(kernels[source], twice(seen[-1][ids > 0]))


def test_padding_idx_of_the_targets_and_not_of_the_sources():
    model = nn.ModuleDict({"encoder": Recurrent(0), "decoder": Recurrent(0)})
    seen, targets = inputs_of(model.decoder.head), IDS.flip(0)
    tracker = fk.Tracker(model, layers=(), alerts=False)
    for sources in (IDS[:, :5], IDS):  # In the second batch both are equally long.
        with tracker.watch("train", (sources, targets)):
            _, state = model.encoder.rnn(model.encoder.embed(sources))
            model.decoder.head(model.decoder.rnn(model.decoder.embed(targets), state)[0]).sum()
    tracker.report("train")
    assert_kernel_of(tracker.latest["train"], [rows[targets > 0] for rows in seen])


def test_padding_idx_within_one_compiled_graph():
    torch.compiler.reset()
    model = nn.Sequential(nn.Embedding(12, 4, padding_idx=0), nn.Tanh(), nn.Linear(4, 12)).double()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    kernels, _ = tracked(compiled, None, lambda: compiled(IDS).sum(), head="2")
    assert_kernel_of(kernels["train"], twice(model[:2](IDS)[REAL].detach()))


def test_padding_idx_of_an_embedding_that_has_been_replaced():
    seen = inputs_of((model := Recurrent(0)).head)
    tracker = fk.Tracker(model, layers=(), alerts=False)
    for _ in range(2):
        model.embed = nn.Embedding(12, 4, padding_idx=0).double()
        with tracker.watch("train", IDS):
            model(IDS).sum().backward()
    tracker.report("train")
    assert_kernel_of(tracker.latest["train"], [rows[REAL] for rows in seen])


def test_a_mask_that_cannot_be_read_does_not_end_the_forward_pass():
    class Lenient(nn.TransformerEncoder):
        def forward(self, src, src_key_padding_mask=None):
            return super().forward(src, src_key_padding_mask=torch.as_tensor(src_key_padding_mask))

    layer = nn.TransformerEncoderLayer(4, 1, 8, dropout=0, batch_first=True)
    model = nn.ModuleDict({"body": Lenient(layer, 1, None, False), "head": nn.Linear(4, 2)})
    tracker, x = fk.Tracker(model, head="head", layers=()), torch.randn(6, 8, 4)
    for padding in (~REAL, (~REAL).tolist()):
        with tracker.watch("train"):
            output = model.head(model.body(x, padding))
    torch.testing.assert_close(output, model.head(model.body(x, ~REAL)))
    with pytest.warns(UserWarning, match="Collecting the rows of fk_train failed"):
        assert tracker.report("train") == {}


def test_two_embeddings_that_disagree_are_warned_of():
    model = Recurrent(0)
    model.tags = nn.Embedding(12, 4, padding_idx=0).double()

    def step():
        return model.head(model.embed(IDS) + model.tags(IDS.flip(0))).sum()

    with pytest.warns(UserWarning, match="several masks of its shape.*`mask=`"):
        tracked(model, None, step)


@pytest.mark.parametrize(
    ("ids", "real"),
    [
        (UNPADDED % 2, torch.ones_like(REAL)),
        (pad(IDS, (1, 0)), pad(REAL, (1, 0), value=True)),
        (pad(IDS.flip(1), (1, 0)), pad(REAL.flip(1), (1, 0))),
    ],
    ids=["scattered", "as a start token", "on the left"],
)
def test_padding_idx_marks_only_what_lies_at_one_end(ids, real):
    seen = inputs_of((model := Recurrent(0)).head)
    kernels, _ = tracked(model, None, lambda: model(ids).sum())
    assert_kernel_of(kernels["train"], twice(seen[-1][real]))


def test_a_mask_of_global_attention_is_no_mask_of_padding():
    model = built("LongformerForTokenClassification", attention_window=4, pad_token_id=0)
    first = (torch.arange(8) == 0).expand(6, 8).long()
    batch = {"input_ids": IDS, "attention_mask": REAL.long(), "global_attention_mask": first}
    seen = inputs_of(model.classifier)
    kernels, _ = tracked(model, batch, lambda: model(**batch).logits.sum())
    assert_kernel_of(kernels["train"], twice(seen[-1][REAL]))


def test_a_decoders_padding_that_nothing_declares_is_warned_of():
    model = built("T5ForConditionalGeneration")
    batch = {"input_ids": UNPADDED, "attention_mask": torch.ones_like(IDS), "labels": IDS}
    with pytest.warns(UserWarning, match="end in runs of the token 0"):
        tracked(model, batch, lambda: model(**batch).loss)


def test_what_a_step_generates_is_not_counted():
    def step():
        model.generate(IDS[:1], max_new_tokens=2, do_sample=False, pad_token_id=0)
        return model(IDS, REAL).logits

    model = built("LlamaForCausalLM")
    assert tracked(model, None, step, "val")[0]["val"].num_samples == 2 * REAL.sum()


def test_a_classifier_that_only_has_the_name_of_one_in_transformers():
    class MyForSequenceClassification(Recurrent):
        def __init__(self):
            super().__init__(0)
            self.config = type("Config", (dict,), {"__getattr__": dict.__getitem__})()

    model = MyForSequenceClassification()
    assert tracked(model, IDS, lambda: model(IDS).sum())[0]["train"].num_samples == 2 * REAL.sum()


def test_labels_are_shifted_whatever_the_batch_calls_its_tokens():
    model, batch = built("LlamaForCausalLM"), {"tokens": IDS, "labels": LABELS}
    seen = inputs_of(model.lm_head)
    _, values = tracked(model, batch, lambda: model(IDS, REAL, labels=LABELS).loss)
    truth = dense.with_labels(seen[-1][NEXT >= 0], NEXT[NEXT >= 0])
    assert values["fk_train/alignment"] == close(truth["alignment"])


def test_a_padding_token_that_also_ends_a_text_marks_nothing():
    model = built("LlamaForCausalLM", pad_token_id=0, eos_token_id=0)
    kernels, _ = tracked(model, None, lambda: model(IDS).logits.sum())
    assert kernels["train"].num_samples == 2 * IDS.numel()


@pytest.mark.parametrize(
    ("labels", "real"),
    [
        (LABELS, REAL),
        (LABELS.masked_fill(torch.arange(8) < 2, -100), REAL),
        (UNPADDED.masked_fill(torch.arange(8) % 3 > 0, -100), torch.ones_like(REAL)),
    ],
    ids=["padded", "with a prompt", "with gaps"],
)
def test_ignored_labels_mark_only_the_padding(labels, real):
    model = Recurrent()
    seen = inputs_of(model.head)
    kernels, _ = tracked(
        model, (UNPADDED, labels), lambda: cross_entropy(model(UNPADDED).mT, labels)
    )
    assert_kernel_of(kernels["train"], twice(seen[-1][real]))


@each_source
@pytest.mark.parametrize("length", [6, 8], ids=["shorter", "equally long"])
def test_an_encoder_and_a_decoder_each_have_their_own_padding(source, length):
    model, labels = built("T5ForConditionalGeneration"), LABELS.flip(0)[:, :length].contiguous()
    batch = {"input_ids": IDS, "attention_mask": REAL.long(), "labels": labels}
    encoded, decoded = outputs_of(model.encoder.final_layer_norm), inputs_of(model.lm_head)
    kernels, _ = tracked(model, batch, lambda: model(**batch).loss, source, layers=["encoder"])
    assert_kernel_of(kernels[source], twice(decoded[-1][labels >= 0]))
    assert_kernel_of(kernels[f"{source}/encoder"], twice(encoded[-1][REAL]))


@pytest.mark.parametrize(
    "batch",
    [None, (IDS, REAL.long()), {"query_attention_mask": REAL, "text_attention_mask": REAL.flip(0)}],
    ids=["no batch", "tuple", "two masks"],
)
def test_each_call_has_the_mask_that_it_was_given(batch):
    model = built("BertModel", pad_token_id=None)
    seen = outputs_of(model.encoder.layer[0].output)

    def step():
        query = model(IDS, REAL.long()).last_hidden_state
        return (query * model(IDS.flip(0) // 2, attention_mask=REAL.flip(0))[0]).sum()

    kernels, _ = tracked(model, batch, step, head=False, layers=["encoder.layer.0"])
    rows = torch.cat([seen[-2][REAL], seen[-1][REAL.flip(0)]])
    assert_kernel_of(kernels["train/encoder.layer.0"], twice(rows))


def test_a_frozen_embedding_with_a_learned_offset_is_masked():
    model, times = Recurrent(), torch.ones(6, 8, 1, dtype=torch.float64)
    model.embed.requires_grad_(False)
    model.offset, seen = nn.Linear(1, 4).double(), inputs_of(model.head)

    def step():
        return model.head(model.embed(IDS) + model.offset(times)).sum()

    kernels, _ = tracked(model, {"attention_mask": REAL}, step)
    assert_kernel_of(kernels["train"], twice(seen[-1][REAL]))


def test_the_padding_after_packed_sequences():
    labels = torch.tensor([[-100, 4, 5, -100, 6, -100, -100, -100]])
    batch = {"labels": labels, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 0, 1]])}
    kernels, _ = tracked(model := Recurrent(), batch, lambda: model(IDS[:1]).sum())
    assert kernels["train"].num_samples == 2 * 6


@each_source
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.filterwarnings("ignore:.*(nested.tensor|mismatched)")
def test_the_padding_masks_of_torchs_own_transformer(source, batch_first):
    def step():
        sources, targets = (model.embed(x if batch_first else x.T) for x in (IDS, UNPADDED))
        masks = {"src_key_padding_mask": ~REAL, "tgt_key_padding_mask": ~REAL.flip(0)}
        return model.head(model.transformer(sources, targets, **masks)).sum()

    model = Recurrent()
    model.transformer = nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=batch_first).double()
    del model.rnn
    seen = inputs_of(model.head)
    kernels, _ = tracked(model, IDS, step, source)
    rows = seen[-1][REAL.flip(0) if batch_first else REAL.flip(0).T]
    assert_kernel_of(kernels[source], twice(rows))


def test_padding_that_nothing_declares_is_warned_of():
    with pytest.warns(UserWarning, match="end in runs of the token 0.*`tokens != 0`"):
        tracked(model := Recurrent(), IDS, lambda: model(IDS[:, :-1]).sum())


def test_the_mask_of_images_is_no_rival():
    model, pixels = Recurrent(), torch.ones(6, 2, 4, 4)
    batch, seen = {"pixel_attention_mask": pixels, "attention_mask": REAL}, inputs_of(model.head)
    kernels, _ = tracked(model, batch, lambda: model(IDS).sum())
    assert_kernel_of(kernels["train"], twice(seen[-1][REAL]))


@pytest.mark.parametrize("pool", ["mean", "first", "last"])
def test_pooling_respects_the_borders_of_packed_sequences(pool):
    model, lengths = Recurrent(), [3, 5, 1, 2, 3]
    positions = pad(torch.cat([torch.arange(n) for n in lengths]), (0, 2)).view(2, 8)
    mask = (torch.arange(16) < 14).view(2, 8)
    batch, seen = {"attention_mask": mask, "position_ids": positions}, inputs_of(model.head)
    kernels, _ = tracked(model, batch, lambda: model(IDS[:2]).sum(), pool=pool)
    pick = {"mean": lambda x: x.mean(dim=0), "first": lambda x: x[0], "last": lambda x: x[-1]}[pool]
    rows = torch.stack([pick(sequence) for sequence in seen[-1][mask].split(lengths)])
    assert_kernel_of(kernels["train"], twice(rows))


@each_source
@pytest.mark.parametrize("side", ["right", "left", "right, after an end token like the padding"])
@pytest.mark.parametrize("option", [None, "attention_mask"])
def test_a_classifier_on_a_decoder_counts_the_token_that_it_scores(source, side, option):
    model, classes = built("LlamaForSequenceClassification", pad_token_id=0), torch.arange(6) % 2
    ids, mask = (IDS.flip(1), REAL.flip(1)) if side == "left" else (IDS, REAL)
    mask = mask if "end" not in side else pad(mask, (1, -1), value=True)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": classes}
    seen = inputs_of(model.score)
    kernels, values = tracked(model, batch, lambda: model(**batch).loss, source, mask=option)
    rows = seen[-1][:, -1] if side == "left" else seen[-1][torch.arange(6), LENGTHS - 1]
    torch.testing.assert_close(model.score(rows), model(**batch).logits)
    assert_kernel_of(kernels[source], twice(rows))
    assert values[f"fk_{source}/alignment"] == close(dense.with_labels(rows, classes)["alignment"])


def test_a_classifier_whose_scored_token_is_in_doubt_is_left_out():
    model = built("LlamaForSequenceClassification", pad_token_id=0)
    batch = {"input_ids": IDS, "attention_mask": REAL.long()}

    def step():
        masks = REAL, REAL.flip(0)
        first, second = (model.model(IDS, x.long()).last_hidden_state for x in masks)
        return sum(model.score(x).sum() for x in (first, second, first + second))

    with pytest.warns(UserWarning, match="scored token of each sequence is not known.*`pool="):
        kernels, _ = tracked(model, batch, step, head="score")
    assert not kernels


@pytest.mark.parametrize("head", [None, "head"])
@pytest.mark.parametrize("token", [0, -1, 7])
def test_a_head_whose_output_is_used_at_one_end(token, head):
    model = Recurrent()
    seen = inputs_of(model.head)
    kernels, _ = tracked(model, IDS, lambda: model(IDS)[:, token].sum(), head=head)
    assert_kernel_of(kernels["train"], twice(seen[-1][:, token]))


def test_a_head_whose_output_is_also_used_elsewhere_counts_all_tokens():
    def step():
        logits = model(IDS)
        return logits[:, -1].sum() + logits.square().mean()

    kernels, _ = tracked(model := Recurrent(), None, step)
    assert kernels["train"].num_samples == 2 * IDS.numel()


def test_a_token_that_the_step_looks_up_is_warned_of_and_the_remedy_works():
    def step():
        return model(IDS)[torch.arange(6), LENGTHS - 1].sum()

    seen = inputs_of((model := Recurrent(0)).head)
    with pytest.warns(UserWarning, match="at one token of each sequence.*`pool='last'`"):
        tracked(model, IDS, step)
    kernels, _ = tracked(model, IDS, step, pool="last")
    assert_kernel_of(kernels["train"], twice(seen[-1][torch.arange(6), LENGTHS - 1]))


@pytest.mark.parametrize("is_first", [True, False])
def test_a_teachers_pass_through_the_same_modules_is_not_counted(is_first):
    def step():
        with torch.no_grad():
            target = model(IDS.flip(0)[:4]) if is_first else None
        own = model(IDS[:4])
        with torch.no_grad():
            target = model(IDS.flip(0)[:4]) if target is None else target
        return (own - target).square().sum()

    model = Recurrent(0)
    kernels, _ = tracked(model, IDS, step, layers=["rnn"])
    rows = model.rnn(model.embed(IDS[:4]))[0][REAL[:4]]
    assert_kernel_of(kernels["train"], twice(rows))
    assert_kernel_of(kernels["train/rnn"], twice(rows))


def test_nor_is_a_pass_with_detached_target_weights():
    def step():
        targets = {name: 2 * weight.detach() for name, weight in model.named_parameters()}
        return (model(IDS) - torch.func.functional_call(model, targets, IDS)).square().sum()

    kernels, _ = tracked(model := Recurrent(0), IDS, step)
    assert_kernel_of(kernels["train"], twice(model.rnn(model.embed(IDS))[0][REAL]))


def test_a_frozen_part_that_only_runs_without_gradients_is_counted():
    def step():
        with torch.no_grad():
            states = model.rnn(model.embed(IDS))[0]
        return model.head(states).sum()

    kernels, _ = tracked(model := Recurrent(0), IDS, step, layers=["rnn"])
    assert kernels["train/rnn"].num_samples == 2 * REAL.sum()


NEXT = pad(LABELS[:, 1:], (0, 1), value=-100)
TAGS = (IDS % 3).masked_fill(~REAL, -100)


@pytest.mark.parametrize("targets", [None, lambda batch: batch["labels"]], ids=["found", "given"])
@pytest.mark.parametrize(
    ("name", "labels", "predicted"),
    [
        ("LlamaForCausalLM", LABELS, NEXT),
        ("LlamaForCausalLM", NEXT, NEXT),
        ("BertForTokenClassification", TAGS, TAGS),
    ],
    ids=["causal", "shifted already", "tags"],
)
def test_labels_for_each_token(name, labels, predicted, targets):
    model = built(name, num_labels=3)
    batch = {"input_ids": IDS, "attention_mask": REAL.long(), "labels": labels}
    seen = inputs_of(model.get_output_embeddings() or model.classifier)
    kernels, values = tracked(model, batch, lambda: model(**batch).loss, targets=targets)
    truth = dense.with_labels(seen[-1][predicted >= 0], predicted[predicted >= 0])
    assert values["fk_train/alignment"] == close(truth["alignment"])
    assert_kernel_of(kernels["train"], twice(seen[-1][REAL]))


def test_the_inputs_are_no_labels_for_a_model_that_may_shift_them():
    model, batch = Recurrent(0), {"input_ids": IDS, "labels": LABELS}
    _, values = tracked(model, batch, lambda: model(IDS).sum())
    assert "fk_train/alignment" not in values


def test_a_frozen_language_model_behind_a_learned_prompt_is_watched():
    language_model = built("LlamaForCausalLM").requires_grad_(False)
    model = nn.ModuleDict({"prompt": nn.Embedding(2, 8).double(), "lm": language_model})
    seen = inputs_of(language_model.lm_head)

    def step():
        words = language_model.get_input_embeddings()(IDS)
        prompt = model.prompt(torch.arange(2).expand(6, 2))
        inputs = {"inputs_embeds": torch.cat([prompt, words], dim=1)}
        return language_model(**inputs, attention_mask=pad(REAL, (2, 0), value=True)).logits.sum()

    kernels, _ = tracked(model, {"attention_mask": REAL}, step)
    assert_kernel_of(kernels["train"], twice(seen[-1][pad(REAL, (2, 0), value=True)]))
