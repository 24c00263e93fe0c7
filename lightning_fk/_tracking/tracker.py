"""The Tracker: all that the monitor does, for a loop that the user writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import length_hint
from typing import Any, NoReturn

from torch import nn

from lightning_fk._arguments import check_writer, kept_arguments
from lightning_fk._features.host import host_of
from lightning_fk._features.options import HeadName
from lightning_fk._features.repeats import Repeats, find_repeats, is_prepared, repeats_in_last_batch
from lightning_fk._messages import NEVER_RAN_REMEDY
from lightning_fk._output.board import RUNS, log_dir_of
from lightning_fk._output.curves import is_validation
from lightning_fk._output.findings import Finding
from lightning_fk._output.history import History
from lightning_fk._output.outputs import Outputs
from lightning_fk._output.writers import folder_of
from lightning_fk._ranks import ProcessGroup
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._tracking.memory import DIAGNOSIS, Memory
from lightning_fk._tracking.options import TrackingOptions
from lightning_fk._tracking.run import TrackedRun


class Tracker:
    """Measures a model's features in any loop: plain PyTorch, `torchrun`, Fabric or Accelerate.

    Run the model inside `watch`, and call `report` for the values of all rows since the last
    report. They are those of `FeatureKernelMonitor`, under the same names, and cover all ranks.

    Args:
        model: The network, with or without the wrappers of DDP, DeepSpeed, `torch.compile` and
            Fabric. Modules are named as in the network itself.
        head: The module whose input is the features. None finds it, and False watches `layers`
            alone.
        writer: A TensorBoard SummaryWriter, for the scalars, histograms, pictures and findings.
            Only rank 0 writes. Close it yourself, after you have closed the Tracker.
        process_group: The ranks to pool over. None takes those of DDP, or else all that there
            are, and False takes this process alone.
        loader: The training loader, from which a `probe` that is a number is drawn.
        **options: Any arguments of `FeatureKernelMonitor` but `every_n_steps`. With `drift=True`,
            the start is the model as it is now.

    Examples:
        >>> import torch, lightning_fk as fk
        >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 3))
        >>> tracker = fk.Tracker(model, metrics=["trace"], num_eigenvalues=0)
        >>> with tracker.watch("val"):
        ...     outputs = model(torch.tensor([[2.0, -1.0], [0.0, 1.0]]))
        >>> tracker.report("val")
        {'fk_val/trace': 2.5, 'fk_val/num_samples': 2.0, 'fk_val/nonfinite_rows': 0.0}
        >>> tracker.close()
    """

    __module__ = "lightning_fk"

    def __init__(
        self,
        model: nn.Module,
        head: HeadName = None,
        *,
        writer: Any = None,
        process_group: ProcessGroup = None,
        loader: Any = None,
        **options: Any,
    ) -> None:
        self._options = TrackingOptions.of("Tracker", **kept_arguments({"head": head, **options}))
        if self._options.every_n_steps is not None:
            raise ValueError(
                "A Tracker has no `every_n_steps`. Call `report` as often as you like."
            )
        if isinstance(self._options.probe, int) != (loader is not None):
            raise TypeError(
                "A Tracker draws a probe of a given size from its `loader`. Pass both, as in "
                "`probe=1024, loader=train_loader`, or pass the batches themselves as `probe=`."
            )
        self._host, self._memory = host_of(model, process_group), Memory()
        check_writer(writer)
        writers = [writer] if writer is not None and self._host.ranks.is_first else []
        pictures = self._options.pictures(will_evaluate=False)
        name, memory = self._options.name, self._memory
        self._writers = writers
        self._outputs = outputs = Outputs(name, memory.record, writers.copy, pictures, memory.warn)
        self._run = TrackedRun(
            "Tracker", self._host, self._options, memory, outputs, sees_updates=False
        )
        with ExitStack() as on_failure:
            on_failure.callback(self._run.end, with_verdict=False)
            self._run.begin(0, [loader])
            on_failure.pop_all()
        with memory.warn.instead_of_failing("Noting where the logs are"):
            if not any(name in RUNS.get(x, {}) for x in writers):  # One writer has one run.
                outputs.begin_training(0, None)
        self._last_batches: dict[str, int] = {}  # the `batch_idx` that last had repeats
        self._batches: Counter[str] = Counter()  # of each source, since its last report
        self._have_run: set[str] = set()  # the sources with a call since then
        self._reports: Counter[str] = Counter()
        self._next_step = 0  # which is beyond those of all reports, also before a resume
        self._is_watching = self._is_closed = False

    @property
    def latest(self) -> Mapping[str, FeatureKernel]:
        """The last `FeatureKernel` of each source, under "val", "val/LAYER" and so on."""
        return dict(self._memory.latest)

    @property
    def history(self) -> History:
        """The `History` of all reports so far."""
        return self._memory.history(self._options.name)

    @property
    def findings(self) -> list[Finding]:
        """What has been found to be wrong with the run, with the likeliest cause first."""
        return list(self._memory.evidence.findings)

    @contextmanager
    def watch(
        self, source: str, batch: Any = None, *, loader: Any = None, batch_idx: int | None = None
    ) -> Iterator[None]:
        """A context manager that counts the model's calls within it as one batch of `source`.

        Args:
            source: "train", "val" or "test". A further loader is "val/NAME" or "test/NAME".
            batch: The batch, in which the mask and the labels are found.
            loader: On several ranks, the loader that gave `batch`. The samples that it repeats to
                even out the ranks are then left out.
            batch_idx: The place of `batch` in that loader, from 0.
        """
        self._check_is_idle("watch")
        _check_source(source)
        repeats = self._repeats(source, loader, batch_idx)
        self._open(source)
        self._is_watching = True
        try:
            with self._run.step(source, batch) as step:
                yield
                # Under `max_rows`, each epoch draws other training rows, but the same other ones.
                epoch = self._reports[source] if source == "train" else 0
                if self._run.count(step, source, (epoch, self._batches[source]), repeats):
                    self._have_run.add(source)
            self._batches[source] += 1
        finally:
            self._is_watching = False

    def report(self, source: str, step: int | None = None) -> dict[str, float]:
        """Compute the values for the rows of `source`, write them, and start that source afresh.

        Every rank must make the call.

        Args:
            source: A source that was watched, or "probe" to run the probe. The validation rows
                that were just reported are its holdout, if the weights have not changed since.
            step: Where the writer puts the values. By default it is the number of earlier reports
                of `source`.

        Returns:
            The values by their logged names, such as "fk_val/trace". The dict is empty if the
                report failed during training, which gives a warning.
        """
        self._check_is_idle("report")
        step = self._reports[source] if step is None else int(step)
        with self._memory.warn.held_back():
            self._check_has_rows(source)
            values = self._run.report(source, step).values
            self._reports[source] += 1
            self._next_step = max(self._next_step, step + 1)
        return values

    def state_dict(self) -> dict[str, Any]:
        """The state to keep in your checkpoint.

        Returns:
            Plain data with the findings, what `weight_change` and drift are measured from, and
                where the run's logs are.
        """
        run: dict[str, Any] = {"log": None, "step": self._next_step, "reports": dict(self._reports)}
        with self._memory.warn.instead_of_failing("Noting where the logs are"):
            run |= {"log": log_dir_of(self._writers)}
        return self._memory.state_dict() | {"run": run}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint, as the same run in the logs. Call it on every rank.

        Args:
            state_dict: What `state_dict()` returned.
        """
        if state_dict and not state_dict.keys() & {"features", DIAGNOSIS, "run"}:
            raise ValueError("This is not a Tracker's state. Pass what its `state_dict` gave.")
        if run := state_dict.get("run"):
            self._reports, self._next_step = Counter(run["reports"]), run["step"]
            self._memory.record.begin_run()
            self._outputs.begin_training(run["step"], run["log"])
        elif state_dict and self._writers:  # Release 0.2 kept no log, and its runs had no names.
            self._outputs.begin_training(0, folder_of(self._writers[0]))
        if DIAGNOSIS in state_dict:
            self._memory.load_evidence(state_dict[DIAGNOSIS])
        self._run.resume_diagnosis(0)
        if "features" in state_dict:
            self._memory.load_drift(state_dict)
        elif self._options.drift:
            self._memory.warn(
                "This state holds no first features, so `cka_to_start` is measured from the model "
                "as it was when this Tracker was made."
            )

    def close(self) -> None:
        """Draw the last pictures and print the verdict. The results stay."""
        if self._is_closed:
            return
        self._is_closed = True
        self._run.end(with_verdict=True)
        if self._options.probe is not None and self._reports and not self._reports["probe"]:
            self._memory.warn.only_if(self._host.ranks.is_first).inform(
                "The probe's own curves were never reported. For those, call `report('probe')`."
            )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A Tracker belongs to one live model, and cannot be copied or pickled. Save its "
            "`state_dict()`, and make a new one for a copy of the model."
        )

    def _open(self, source: str) -> None:
        """Each source gets a fit of its own, since the user may change the weights between two."""
        if is_validation(source) and source not in self._batches:
            self._batches[source] = 0  # Now, since a warning of the fit may be an error.
            self._run.begin_validation()

    def _repeats(self, source: str, loader: Any, batch_idx: int | None) -> Repeats | None:
        if loader is None and batch_idx is None:
            return None
        if loader is None or batch_idx is None:
            raise ValueError(
                "`loader` and `batch_idx` say where a batch comes from. Pass both, as from "
                "`for batch_idx, batch in enumerate(loader)`."
            )
        if not is_prepared(loader):
            return find_repeats([loader], batch_idx)
        # A loop that fetches ahead is at the loader's end before it is at the last batch.
        is_last = loader.end_of_dataloader and batch_idx >= length_hint(loader) - 1
        if repeats := repeats_in_last_batch(loader) if is_last else None:
            if self._last_batches.get(source) == batch_idx - 1:
                self._memory.warn(
                    f"Real samples of {source!r} were left out as repeats: batches are fetched "
                    "ahead from a loader of unknown length. Pass `loader=` for its last one only."
                )
            self._last_batches[source] = batch_idx
        return repeats

    def _check_has_rows(self, source: str) -> None:
        """Raise on all ranks if none has anything to report for `source`."""
        if source == "probe":
            if self._options.probe is None:
                raise ValueError("This Tracker has no probe to report. Give it a `probe=`.")
            return
        _check_source(source)
        self._open(source)  # A rank with no batches joins the others only here.
        state = self._batches.pop(source, 0), source in self._have_run
        was_watched, has_run = map(any, zip(*self._host.ranks.gather_objects(state), strict=True))
        self._have_run.discard(source)
        if has_run:
            return
        self._run.discard(source)
        cause = "none of the watched modules ran" if was_watched else "no batch was watched"
        raise RuntimeError(
            f"There is nothing to report for {source!r}: since its last report, {cause}. Write "
            f"`with tracker.watch({source!r}, batch):`, and run the model inside the block."
            + (f" {NEVER_RAN_REMEDY}{self._run.those_that_ran()}" if was_watched else "")
        )

    def _check_is_idle(self, method: str) -> None:
        if self._is_closed:
            raise RuntimeError(f"`{method}` was called after `close`. Make a new Tracker.")
        self._host.check_ranks()
        if self._is_watching:
            raise RuntimeError(f"`{method}` was called inside a `watch` block. End that first.")


def _check_source(source: object) -> None:
    kind, slash, name = source.partition("/") if isinstance(source, str) else ("", "", "")
    if source != "train" and (kind not in ("val", "test") or bool(slash) != bool(name)):
        hint = (
            " The Tracker runs the probe itself, in `report('probe')`." if source == "probe" else ""
        )
        raise ValueError(
            "The source must be 'train', 'val' or 'test', or for a further loader 'val/NAME' or "
            f"'test/NAME', but got {source!r:.60}.{hint}"
        )
