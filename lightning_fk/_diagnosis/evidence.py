"""What the rules remember of a run, and what they make of it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_fk._diagnosis.weights import Samples
from lightning_fk._output.findings import Finding
from lightning_fk._stored import check_format_version

_FORMAT_VERSION = 1
LEAST_BATCHES = 40  # A shorter run is a trial, and little can be expected of it.


class Suspicion(NamedTuple):
    """A rule's result. Unless it `is_sure`, it is a finding only if the run ends with it."""

    kind: str
    module: str
    step: int
    symptom: str  # a sentence, without its full stop
    remedy: str
    is_sure: bool = True
    quoted: Mapping[tuple[str, str], float] = {}  # the curves in the symptom, by layer and name


@dataclass
class Evidence:
    """All that outlasts a checkpoint. Only the first rank has more than the first two fields."""

    findings: list[Finding] = field(default_factory=list)
    # What the findings will be if the run ends now.
    final_findings: list[Finding] = field(default_factory=list)
    batches: int = 0  # of training
    is_pretrained: bool = False
    start_weights: Samples = field(default_factory=dict)
    first_loss: float | None = None
    began_with_signal: bool = False  # whether the first batch's features told its labels apart
    began_silent: bool | None = None  # whether those of the first report said nothing of theirs
    has_generalised: bool = False  # whether a linear probe has ever held in validation
    # The step, the training loss and the validation loss of each validation pass.
    validations: list[tuple[int, float, float]] = field(default_factory=list)
    # By the start of a module's logged names, such as "fk_val/body".
    best_vitals: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def as_data(self) -> dict[str, Any]:
        """Plain data, which `torch.load` reads with `weights_only=True`."""
        data = {name: copy.copy(value) for name, value in vars(self).items()}
        for name in ("findings", "final_findings"):
            data[name] = [astuple(finding) for finding in data[name]]
        weights = self.start_weights.items()
        samples = {name: torch.tensor(sample, device="cpu") for name, sample in weights}
        return data | {"start_weights": samples, "version": _FORMAT_VERSION}

    @classmethod
    def from_data(cls, stored: Mapping[str, Any]) -> Evidence:
        data = {name: copy.copy(value) for name, value in stored.items()}
        version = data.pop("version")
        check_format_version("The stored diagnosis", version, _FORMAT_VERSION, callback="monitor")
        for name in ("findings", "final_findings"):
            data[name] = [Finding(*fields) for fields in data[name]]
        data["start_weights"] = {name: x.cpu().numpy() for name, x in data["start_weights"].items()}
        return cls(**data)
