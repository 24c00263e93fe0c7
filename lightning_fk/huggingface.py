"""Watching and shaping under `transformers.Trainer`. It needs the `huggingface` extra."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from torch import Tensor
from transformers import Trainer, TrainerCallback

from lightning_fk._arguments import kept_arguments
from lightning_fk._features.options import HeadName, MaskOption, Pool, Transforms
from lightning_fk._huggingface import checkpoints, internals
from lightning_fk._huggingface.run import CallbackRun
from lightning_fk._huggingface.shaping import ShapedRun
from lightning_fk._messages import Warner
from lightning_fk._output.board import log_dir_of
from lightning_fk._output.curves import SOURCES
from lightning_fk._output.findings import Finding
from lightning_fk._output.history import History
from lightning_fk._shaping.shaper import rule_of
from lightning_fk._shaping.step import shaping_options
from lightning_fk._shaping.weighted import Floor, WeightedPenalty
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._stats.rows import DEFAULT_MAX_WIDTH
from lightning_fk._stored import check_format_version
from lightning_fk._tracking.memory import Memory
from lightning_fk._tracking.options import TrackingOptions

__all__ = ["FeatureKernelCallback", "ShaperCallback"]

_FORMAT_VERSION = 1
# By this file in a checkpoint, the logs of a resumed run lead back to those before.
_LOG_DIR = "feature_kernel_log_dir.txt"
# The leading parameters of the Trainer's `evaluation_loop`.
_LOOP_PARAMETERS = "dataloader", "description", "loss_only", "ignored", "metric_key_prefix"


class FeatureKernelCallback(TrainerCallback):
    """Logs what `FeatureKernelMonitor` does, under the same names, in a `transformers.Trainer`.

    The training rows are reported at the end of each epoch, and each evaluation as `fk_val`. All
    goes to TensorBoard, under `OUTPUT_DIR/runs`, and the scalars to each logger in `report_to`. An
    evaluation's metrics gain each value with `eval_` in front, so
    `metric_for_best_model="fk_val/effective_rank"` works. The default objective of
    `hyperparameter_search` leaves them out.

    Args:
        head: The module whose input is the features. None finds it, and False watches `layers`
            alone.
        **options: Any arguments of `FeatureKernelMonitor`. The batch that `mask` and `targets` get
            is the dict of the model's inputs.

    Examples:
        >>> import tempfile, torch, transformers
        >>> from lightning_fk.huggingface import FeatureKernelCallback
        >>> config = transformers.BertConfig(vocab_size=50, hidden_size=12, num_hidden_layers=1)
        >>> model = transformers.BertForSequenceClassification(config)
        >>> rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(50, (64, 6))]
        >>> callback = FeatureKernelCallback(metrics=["rankme"], figures=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=False)
        ...     trainer = transformers.Trainer(model, arguments, callbacks=[callback])
        ...     metrics = trainer.evaluate(rows)
        >>> metrics["eval_fk_val/num_samples"], callback.latest["val"].num_features
        (64.0, 12)
    """

    def __init__(self, head: HeadName = None, **options: Any) -> None:
        self._arguments = kept_arguments({"head": head, **options})
        self._options = TrackingOptions.of(type(self).__name__, **self._arguments)
        self._memory = Memory()
        self._trainer: Trainer | None = None
        self._surrounded: WeakSet[Trainer] = WeakSet()
        self._run: CallbackRun | None = None
        self._new_metrics: dict[str, float] | None = None  # of the evaluation that has just ended

    @property
    def latest(self) -> Mapping[str, FeatureKernel]:
        """The last `FeatureKernel` of each source, under "val", "val/LAYER" and so on."""
        return dict(self._memory.latest)

    @property
    def history(self) -> History:
        """The `History` of all reports so far, including those before a resume."""
        return self._memory.history(self._options.name)

    @property
    def findings(self) -> list[Finding]:
        """What has been found to be wrong with the run, with the likeliest cause first."""
        return list(self._memory.evidence.findings)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach(internals.caller()["self"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        caller = internals.caller()
        self._attach(caller["self"])
        self._end_run()
        self._check_best_metric(args)
        self._writers = internals.SharedWriter(caller["self"])
        with self._ending_on_error():
            run, memory = self._current_run(is_training=True), self._memory
            earlier_log, folder = None, caller.get("resume_from_checkpoint")
            if folder and Path(folder, _LOG_DIR).exists():
                earlier_log = Path(folder, _LOG_DIR).read_text("utf-8", "replace") or None
            saved = checkpoints.saved_state(folder, self._options.name, run.host.ranks, memory.warn)
            memory.load_state_dict(saved)
            run.start_training(earlier_log)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with self._ending_on_error():
            self._current_run(is_training=True).end_step(evaluation_follows=control.should_evaluate)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with self._ending_on_error():
            run = self._current_run(is_training=True)
            run.end_epoch(evaluation_follows=control.should_evaluate)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attach(internals.caller()["self"])
        values, self._new_metrics = self._new_metrics, None
        if values is None:
            self._memory.warn(
                "This evaluation was not watched. Either the callback was added too late to see it "
                "begin, or the Trainer does not use its `evaluation_loop`. Pass the callback in "
                "`callbacks=`, or use an `fk.Tracker` in the Trainer's own loop."
            )
        # Only now, so that the Trainer does not print and log them all a second time.
        kwargs["metrics"].update(values or {})

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if folder := checkpoints.folder_to_write(args, state):
            warn = self._memory.warn
            checkpoints.save_state(folder, self._options.name, self._memory.state_dict, warn)
            with warn.instead_of_failing("Noting where the logs are"):
                if log_dir := log_dir_of(self._writers()):
                    (folder / _LOG_DIR).write_text(log_dir, "utf-8")

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The loggers get `on_train_end` first, and after that MLflow would log to a new run.
        if internals.is_last_log(kwargs["logs"]):
            self._end_run(with_verdict=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_run(with_verdict=True)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, "arguments": self._arguments, **self._memory.as_data()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version("This FeatureKernelCallback", state["version"], _FORMAT_VERSION)
        FeatureKernelCallback.__init__(self, **state["arguments"])
        self._memory.load(state)

    def _attach(self, trainer: Trainer) -> None:
        if trainer is self._trainer:
            return
        self._end_run()
        if self._names_in(trainer).count(self._options.name) > 1:
            raise ValueError(
                f"Two callbacks are called {self._options.name!r}, and their values would be "
                "mixed. Give each its own `name=`."
            )
        self._trainer, self._writers = trainer, internals.SharedWriter(trainer)
        if trainer not in self._surrounded:
            self._surround_evaluation(trainer)

    def _names_in(self, trainer: Trainer) -> list[str]:
        callbacks = trainer.callback_handler.callbacks
        return [one._options.name for one in callbacks if isinstance(one, FeatureKernelCallback)]

    def _surround_evaluation(self, trainer: Trainer) -> None:
        """This wrapper stays between runs, since no callback is told that an evaluation begins."""

        def evaluation_loop(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            loop = partial(method, *args, **kwargs)
            given = dict(zip(_LOOP_PARAMETERS, args, strict=False)) | kwargs
            if self not in trainer.callback_handler.callbacks:
                surrounding.remove()
                self._surrounded.discard(trainer)
                self._trainer = None if self._trainer is trainer else self._trainer
            elif given.get("description") == "Evaluation":
                self._attach(trainer)
                prefix = given.get("metric_key_prefix", "eval")
                with self._ending_on_error():
                    return self._evaluate(trainer, loop, given["dataloader"], prefix)
            return loop()

        self._surrounded.add(trainer)
        surrounding = internals.Surrounding(trainer, "evaluation_loop", evaluation_loop)

    def _evaluate(self, trainer: Trainer, loop: Callable[[], Any], loader: Any, prefix: str) -> Any:
        run = self._current_run(is_training=False)
        is_last = not internals.more_datasets_follow(trainer, prefix)
        output, values = run.evaluation(loop, _source_of(prefix), prefix, loader, is_last)
        if is_last and not run.is_training:
            self._end_run()
        stage = "test" if _source_of(prefix).startswith("test") else "eval"
        self._new_metrics = {f"{stage}_{name}": value for name, value in values.items()}
        # The one that picks the best model goes to every logger and callback, whatever their order.
        if (best := internals.best_metric(trainer.args)) in self._new_metrics:
            output.metrics[best] = self._new_metrics[best]
        ours = (f"eval_{name}_{source}/" for name in self._names_in(trainer) for source in SOURCES)
        internals.hide_from_default_objective(trainer, tuple(ours))
        return output

    def _check_best_metric(self, args: Any) -> None:
        best = str(args.metric_for_best_model).removeprefix("eval_")
        is_late = args.eval_strategy == "steps" and self._options.every_n_steps is None
        if is_late and best.startswith(f"{self._options.name}_train/"):
            raise ValueError(
                f"{best!r} is reported at an epoch's end, so an evaluation before that has none. "
                "Give the callback `every_n_steps=` equal to `eval_steps`."
            )

    def _current_run(self, *, is_training: bool) -> CallbackRun:
        if self._run is None:
            assert self._trainer is not None
            parts = self._trainer, self._options, self._memory, self._writers, self._ending_on_error
            self._run = CallbackRun(*parts, is_training=is_training)
        return self._run

    def _end_run(self, *, with_verdict: bool = False) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end(with_verdict=with_verdict)

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """The Trainer tells no callback of an exception, which must leave no wrapper on it."""
        try:
            yield
        except BaseException:
            self._end_run()
            raise


class ShaperCallback(TrainerCallback):
    """Adds a `Shaper`'s term to the loss of a `transformers.Trainer`, or of one of trl's trainers.

    An update gets the mean of the terms of its batches, and each term is that of all ranks' rows.
    The task's loss is weighted and logged as without the callback. The Trainer's logs gain
    ``fk_shaping/PENALTY/value``, ``weight`` and ``grad_ratio``, and its checkpoints the state.

    Args:
        penalty: The name of one in `lightning_fk.penalties`, or a function of the second moment.
        weight: A fixed factor on the penalty.
        grad_ratio: In place of `weight`, the share of the task's gradient that the term's is to
            have. With neither, it is 0.03.
        effective_rank: In place of a penalty, a rank to hold.
        max_op_norm: In place of a penalty, a soft cap on the largest eigenvalue.
        head: The layer whose input is shaped. None finds it.
        layers: Shape the outputs of these modules instead.
        centered: Whether the rows' mean is first taken off.
        warmup: As in `Shaper`. Steps are the Trainer's optimiser steps.
        floor: As in `Shaper`.
        alpha: As in `Shaper`.
        transform: As in `Shaper`.
        mask: As in `Shaper`. A function gets the dict of the model's inputs.
        pool: As in `Shaper`.
        max_rows: As in `Shaper`.
        max_width: As in `Shaper`.
        name: Replaces ``fk`` in the logged names.

    Examples:
        >>> from lightning_fk.huggingface import ShaperCallback
        >>> ShaperCallback("isotropy")
        ShaperCallback('isotropy', grad_ratio=0.03)
        >>> ShaperCallback(effective_rank=30, centered=True)
        ShaperCallback(effective_rank=30)
    """

    def __init__(
        self,
        penalty: str | Callable[[Tensor], Tensor] | None = None,
        weight: float | None = None,
        *,
        grad_ratio: float | None = None,
        effective_rank: float | None = None,
        max_op_norm: float | None = None,
        head: HeadName = None,
        layers: Sequence[str] = (),
        centered: bool = False,
        warmup: int | float | None = None,
        floor: Floor = None,
        alpha: float | None = None,
        transform: Transforms = None,
        mask: MaskOption = None,
        pool: Pool | None = None,
        max_rows: int | None = None,
        max_width: int | None = DEFAULT_MAX_WIDTH,
        name: str = "fk",
    ) -> None:
        self._arguments = kept_arguments(locals())
        self._rule = rule_of("ShaperCallback", self._arguments)
        self._options = shaping_options(self._rule, self._arguments)
        self._prefix, self._warn = f"{name}_shaping/{self._rule.label}", Warner()
        self._run: ShapedRun | None = None

    def __repr__(self) -> str:
        return repr(self._rule)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_run()
        caller, self._warn = internals.caller(), Warner()
        trainer, folder = caller["self"], caller.get("resume_from_checkpoint")
        callbacks = trainer.callback_handler.callbacks
        if [x._prefix for x in callbacks if isinstance(x, ShaperCallback)].count(self._prefix) > 1:
            raise ValueError(
                f"Two callbacks log under {self._prefix!r}, and their values and states would be "
                "mixed. Give each its own `name=`."
            )
        ranks = internals.TrainerHost(trainer).ranks
        if saved := checkpoints.saved_state(folder, self._prefix, ranks, self._warn):
            subject = f"The checkpoint's state for {self}"
            version, known = saved.get("version"), self._rule.format_version
            check_format_version(subject, version, known, callback="callback")
        self._rule.load(saved or None)
        self._run = ShapedRun(trainer, self._rule, self._options, self._prefix, self._warn)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.end_epoch()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if folder := checkpoints.folder_to_write(args, state):
            checkpoints.save_state(folder, self._prefix, self._rule.state, self._warn)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run = self._run
        self._end_run()
        if run and state.is_world_process_zero and isinstance(self._rule, WeightedPenalty):
            self._rule.warn_of_unfinished_warmup(run.progress, self._warn)

    def __getstate__(self) -> dict[str, Any]:
        """Only the arguments, since each `train` starts afresh or from a checkpoint."""
        return {"version": _FORMAT_VERSION, "arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version("This ShaperCallback", state["version"], _FORMAT_VERSION)
        ShaperCallback.__init__(self, **state["arguments"])

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.end()


def _source_of(metric_key_prefix: str) -> str:
    """From `eval` to `val` and from `eval_NAME` to `val/NAME`, and likewise for `test`."""
    stage, _, name = metric_key_prefix.partition("_")
    if stage not in ("eval", "test"):
        return f"val/{metric_key_prefix}"
    return "/".join(filter(None, ["test" if stage == "test" else "val", name]))
