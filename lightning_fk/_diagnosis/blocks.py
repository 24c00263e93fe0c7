"""A model's main blocks, and the size of what each of them returns in a step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fk._features.hooks import Hook
from lightning_fk._features.host import Host
from lightning_fk._features.layers import has_matrix, is_single_layer
from lightning_fk._features.modules import is_within, repeated_blocks
from lightning_fk._features.sharding import own_part
from lightning_fk._features.values import tensors_in
from lightning_fk._torch import (
    hidden_from_all_modes,
    is_in_backward,
    is_in_custom_function,
    is_inside_transform,
    is_strided,
)

INPUT = ""  # stands for the input of the first block that runs
_MOST_CALLS = 256  # in a step, which may call a recurrent cell thousands of times
_NEVER_SPLIT = torch.jit.ScriptModule, nn.TransformerEncoderLayer


def main_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Disjoint parts of `model` by name: its repeated blocks, and the largest parts around them.

    A part without weights counts if it is the user's own code, which may well return NaN.
    """
    repeated, layers = repeated_blocks(model), _count_layers(model)

    def is_split(name: str, module: nn.Module) -> bool:
        if name in repeated or isinstance(module, _NEVER_SPLIT):
            return False
        is_most = not is_single_layer(module) and 2 * _count_layers(module) > layers
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
        return is_most or is_list or any(is_within(block, name) for block in repeated)

    def parts(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in parent.named_children():
            is_own_code = not type(child).__module__.startswith(("torch.", "torchmetrics."))
            if is_split(prefix + name, child):
                yield from parts(child, f"{prefix}{name}.")
            elif is_own_code or next(child.parameters(), None) is not None:
                yield prefix + name, child

    return dict(parts(model, ""))


def _count_layers(module: nn.Module) -> int:
    return sum(is_single_layer(inner) and has_matrix(inner) for inner in module.modules())


class BlockCall(NamedTuple):
    """The first floating-point tensor that a block has returned in one call."""

    block: str
    norm: Tensor  # () on the model's device
    size: int  # its number of entries
    has_graph: bool


class BlockWatcher(Hook):
    """Notes the norm of each block's output, and any loss that the model itself returns.

    A NaN spreads to all weights within one update, so only a note that is made in every step can
    say where it began. A compiled model is left alone, since a note would change its graphs.
    """

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.is_listening, self._host = True, host
        # The blocks that have run with a graph, and whether their inputs had none.
        self.starts_graph: dict[str, bool] = {}
        self._names: dict[nn.Module, str] = {}
        self._only_if: Callable[[], bool] | None = None
        self._calls: list[BlockCall] = []
        self._loss: Tensor | None = None

    @property
    def sees_blocks(self) -> bool:
        return any(self._names.values())

    def follow(self, blocks: Mapping[str, nn.Module]) -> None:
        """Watch these blocks from the next step on."""
        host = self._host
        wanted = {**blocks, **({} if host.shows_losses else {INPUT: host.model})}
        self._names = {
            module: name
            for name, module in wanted.items()
            if not isinstance(module, torch.jit.ScriptModule)
        }
        if host.is_compiled:
            self._names = {}

    def start_step(self, only_if: Callable[[], bool] | None) -> None:
        """Note the calls during which `only_if()` holds, until `detach`."""
        self._only_if, self._calls, self._loss = only_if, [], None
        for module in self._names:
            # A hook would keep torch from running such a layer as one kernel.
            is_fused = isinstance(module, nn.TransformerEncoderLayer)
            self.attach(module, method="forward" if is_fused else "")

    def take(self) -> tuple[list[BlockCall], Tensor | None]:
        """The step's calls in their order, and its loss if the model returned one."""
        taken, self._calls, self._loss = (self._calls, self._loss), [], None
        return taken

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling() or not self.is_listening or len(self._calls) > _MOST_CALLS:
            return
        if is_in_backward() or is_inside_transform() or (self._only_if and not self._only_if()):
            return
        # A sign that cannot be read must not end the user's forward pass.
        with suppress(Exception), hidden_from_all_modes():
            if module is self._host.model:
                loss = loss_in(output)
                self._loss = None if loss is None else loss.clone()  # A loop may scale it in place.
                return
            name = self._names[module]
            if not self._calls:
                self._note(INPUT, args)
            if self._note(name, output) and name not in self.starts_graph:
                inputs = tensors_in([args, kwargs])
                self.starts_graph[name] = not any(tensor.requires_grad for tensor in inputs)

    def _note(self, name: str, value: Any) -> bool:
        """Note the first floats in `value`, and return whether a gradient could reach them."""
        for tensor in (value,) if isinstance(value, Tensor) else tensors_in(value):
            if tensor.is_floating_point() and is_strided(tensor) and not tensor.is_meta:
                # Reentrant checkpointing builds its graph only in the backward pass.
                has_graph = tensor.requires_grad or is_in_custom_function()
                entries = own_part(tensor).detach()
                wide = torch.float32 if entries.dtype is torch.float16 else None
                norm = torch.linalg.vector_norm(entries, dtype=wide)
                self._calls.append(BlockCall(name, norm, entries.numel(), has_graph))
                return has_graph
        return False


def loss_in(output: Any) -> Tensor | None:
    """The float scalar that `output` is, has under "loss", or has as the only one of a tuple."""
    if isinstance(output, Mapping):
        output = output.get("loss")
    parts = output if isinstance(output, tuple) else (output,)
    found = [x for x in parts if isinstance(x, Tensor) and not x.ndim and x.is_floating_point()]
    return own_part(found[0]).detach() if len(found) == 1 else None
