"""When the training rows are reported by default."""

import itertools
import math

import pytest
import torch
import transformers
from torch.utils.data import IterableDataset

import lightning_fk as fk
from lightning_fk._tracking.schedule import Length, Schedule
from lightning_fk.huggingface import FeatureKernelCallback
from tests.support.models import PROBE, TRAIN, Net, loader, make_trainer


def reports(length, epochs):
    """The steps with a report, in a run whose epochs have these numbers of steps."""
    schedule, step, found = Schedule(None, length), length.steps_done, []
    for size in epochs:
        for left in reversed(range(size)):
            step += 1
            if schedule.is_due_after(step - 1, step) or not left:
                found.append(step)
                schedule.note_report()
        schedule.end_epoch()
    return found


@pytest.mark.parametrize(("size", "count"), [(1000, 1), (1000, 3), (5000, 20), (5000, 50)])
def test_short_or_many_epochs_are_not_split(size, count):
    assert reports(Length(0, size, count), [size] * count) == [*range(size, size * count + 1, size)]


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize(
    ("size", "count"), [(1001, 1), (2500, 3), (1234, 7), (3000, 12), (90_000, 1)]
)
def test_a_few_long_epochs_get_about_20_points_or_more(size, count, is_known):
    found = reports(Length(0, size if is_known else math.inf, count), [size] * count)
    assert set(range(size, size * count + 1, size)) <= set(found)
    assert 18 <= len(found) <= (30 if is_known else 80)


def test_a_resumed_epoch_ends_where_it_would_have():
    assert reports(Length(1500, 2000, 1), [500]) == [1600, 1700, 1800, 1900, 2000]


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(TRAIN[i] for i in range(8))


def test_a_stream_under_lightning_with_accumulation():
    monitor = fk.FeatureKernelMonitor(probe=loader(PROBE), figures=False)
    settings = {"max_epochs": -1, "max_steps": 100, "accumulate_grad_batches": 2}
    make_trainer(monitor, limit_val_batches=0, **settings).fit(Net(), loader(Endless()))
    steps, rows = monitor.history.curve("train", "num_samples")
    assert (steps.tolist(), rows.tolist()) == ([24, 49, 74, 99], [200] * 4)
    assert monitor.history.curve("probe", "trace")[0].tolist() == [0, 24, 49, 74, 99]


@pytest.mark.parametrize(
    ("every", "steps"), [(4, [4, 8, 10]), (5, [5, 10]), (50, [10]), (None, [10])]
)
def test_the_last_weights_are_measured_under_transformers(every, steps):
    sizes = {
        "hidden_size": 4,
        "intermediate_size": 4,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (80, 16))]
    arguments = transformers.TrainingArguments(
        "run", num_train_epochs=1, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    callback = FeatureKernelCallback(every_n_steps=every, probe=32, figures=False)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
    assert callback.history.curve("train", "trace")[0].tolist() == steps
    assert callback.history.curve("probe", "trace")[0].tolist() == [0, *steps]
