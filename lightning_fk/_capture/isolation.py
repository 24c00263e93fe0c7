"""Run a model on the side, and leave no trace on its training."""

import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_fk._capture.hooks import hooks_paused

Weights = dict[tuple[str, str], Tensor]  # each parameter and buffer, by module and name


@contextmanager
def left_untouched(model: nn.Module) -> Iterator[None]:
    """Run `model` in eval mode, unseen by its buffers, its Metrics and whoever else watches it."""
    with eval_mode(model), _scratch_buffers(model), _scratch_metrics(model), hooks_paused(model):
        yield


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and then give each submodule its own mode back.

    The flags are set directly, since an overridden `train()` may change weights (merging a LoRA
    adapter, say) in a way that does not undo bit for bit.
    """
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def overrides_train(model: nn.Module) -> str | None:
    """The name of a class in `model` whose own `train()` `eval_mode` would pass over."""
    kinds = (type(module) for module in model.modules())
    # That of transformers' models only picks faster kernels.
    harmless = "Module.train", "PreTrainedModel.train"
    return next((kind.__name__ for kind in kinds if kind.train.__qualname__ not in harmless), None)


def is_cheap_to_copy(model: nn.Module) -> bool:
    """Whether all weights are plain tensors, of less than 2 GiB together."""
    weights = [*model.parameters(), *model.buffers()]
    are_plain = all(
        type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided for x in weights
    )
    return are_plain and sum(x.nbytes for x in weights) < 2**31


def copy_of_weights(model: nn.Module) -> Weights:
    """On the CPU. A tensor that several modules share is copied once."""
    copies = {
        id(x): x.detach().to("cpu", copy=True) for x in chain(model.parameters(), model.buffers())
    }
    return {
        (path, name): copies[id(tensor)]
        for path, module in model.named_modules()
        for name, tensor in chain(module._parameters.items(), module._buffers.items())
        if tensor is not None
    }


@contextmanager
def using_weights(model: nn.Module, weights: Weights) -> Iterator[None]:
    """Have `model` run on a `copy_of_weights`. Its own are put back, and so are its flags."""
    originals: list[tuple[Any, str, Any]] = []
    try:
        for path, module in model.named_modules():
            attributes = vars(module)
            plain = [key for key in attributes if isinstance(attributes[key], int | float | None)]
            originals += [(attributes, key, attributes[key]) for key in plain]
            table: Any
            for table in (module._parameters, module._buffers):
                for name in [name for name in table if (path, name) in weights]:
                    originals.append((table, name, own := table[name]))
                    table[name] = weights[path, name].to(own.device)
                    if isinstance(own, nn.Parameter):
                        table[name] = nn.Parameter(table[name], own.requires_grad)
        yield
    finally:
        for table, name, own in originals:
            table[name] = own


@contextmanager
def _scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Work on copies of the buffers, since some modules update theirs even in eval mode."""
    originals = [
        (module._buffers, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not is_lazy(buffer)
    ]
    try:
        for buffers, name, buffer in originals:
            buffers[name] = buffer.clone()
        yield
    finally:
        for buffers, name, buffer in originals:
            # A buffer that was resized is a cache, whose size the module may have noted elsewhere.
            if getattr(buffers[name], "shape", None) == buffer.shape:
                buffers[name] = buffer


@contextmanager
def _scratch_metrics(model: nn.Module) -> Iterator[None]:
    """Work on copies of the Metrics' state, which schedulers and checkpoints read."""
    metrics: list[Any] = [m for m in model.modules() if hasattr(type(m), "_copy_state_dict")]
    originals = [dict(vars(metric)) for metric in metrics]
    try:
        for metric in metrics:
            vars(metric).update(metric._copy_state_dict())
        yield
    finally:
        for metric, attributes in zip(metrics, originals, strict=True):
            vars(metric).update(attributes)


@contextmanager
def fixed_randomness(device: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and `device` alike each time, and then restore them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        try:
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            for accelerator in accelerators:
                _seed(accelerator)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _seed(accelerator: torch.device) -> None:
    backend = torch.get_device_module(accelerator)
    with backend.device(accelerator) if hasattr(backend, "device") else nullcontext():
        backend.manual_seed(0)


def weights_checksum(model: nn.Module) -> int:
    """A CRC of the bytes of all parameters and buffers, to tell whether any has changed.

    The step count cannot tell: weight averaging swaps other weights in for validation.
    """
    return checksum_of(chain(model.parameters(), model.buffers()))


def checksum_of(items: Iterable[object], checksum: int = 0) -> int:
    """A CRC of the tensors, arrays, numbers and strings among `items`, continuing `checksum`."""
    for item in items:
        if isinstance(item, str | int | float):
            checksum = zlib.crc32(repr(item).encode(), checksum)
        elif isinstance(item, np.ndarray) and item.dtype != object:
            checksum = zlib.crc32(item.tobytes(), checksum)
        elif isinstance(item, Mapping):
            checksum = checksum_of(item.values(), checksum)
        elif isinstance(item, list | tuple):
            checksum = checksum_of(item, checksum)
        elif is_dataclass(item):
            checksum = checksum_of([getattr(item, f.name) for f in fields(item)], checksum)
        elif isinstance(item, Tensor) and _is_plain(item):
            raw = item.detach().cpu().reshape(-1).resolve_conj().resolve_neg()
            if raw.stride() != (1,):  # `contiguous` would leave the stride of one element alone.
                raw = raw.clone(memory_format=torch.contiguous_format)
            checksum = zlib.crc32(raw.view(torch.uint8).numpy().data, checksum)
    return checksum


def has_lazy_weights(model: nn.Module) -> bool:
    return any(map(is_lazy, chain(model.parameters(), model.buffers())))


def _is_plain(tensor: Tensor) -> bool:
    is_dense = not is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.numel() > 0
