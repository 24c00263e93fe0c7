"""The calls of one traced step, and the tensors that are kept until the features are chosen."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fk._features.flow import Flow, Origin
from lightning_fk._features.references import OWN, Standing
from lightning_fk._features.values import Key, tensor_of, with_data
from lightning_fk._torch import version_of

_MOST_BYTES = 16 * 2**20


@dataclass(eq=False)
class Sample:
    """The input of one call, or one of its outputs."""

    flow: Flow
    shape: torch.Size
    is_real: bool = True  # whether it holds numbers, and not tokens
    origin: Origin = None
    _value: Any = None
    _kept_version: int = 0

    def keep(self, value: Any, *, with_graph: bool) -> None:
        """Keep an alias of a tensor or PackedSequence, or a copy if no change to it would show."""
        tensor = tensor_of(value)
        kept = (
            tensor.clone() if tensor.is_inference() else tensor if with_graph else tensor.detach()
        )
        self._value, self._kept_version = with_data(value, kept), version_of(kept)

    def drop(self) -> None:
        self._value = None

    def value(self) -> Any:
        """The tensor or PackedSequence as it was, or None if it was dropped or overwritten."""
        is_intact = (
            self._value is not None and version_of(tensor_of(self._value)) == self._kept_version
        )
        return self._value if is_intact else None


@dataclass(eq=False)
class Call:
    """One call of a module, or with no module, a product with weights that no layer made."""

    path: str
    module: nn.Module | None
    outer: Call | None
    batch: int = 0  # which of the step's batches it belongs to
    counts: bool = False  # whether its rows do
    standing: Standing = OWN
    is_layer: bool = False
    is_checkpointed: bool = False
    input: Sample | None = None
    outputs: dict[Key, Sample] = field(default_factory=dict)  # those that could be features
    results: list[Sample] = field(default_factory=list)  # all tensors that it returned
    lender: str | None = None  # for a product, the module whose `weight` it multiplies by
    bit: int = 0  # if it is weighted
    behind: int = 0  # the weighted calls before its inputs
    activated: int = 0  # the weighted calls that had fed an activation when it ended

    def name_of(self, key: Key) -> str:
        """One of the `outputs`, as `layers=` would name it."""
        return self.path if key == next(iter(self.outputs)) else f"{self.path}[{key}]"

    def enclosing(self) -> list[Call]:
        """The calls from the outermost down to this one."""
        return [*(self.outer.enclosing() if self.outer else []), self]


class SampleStore:
    """Beyond 16 MiB, it drops the oldest samples that a later weighted call has followed.

    A lasting sample, such as a backbone's output, is dropped only once no other is left to drop.
    """

    def __init__(self, *, with_graph: bool) -> None:
        self._with_graph = with_graph
        self._followed = self._bytes = 0
        # For each sample, the calls after which it is of no use, and its bytes.
        self._passing: dict[Sample, tuple[int, int]] = {}
        self._lasting: dict[Sample, tuple[int, int]] = {}

    def note_followed(self, calls: int) -> None:
        self._followed |= calls

    def keep(self, sample: Sample, value: Any, calls: int, *, is_lasting: bool = False) -> None:
        """Keep `value` at least until one of the weighted `calls` is followed."""
        if sample.value() is not None:
            return
        sample.keep(value, with_graph=self._with_graph)
        size = bytes_of(sample, tensor_of(value))
        (self._lasting if is_lasting else self._passing)[sample] = calls, size
        self._bytes += size
        self._drop_from(self._passing, spare=0)
        self._drop_from(self._lasting, spare=8)

    def clear(self) -> None:
        for kept in (self._passing, self._lasting):
            while kept:
                kept.popitem()[0].drop()

    def _drop_from(self, kept: dict[Sample, tuple[int, int]], spare: int) -> None:
        """Drop samples while the store is full, but not the latest `spare` ones."""
        if self._bytes <= _MOST_BYTES:
            return
        for sample, (calls, size) in list(kept.items())[: max(len(kept) - spare, 0)]:
            if self._bytes > _MOST_BYTES and calls & self._followed:
                sample.drop()
                del kept[sample]
                self._bytes -= size


def bytes_of(sample: Sample, tensor: Tensor) -> int:
    return sample.shape.numel() * tensor.element_size()
