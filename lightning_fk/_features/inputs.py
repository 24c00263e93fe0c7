"""The form of a batch, and how a step passed a batch's own tensors to a module."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_fk._features.batches import named_tensors
from lightning_fk._features.modules import module_at
from lightning_fk._torch import version_of

# The name of each tensor of a batch, its number of axes, and whether it holds floats.
Form = tuple[tuple[str, int, bool], ...]


class _Entry(NamedTuple):
    """Stands for a tensor of the batch by its name, or with None for the batch itself."""

    name: str | None


class DirectCall(NamedTuple):
    """A call of the module `path` whose arguments are entries of the batch, flags or texts."""

    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module, batch: Any) -> Any:
        """Make the same call on another batch of the same form."""
        entries: dict[Any, Any] = {None: batch, **named_tensors(batch)}

        def filled(argument: Any) -> Any:
            return entries[argument.name] if isinstance(argument, _Entry) else argument

        module: Any = module_at(model, self.path)
        return module(*map(filled, self.args), **{k: filled(x) for k, x in self.kwargs.items()})


class StepInputs:
    """The tensors of a batch as they were before the step ran."""

    def __init__(self, batch: Any) -> None:
        self.tensors = named_tensors(batch)
        self._batch_type = type(batch)
        self._versions = {name: version_of(tensor) for name, tensor in self.tensors.items()}

    def direct_call(
        self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> DirectCall | None:
        """This call of a module, if the step has made no tensor of its own for it."""
        try:
            found = {key: self._described(value, key) for key, value in kwargs.items()}
            call = DirectCall(path, tuple(self._described(value, "") for value in args), found)
        except LookupError:
            return None
        return call if any(isinstance(x, _Entry) for x in (*call.args, *found.values())) else None

    def _described(self, value: Any, key: str) -> Any:
        """An argument as a DirectCall keeps it. A number might depend on the step, so it raises."""
        if isinstance(value, bool | str | None):
            return value
        if isinstance(value, Tensor):
            names = sorted(self.tensors, key=lambda x: (self.tensors[x] is not value, x != key))
            for name in filter(lambda name: self._is_entry(value, name), names):
                return _Entry(name)
        elif type(value) is self._batch_type:
            parts = named_tensors(value)
            if parts and all(self._is_entry(tensor, name) for name, tensor in parts.items()):
                return _Entry(None)
        raise LookupError(key)

    def _is_entry(self, tensor: Tensor, name: str) -> bool:
        """Whether `tensor` has the first values of the entry `name`, on whichever device."""
        entry = self.tensors[name]
        if version_of(entry) != self._versions[name]:
            return False
        if tensor is entry:
            return True
        is_alike = (tensor.shape, tensor.dtype) == (entry.shape, entry.dtype)
        return is_alike and torch.equal(tensor, entry.to(tensor.device))


def form_of(batch: Any) -> Form:
    """What batches share if one step can run on both."""
    tensors = named_tensors(batch).items()
    return tuple(sorted((name, x.ndim, x.is_floating_point()) for name, x in tensors))
