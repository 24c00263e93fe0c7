"""What the core needs to know of the loop that runs a model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from lightning_fk._capture.isolation import fixed_randomness, left_untouched
from lightning_fk._stats.ranks import ProcessGroup, Ranks

Forward = Callable[[Any, Any], Any]  # (model, batch)


class Host:
    """A loop in plain PyTorch. A framework's adapter overrides what it does differently.

    `wrapper` is whatever trains `model`, such as a DistributedDataParallel.
    """

    is_trial = False  # whether the run is only a few batches, to try the code
    peer_group: dist.ProcessGroup | None = None  # the tensor-parallel ranks, which share their rows
    is_compiled = False  # whether it is known to be compiled, where `outermost` does not show it

    def __init__(self, model: nn.Module, group: ProcessGroup, wrapper: object = None) -> None:
        self.model = self.outermost = model  # without and with its wrappers
        self._checked_ranks: Ranks | None = None
        self._wrapper = wrapper
        self._group: ProcessGroup = Ranks.of(group, torch.device("cpu")).group or False
        self._found_no_group = group is None and self._group is False

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters(), torch.empty(0)).device

    @property
    def wrapper(self) -> object:
        return self._wrapper

    @property
    def ranks(self) -> Ranks:
        if self._checked_ranks is not None:
            return self._checked_ranks
        return Ranks.of(self._group, self.device)._replace(peer_group=self.peer_group)

    @property
    def is_ending(self) -> bool:
        """Whether the process has been told to stop, and must hurry to save a checkpoint."""
        return False

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Have `ranks` be those of `Ranks.all_or_none`."""
        with self.ranks.all_or_none() as self._checked_ranks:
            try:
                yield
            finally:
                self._checked_ranks = None

    def check_ranks(self) -> None:
        if self._found_no_group and Ranks.of(None, torch.device("cpu")).size > 1:
            raise RuntimeError(
                "The ranks were set up after this object was made, so it would not pool over them. "
                "Make it after `init_process_group`, `Accelerator()` or `fabric.launch()`, or pass "
                "`process_group=False` for this process alone."
            )

    def transfer(self, batch: Any) -> Any:
        """`batch` as the model would get it in validation."""
        device = self.device
        return pytree.tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, batch)

    def precision(self) -> AbstractContextManager[object]:
        """The context of a forward pass in validation."""
        return nullcontext()

    def show_to_ddp(self, *outputs: torch.Tensor) -> None:
        """Have DDP look for unused parameters again, since the loss has grown."""
        ddp: Any = self.wrapper
        searches = isinstance(ddp, DistributedDataParallel) and ddp.find_unused_parameters
        if searches and ddp.require_backward_grad_sync and not ddp.static_graph:
            ddp.reducer.prepare_for_backward(list(outputs))

    def stand_in_for_evaluation(self) -> None:
        """On a rank with no batches, join the broadcast that DDP makes in the others' first."""
        ddp: Any = self.wrapper
        if isinstance(ddp, DistributedDataParallel) and ddp.will_sync_module_buffers():
            ddp._sync_buffers()
            ddp.require_forward_param_sync = False

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Run the model as for validation, and leave no trace on training. All ranks must enter."""
        with left_untouched(self.model), fixed_randomness(self.device), torch.no_grad():
            ddp: Any = self.wrapper
            is_ddp = isinstance(ddp, DistributedDataParallel)
            if is_ddp and ddp.broadcast_buffers and ddp.modules_buffers:
                self.ranks.check()
                # Each rank has updated its own batch-norm statistics since DDP last sent rank 0's.
                ddp._sync_buffers()
            yield
