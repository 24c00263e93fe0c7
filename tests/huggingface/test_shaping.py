"""Shaping under `transformers.Trainer`, against penalties that are written by hand."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

from lightning_fk.huggingface import FeatureKernelCallback, ShaperCallback
from tests.support.handwritten import AtRatio, Controller, assert_same_weights, penalty, weights
from tests.support.models import count_hooks
from tests.support.processes import ROOT
from tests.support.three_ways import CAN_RESUME, EVEN, PROBE, VAL, bert, gpt, hf_trainer, texts

can_resume = pytest.mark.skipif(not CAN_RESUME, reason="transformers needs torch 2.6 to resume.")
RULES = {
    "weight": (
        {"penalty": "capacity", "weight": 0.3, "warmup": 0},
        lambda: lambda features, loss, head: 0.3 * penalty("capacity", features, head),
    ),
    "ratio": ({"penalty": "isotropy", "grad_ratio": 0.5}, lambda: AtRatio("isotropy", 0.5)),
    "setpoint": ({"effective_rank": 7.5}, lambda: Controller(False, effective_rank=7.5)),
}


def trained(make, *callbacks, checkpoint=None, **settings):
    rows = texts(EVEN) if make is gpt else EVEN
    trainer = hf_trainer(
        *callbacks, model=make(), train=rows, val=texts(VAL) if make is gpt else VAL, **settings
    )
    trainer.train(checkpoint)
    return trainer


def by_hand(make, term, accumulate=1, other=None):
    """An epoch has three batches, whose tokens are weighted as a plain Trainer does it."""
    model, inputs = make(), []
    head = model.lm_head if make is gpt else model.classifier
    head.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = list(DataLoader(texts(EVEN) if make is gpt else EVEN, 8))
    for update in 2 * [batches[i : i + accumulate] for i in range(0, 3, accumulate)]:
        _, items = hf_trainer(model=model).get_batch_samples(iter(update), len(update), "cpu")
        for batch in update:
            calls = [batch] if other is None else [other, batch]
            weighting = {"num_items_in_batch": items} if other is None else {}
            loss = sum(model(**call, **weighting).loss for call in calls) * len(update)
            parts, features = inputs.copy(), inputs.pop()
            inputs.clear()
            if make is gpt:
                masks = [call["attention_mask"] > 0 for call in calls]
                features = torch.cat([x[mask] for x, mask in zip(parts, masks, strict=True)])
                # The task's gradient is taken at the head's input, so give it to these real rows.
                slopes = torch.autograd.grad(loss, parts, retain_graph=True)
                slope = torch.cat([x[mask] for x, mask in zip(slopes, masks, strict=True)])
            task = (slope * features).sum() if make is gpt else loss
            ((loss + term(features, task, head)) / len(update)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("make", "accumulate"), [(bert, 1), (bert, 2), (gpt, 2)])
def test_it_gives_the_weights_by_hand(make, accumulate, rule):
    arguments, term = RULES[rule]
    ours = trained(make, ShaperCallback(**arguments), gradient_accumulation_steps=accumulate).model
    theirs, plain = (by_hand(make, x, accumulate) for x in (term(), lambda *_: 0))
    # transformers takes a language model's loss in float32.
    assert_same_weights(ours, theirs, unlike=plain, tolerance=1e-6 if make is gpt else 1e-9)


def test_each_call_in_a_step_has_its_own_mask_and_its_part_of_the_tasks_gradient():
    other = default_collate(texts(PROBE))

    class TwoCalls(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = model(**other).loss + model(**inputs).loss
            with torch.no_grad():  # as for a reference
                model(**other)
            return loss

    arguments, term = RULES["ratio"]
    ours = trained(gpt, ShaperCallback(**arguments), kind=TwoCalls, eval_strategy="no").model
    theirs, plain = (by_hand(gpt, x, other=other) for x in (term(), lambda *_: 0))
    assert_same_weights(ours, theirs, unlike=plain, tolerance=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_checkpointing": True},
        pytest.param({"torch_compile_backend": "aot_eager"}, marks=[pytest.mark.slow, can_resume]),
    ],
    ids=str,
)
def test_the_monitor_compiling_and_checkpointing_change_nothing(settings):
    torch.compiler.reset()
    arguments, term = RULES["ratio"]
    callbacks = ShaperCallback(**arguments), FeatureKernelCallback(probe=8, figures=False)
    ours = trained(bert, *callbacks, **settings).model
    assert_same_weights(ours, by_hand(bert, term()), unlike=by_hand(bert, lambda *_: 0))


def test_the_logs_gain_the_term_and_their_loss_stays_the_tasks():
    plain, shaped = (
        trained(bert, *callbacks, lr=0, logging_steps=3).state.log_history
        for callbacks in ([], [ShaperCallback("trace", 2.0)])
    )
    for key in ("loss", "eval_loss"):
        assert [x.get(key) for x in shaped] == [x.get(key) for x in plain]
    last = default_collate(EVEN[16:])
    features = bert().bert(last["input_ids"], last["attention_mask"]).pooler_output
    assert shaped[0]["fk_shaping/trace/value"] == pytest.approx(penalty("trace", features).item())
    assert shaped[0]["fk_shaping/trace/weight"] == 2
    assert shaped[0]["fk_shaping/trace/grad_ratio"] > 0


@can_resume
def test_a_resumed_run_ends_as_an_unbroken_one():
    def train(checkpoint=None):
        callbacks = (
            ShaperCallback("isotropy", grad_ratio=0.5, warmup=0.9, max_rows=6),
            ShaperCallback(effective_rank=7.5),
        )
        settings = {"save_strategy": "steps", "save_steps": 3, "gradient_accumulation_steps": 2}
        return trained(bert, *callbacks, checkpoint=checkpoint, max_steps=5, **settings).model

    whole = train()
    shutil.copytree("out/checkpoint-3", "bare", ignore=shutil.ignore_patterns("feature_kernel_*"))
    assert_same_weights(train("out/checkpoint-3"), whole, unlike=train("bare"), tolerance=1e-12)


@can_resume
def test_a_state_from_a_later_release_is_refused():
    trained(bert, ShaperCallback("trace"), save_strategy="epoch")
    path = Path("out/checkpoint-3/feature_kernel_fk_shaping%2Ftrace.pt")
    torch.save(torch.load(path) | {"version": 99}, path)
    with pytest.raises(ValueError, match=r"format version 99.*another `name=`"):
        trained(bert, ShaperCallback("trace"), checkpoint="out/checkpoint-3")


def test_a_pickle_and_a_second_run_start_afresh():
    first = trained(bert, callback := ShaperCallback("isotropy", grad_ratio=0.5)).model
    stored = (ROOT / "tests/formats/shaper-callback-1.pkl").read_bytes()
    for again in (callback, *map(pickle.loads, (stored, pickle.dumps(callback)))):
        assert torch.equal(weights(trained(bert, again).model), weights(first))


def test_nothing_is_left_after_a_run_or_an_error():
    class OwnBackward(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    failing = hf_trainer(ShaperCallback("trace"), kind=OwnBackward)
    with pytest.raises(RuntimeError, match=r"no loss.*accelerator\.backward"):
        failing.train()
    for trainer in (failing, trained(bert, ShaperCallback("trace"))):
        assert count_hooks(trainer.model) == 0
        assert not {"training_step", "log"} & vars(trainer).keys()
        assert "backward" not in vars(trainer.accelerator)


def test_bad_arguments():
    with pytest.raises(ValueError, match="A ShaperCallback needs a penalty"):
        ShaperCallback()
    with pytest.raises(ValueError, match="name="):
        trained(bert, ShaperCallback("trace"), ShaperCallback("trace", centered=True))
    with pytest.warns(UserWarning, match="never reached its weight"):
        trained(bert, ShaperCallback("trace", warmup=100))
