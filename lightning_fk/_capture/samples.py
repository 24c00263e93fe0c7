"""Keep the tensors of a surveyed step until it is known which of them are features."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_fk._capture.features import tensor_of
from lightning_fk._capture.flow import Flow

_MOST_BYTES = 2**30


@dataclass(eq=False)
class Sample:
    """The input of one call, or one of its outputs."""

    flow: Flow
    shape: torch.Size
    is_real: bool = True
    _value: Any = None
    _device: torch.device | None = None
    _version: int | None = None  # of a tensor that was not copied

    def keep(self, value: Any, *, with_graph: bool) -> None:
        tensor = tensor_of(value)
        if with_graph:
            self._value, self._version = value, tensor._version
        else:
            # On the CPU, since an accelerator's memory may be full.
            self._value = _with_data(value, tensor.detach().to("cpu", copy=True))
            self._device = tensor.device

    def drop(self) -> None:
        self._value = None

    def value(self) -> Any:
        """The tensor or PackedSequence as it was, or None if that is gone."""
        if self._value is None:
            return None
        tensor = tensor_of(self._value)
        if self._version is not None:
            return self._value if tensor._version == self._version else None
        return _with_data(self._value, tensor.to(self._device))


class SampleStore:
    """Over 1 GiB, it lets go of the oldest samples that a weighted call has followed."""

    def __init__(self, *, is_needed: bool, with_graph: bool, max_width: int | None) -> None:
        self.followed = 0
        self._is_needed, self._with_graph, self._max_width = is_needed, with_graph, max_width
        self._kept: dict[Sample, tuple[int, int]] = {}
        self._bytes = 0

    def keep(self, sample: Sample, value: Any, calls: int) -> None:
        """It is safe to drop `value` once all of `calls` are followed, and never if that is 0."""
        size = sample.shape.numel() * tensor_of(value).element_size()
        is_too_wide = self._max_width is not None and sample.shape[-1] > self._max_width
        # Such as the logits of a language model, which would take long to copy.
        is_of_no_use = is_too_wide and len(sample.shape) < 4 and size > _MOST_BYTES / 16
        if not self._is_needed or is_of_no_use:
            return
        sample.keep(value, with_graph=self._with_graph)
        if not calls:
            return
        self._kept[sample], self._bytes = (calls, size), self._bytes + size
        for old, (its_calls, size) in list(self._kept.items()) if self._is_full else ():
            if self._is_full and not its_calls & ~self.followed:
                old.drop()
                del self._kept[old]
                self._bytes -= size

    @property
    def _is_full(self) -> bool:
        return self._bytes > _MOST_BYTES


def _with_data(value: Any, data: Tensor) -> Any:
    return PackedSequence(data, *value[1:]) if isinstance(value, PackedSequence) else data
