"""One small BERT and one data set through the monitor, a Tracker and the Hugging Face callback.

As a script it does so on each of several ranks, for huggingface/test_huggingface.py.
"""

import os
import warnings

import pytest
import pytorch_lightning as pl
import torch
from accelerate import Accelerator
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)

import lightning_fk as fk
from lightning_fk.huggingface import FeatureKernelCallback, ShaperCallback
from tests.support.handwritten import weights
from tests.support.models import Stream, make_trainer

# The batches of all ranks together have this many samples. On two ranks that is also the number of
# tokens twice over, so the batch axis cannot be told by its length.
BATCH, TOKENS = 8, 4
CAN_RESUME = torch.__version__ >= "2.6"  # Before that, transformers refuses to.
LAYER = "bert.encoder.layer.0"


def bert(kind=BertForSequenceClassification):
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=20,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.3,
        num_labels=3,
    )
    return kind(config).double()


def gpt():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(pad_token_id=0, **sizes, **dropouts)).double()


def sentences(n, seed, tokens=TOKENS + 1):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, 20, (n, tokens), generator=generator)
    mask = (torch.arange(tokens) < torch.randint(2, tokens + 1, (n, 1), generator=generator)).long()
    return [
        {"input_ids": row * keep, "attention_mask": keep, "labels": row[0] % 3}
        for row, keep in zip(ids, mask, strict=True)
    ]


EVEN, UNEVEN, VAL, PROBE = (sentences(n, seed=n) for n in (24, 19, 13, 11))


def options(prefix=""):
    def forward(module, batch):
        getattr(module, prefix.rstrip("."), module)(**batch)

    probe = DataLoader(PROBE, 4)
    of_probe = {"probe": probe, "probe_forward": forward, "drift": True}
    return {"layers": prefix + LAYER, "figures": False, **of_probe}


class Wrapped(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.net, self.lr = bert(), lr

    def training_step(self, batch):
        return self.net(**batch).loss

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def by_monitor(train, lr, ranks=1):
    settings = {"strategy": DDPStrategy(), "devices": ranks} if ranks > 1 else {}
    trainer = make_trainer(fk.FeatureKernelMonitor(**options("net.")), **settings)
    sampler = torch.utils.data.DistributedSampler(train, shuffle=False) if ranks > 1 else None
    loaders = DataLoader(train, BATCH // ranks, sampler=sampler), DataLoader(VAL, BATCH // ranks)
    trainer.fit(Wrapped(lr), *loaders)
    return {k.replace("/net.", "/"): v.item() for k, v in trainer.callback_metrics.items()}


def by_tracker(train, lr, ranks=1):
    """In a loop with Accelerate."""
    accelerator, net = Accelerator(cpu=True), bert()
    loaders = (DataLoader(rows, BATCH // ranks) for rows in (train, VAL))
    parts = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr), *loaders)
    model, optimizer, train_loader, val_loader = parts
    tracker = fk.Tracker(model, **options())
    for _ in range(2):
        for i, batch in enumerate(train_loader):
            with tracker.watch("train", batch, loader=train_loader, batch_idx=i):
                loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        # All are fetched ahead, so the loader is at its end from the first on.
        for i, batch in enumerate(list(val_loader)):
            with torch.no_grad(), tracker.watch("val", batch, loader=val_loader, batch_idx=i):
                model(**batch)
        values = tracker.report("val") | tracker.report("probe") | tracker.report("train")
    tracker.close()
    return values


def hf_trainer(*callbacks, model=None, train=EVEN, val=VAL, lr=0.1, ranks=1, kind=Trainer, **given):
    of_trainer = {key: given.pop(key) for key in ["compute_loss_func"] if key in given}
    defaults = {
        "output_dir": "out",
        "use_cpu": True,
        "ddp_backend": "gloo" if ranks > 1 else None,
        "num_train_epochs": 2,
        "per_device_train_batch_size": BATCH // ranks,
        "per_device_eval_batch_size": BATCH // ranks,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "average_tokens_across_devices": False,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = given.pop("arguments", TrainingArguments)(**defaults | given)
    data = {"train_dataset": train, "eval_dataset": val}
    return kind(model or bert(), arguments, callbacks=list(callbacks), **data, **of_trainer)


def last_metrics(trainer, action=Trainer.train):
    """Ours among the metrics of the last evaluation, by their logged names."""
    seen, evaluate = {}, trainer.evaluate
    trainer.evaluate = lambda *args, **kwargs: seen.update(evaluate(*args, **kwargs)) or dict(seen)
    action(trainer)
    return {name.removeprefix("eval_"): seen[name] for name in seen if name.startswith("eval_fk_")}


def by_callback(train, lr, ranks=1, **settings):
    callback = FeatureKernelCallback(**options())
    return last_metrics(hf_trainer(callback, train=train, lr=lr, ranks=ranks, **settings))


WAYS = by_monitor, by_tracker, by_callback
# Repeated samples count in the loss, so with those the weights must stand still to compare.
CASES = {"learning": (EVEN, 0.1), "repeats in training": (UNEVEN, 0.0)}
# Each way that Accelerate has of dealing out batches.
DEALINGS = {
    "accumulation": {"gradient_accumulation_steps": 2},
    "split batches": {"accelerator_config": {"split_batches": True}},
    "dispatched": {"accelerator_config": {"dispatch_batches": True}},
}


def counts(ranks, train=UNEVEN, val=VAL, action=Trainer.train, **settings):
    callback = FeatureKernelCallback(layers=LAYER, figures=False)
    return last_metrics(
        hf_trainer(callback, train=train, val=val, lr=0, ranks=ranks, **settings), action
    )


def resumed(ranks):
    """After the first of three steps, with the first features from its checkpoint."""
    settings = {"train": UNEVEN, "lr": 0.0, "ranks": ranks, "num_train_epochs": 1}
    saving = {"save_strategy": "steps", "save_steps": 1, "output_dir": "saved"}
    hf_trainer(FeatureKernelCallback(**options()), **settings, **saving).train()
    if ranks > 1:
        torch.distributed.barrier()
    trainer = hf_trainer(FeatureKernelCallback(**options()), **settings)
    return last_metrics(trainer, lambda trainer: trainer.train("saved/checkpoint-1"))


def texts(rows):
    """For a language model, which scores the real tokens."""
    return [
        row | {"labels": row["input_ids"].where(row["attention_mask"] > 0, -100)} for row in rows
    ]


def shaped(ranks=1):
    """The weights after updates whose batches and ranks have different numbers of tokens."""
    callbacks = ShaperCallback("isotropy", grad_ratio=0.5), ShaperCallback("capacity", 0.1)
    settings = {"gradient_accumulation_steps": 2, "average_tokens_across_devices": True}
    data = {"train": texts(EVEN), "eval_strategy": "no", "num_train_epochs": 3}
    hf_trainer(*callbacks, model=(model := gpt()), ranks=ranks, **settings, **data).train()
    return weights(model).tolist()


def main():
    warnings.filterwarnings("error", "lightning_fk")
    warnings.filterwarnings("ignore", "lightning_fk. Too few rows")
    ranks, too_early = int(os.environ["WORLD_SIZE"]), fk.Tracker(bert())
    results = {
        (way.__name__, name): way(*case, ranks=ranks)
        for way in reversed(WAYS)
        for name, case in CASES.items()
    }
    results |= {name: counts(ranks, **settings) for name, settings in DEALINGS.items()}
    results["streams"] = counts(ranks, Stream(UNEVEN), Stream(VAL), max_steps=4)
    results["square"] = counts(ranks, val=sentences(13, 0, TOKENS))
    results["shaped"] = shaped(ranks)
    results["resumed"] = CAN_RESUME and resumed(ranks)
    with pytest.raises(RuntimeError, match=r"ranks were set up after.*process_group=False"):
        too_early.report("val")
    torch.save(results, f"rank_{os.environ['RANK']}.pt")
    # gloo's threads can abort a process that exits with its group still open.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
