"""What the core needs to know of the loop that runs a model, and of the model's wrappers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from lightning_fk._features.batches import map_tensors
from lightning_fk._features.sharding import tensor_parallel_group
from lightning_fk._ranks import ProcessGroup, Ranks
from lightning_fk._torch import compiled_methods

Forward = Callable[[Any, Any], Any]  # (model, batch)


class ModelCall(NamedTuple):
    """One way to run the model on a batch."""

    name: str  # as the user knows it, such as "validation_step"
    run: Forward
    step: Callable[..., Any] | None = None  # the author's step that it runs, if it runs one
    may_change_weights: bool = False  # as a training step may


class Host:
    """A loop in plain PyTorch. A framework's adapter overrides what it does differently.

    `wrapper` is whatever trains `model`, such as a DistributedDataParallel.
    """

    has_one_form = False  # whether training and evaluation batches are collated alike
    is_trial = False  # whether the run is only a few batches, to try the code
    shows_losses = False  # whether the loop gives the loss of each batch

    def __init__(
        self,
        model: nn.Module,
        group: ProcessGroup,
        wrapper: object = None,
        outermost: nn.Module | None = None,
        peer_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.model = model  # without its wrappers
        self.outermost = model if outermost is None else outermost
        self.peer_group = peer_group  # the tensor-parallel ranks, which share their rows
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
    def is_compiled(self) -> bool:
        """Whether the model or any part of it is seen to be compiled."""
        return bool(compiled_methods(self.outermost))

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
        return self.on_device(batch)

    def on_device(self, batch: Any) -> Any:
        device = self.device
        # Objects such as graphs and tokenised texts move themselves.
        batch = pytree.tree_map(
            lambda part: part.to(device) if hasattr(part, "to") else part,
            batch,
            is_leaf=lambda part: isinstance(part, PackedSequence),
        )
        return map_tensors(lambda tensor: tensor.to(device), batch)

    def forward_context(self) -> AbstractContextManager[object]:
        """The context of a forward pass in validation."""
        return nullcontext()

    def show_to_ddp(self, *outputs: torch.Tensor) -> None:
        """Have DDP look for unused parameters again, since the loss has grown."""
        ddp: Any = self.wrapper
        searches = isinstance(ddp, DistributedDataParallel) and ddp.find_unused_parameters
        if searches and ddp.require_backward_grad_sync and not ddp.static_graph:
            ddp.reducer.prepare_for_backward(list(outputs))

    @property
    def is_joined(self) -> bool:
        """Under DDP's Join, a rank with no more batches stands in only for DDP's own work."""
        join = getattr(self.wrapper, "_join_config", None)
        return join is not None and join.enable and not self.ranks.is_alone

    def check_is_not_joined(self) -> None:
        if self.is_joined:
            raise RuntimeError(
                "A term covers the rows of all ranks, so shaping cannot run under DDP's `Join`. "
                "Give all ranks equally many batches, or pass `process_group=False` for a term on "
                "each rank's own rows."
            )

    def scale_as_outputs(self, term: torch.Tensor) -> None:
        """A plain `backward` has DeepSpeed divide the outputs' gradients for accumulation."""
        if divide := getattr(self.wrapper, "_backward_prologue_per_tensor", None):
            term.register_hook(divide)

    def stand_in_for_evaluation(self) -> None:
        """On a rank with no batches, join the broadcast that DDP makes in the others' first."""
        ddp: Any = self.wrapper
        if isinstance(ddp, DistributedDataParallel) and ddp.will_sync_module_buffers():
            ddp._sync_buffers()
            ddp.require_forward_param_sync = False

    def call_of(self, is_training: bool) -> ModelCall | None:
        """The author's own training or evaluation step, if the loop has one to call."""
        return None

    def loaders(self, is_training: bool) -> list[Any]:
        """The loaders of the training or of the validation batches, as far as they are known."""
        return []

    def parameter_groups(self) -> list[dict[str, Any]] | None:
        """Those of all optimisers, or None if the loop does not show them."""
        return None

    def state_of_loop(self) -> list[Any]:
        """The objects beside the model that a step may change, which the runner puts back."""
        return []

    def batch_preparers(self) -> list[Any]:
        """The objects beside the model that `transfer` runs, which the runner puts back whole."""
        return []

    def muted(self) -> AbstractContextManager[object]:
        """A context in which a step logs nothing and steps no optimiser."""
        return nullcontext()

    def entrance(self) -> tuple[nn.Module, str]:
        """The module and method by which a call of the model passes last before compiled code."""
        for module in self.outermost.modules():
            if getattr(module, "_orig_mod", None) in (self.model, self.wrapper or self.model):
                return module, "forward"
        is_compiled = self.model._compiled_call_impl is not None
        return self.model, "_compiled_call_impl" if is_compiled else "forward"


# By class name, so that none of their packages is imported.
_INNER_ATTRIBUTES = {
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_forward_module",
}
_UNSUPPORTED = {"DataParallel", "PipelineEngine", "FullyShardedDataParallel"}


def host_of(model: Any, process_group: ProcessGroup) -> Host:
    """The host of `model`, with or without wrappers. By default it pools as DDP does."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but got {type(model).__name__}.")
    wrapper: Any = None
    outermost = model
    while True:
        kinds = {kind.__name__ for kind in type(model).__mro__}
        if kinds & _UNSUPPORTED:
            raise ValueError(
                f"{type(model).__name__} is not supported: it splits a batch or the head's weights "
                "where they cannot be followed. Use DistributedDataParallel, FSDP2 or ZeRO."
            )
        if "ScriptModule" in kinds:
            raise ValueError("A TorchScript module takes no hooks. Pass the one it was made from.")
        if kinds & {"DistributedDataParallel", "DeepSpeedEngine"}:
            wrapper = model
        if not (wrappers := kinds & _INNER_ATTRIBUTES.keys()):
            break
        model = getattr(model, _INNER_ATTRIBUTES[wrappers.pop()])
    check_deepspeed(wrapper)
    if process_group is None and isinstance(wrapper, DistributedDataParallel):
        process_group = wrapper.process_group
    peer_group = tensor_parallel_group(model)
    if peer_group is not None and process_group is None:
        if peer_group.size() < dist.get_world_size():
            raise ValueError(
                "Tensor-parallel ranks share their rows, so a sum over all ranks would count each "
                "several times. Pass the data-parallel ones, as in "
                "`process_group=mesh['data_parallel'].get_group()`."
            )
        process_group = False
    return Host(model, process_group, wrapper, outermost, peer_group)


def check_deepspeed(wrapper: Any) -> None:
    """If `wrapper` is DeepSpeed's engine, refuse all but ZeRO with plain weights in memory."""
    if not hasattr(type(wrapper), "zero_offload_param"):
        return
    is_on_disk = getattr(wrapper.zero_offload_param(), "device", None) == "nvme"
    if (
        wrapper.dp_world_size < dist.get_world_size()
        or is_on_disk
        or wrapper.zero_quantized_nontrainable_weights()
    ):
        raise ValueError(
            "Of DeepSpeed, only ZeRO is supported, with weights in the memory of a GPU or the CPU. "
            "Turn off its tensor, sequence and pipeline parallelism, the offloading of parameters "
            "to NVMe, and `zero_quantized_nontrainable_weights`."
        )


@contextmanager
def with_attributes(holder: object, values: Mapping[str, Any]) -> Iterator[None]:
    """Give this one object other attributes, such as stand-ins for methods, within a block."""
    attributes = vars(holder)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)
