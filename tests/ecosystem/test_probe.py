"""`probe=N` alone on other people's models, against a pass by hand over the training set."""

import inspect

import pytest
import pytorch_lightning as pl
import torch

import lightning_fk as fk
from tests.ecosystem.cases import CASES, ByHand
from tests.ecosystem.runs import TEXTS, WORDS

# Most runs validate on their training set.
pytestmark = [pytest.mark.ecosystem, pytest.mark.filterwarnings("ignore:.*The probe holds")]

# Their steps or data sets draw random numbers even in eval mode, and a pass by hand draws others.
RANDOM = "lightly_mae", "diffusion_model", "diffusion_transformer", "monai_model"


class AfterTraining(ByHand):
    """Keeps the trained weights, and then the rows of the training set, or of its first views."""

    def __init__(self, places, *, validates):
        super().__init__(places)
        self.validates, self.have_run = validates, set()

    def setup(self, trainer, model, stage):
        super().setup(trainer, model, stage)
        trainer.limit_val_batches = float(self.validates)

    def note(self, name, module, args, output):
        are_views = isinstance(self.batch, tuple | list) and isinstance(self.batch[0], list)
        if not (are_views and name in self.have_run):
            super().note(name, module, args, output)
        self.have_run.add(name)

    def on_train_batch_start(self, *_):
        pass

    @torch.no_grad()
    def on_train_end(self, trainer, model):
        self.weights = [weight.clone() for weight in model.state_dict().values()]
        model.log = model.log_dict = lambda *args, **kwargs: None
        model.eval()
        step = model.validation_step if self.validates else model.training_step
        numbers = [0] * ("batch_idx" in inspect.signature(step).parameters)
        for batch in trainer.train_dataloader:
            self.batch, self.have_run = batch, set()
            step(batch, *numbers)


def trained(run, places, *callbacks, validates):
    pl.seed_everything(0, verbose=False)
    run(callbacks=[by_hand := AfterTraining(places, validates=validates), *callbacks])
    return by_hand


def assert_kernel_of(kernel, rows, rel=1e-4):
    assert (kernel.num_samples, kernel.num_features) == rows.shape
    expected = torch.linalg.svdvals(rows.double())[:3].square() / len(rows)
    assert kernel.eigenvalues[:3].tolist() == pytest.approx(expected.tolist(), rel=rel, abs=1e-9)


@pytest.mark.filterwarnings("ignore:.*(Unet|FPN) overrides `train")
@pytest.mark.parametrize("validates", [True, False], ids=["validated", "unvalidated"])
@pytest.mark.parametrize(("run", "places"), CASES)
def test_with_no_other_argument(run, places, validates):
    monitor = fk.FeatureKernelMonitor(probe=1024)
    ours, plain = (trained(run, places, *more, validates=validates) for more in ([monitor], []))
    assert all(map(torch.equal, ours.weights, plain.weights))
    for name in places:
        kernel, rows = monitor.latest[name.replace("train", "probe")], torch.cat(plain.rows[name])
        if run.func.__name__ in RANDOM:
            assert (kernel.num_samples, kernel.num_features) == rows.shape
            trace = rows.square().sum(dim=1).mean().item()
            assert kernel.summary()["trace"] == pytest.approx(trace, rel=0.1)
        else:
            assert_kernel_of(kernel, rows)


def trained_by(make_trainer, kind_of_arguments, **arguments):
    """The Trainer after a run with `probe=1024`, given that a run without ends the same."""
    from lightning_fk.huggingface import FeatureKernelCallback

    def train(*callbacks):
        pl.seed_everything(0, verbose=False)
        quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
        settings = kind_of_arguments("out", num_train_epochs=1, use_cpu=True, **quiet, **arguments)
        (trainer := make_trainer(settings, list(callbacks))).train()
        return trainer

    ours, plain = train(callback := FeatureKernelCallback(probe=1024)), train()
    assert all(map(torch.equal, ours.model.parameters(), plain.model.parameters()))
    return ours, callback


@torch.no_grad()
def test_sentence_transformers(tokenizer):
    import datasets
    import sentence_transformers as st
    import transformers

    def make_trainer(settings, callbacks):
        model = st.SentenceTransformer("bert", device="cpu")
        pairs = datasets.Dataset.from_list([{"a": text, "b": text[::-1].strip()} for text in TEXTS])
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        return st.SentenceTransformerTrainer(model, settings, pairs, loss=loss, callbacks=callbacks)

    config = transformers.BertConfig(vocab_size=len(WORDS), hidden_size=12, num_hidden_layers=1)
    for part in (tokenizer, transformers.BertModel(config)):
        part.save_pretrained("bert")
    with torch.enable_grad():
        trainer, callback = trained_by(make_trainer, st.SentenceTransformerTrainingArguments)
    assert_kernel_of(callback.latest["probe"], trainer.model.encode(TEXTS, convert_to_tensor=True))


def test_trl(tokenizer):
    import datasets
    import transformers
    import trl

    def make_trainer(settings, callbacks):
        small = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, **small)
        texts = datasets.Dataset.from_list([{"text": text} for text in TEXTS])
        model = transformers.LlamaForCausalLM(config)
        more = {"processing_class": tokenizer, "callbacks": callbacks}
        return trl.SFTTrainer(model, settings, train_dataset=texts, **more)

    trainer, callback = trained_by(make_trainer, trl.SFTConfig, bf16=False)
    decoder = trainer.model.model.eval()
    with torch.no_grad():
        rows = [decoder(torch.tensor([x["input_ids"]]))[0][0] for x in trainer.train_dataset]
    assert_kernel_of(callback.latest["probe"], torch.cat(rows))
