"""Real models under a monitor with no arguments, against features from the models' own APIs."""

import re

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import lightning_fk as fk
from tests.support.models import loader, make_trainer
from tests.support.processes import ROOT, run_python

pytestmark = pytest.mark.pretrained
TEXTS = ["A fine film.", "Dull, and far too long for what it has to say.", "No.", "I loved it all!"]


class Wrapper(pl.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model.train(), loss

    def training_step(self, batch):
        return self.loss(self.model, batch)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=1e-4)


def fine_tuned(model, loss, batch, *others):
    trainer = make_trainer(fk.FeatureKernelMonitor(), *others, max_epochs=1, num_sanity_val_steps=0)
    batches = loader([batch], None, collate_fn=lambda batch: batch)
    trainer.fit(Wrapper(model, loss), batches, batches)
    model.eval().requires_grad_(False)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def assert_measured(logged, features, head=None):
    """By the n×n Gram matrix, in NumPy."""
    rows = features.double().numpy()
    spectrum = np.linalg.eigvalsh(rows @ rows.T)[::-1] / len(rows)
    assert logged["fk_val/num_samples"] == logged["fk_train/num_samples"] == len(rows)
    assert logged["fk_val/trace"] == pytest.approx(spectrum.sum(), rel=1e-9)
    assert [logged[f"fk_val/eigenvalue_{i}"] for i in (1, 2, 3)] == pytest.approx(
        spectrum[:3], rel=1e-9
    )
    if head is None:
        assert "fk_val/rkhs_norm" not in logged
        return
    weight = head.weight.double().numpy()
    if head.bias is not None:
        rows = np.c_[rows, np.ones(len(rows))]
        weight = np.c_[weight, head.bias.double().numpy()]
    gram = rows @ rows.T
    b = np.linalg.solve(
        gram + 1e-6 * gram.trace() / rows.shape[1] * np.eye(len(rows)), rows @ weight.T
    )
    assert logged["fk_val/rkhs_norm"] == pytest.approx(np.sqrt((b * (gram @ b)).sum()), rel=1e-9)


def test_resnet18():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    images = torch.randn(6, 3, 64, 64)
    logged = fine_tuned(model, lambda model, x: model(x).logsumexp(dim=1).mean(), images)
    assert_measured(
        logged, model.forward_head(model.forward_features(images), pre_logits=True), model.fc
    )


@pytest.mark.parametrize(
    ("name", "head", "layer", "width"),
    [
        ("convnext_atto", "head.fc", "head.norm", 320),
        ("mobilenetv3_small_050", "classifier", "conv_head", 1024),
        ("deit_tiny_distilled_patch16_224", "head", "norm", 192),
    ],
)
def test_other_timm_architectures(name, head, layer, width):
    import timm

    monitor = fk.FeatureKernelMonitor(layers=f"model.{layer}")
    model = Wrapper(timm.create_model(name), lambda model, x: model(x).mean())
    make_trainer(monitor).validate(model, loader(torch.randn(2, 3, 224, 224)), verbose=False)
    assert f"head='model.{head}'" in repr(monitor.latest["val"])
    assert monitor.latest["val"].summary()["rkhs_norm"] > 0
    assert monitor.latest[f"val/model.{layer}"].num_features == width


def language_model(kind, name):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert not batch["attention_mask"].all()
    return getattr(transformers, kind).from_pretrained(name), batch


def test_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, batch = language_model("AutoModelForSequenceClassification", name)
    labels = torch.tensor([1, 0, 0, 1])
    logged = fine_tuned(model, lambda model, batch: model(**batch, labels=labels).loss, batch)
    first_tokens = model.distilbert(**batch).last_hidden_state[:, 0]
    assert_measured(logged, model.pre_classifier(first_tokens).relu(), model.classifier)


def next_token_loss(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model(**batch, labels=labels).loss


def real_tokens(transformer, batch):
    return transformer(**batch).last_hidden_state[batch["attention_mask"].bool()]


def test_distilgpt2_with_its_tied_head():
    model, batch = language_model("AutoModelForCausalLM", "distilbert/distilgpt2")
    assert model.lm_head.weight is model.transformer.wte.weight
    logged = fine_tuned(model, next_token_loss, batch)
    assert_measured(logged, real_tokens(model.transformer, batch), model.lm_head)


def test_the_blocks_and_model_outputs_of_a_transformer_under_a_regularizer():
    model, batch = language_model("AutoModelForCausalLM", "distilbert/distilgpt2")
    monitor = fk.FeatureKernelMonitor(False, layers=["model.transformer", "**.h.*"], name="inner")
    regularizer = fk.SpectralRegularizer("trace", layers=["model.transformer"])
    logged = fine_tuned(model, next_token_loss, batch, monitor, regularizer)
    states = model.transformer(**batch, output_hidden_states=True).hidden_states
    for name, state in [("transformer", states[-1]), ("transformer.h.2", states[3])]:
        trace = state[batch["attention_mask"].bool()].double().square().sum(dim=1).mean()
        assert logged[f"inner_val/model.{name}/trace"] == pytest.approx(trace.item(), rel=1e-9)
    assert logged["fk_shaping/trace/value"] * 768 == pytest.approx(
        logged["fk_train/trace"], rel=1e-9
    )


@pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word_embeddings)")
@pytest.mark.parametrize("target", ["c_attn", "lm_head"])
def test_lora_from_peft(target):
    import peft

    base, batch = language_model("AutoModelForCausalLM", "distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=[target]))
    logged = fine_tuned(model, next_token_loss, batch)
    rows = real_tokens(base.transformer, batch)
    assert_measured(logged, rows, model.double().merge_and_unload().lm_head)


def test_the_fine_tuning_example(tmp_path):
    output = run_python(ROOT / "examples" / "finetune.py", cwd=tmp_path)
    before, after = re.search(r"^accuracy +(\S+) +(\S+)$", output, re.MULTILINE).groups()
    assert float(before) < 0.3 < 0.8 < float(after)
    assert len(re.findall(r"^fk_val/model.layer\d/effective_rank", output, re.MULTILINE)) == 4


def test_the_example_for_transformers_trainer(tmp_path):
    output = run_python(ROOT / "examples" / "huggingface_finetune.py", cwd=tmp_path)
    before, after = map(float, re.search(r"fk_val/alignment +(\S+) +(\S+)\n", output).groups())
    assert after > before
