"""Shaping under trl's trainers, against a subclass that adds the penalty by hand."""

import pytest

from lightning_fk.huggingface import ShaperCallback
from tests.support import sharded
from tests.support.handwritten import assert_same_weights, penalty
from tests.support.three_ways import sentences
from tests.support.words import tokenizer

pytestmark = pytest.mark.ecosystem
TEXTS = [
    " ".join(map(str, x["input_ids"][x["input_ids"] > 1].tolist())) for x in sentences(12, 0, 9)
]
ROWS = {
    "SFT": [{"text": text} for text in TEXTS],
    "DPO": [{"prompt": "3 4 ", "chosen": text, "rejected": "5 6 7"} for text in TEXTS],
}


def trained(method, has_lora, *callbacks, weight=0.0, checkpoint=None):
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    model, hidden = sharded.llama(), []
    model.model.norm.register_forward_hook(lambda _, __, output: hidden.append(output))

    class ByHand(getattr(trl, f"{method}Trainer")):
        def compute_loss(self, model, inputs, *args, **kwargs):
            hidden.clear()
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            term = weight * penalty("isotropy", hidden[0][inputs["attention_mask"] > 0]).float()
            # SFT's loss is already a part of the update's. The Trainer has yet to divide DPO's.
            return loss + term / (
                self.current_gradient_accumulation_steps if method == "SFT" else 1
            )

    arguments = getattr(trl, f"{method}Config")(
        "out",
        use_cpu=True,
        bf16=False,
        optim="sgd",
        learning_rate=0.1,
        num_train_epochs=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        save_steps=3,
        disable_tqdm=True,
    )
    parts = {"peft_config": LoraConfig(r=2, init_lora_weights=False)} if has_lora else {}
    parts |= {"ref_model": sharded.llama()} if method == "DPO" and not has_lora else {}
    parts |= {"train_dataset": Dataset.from_list(ROWS[method]), "processing_class": tokenizer()}
    ByHand(model, args=arguments, callbacks=list(callbacks), **parts).train(checkpoint)
    return model


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("method", ROWS)
def test_it_gives_the_weights_by_hand(method, has_lora):
    ours = trained(method, has_lora, ShaperCallback("isotropy", 0.5))
    theirs, plain = (trained(method, has_lora, weight=weight) for weight in (0.5, 0.0))
    assert_same_weights(ours, theirs, unlike=plain, tolerance=1e-5)


@pytest.mark.parametrize("method", ROWS)
def test_a_resumed_run_ends_as_an_unbroken_one(method):
    whole, resumed = (
        trained(method, True, ShaperCallback("isotropy", grad_ratio=0.5), checkpoint=checkpoint)
        for checkpoint in (None, "out/checkpoint-3")
    )
    assert_same_weights(resumed, whole, unlike=trained(method, True), tolerance=1e-6)
