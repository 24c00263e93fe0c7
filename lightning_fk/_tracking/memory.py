"""What a monitor keeps from one run to the next, and its form as plain data."""

from typing import Any
from weakref import ReferenceType, ref

from torch import nn

from lightning_fk._diagnosis.evidence import Evidence
from lightning_fk._features.choice import Plan
from lightning_fk._messages import Warner
from lightning_fk._output.curves import Curves
from lightning_fk._output.history import History, Record
from lightning_fk._probe.drawing import Samples
from lightning_fk._probe.drift import DriftBaseline
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.kernel import FeatureKernel

DIAGNOSIS = "diagnosis"  # its key in a state


class Memory:
    """The results of past runs on one model, and what those runs have found out about it."""

    def __init__(self, warn: Warner | None = None) -> None:
        self.warn = warn or Warner()
        self._model: ReferenceType[nn.Module] | None = None
        self._forget()

    def _forget(self) -> None:
        self.latest: dict[str, FeatureKernel] = {}
        self.record = Record()
        self.baseline: DriftBaseline | None = None
        self.evidence = Evidence()
        # What training chose, so that a later evaluation of that model logs the same features.
        self.plan: Plan | None = None
        self.drawn_probe: Samples | None = None  # from the training set, for the same reason

    def turn_to(self, model: nn.Module, *, trains: bool) -> None:
        """Forget what was about another model. A copy does not know its own, until one trains."""
        if trains if self._model is None else self._model() is not model:
            self.warn.said.clear()
            self._forget()
        self._model = ref(model)

    def history(self, name: str) -> History:
        return self.record.history(name, self.warn)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs: what drift is measured from, and what the diagnosis knows."""
        evidence = self.evidence_data()
        return self.drift_data() | ({DIAGNOSIS: evidence} if evidence else {})

    def drift_data(self) -> dict[str, Any]:
        return {} if self.baseline is None else self.baseline.as_data()

    def evidence_data(self) -> dict[str, Any]:
        has_evidence = self.evidence.batches or self.evidence.best_vitals
        return self.evidence.as_data() if has_evidence else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_drift(state)
        self.load_evidence(state.get(DIAGNOSIS))

    def load_drift(self, state: dict[str, Any]) -> None:
        self.baseline = DriftBaseline.from_data(state) if state.keys() - {DIAGNOSIS} else None

    def load_evidence(self, data: dict[str, Any] | None) -> None:
        self.evidence = Evidence() if data is None else Evidence.from_data(data)

    def as_data(self) -> dict[str, Any]:
        """What a pickle holds: the warnings given, the checkpoint's state and the results."""
        latest = {name: kernel.__getstate__() for name, kernel in self.latest.items()}
        own = {"warned": sorted(self.warn.said), "state": self.state_dict(), "latest": latest}
        return own | {"history": self.record.curves().as_data()}

    def load(self, data: dict[str, Any]) -> None:
        self.warn.said.update(data["warned"])
        self.load_state_dict(data["state"])
        self.record = Record(Curves.from_data(data["history"]) if "history" in data else None)
        for name, kernel in data["latest"].items():
            self.latest[name] = FeatureKernel(Decomposition.from_data(kernel))
