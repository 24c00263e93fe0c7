"""Fine-tune a pretrained MiniLM with `transformers.Trainer`, and watch its features.

The task is to tell which module of Python's standard library a line of documentation is from, so
there is no data set to download. Needs the `huggingface` extra, and downloads 90 MB of weights.
"""

import importlib
import inspect
import random

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

from lightning_fk.huggingface import FeatureKernelCallback

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["decimal", "logging", "os", "mailbox", "tarfile", "unittest"]


def documentation(topic: str) -> list[str]:
    """The lines of at least five words in the docstrings of a module and of its classes."""
    members = [member for _, member in inspect.getmembers(importlib.import_module(topic))]
    members += [m for kind in members if inspect.isclass(kind) for m in vars(kind).values()]
    texts = (inspect.getdoc(member) or "" for member in members if inspect.isroutine(member))
    return sorted(
        {line.strip() for text in texts for line in text.splitlines() if len(line.split()) >= 5}
    )


def main() -> None:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(TOPICS))
    topics_of: dict[str, list[int]] = {}
    for label, topic in enumerate(TOPICS):
        for line in documentation(topic):
            topics_of.setdefault(line, []).append(label)
    rows = [
        {**tokenizer(line, truncation=True, max_length=32), "labels": labels[0]}
        for line, labels in topics_of.items()
        if len(labels) == 1
    ]
    random.shuffle(rows)

    arguments = TrainingArguments(
        "finetuned",
        num_train_epochs=3,
        learning_rate=1e-4,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=64,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="fk_val/alignment",
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=rows[len(rows) // 4 :],
        eval_dataset=rows[: len(rows) // 4],
        processing_class=tokenizer,
        callbacks=[FeatureKernelCallback()],
    )
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()

    print(f"\n{'before':>36}{'after':>8}")
    for name in ("num_samples", "effective_rank", "alignment", "rkhs_norm"):
        key = f"eval_fk_val/{name}"
        print(f"{'fk_val/' + name:28}{before[key]:8.2f}{after[key]:8.2f}")
    print("\nTo see the curves: tensorboard --logdir finetuned/runs")


if __name__ == "__main__":
    main()
