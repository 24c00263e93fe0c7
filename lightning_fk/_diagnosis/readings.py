"""Bring the notes of many steps to the host at once, so that no step waits for the device."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_fk._diagnosis.blocks import INPUT, BlockCall
from lightning_fk._diagnosis.weights import Samples
from lightning_fk._torch import sent_to_the_host


class Notes(NamedTuple):
    """Of one batch, still on the device."""

    step: int
    calls: list[BlockCall]
    loss: Tensor | None
    loss_factor: float  # that undoes the loop's division by the batches of an update


class Reading(NamedTuple):
    """Of one batch."""

    step: int
    loss: float | None
    # The root mean square of each block's output, in the order of the calls.
    scales: list[tuple[str, float]]
    blocks_with_graph: set[str]

    @property
    def largest_scale(self) -> float:
        """Of the blocks whose outputs are finite."""
        return max((x for name, x in self.scales if name != INPUT and x < math.inf), default=0.0)


def send(
    notes: Sequence[Notes], samples: Mapping[str, Tensor]
) -> Callable[[], tuple[list[Reading], Samples]]:
    """Start copying `notes` and `samples` (m,) of the weights. The function gives the result."""
    scalars = [call.norm for batch in notes for call in batch.calls]
    scalars += [batch.loss for batch in notes if batch.loss is not None]
    parts = [_joined(scalars, torch.stack), *samples.values()] if scalars else [*samples.values()]
    arrived = sent_to_the_host(_joined(parts, torch.cat) if parts else torch.empty(0, device="cpu"))
    lengths = {name: len(sample) for name, sample in samples.items()}
    # The tensors are let go of here.
    kept = [
        (step, [(x.block, x.size, x.has_graph) for x in calls], None if loss is None else factor)
        for step, calls, loss, factor in notes
    ]
    counts = [sum(len(batch.calls) for batch in notes), sum(x.loss is not None for x in notes)]

    def read() -> tuple[list[Reading], Samples]:
        ends = np.cumsum([*counts, *lengths.values()])
        first, second, *weights = np.split(arrived().double().numpy(), ends[:-1])
        norms, losses = iter(first.tolist()), iter(second.tolist())
        readings = [
            Reading(
                step,
                None if factor is None else factor * next(losses),
                [(block, next(norms) / math.sqrt(size or 1)) for block, size, _ in calls],
                {block for block, _, has_graph in calls if has_graph},
            )
            for step, calls, factor in kept
        ]
        return readings, dict(zip(lengths, weights, strict=True))

    return read


def _joined(tensors: list[Tensor], join: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """In the widest of their dtypes, and on an accelerator if any is."""
    if len(devices := {tensor.device for tensor in tensors}) > 1:
        device = max(devices, key=lambda device: device.type != "cpu")
        tensors = [tensor.to(device, non_blocking=True) for tensor in tensors]
    # Autocast refuses to join tensors of the other half precision.
    with torch.autocast(tensors[0].device.type, enabled=False):
        return join(tensors)
