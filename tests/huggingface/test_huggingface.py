"""The callback for `transformers.Trainer`, on small models of transformers' own."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import default_collate

import lightning_fk as fk
from lightning_fk.huggingface import FeatureKernelCallback
from tests.support import reference, three_ways
from tests.support.handwritten import weights
from tests.support.models import count_hooks, read_events
from tests.support.processes import ROOT, free_port, run_python
from tests.support.reference import assert_matches
from tests.support.three_ways import (
    CASES,
    EVEN,
    LAYER,
    PROBE,
    UNEVEN,
    VAL,
    WAYS,
    bert,
    gpt,
    hf_trainer,
    last_metrics,
    sentences,
)

two_ranks = pytest.mark.xdist_group("transformers on two ranks")


def assert_same_values(found, expected):
    """But for `partial`, which a Tracker does not have."""
    found, expected = ({**values, "fk_train/partial": 0} for values in (found, expected))
    assert found == pytest.approx(expected, rel=1e-7, abs=1e-12)


@torch.no_grad()
def by_hand(model, rows):
    """The values at the head and at the layer, from the model's own outputs."""
    batch = default_collate(rows)
    outputs = model.eval().bert(batch["input_ids"], batch["attention_mask"])
    pooled, tokens = outputs.pooler_output, outputs.last_hidden_state[batch["attention_mask"] > 0]
    weight, bias = model.classifier.parameters()
    points, head = nn.functional.pad(pooled, (0, 1), value=1.0), torch.cat([weight.T, bias[None]])
    gram = points @ points.T
    ridged = gram + 1e-6 * gram.trace() / points.shape[1] * torch.eye(len(gram))
    values = {"rkhs_norm": (points.T @ torch.linalg.solve(ridged, points @ head)).norm()}
    for prefix, features in (("", pooled), (f"{LAYER}/", tokens)):
        spectrum = torch.linalg.svdvals(features).square() / len(features)
        shares = spectrum / spectrum.sum()
        values |= {
            f"{prefix}num_samples": len(features),
            f"{prefix}op_norm": spectrum[0],
            f"{prefix}trace": spectrum.sum(),
            f"{prefix}effective_rank": (shares**-shares).prod(),
        }
    return {name: float(value) for name, value in values.items()}


@pytest.mark.parametrize("case", CASES)
def test_the_monitor_a_tracker_and_the_callback_agree(case):
    first, *others = (way(*CASES[case]) for way in WAYS)
    assert {"fk_val/linear_probe_accuracy", "fk_probe/cka_to_start", "fk_train/nc1"} <= first.keys()
    for values in others:
        assert_same_values(values, first)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    port = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *port,
        "-m",
        "tests.support.three_ways",
    )
    run_python(*command, cwd=folder)
    zero, one = (torch.load(folder / f"rank_{rank}.pt") for rank in (0, 1))
    assert zero == one
    return zero


@pytest.mark.slow
@two_ranks
@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks_all_three_give_the_values_of_one(ranks, case):
    alone = three_ways.by_monitor(*CASES[case])
    for way in WAYS:
        assert_same_values(ranks[way.__name__, case], alone)


@pytest.mark.slow
@two_ranks
@pytest.mark.parametrize("dealing", [*three_ways.DEALINGS, "streams"])
def test_repeated_samples_are_left_out_however_batches_are_dealt(ranks, dealing):
    assert_matches(ranks[dealing], by_hand(bert(), VAL), "fk_val/")
    if dealing != "streams":  # Its last epoch has one step.
        assert_matches(ranks[dealing], by_hand(bert(), UNEVEN), "fk_train/")


@pytest.mark.slow
@two_ranks
def test_as_many_tokens_as_samples_in_a_batch(ranks):
    assert_matches(ranks["square"], by_hand(bert(), sentences(13, 0, 4)), "fk_val/")


@pytest.mark.slow
@two_ranks
@pytest.mark.skipif(not three_ways.CAN_RESUME, reason="transformers needs torch 2.6 to resume.")
def test_a_resumed_epoch_counts_its_new_rows_and_keeps_the_first_features(ranks):
    for values in (ranks["resumed"], three_ways.resumed(ranks=1)):
        assert_matches(values, by_hand(bert(), UNEVEN[8:]) | {"partial": 1}, "fk_train/")
        assert values["fk_probe/cka_to_start"] == reference.close(1.0)


@pytest.mark.slow
@two_ranks
def test_two_ranks_are_shaped_as_one_process(ranks):
    assert ranks["shaped"] == pytest.approx(three_ways.shaped(), abs=1e-6)


def test_with_no_argument_it_reaches_tensorboard_and_does_no_harm():
    settings = {"eval_strategy": "steps", "eval_steps": 2, "train_sampling_strategy": "random"}
    models = [bert(), bert()]
    for model, callbacks in zip(models, ([], [callback := FeatureKernelCallback()]), strict=True):
        model.dropout.p = 0.3
        hf_trainer(*callbacks, model=model, **settings).train()
    assert torch.equal(*map(weights, models))
    assert count_hooks(model) == 0
    truth = {name: value for name, value in by_hand(model, VAL).items() if LAYER not in name}
    assert_matches(callback.latest["val"].summary(), truth)

    (folder,) = Path("out/runs").iterdir()
    events = read_events(folder)
    assert [event.step for event in events["scalars"]["fk_val/rkhs_norm"]] == [2, 4, 6]
    assert [event.step for event in events["scalars"]["fk_train/alignment"]] == [3, 6]
    assert "fk_val/spectrum" in events["histograms"]
    assert "fk_val/spectrum_plot" in events["images"]


def test_it_shares_the_trainers_own_tensorboard_run():
    trainer = hf_trainer(FeatureKernelCallback(), report_to="tensorboard")
    trainer.train()
    trainer.evaluate()
    (folder,) = Path("out/runs").iterdir()
    scalars = read_events(folder)["scalars"]
    assert len(scalars["eval/loss"]) == len(scalars["fk_val/trace"]) == 3


@pytest.mark.parametrize("name", ["fk_val/trace", "eval_fk_probe/trace"])
@pytest.mark.parametrize("is_greater_better", [False, True])
def test_a_value_picks_the_best_model(name, is_greater_better):
    stopper = transformers.EarlyStoppingCallback(early_stopping_patience=9)
    trainer = hf_trainer(
        stopper,
        FeatureKernelCallback(**three_ways.options()),
        num_train_epochs=4,
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model=name,
        greater_is_better=is_greater_better,
    )
    trainer.train()
    key = f"eval_{name.removeprefix('eval_')}"
    curve = [entry[key] for entry in trainer.state.log_history if key in entry]
    assert len(set(curve)) == 4
    best = by_hand(trainer.model, PROBE if "probe" in name else VAL)["trace"]
    assert best == reference.close((max if is_greater_better else min)(curve))


def test_evaluation_alone_of_several_data_sets_and_no_prediction():
    callback = FeatureKernelCallback(**three_ways.options() | {"drift": False})
    trainer = hf_trainer(callback, val={"a": VAL, "b": UNEVEN})
    metrics = trainer.evaluate()
    assert_matches(metrics, by_hand(bert(), VAL), "eval_fk_val/a/")
    assert_matches(metrics, by_hand(bert(), UNEVEN), "eval_fk_val/b/")
    assert metrics["eval_fk_probe/holdout_samples"] == len(VAL) + len(UNEVEN)
    assert count_hooks(trainer.model) == 0
    assert not [name for name in trainer.predict(EVEN).metrics if "fk_" in name]
    metrics = trainer.evaluate(EVEN, metric_key_prefix="test")
    assert_matches(metrics, by_hand(bert(), EVEN), "test_fk_test/")


def test_every_n_steps():
    callback = FeatureKernelCallback(every_n_steps=2, **three_ways.options())
    hf_trainer(callback, eval_strategy="no", gradient_accumulation_steps=2).train()
    scalars = read_events(*Path("out/runs").iterdir())["scalars"]
    assert [(e.step, e.value) for e in scalars["fk_train/num_samples"]] == [(2, 24), (4, 24)]
    assert [event.step for event in scalars["fk_probe/trace"]] == [0, 2, 4]


def test_labels_that_the_trainer_keeps_from_the_model():
    plain, smoothed = (
        three_ways.by_callback(EVEN, 0.0, label_smoothing_factor=factor) for factor in (0, 0.1)
    )
    assert smoothed == plain


def test_each_call_in_a_step_has_its_own_mask_and_calls_outside_steps_do_not_count():
    other = default_collate(PROBE)

    class TwoCalls(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            model(other["input_ids"], other["attention_mask"])
            return super().compute_loss(model, inputs, *args, **kwargs)

    class Sampling(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model(**other)

        on_prediction_step = on_step_end

    callback = FeatureKernelCallback(layers=LAYER, figures=False)
    values = last_metrics(hf_trainer(Sampling(), callback, kind=TwoCalls, lr=0))
    assert_matches(values, by_hand(bert(), VAL + 2 * PROBE), "fk_val/")
    assert_matches(values, by_hand(bert(), EVEN + 3 * PROBE), "fk_train/")


def generating(model, rows, **options):
    trainer = hf_trainer(
        FeatureKernelCallback(figures=False, **options),
        model=model,
        val=rows,
        kind=transformers.Seq2SeqTrainer,
        arguments=transformers.Seq2SeqTrainingArguments,
        predict_with_generate=True,
    )
    trainer.compute_metrics = lambda predictions: {"generated": predictions[0].shape[1]}
    return trainer.evaluate(max_new_tokens=3)


def test_generated_tokens_do_not_count():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)
    rows = [row | {"labels": row["input_ids"][:2]} for row in VAL]
    model = transformers.T5ForConditionalGeneration(config)
    metrics = generating(model, rows, layers="encoder", mask=False)
    assert metrics["eval_generated"] > 1
    assert metrics["eval_fk_val/num_samples"] == 2 * len(VAL)
    assert metrics["eval_fk_val/encoder/num_samples"] == 5 * len(VAL)


def test_nor_do_those_of_a_model_with_no_encoder():
    rows = [row | {"labels": row["input_ids"]} for row in VAL]
    metrics = generating(model := gpt(), rows)
    assert metrics["eval_generated"] > 5
    assert metrics["eval_fk_val/num_samples"] == sum(row["attention_mask"].sum() for row in VAL)
    assert "generate" not in vars(model)


def test_one_callback_on_two_trainers():
    callback = FeatureKernelCallback(figures=False)
    first, second = hf_trainer(callback), hf_trainer(callback, val=UNEVEN)
    for trainer, rows in ((first, VAL), (second, UNEVEN), (first, VAL)):
        assert trainer.evaluate()["eval_fk_val/num_samples"] == len(rows)
    assert last_metrics(second)["fk_train/num_samples"] == len(EVEN)


def test_batches_that_are_tuples():
    class OnTuples(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(*inputs[:2], labels=inputs[2]).loss

        def floating_point_ops(self, inputs):
            return 0

    callback = FeatureKernelCallback(layers=LAYER, figures=False)
    settings = {"eval_strategy": "no", "remove_unused_columns": False}
    trainer = hf_trainer(callback, kind=OnTuples, lr=0, **settings)
    trainer.data_collator = lambda rows: list(default_collate(rows).values())
    trainer.model_accepts_loss_kwargs = False
    trainer._get_num_items_in_batch = lambda *_: None
    trainer.train()
    found = callback.latest[f"train/{LAYER}"].summary()["trace"]
    assert found == reference.close(by_hand(bert(), EVEN)[f"{LAYER}/trace"])


def test_a_best_metric_that_would_come_too_late():
    settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "fk_train/nc1"}
    with pytest.raises(ValueError, match="every_n_steps="):
        hf_trainer(FeatureKernelCallback(), **settings).train()
    trainer = hf_trainer(FeatureKernelCallback(every_n_steps=2, figures=False), **settings)
    trainer.train()
    assert trainer.state.best_metric > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"torch_compile_backend": "aot_eager"}, {"gradient_checkpointing": True}], ids=str
)
def test_compiling_and_checkpointing_change_no_value(settings):
    if "torch_compile_backend" in settings and torch.__version__ < "2.6":
        pytest.skip("This torch cannot compile transformers' BERT, with or without the callback.")
    torch.compiler.reset()
    assert_same_values(*(three_ways.by_callback(EVEN, 0.1, **s) for s in (settings, {})))


def test_an_exception_leaves_no_hook():
    def failing(*args, **kwargs):
        raise ZeroDivisionError

    trainer = hf_trainer(FeatureKernelCallback(), compute_loss_func=failing)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert count_hooks(trainer.model) == 0


def test_a_callback_that_is_added_later_and_removed_again():
    trainer = hf_trainer()
    trainer.add_callback(FeatureKernelCallback)
    with pytest.warns(UserWarning, match="was not watched.*`callbacks=`"):
        assert "eval_fk_val/trace" not in trainer.evaluate()
    assert "eval_fk_val/trace" in trainer.evaluate()
    trainer.remove_callback(FeatureKernelCallback)
    assert "eval_fk_val/trace" not in trainer.evaluate()
    trainer.add_callback(FeatureKernelCallback(figures=False))
    assert last_metrics(trainer)["fk_train/num_samples"] == len(EVEN)


def test_two_callbacks_need_two_names():
    with pytest.raises(ValueError, match="name="):
        hf_trainer(FeatureKernelCallback(), FeatureKernelCallback(centered=True))
    second = FeatureKernelCallback(centered=True, name="centred")
    metrics = hf_trainer(FeatureKernelCallback(), second).evaluate()
    assert metrics["eval_centred_val/trace"] < metrics["eval_fk_val/trace"]


def test_a_pickle_keeps_the_arguments_and_the_results():
    hf_trainer(callback := FeatureKernelCallback(layers=LAYER, figures=False), lr=0).train()
    stored = (ROOT / "tests/formats/huggingface-1.pkl").read_bytes()
    for again in map(pickle.loads, (stored, pickle.dumps(callback))):
        assert again.latest.keys() == callback.latest.keys()
        assert_matches(again.latest["val"].summary(), callback.latest["val"].summary())
        assert f"eval_fk_val/{LAYER}/trace" in hf_trainer(again).evaluate()


@pytest.mark.parametrize("make", [fk.FeatureKernelMonitor, fk.SpectralRegularizer])
def test_a_lightning_callback_names_this_one(make):
    with pytest.raises(TypeError, match=r"lightning_fk\.huggingface\.FeatureKernelCallback"):
        hf_trainer(make())
    (trainer := hf_trainer()).add_callback(make())
    with pytest.raises(TypeError, match="FeatureKernelCallback"):
        trainer.train()


@pytest.mark.skipif(not three_ways.CAN_RESUME, reason="transformers needs torch 2.6 to resume.")
def test_a_drawn_probe_and_the_history_of_a_resumed_run():
    def train(checkpoint=None):
        callback = FeatureKernelCallback(**three_ways.options() | {"probe": 10, "drift": False})
        settings = {"save_strategy": "epoch", "num_train_epochs": 2}
        hf_trainer(callback, **settings).train(resume_from_checkpoint=checkpoint)
        return callback.history

    steps, traces = (whole := train()).curve("probe", "trace")
    assert steps[0] == 0
    assert whole.curve("probe", "num_samples")[1].tolist() == [10] * 3
    resumed = train(f"out/checkpoint-{steps[1]}")
    for history in (resumed, fk.History.load("out")):
        assert history.curve("probe", "trace")[0].tolist() == steps.tolist()
        assert history.curve("probe", "trace")[1] == pytest.approx(traces, rel=2e-7)


@pytest.mark.parametrize("source", ["val", "probe"])
def test_a_gap_in_the_best_metric_does_not_stop_training(source):
    def rising(kernel):
        if trainer.state.global_step == 6:
            raise OSError("once")
        return float(trainer.state.global_step)

    trainer = hf_trainer(
        FeatureKernelCallback(metrics=[rising], probe=8, figures=False),
        transformers.EarlyStoppingCallback(1),
        num_train_epochs=4,
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model=f"fk_{source}/rising",
    )
    with pytest.warns(UserWarning, match="once"):
        trainer.train()
    assert trainer.state.global_step == trainer.state.best_metric == 12


@pytest.mark.skipif(not three_ways.CAN_RESUME, reason="transformers needs torch 2.6 to resume.")
def test_a_state_that_is_half_written_does_not_block_a_resume(monkeypatch):
    def on_a_full_disk(content, file, save=torch.save):
        if "feature_kernel" not in str(getattr(file, "name", file)):
            return save(content, file)
        file.write(b"PK")
        raise OSError("No space left")

    def train(checkpoint=None):
        trainer = hf_trainer(FeatureKernelCallback(figures=False), save_strategy="epoch")
        return trainer.train(checkpoint).global_step

    with monkeypatch.context() as patches:
        patches.setattr(torch, "save", on_a_full_disk)
        with pytest.warns(UserWarning, match="No space left"):
            train()
    assert not list(Path("out").glob("*/feature_kernel_fk*"))
    assert train("out/checkpoint-3") == 6
    Path("out/checkpoint-3/feature_kernel_fk.pt").write_bytes(b"PK")
    with pytest.warns(UserWarning, match=r"Reading .*feature_kernel_fk\.pt failed"):
        assert train("out/checkpoint-3") == 6
