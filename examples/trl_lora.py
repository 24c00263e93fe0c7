"""Fine-tune DistilGPT2 with trl and LoRA, and watch its features with one added line.

The text is the documentation of Python's standard library, so there is no data set to download.
Needs `pip install trl peft`, and downloads 350 MB of weights.
"""

import importlib
import inspect

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from lightning_fk.huggingface import FeatureKernelCallback

MODULES = ["argparse", "decimal", "logging", "mailbox", "os", "tarfile", "unittest"]


def docstrings() -> list[str]:
    """Those of at least ten words, of the functions and methods in `MODULES`."""
    members = [x for name in MODULES for x in vars(importlib.import_module(name)).values()]
    members += [x for kind in members if inspect.isclass(kind) for x in vars(kind).values()]
    texts = {inspect.getdoc(member) or "" for member in members if inspect.isroutine(member)}
    return sorted(" ".join(text.split()) for text in texts if len(text.split()) >= 10)


def main() -> None:
    data = Dataset.from_dict({"text": docstrings()}).train_test_split(64, seed=0)
    arguments = SFTConfig(
        "tuned",
        max_steps=45,
        max_length=32,
        learning_rate=1e-3,
        eval_strategy="steps",
        eval_steps=15,
        eval_on_start=True,
        bf16=False,  # so that it also runs on a CPU
    )
    trainer = SFTTrainer(
        "distilbert/distilgpt2",
        arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
        callbacks=[FeatureKernelCallback()],  # the added line
    )
    trainer.train()
    print("\nTo see the curves: tensorboard --logdir tuned/runs")


if __name__ == "__main__":
    main()
