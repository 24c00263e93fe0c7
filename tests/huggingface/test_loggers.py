"""What the Trainer's loggers and its search for hyperparameters get of our values."""

from pathlib import Path

import pytest
import transformers
from transformers.hyperparameter_search import ALL_HYPERPARAMETER_SEARCH_BACKENDS, OptunaBackend
from transformers.integrations import INTEGRATION_TO_CALLBACK

from lightning_fk._huggingface.run import CallbackOutputs
from lightning_fk.huggingface import FeatureKernelCallback
from tests.support.models import read_events
from tests.support.reports import CAUSE, SYMPTOM
from tests.support.three_ways import bert, hf_trainer, options


class Listener(transformers.TrainerCallback):
    def __init__(self):
        self.points, self.has_ended = {}, False

    def on_log(self, args, state, control, logs, model, **kwargs):
        assert not self.has_ended
        for name, value in logs.items():
            self.points.setdefault(name, []).append((state.global_step, value))

    def on_train_end(self, *args, **kwargs):
        self.has_ended = True


class Logger(Listener):
    pass


@pytest.fixture(autouse=True)
def _as_an_integration(monkeypatch):
    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "ours", Logger)


@pytest.mark.parametrize("is_named", [True, False])
def test_loggers_get_each_scalar_once_and_nothing_else_does(is_named, capsys):
    callback, listener = FeatureKernelCallback(**options()), Listener()
    given, report_to = [Logger()] * (not is_named), ["tensorboard"] + ["ours"] * is_named
    trainer = hf_trainer(callback, listener, *given, report_to=report_to, logging_steps=1)
    trainer.train()
    points = trainer.pop_callback(Logger).points
    for source in ("train", "val", "probe"):
        curve = zip(*callback.history.curve(source, "trace"), strict=True)
        assert points[f"fk_{source}/trace"] == list(curve)
    assert [step for step, _ in points["loss"]] == [1, 2, 3, 4, 5, 6]
    assert (
        "fk_val/" not in f"{trainer.state.log_history} {listener.points} {capsys.readouterr().out}"
    )
    scalars = read_events(*Path("out/runs").iterdir())["scalars"]
    assert {tag: len(scalars[tag]) for tag in scalars if "val/trace" in tag} == {"fk_val/trace": 2}


def test_findings_at_the_end_of_a_run_come_before_the_logger_ends(monkeypatch):
    findings = [CAUSE, SYMPTOM]
    monkeypatch.setattr(CallbackOutputs, "close", lambda self: self.write_findings(findings, 5))
    trainer = hf_trainer(FeatureKernelCallback(figures=False), report_to="ours")
    trainer.train()
    points = trainer.pop_callback(Logger).points
    assert points["fk_findings/exploding"] == points["fk_findings/dead_units"] == [(5, 1)]
    assert trainer.state.global_step == 6


def test_a_logger_can_neither_stop_nor_fail_the_run_nor_spoil_another():
    class Meddling(Logger):
        def on_log(self, args, state, control, logs, **kwargs):
            if logs.pop("fk_train/trace", None):
                control.should_training_stop = True
                raise OSError("full")

    trainer = hf_trainer(FeatureKernelCallback(figures=False), Meddling(), logger := Logger())
    with pytest.warns(UserWarning, match="Writing to Meddling failed.*full") as caught:
        trainer.train()
    assert sum("Meddling" in str(warning.message) for warning in caught) == 1
    assert [step for step, _ in logger.points["fk_train/trace"]] == [3, 6]


class TwoTrials(OptunaBackend):
    """Stands in for Optuna where that is not installed."""

    def ensure_available(self):
        pass

    def run(self, trainer, n_trials, direction, **kwargs):
        trainer._hp_search_setup = lambda trial: None
        for _ in range(n_trials):
            trainer.train()
            objective = trainer.compute_objective(trainer.evaluate())
        return transformers.trainer_utils.BestRun("", objective, {})


def search(*callbacks, objective=None, **settings):
    trainer = hf_trainer(*callbacks, **settings)
    trainer.model_init = lambda: bert()
    with pytest.MonkeyPatch.context() as patch:
        if not OptunaBackend.is_available():
            patch.setitem(ALL_HYPERPARAMETER_SEARCH_BACKENDS, "optuna", TwoTrials)
        best = trainer.hyperparameter_search(lambda trial: {}, objective, 2, backend="optuna")
    return best.objective, trainer


@pytest.mark.parametrize("eval_strategy", ["epoch", "no"])
@pytest.mark.slow
def test_the_default_objective_is_what_it_is_without_us(eval_strategy):
    callbacks = [FeatureKernelCallback(name=name, figures=False) for name in ("fk", "other")]
    found, truth = (search(*some, eval_strategy=eval_strategy)[0] for some in (callbacks, []))
    assert found == truth


def test_the_value_that_picks_the_best_model_stays_out_of_the_default_objective():
    settings = {"metric_for_best_model": "fk_val/trace", "save_strategy": "epoch"}
    objective, trainer = search(callback := FeatureKernelCallback(figures=False), **settings)
    assert objective == search()[0]
    assert trainer.state.best_metric == max(callback.history.curve("val", "trace")[1])


def test_an_objective_of_the_users_can_read_our_values():
    callback = FeatureKernelCallback(figures=False)
    objective, _ = search(callback, objective=lambda metrics: metrics["eval_fk_val/trace"])
    assert objective == callback.history.curve("val", "trace")[1][-1]
