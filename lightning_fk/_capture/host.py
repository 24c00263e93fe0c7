"""What the core needs to know of the loop that runs a model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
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
    is_compiled = False  # whether a wrapper compiles the model

    def __init__(self, model: nn.Module, group: ProcessGroup, wrapper: object = None) -> None:
        self.model = model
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
        return Ranks.of(self._group, self.device)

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

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Run the model as for validation, and leave no trace on training. All ranks must enter."""
        with left_untouched(self.model), fixed_randomness(self.device), torch.no_grad():
            ddp: Any = self.wrapper
            is_ddp = isinstance(ddp, DistributedDataParallel)
            if is_ddp and ddp.broadcast_buffers and ddp.modules_buffers:
                # Each rank has updated its own batch-norm statistics since DDP last sent rank 0's.
                ddp._sync_buffers()
            yield
