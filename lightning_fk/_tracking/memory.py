"""What is kept from one run to the next, and its form as plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import ReferenceType, ref

from torch import nn

from lightning_fk._capture.choice import Plan
from lightning_fk._capture.host import Forward
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._tracking.curves import Curves
from lightning_fk._tracking.drift import DriftBaseline
from lightning_fk._tracking.events import read_run
from lightning_fk._tracking.history import History


@dataclass
class Memory:
    warn: Warner = field(default_factory=Warner)
    latest: dict[str, FeatureKernel] = field(default_factory=dict)
    baseline: DriftBaseline | None = None
    # What training chose, so that a later evaluation of that model logs the same features.
    plan: Plan | None = None
    # Likewise the probe that was drawn from the training set, and how a step ran the model on it.
    drawn_probe: Iterable[Any] | None = None
    recipe: Forward | None = None
    this_run: Curves = field(default_factory=Curves)
    _earlier_runs: Curves = field(default_factory=Curves)
    _unread_log: tuple[Path, int] | None = None  # of the run resumed, and the step to read it up to
    _model: ReferenceType[nn.Module] | None = None

    def turn_to(self, model: nn.Module, *, trains: bool) -> None:
        """Forget what was about another model. A copy does not know its own, until one trains."""
        if trains if self._model is None else self._model() is not model:
            self.warn.said.clear()
            self.latest, self.baseline, self.plan = {}, None, None
            self.drawn_probe = self.recipe = self._unread_log = None
            self.this_run, self._earlier_runs = Curves(), Curves()
        self._model = ref(model)

    def start_run(self) -> None:
        self.this_run, self._earlier_runs = Curves(), self.curves()

    def start_training(self, step: int, earlier_log: str | None) -> None:
        """From `step`, which an earlier run may have passed, perhaps one in `earlier_log`."""
        if self._earlier_runs.steps("train"):
            self._earlier_runs = self._earlier_runs.before(step)
        if not self._earlier_runs.steps("train"):
            self._unread_log = None if earlier_log is None else (Path(earlier_log), step)

    def curves(self) -> Curves:
        """Those that were reported to this object."""
        return self._earlier_runs.followed_by(self.this_run)

    def history(self, name: str) -> History:
        """With the log of a run that was resumed, which only now is worth the time to read."""
        if self._unread_log is not None:
            (folder, step), self._unread_log = self._unread_log, None
            try:
                earlier = read_run([folder], name).before(step)
                self._earlier_runs = earlier.followed_by(self._earlier_runs)
            except (OSError, ValueError) as error:
                self.warn(f"The history starts at step {step}, where the run was resumed. {error}")
        return History(self.curves())

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs: the features that drift is measured from, if there are any."""
        return {} if self.baseline is None else self.baseline.as_data()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.baseline = DriftBaseline.from_data(state) if state else None

    def as_data(self) -> dict[str, Any]:
        """All of it, for a pickle."""
        latest = {name: kernel.__getstate__() for name, kernel in self.latest.items()}
        own = {"warned": sorted(self.warn.said), "state": self.state_dict(), "latest": latest}
        return own | {"history": self.curves().as_data()}

    def load(self, data: dict[str, Any]) -> None:
        self.warn.said.update(data["warned"])
        self.load_state_dict(data["state"])
        self._earlier_runs = Curves.from_data(data["history"]) if "history" in data else Curves()
        for name, kernel in data["latest"].items():
            self.latest[name] = FeatureKernel(Decomposition.from_data(kernel))
