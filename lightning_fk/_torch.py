"""All that leans on torch's private names, so that a new version is checked in one file."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

Node = Any  # of autograd's graph

_guard_holders: list[None] = []  # one entry for each holder
_guard_setting = ExitStack()

DEVICES_WITHOUT_FLOAT64 = {"mps"}


def float64_device(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64."""
    return torch.device("cpu") if device.type in DEVICES_WITHOUT_FLOAT64 else device


def sent_to_the_host(tensor: Tensor) -> Callable[[], Tensor]:
    """A function that gives `tensor` on the CPU, and waits for no work that is queued later."""
    backend: Any = getattr(torch, tensor.device.type, None)
    if backend is torch.cpu or not hasattr(backend, "current_stream"):
        return tensor.cpu
    copy = tensor.to("cpu", non_blocking=True)
    arrival = backend.current_stream(tensor.device).record_event()

    def read() -> Tensor:
        arrival.synchronize()
        return copy

    return read


def is_inside_transform() -> bool:
    """Whether torch.func's vmap or grad is running, outside which its tensors cannot be used."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def is_in_backward() -> bool:
    """Whether a backward pass is running, in which activation checkpointing calls modules again."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def is_in_custom_function() -> bool:
    """Whether the `forward` of an autograd.Function is running, as in reentrant checkpointing."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def backward_keeps_graph() -> bool:
    """Within a backward pass, whether it was asked to retain the graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def hidden_from_dispatch_modes() -> AbstractContextManager[object]:
    """Hide tensor operations from selective checkpointing, which counts those of the user."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return nullcontext()
    return _disable_current_modes()


@contextmanager
def hidden_from_all_modes() -> Iterator[None]:
    """Also hide tensor operations from torch function modes and from subclasses of Tensor."""
    with torch._C.DisableTorchFunction(), hidden_from_dispatch_modes():
        yield


def is_strided(tensor: Tensor) -> bool:
    """Whether `tensor` is an ordinary array with strides, unlike a sparse or a nested one."""
    return tensor.layout == torch.strided and not tensor.is_nested


def storage_of(tensor: Tensor) -> object:
    """What the views of a tensor share. A sparse tensor has none, and stands for itself."""
    with suppress(RuntimeError):
        return tensor.untyped_storage()
    return tensor


def shows_collectives_to_modes() -> bool:
    """Whether a torch function mode sees `dist.all_reduce` and its like, as in newer releases."""
    return hasattr(getattr(torch.distributed, "distributed_c10d", None), "has_torch_function")


def version_of(tensor: Tensor) -> int:
    """A number that rises when `tensor` is changed in place. Inference tensors always give 0."""
    return 0 if tensor.is_inference() else tensor._version


def next_node_number() -> int:
    """The number that this thread's next node of the graph will get."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def run_before_earlier_nodes(node: Node) -> None:
    """Have backward treat `node` as if it were made now. Of the ready nodes, it runs the latest."""
    node._set_sequence_nr(next_node_number())


def result_shape(node: Node, index: int) -> torch.Size:
    """The shape of a result of the operation that `node` differentiates."""
    return torch.Size(node._input_metadata[index].shape)


def saved_setting(node: Node, name: str) -> Any:
    """An integer argument of the operation of `node`, such as "dim", or a tuple of integers."""

    def signed(value: int) -> int:
        return value - 2**64 if value >= 2**63 else value

    value = getattr(node, f"_saved_{name}")
    return tuple(map(signed, value)) if isinstance(value, tuple) else signed(value)


def saved_indices(node: Node, name: str) -> list[Tensor | None]:
    """The index tensors of an operation, with None for one that is absent or packed away.

    Unpacking a saved tensor could make activation checkpointing run the user's code again.
    """
    raw = getattr(node, f"_raw_saved_{name}")
    saved = raw if isinstance(raw, tuple) else (raw,)
    if hasattr(saved[0], "data"):
        return [part.data if isinstance(part.data, Tensor) else None for part in saved]
    if is_in_checkpoint():  # Older versions of torch can only unpack.
        return [None] * len(saved)
    unpacked = getattr(node, f"_saved_{name}")
    return list(unpacked) if isinstance(unpacked, tuple) else [unpacked]


def is_in_checkpoint() -> bool:
    """Whether `torch.utils.checkpoint` is among the callers."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def hook_tables(module: nn.Module, *, before: bool) -> tuple[Any, Any]:
    """A module's forward hooks or pre-hooks by key, and the keys of those that take kwargs."""
    if before:
        return module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    return module._forward_hooks, module._forward_hooks_with_kwargs


def hold_hook_guards(holder: object) -> Callable[[], object]:
    """Have torch.compile notice hooks, until the returned function is called or `holder` is freed.

    By default it would reuse the graph of a module with no hook, in which ours never fires.
    """
    if not _guard_holders:
        config = _dynamo().config
        before, config.skip_nnmodule_hook_guards = config.skip_nnmodule_hook_guards, False
        _guard_setting.callback(setattr, config, "skip_nnmodule_hook_guards", before)
    _guard_holders.append(None)
    return weakref.finalize(holder, _release_hook_guards)


def _release_hook_guards() -> None:
    _guard_holders.pop()
    if not _guard_holders:
        _guard_setting.close()


def uncompiled() -> AbstractContextManager[object]:
    """Have compiled code run as it is written. This is never for a step of the user's."""
    if hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
        return stance
    return patch.object(_dynamo().eval_frame, "_maybe_set_eval_frame", lambda _: None)  # torch 2.5


def compiled_methods(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module of `model` that has a compiled function as an attribute, with that name."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in (vars(type(module)) | vars(module)).items()
        if _is_compiled(value)
    ]


def as_inlined(method: Callable[..., Any]) -> Callable[..., Any]:
    """What a graph runs in place of a compiled method. torch 2.5 finds it only on its module."""
    marks = vars(method) if inspect.isfunction(method) else {}
    # A decorator around a compiled function copies its mark. That case is left to torch.
    is_compiled = marks.get("_torchdynamo_inline", method) is marks.get("__wrapped__")
    return marks["__wrapped__"] if is_compiled else method


def _is_compiled(value: Any) -> bool:
    while type(value).__name__ == "MethodWrapper":
        value = value.method
    marks = vars(value) if inspect.isfunction(value) else {}
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


def _dynamo() -> Any:
    return import_module("torch._dynamo")  # It takes a second to import.
