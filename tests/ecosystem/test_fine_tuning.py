"""trl, peft, sentence-transformers and TorchRL with no argument, against rows made by hand.

The rate is 0, so that each text can be run again afterwards, alone and with no padding.
"""

import pytest
import torch
import transformers

import lightning_fk as fk
from lightning_fk.huggingface import FeatureKernelCallback
from tests.ecosystem.conftest import TEXTS, WORDS

pytestmark = pytest.mark.ecosystem
SETTINGS = {
    "output_dir": "out",
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "eval_strategy": "epoch",
    "learning_rate": 0.0,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
}


def llama(kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    small = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), num_hidden_layers=2, use_cache=False, **small, **options
    )
    return kind(config)


def lora(task="CAUSAL_LM", **options):
    """An adapter that changes the features from the start."""
    import peft

    return peft.LoraConfig(r=2, task_type=task, init_lora_weights=False, **options)


def trained(kind, model, settings, rows, **more):
    import datasets

    data, callback = datasets.Dataset.from_list(rows), FeatureKernelCallback(**more.pop("ours", {}))
    trainer = kind(
        model, args=settings, train_dataset=data, eval_dataset=data, callbacks=[callback], **more
    )
    trainer.train()
    return trainer, callback


@torch.no_grad()
def states(decoder, texts):
    return [decoder.eval()(torch.tensor([ids]))[0][0] for ids in texts]


def assert_rows(callback, rows, weight=None, sources=("train", "val")):
    rows = torch.cat(rows).double()
    for source in sources:
        kernel = callback.latest[source]
        assert (kernel.num_samples, kernel.num_features) == rows.shape
        expected = torch.linalg.svdvals(rows)[:3].square() / len(rows)
        assert kernel.eigenvalues[:3].tolist() == pytest.approx(expected.tolist(), rel=1e-4)
        if weight is not None:  # The rows span all directions, so the head is its own projection.
            assert kernel.summary()["rkhs_norm"] == pytest.approx(weight.norm().item(), rel=1e-2)


@pytest.mark.parametrize("has_adapter", [False, True], ids=["full", "LoRA"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"packing": True, "max_length": 24},
        {"padding_free": True, "max_length": None},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16},
    ],
    ids=["padded", "packed", "padding-free", "padding-free and rounded up"],
)
def test_supervised_fine_tuning(tokenizer, options, has_adapter):
    import trl

    model, more = llama(), {"processing_class": tokenizer, "peft_config": None}
    more["peft_config"] = lora() if has_adapter else None
    rows = [{"input_ids": tokenizer(text)["input_ids"]} for text in TEXTS]
    _, callback = trained(trl.SFTTrainer, model, trl.SFTConfig(**SETTINGS, **options), rows, **more)
    by_hand = states(model.model, [row["input_ids"] for row in rows])
    assert_rows(callback, by_hand, model.lm_head.weight)


def test_packed_texts_are_pooled_one_by_one(tokenizer):
    import trl

    model, settings = llama(), trl.SFTConfig(**SETTINGS, packing=True, max_length=24)
    rows = [{"input_ids": tokenizer(text)["input_ids"]} for text in TEXTS]
    more = {"processing_class": tokenizer, "ours": {"pool": "mean"}}
    _, callback = trained(trl.SFTTrainer, model, settings, rows, **more)
    by_hand = states(model.model, [row["input_ids"] for row in rows])
    assert_rows(callback, [tokens.mean(dim=0, keepdim=True) for tokens in by_hand])


PREFERENCES = [{"prompt": f"{x} ", "chosen": f"h {x}", "rejected": "g"} for x in TEXTS]


@pytest.mark.parametrize("reference", ["adapter off", "first adapter", "own model"])
def test_direct_preference_optimisation(tokenizer, reference):
    import peft
    import trl

    model = given = llama()
    more = {"peft_config": lora()} if reference == "adapter off" else {}
    if reference == "first adapter":
        given = peft.get_peft_model(model, lora())
    elif reference == "own model":
        more["ref_model"] = llama()
    settings, more["processing_class"] = trl.DPOConfig(**SETTINGS), tokenizer
    trainer, callback = trained(trl.DPOTrainer, given, settings, PREFERENCES, **more)
    sides = "chosen_ids", "rejected_ids"
    texts = [row["prompt_ids"] + row[side] for row in trainer.train_dataset for side in sides]
    assert_rows(callback, states(model.model, texts), model.lm_head.weight)


@pytest.mark.parametrize("has_adapter", [False, True], ids=["full", "LoRA"])
def test_a_reward_model(tokenizer, has_adapter):
    import trl

    model = llama(transformers.LlamaForSequenceClassification, num_labels=1, pad_token_id=0)
    more = {"processing_class": tokenizer, "peft_config": lora("SEQ_CLS") if has_adapter else None}
    settings = trl.RewardConfig(**SETTINGS)
    trainer, callback = trained(trl.RewardTrainer, model, settings, PREFERENCES, **more)
    texts = [row[side] for row in trainer.train_dataset for side in ("chosen_ids", "rejected_ids")]
    assert_rows(callback, [tokens[-1:] for tokens in states(model.model, texts)])
    assert callback.latest["val"].summary()["rkhs_norm"] > 0


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("PromptTuning", {"num_virtual_tokens": 3}),
        ("PromptEncoder", {"num_virtual_tokens": 3, "encoder_hidden_size": 8}),
        ("PrefixTuning", {"num_virtual_tokens": 3}),
        ("IA3", {}),
        ("Lora", {"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}),
        ("Lora", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    ],
    ids=["prompt", "encoded prompt", "prefix", "IA3", "LoRA on the head", "a saved head"],
)
def test_peft(tokenizer, method, options):
    import peft

    base = llama()
    model = peft.get_peft_model(
        base, getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **options)
    )
    rows = [{"input_ids": tokenizer(text)["input_ids"]} for text in TEXTS]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    settings = transformers.TrainingArguments(**SETTINGS)
    _, callback = trained(transformers.Trainer, model, settings, rows, data_collator=collator)

    seen = []
    base.model.norm.register_forward_hook(lambda _, args, output: seen.append(output[0].detach()))
    for row in rows:
        model.eval()(ids := torch.tensor([row["input_ids"]]), attention_mask=torch.ones_like(ids))
        seen[-1] = seen[-1][-ids.shape[1] :]
    head = model.merge_and_unload().lm_head if method == "Lora" else base.lm_head
    assert_rows(callback, seen, head.weight)


def test_a_classifier_with_a_prefix(tokenizer):
    import peft

    base = llama(transformers.LlamaForSequenceClassification, num_labels=2, pad_token_id=0)
    prefix = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    model = peft.get_peft_model(base, prefix)
    rows = [{**tokenizer(x, return_token_type_ids=False), "label": len(x) % 2} for x in TEXTS]
    settings, more = transformers.TrainingArguments(**SETTINGS), {"processing_class": tokenizer}
    _, callback = trained(transformers.Trainer, model, settings, rows, **more)
    seen = []
    base.model.norm.register_forward_hook(
        lambda _, args, output: seen.append(output[:, -1].detach())
    )
    for row in rows:
        model.eval()(ids := torch.tensor([row["input_ids"]]), attention_mask=torch.ones_like(ids))
    assert_rows(callback, seen)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_head_of_bitsandbytes(bits):
    import bitsandbytes

    torch.manual_seed(0)
    plain, rows = torch.nn.Linear(64, 128, bias=False), torch.randn(256, 64)
    if bits == 4:
        head = bitsandbytes.nn.Linear4bit(64, 128, bias=False, quant_type="nf4")
    else:
        head = bitsandbytes.nn.Linear8bitLt(64, 128, bias=False, has_fp16_weights=False)
    head.load_state_dict(plain.state_dict())
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), head.to("cpu"))
    norm = fk.feature_kernel(model, [rows], progress=False).summary()["rkhs_norm"]
    assert norm == pytest.approx(plain.weight.norm().item(), rel=0.03)
    assert (head(rows) - plain(rows)).norm() < 0.15 * plain(rows).norm()  # It still works.


@pytest.mark.parametrize(
    "loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"]
)
def test_sentence_transformers(tokenizer, loss):
    import sentence_transformers as st

    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=len(WORDS), hidden_size=12, **dropout)
    for part in (tokenizer, transformers.BertModel(config)):
        part.save_pretrained("bert")
    model = st.SentenceTransformer("bert", device="cpu")
    pairs = [{"a": text, "b": f"h {text}"} for text in TEXTS]
    settings = st.SentenceTransformerTrainingArguments(**SETTINGS)
    loss = getattr(st.sentence_transformer.losses, loss)(model)
    _, callback = trained(st.SentenceTransformerTrainer, model, settings, pairs, loss=loss)
    texts = [text for pair in pairs for text in pair.values()]
    assert_rows(callback, [model.encode(texts, convert_to_tensor=True)])


@pytest.mark.parametrize("method", ["DQN", "double DQN", "PPO"])
def test_torchrl(method):
    """Its target network is the same module, run with other weights."""
    from tensordict import TensorDict
    from torchrl import data, modules, objectives

    torch.manual_seed(0)
    net, seen = modules.MLP(4, 3, num_cells=[12, 10]), torch.randn(64, 4)
    after = {"observation": torch.randn(64, 4), "reward": torch.randn(64, 1)}
    after["done"] = after["terminated"] = torch.zeros(64, 1, dtype=torch.bool)
    actions = torch.eye(3, dtype=torch.long)[torch.randint(3, (64,))]
    batch = TensorDict({"observation": seen, "action": actions, "next": after}, [64])
    if method == "PPO":
        from tensordict.nn import TensorDictModule

        policy = TensorDictModule(net, ["observation"], ["logits"])
        kind = {"distribution_class": modules.OneHotCategorical, "return_log_prob": True}
        actor = modules.ProbabilisticActor(policy, ["logits"], **kind)
        critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[6]))
        loss = objectives.ClipPPOLoss(actor, critic)
        batch["action_log_prob"] = torch.full((64,), -1.0)
    else:
        actor = modules.QValueActor(net, spec=data.OneHot(3))
        loss = objectives.DQNLoss(actor, double_dqn=method != "DQN", action_space="one-hot")
        objectives.SoftUpdate(loss, eps=0.9)
    tracker = fk.Tracker(actor)
    for _ in range(2):
        with tracker.watch("train", batch):
            sum(x for key, x in loss(batch.clone()).items() if key.startswith("loss")).backward()
    tracker.report("train")
    rows = torch.nn.Sequential(*list(net)[:-1])(seen).detach()
    assert_rows(tracker, [rows, rows], sources=["train"])
