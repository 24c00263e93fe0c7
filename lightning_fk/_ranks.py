"""Who pools with whom, and on which device."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from operator import itemgetter
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_fk._torch import float64_device

# As users give it: None for the world, if there is one, and False for this process alone.
ProcessGroup: TypeAlias = "dist.ProcessGroup | Literal[False] | None"
T = TypeVar("T")
_SLOT_BYTES_OF_ALL, _LEAST_SLOT_BYTES = 2**16, 256
_LENGTH = struct.Struct("q")  # begins a slot
_FAILED = -1  # in place of a length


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
    notes: bytearray | None = None  # None unless these are within `all_or_none`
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
        # gloo writes from a thread of its own, where a tensor made in inference mode is read-only.
        with torch.inference_mode(False):
            total = tensor.to(self.device, copy=tensor.is_inference())
            total = total.contiguous()  # The ranks must agree on the order in memory.
            self.check()  # Last, since a rank could run out of memory in any line above.
            dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def sum_in_place(self, *tensors: Tensor) -> None:
        """Overwrite each of `tensors`, which share a device, with its sum. One `sum` does all."""
        if not self.is_alone:
            total = self.sum(torch.cat([tensor.flatten() for tensor in tensors]))
            for tensor, part in zip(
                tensors, total.split([x.numel() for x in tensors]), strict=True
            ):
                tensor.copy_(part.view_as(tensor))

    def gather(self, *integers: int) -> list[list[int]]:
        """For each of `integers`, its value on every rank. One `sum`, small enough for any step."""
        if self.is_alone:
            return [[integer] for integer in integers]
        table = torch.zeros(len(integers), self.size, dtype=torch.int64)
        table[:, self.rank] = torch.tensor(integers)
        return self.sum(table).tolist()

    def gather_objects(self, value: T) -> list[T]:
        """Each rank's `value`, which must be picklable.

        One all-reduce if each fits its rank's slot, and otherwise three, which pad none.
        """
        if self.is_alone:
            return [value]
        data = pickle.dumps(value)
        lengths, parts = zip(*self._exchange(len(data), data), strict=True)
        if max(lengths) <= len(parts[0]):
            return list(map(pickle.loads, parts))

        def with_own_part() -> Tensor:
            joined = torch.zeros(sum(lengths), dtype=torch.uint8, device=self.device)
            torch.split(joined, list(lengths))[self.rank].copy_(_as_tensor(data))
            return joined

        # Without the peers, whose values may fit.
        joined = Ranks(self.device, self.group).allocated(with_own_part)
        dist.all_reduce(joined, group=self.group)
        return [pickle.loads(x.numpy().data) for x in torch.split(joined.cpu(), list(lengths))]

    def allocated(self, make: Callable[[], Tensor]) -> Tensor:
        """The tensor that `make()` gives for a collective, or a MemoryError on all these ranks."""
        try:
            with self.all_or_none(), torch.inference_mode(False):
                return make()
        except RankFailedError as error:  # Any further ranks have yet to hear of it.
            raise MemoryError(str(error)) from None

    def any(self, condition: bool) -> bool:
        """Whether `condition` holds on any rank."""
        return any(self.peers.gather_objects(any(self.gather_objects(bool(condition)))))

    def from_first(self, value: T) -> T:
        """The `value` of the rank that `is_first`, which must be picklable."""
        return self.peers.from_rank(0, self.from_rank(0, value))

    def from_rank(self, rank: int, value: T) -> T:
        """The `value` of `rank`, which must be picklable."""
        (found,) = self.gather_objects([value] if rank == self.rank else [])[rank]
        return value if rank == self.rank else found

    @contextmanager
    def all_or_none(self) -> Iterator[Ranks]:
        """Gives ranks on which an error on one becomes an error on all, and leaves none waiting.

        In each gather, before each sum and at the end, each rank says whether it has failed. A rank
        that fails says so at once, and so meets the others at the next of those points. The last
        also gathers the few bytes that the block has put in `notes`, which then holds everyone's.
        """
        checked = self._replace(notes=(notes := bytearray()))
        try:
            yield checked
        except RankFailedError:
            raise
        except Exception as error:
            with suppress(RankFailedError):
                checked._exchange(
                    _FAILED, f"{error!r} on rank {self.rank}".encode(errors="replace")
                )
            raise
        slots = checked._exchange(len(notes), bytes(notes))
        notes[:] = b"".join(data[:length] for length, data in slots)

    def check(self) -> None:
        """Within `all_or_none`, raise if a rank has failed. Call it before any other collective."""
        if self.notes is not None:
            self._exchange(0, b"")

    def _exchange(self, length: int, data: bytes) -> list[tuple[int, bytes]]:
        """Each rank's `length`, and its `data` cut or padded to a slot. Checked ranks may raise.

        The all-reduce always has the same size, so a rank that has failed can join any of them.
        """
        slots = [(length, data)]
        if not self.is_alone:
            table = _table_of_slots(self.device, self.size).zero_()
            own = _as_tensor(_LENGTH.pack(length) + data[: table.shape[1] - _LENGTH.size])
            table[self.rank, : len(own)].copy_(own)
            dist.all_reduce(table, group=self.group)
            rows = map(bytes, table.cpu().numpy())
            slots = [(_LENGTH.unpack_from(row)[0], row[_LENGTH.size :]) for row in rows]
        if self.notes is not None:
            for sign, text in self.peers._exchange(*min(slots, key=itemgetter(0))):
                if sign == _FAILED:
                    raise RankFailedError(text.rstrip(b"\0").decode(errors="ignore"))
        return slots


@cache
def _table_of_slots(device: torch.device, ranks: int) -> Tensor:
    """A row of bytes for each rank. It is kept, so that a rank with no memory left can say so."""
    width = max(_SLOT_BYTES_OF_ALL // ranks, _LEAST_SLOT_BYTES)
    with torch.inference_mode(False):
        return torch.zeros(ranks, width, dtype=torch.uint8, device=device)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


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
