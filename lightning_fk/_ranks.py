"""Who pools with whom, and on which device."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_fk._torch import float64_device

# As users give it: None for the world, if there is one, and False for this process alone.
ProcessGroup: TypeAlias = "dist.ProcessGroup | Literal[False] | None"
T = TypeVar("T")


class RankFailedError(RuntimeError):
    """Another rank has failed. Gives its number and its error."""


class Ranks(NamedTuple):
    """The processes of `group`, which communicate on `device`, or with no group this one alone.

    Every rank must call each method together with the others, with or without rows. Under tensor
    parallelism `group` is the data-parallel one, and `peer_group` has the ranks that work on the
    same rows as this one. They pool within groups of their own, but take every decision together.
    """

    device: torch.device = torch.device("cpu")
    group: dist.ProcessGroup | None = None
    is_checked: bool = False  # whether these are within `all_or_none`
    peer_group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, process_group: ProcessGroup, device: torch.device) -> Ranks:
        if process_group is False or not (dist.is_available() and dist.is_initialized()):
            return cls(float64_device(device))
        group: Any = process_group or dist.group.WORLD
        takes_cpu = torch.device("cpu") in group._device_types and dist.get_backend(group) != "nccl"
        if device.type == "cpu" and not takes_cpu:
            device = torch.device(torch._C._get_accelerator().type)  # the current one
        return cls(float64_device(device), group)

    @property
    def is_alone(self) -> bool:
        return self.group is None

    @property
    def rank(self) -> int:
        return 0 if self.is_alone else dist.get_rank(self.group)

    @property
    def peers(self) -> Ranks:
        return Ranks(self.device, self.peer_group)

    @property
    def is_first(self) -> bool:
        """Whether this is the one rank that speaks for all."""
        return self.rank == 0 and self.peers.rank == 0

    @property
    def size(self) -> int:
        return 1 if self.is_alone else dist.get_world_size(self.group)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's `tensor`, which it may overwrite."""
        if self.is_alone:
            return tensor
        self.check()
        # gloo writes from a thread of its own, where a tensor made in inference mode is read-only.
        with torch.inference_mode(False):
            total = tensor.to(self.device, copy=tensor.is_inference())
            total = total.contiguous()  # The ranks must agree on the order in memory.
            dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def gather(self, *integers: int) -> list[list[int]]:
        """For each of `integers`, its value on every rank. One all-reduce."""
        if self.is_alone or not integers:
            return [[integer] for integer in integers]
        table = torch.zeros(len(integers), self.size, dtype=torch.int64)
        table[:, self.rank] = torch.tensor(integers)
        return self.sum(table.to(self.device)).tolist()

    def gather_rows(self, table: Tensor) -> tuple[Tensor, ...]:
        """Each rank's `table`. They may differ in length. Two all-reduces."""
        (counts,) = self.gather(len(table))
        joined = table.new_zeros(sum(counts), *table.shape[1:])
        torch.split(joined, counts)[self.rank].copy_(table)
        return torch.split(self.sum(joined) if joined.numel() else joined, counts)

    def gather_objects(self, value: T) -> list[T]:
        """Each rank's `value`, which must be picklable.

        Unlike `all_gather_object`, this pads none to the largest size, and keeps to `device`.
        """
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        return [pickle.loads(part.numpy().tobytes()) for part in self.gather_rows(own)]

    def any(self, condition: bool) -> bool:
        """Whether `condition` holds on any rank."""
        return any(self.peers.gather(int(any(self.gather(int(condition))[0])))[0])

    def from_first(self, value: T) -> T:
        """The `value` of the rank that `is_first`, which must be picklable."""
        return self.peers.from_rank(0, self.from_rank(0, value))

    def from_rank(self, rank: int, value: T) -> T:
        """The `value` of `rank`, which must be picklable."""
        box = [value]
        if self.group is not None:
            self.check()
            source = dist.get_global_rank(self.group, rank)
            dist.broadcast_object_list(box, source, self.group, self.device)
        return box[0]

    @contextmanager
    def all_or_none(self) -> Iterator[Ranks]:
        """Gives ranks on which an error on one becomes an error on all, and leaves none waiting.

        Before each collective and at the end, each rank says whether it has failed. A rank that
        fails says so at once, and so meets the others at the next of those points.
        """
        try:
            yield self._replace(is_checked=True)
        except RankFailedError:
            raise
        except Exception as error:
            self._first_failure(error)
            raise
        self._replace(is_checked=True).check()

    def check(self) -> None:
        """Within `all_or_none`, raise if a rank has failed. Call it before any other collective."""
        if self.is_checked and (failure := self._first_failure(None)):
            raise RankFailedError(failure)

    def _first_failure(self, own: Exception | None) -> str | None:
        failure = None if own is None else f"{own!r} on rank {self.rank}"
        for ranks in (self._replace(is_checked=False), self.peers):
            (flags,) = ranks.gather(int(failure is not None))
            failure = ranks.from_rank(flags.index(1), failure) if any(flags) else None
        return failure


class WidthsDifferError(ValueError):
    """Raised on all ranks alike."""


def common_width(widths: Sequence[int]) -> int:
    """The width of the ranks that know theirs, or 0 if none does."""
    if len(known_widths := sorted(set(widths) - {0})) > 1:
        raise WidthsDifferError(
            f"The feature width differs between ranks: {known_widths}. "
            "Measure the same layer of the same model on every rank."
        )
    return max(widths)
