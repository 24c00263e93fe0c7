"""What is kept from one run to the next, and its form as plain data."""

from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, ref

from torch import nn

from lightning_fk._capture.choice import Plan
from lightning_fk._messages import Warner
from lightning_fk._stats.decomposition import Decomposition
from lightning_fk._stats.kernel import FeatureKernel
from lightning_fk._tracking.drift import DriftBaseline


@dataclass
class Memory:
    warn: Warner = field(default_factory=Warner)
    latest: dict[str, FeatureKernel] = field(default_factory=dict)
    baseline: DriftBaseline | None = None
    # What training chose, so that a later evaluation of that model logs the same features.
    plan: Plan | None = None
    _model: ReferenceType[nn.Module] | None = None

    def turn_to(self, model: nn.Module, *, trains: bool) -> None:
        """Forget what was about another model. A copy does not know its own, until one trains."""
        if trains if self._model is None else self._model() is not model:
            self.warn.said.clear()
            self.latest, self.baseline, self.plan = {}, None, None
        self._model = ref(model)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs: the features that drift is measured from, if there are any."""
        return {} if self.baseline is None else self.baseline.as_data()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.baseline = DriftBaseline.from_data(state) if state else None

    def as_data(self) -> dict[str, Any]:
        """All of it, for a pickle."""
        latest = {name: kernel.__getstate__() for name, kernel in self.latest.items()}
        return {"warned": sorted(self.warn.said), "state": self.state_dict(), "latest": latest}

    def load(self, data: dict[str, Any]) -> None:
        self.warn.said.update(data["warned"])
        self.load_state_dict(data["state"])
        for name, kernel in data["latest"].items():
            self.latest[name] = FeatureKernel(Decomposition.from_data(kernel))
