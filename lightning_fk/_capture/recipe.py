"""Run a model that has no usable `forward`, by repeating how a training step reached its modules.

The step itself is never run again, since it may update a teacher, a queue or an optimiser.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._C import _is_alias_of  # type: ignore[attr-defined]
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fk._capture.entries import count_samples, entries_of
from lightning_fk._capture.flow import tensors_in
from lightning_fk._capture.modules import WHOLE_MODEL, is_within, module_at

# These take a size, which for a smaller batch must be smaller too.
_SIZED = {"view", "reshape", "expand", "repeat", "arange", "zeros", "ones", "empty", "full"}
_SIZED |= {"rand", "randn", "randperm", "new_zeros", "new_ones", "new_full", "new_empty"}
_RANDOM = "rand", "normal_", "uniform", "bernoulli", "multinomial"


class _Slot:
    """Stands for a tensor that the step took from its batch or computed."""


class _Line(NamedTuple):
    """One call by the step: of a torch function, or of a method of the module at `path`."""

    function: Callable[..., Any] | str
    path: str | None
    arguments: Any  # (args, kwargs), with slots for tensors
    results: list[_Slot]
    is_a_view: bool  # whether the result shares the memory of the first argument


class Recorder:
    """Notes the calls that a step on `batch` makes itself, and not those inside its modules."""

    def __init__(self, model: nn.Module, batch: Any) -> None:
        self._model, self._size = model, count_samples(batch)
        self._lines: list[_Line] = []
        self._first_lines: dict[str, _Line] = {}  # in which each module ran, by its path
        self._slots = WeakIdKeyDictionary()
        self._inputs = {}
        for name, tensor in _entries(batch):
            self._inputs[name] = self._slots.setdefault(tensor, _Slot())

    def note(self, function: Any, path: str | None, args: Any, kwargs: Any, result: Any) -> None:
        arguments = pytree.tree_map_only(Tensor, lambda x: self._slots.get(x, x), (args, kwargs))
        results = []
        for tensor in tensors_in(args[0] if _name_of(function) == "__setitem__" else result):
            # A slot of its own keeps what an in-place call was given apart from what it left.
            self._slots[tensor] = slot = _Slot()
            results.append(slot)
        are_tensors = args and isinstance(args[0], Tensor) and isinstance(result, Tensor)
        is_a_view = bool(are_tensors) and _is_alias_of(result, args[0])
        self._lines.append(_Line(function, path, arguments, results, is_a_view))

    def note_modules(self, paths: Iterable[str]) -> None:
        """Those that ran within the call that was noted last."""
        for path in paths:
            self._first_lines.setdefault(path, self._lines[-1])

    def recipe(self, paths: Iterable[str]) -> Recipe | None:
        """For the first call that leads to each module, or None if that cannot be repeated."""
        ends = []
        for path in paths:  # The parts of a fused layer are not seen, but the layer is.
            around = [other for other in self._first_lines if is_within(path, other)]
            around.sort(key=lambda other: 0 if other == WHOLE_MODEL else len(other))
            ends += [self._first_lines[other] for other in around[-1:]]
        needed: set[_Slot] = set()
        lines = []
        for line in reversed(self._lines):
            if any(line is end for end in ends) or needed.intersection(line.results):
                lines.append(line)
                needed |= {x for x in pytree.tree_leaves(line.arguments) if isinstance(x, _Slot)}
        own = chain(self._model.parameters(), self._model.buffers())
        known = {id(tensor) for tensor in own}
        leaves = pytree.tree_leaves([line.arguments for line in lines])
        # A tensor from elsewhere may hold the data of that one batch.
        has_strangers = any(isinstance(x, Tensor) and x.ndim and id(x) not in known for x in leaves)
        inputs = {name: slot for name, slot in self._inputs.items() if slot in needed}
        if has_strangers or not inputs or _writes_to_the_model(lines[::-1]):
            return None
        return Recipe(lines[::-1], inputs, self._size)


@dataclass(frozen=True)
class Recipe:
    """A function (model, batch), like a `probe_forward`."""

    lines: list[_Line]
    inputs: dict[str, _Slot]  # by their names in the batch
    batch_size: int | None

    @property
    def is_random(self) -> bool:
        """Whether the step itself drew random numbers on the way, as augmentation does."""
        names = [_name_of(line.function) for line in self.lines]
        return any(word in name for name in names for word in _RANDOM)

    def __call__(self, model: nn.Module, batch: Any) -> None:
        entries, size = dict(_entries(batch)), count_samples(batch)
        if missing := self.inputs.keys() - entries.keys():
            raise TypeError(
                f"The probe's batches lack {sorted(missing)}, which a training step uses. Give "
                "them the form of the training batches, or pass `probe_forward=`."
            )
        values = {slot: entries[name] for name, slot in self.inputs.items()}
        for function, path, arguments, results, _ in self.lines:
            args, kwargs = pytree.tree_map_only(_Slot, values.__getitem__, arguments)
            if isinstance(function, str):
                module: Any = module_at(model, path or "")
                result = (getattr(module, function) if function else module)(*args, **kwargs)
            elif "dropout" in (name := _name_of(function)):
                result = args[0]
            else:
                args = _resized(args, self.batch_size, size) if name in _SIZED else args
                result = function(*args, **kwargs)
                result = args[0] if name == "__setitem__" else result
            values |= zip(results, tensors_in(result), strict=False)


def _entries(batch: Any) -> Iterable[tuple[str, Tensor]]:
    return [("0", batch)] if isinstance(batch, Tensor) else entries_of(batch)


def _name_of(function: object) -> str:
    return getattr(function, "__name__", "")


def _writes_to_the_model(lines: list[_Line]) -> bool:
    """Whether a line changes a parameter or a buffer in place, or a view of one."""
    own: set[_Slot] = set()
    for line in lines:
        name, (args, _) = _name_of(line.function), line.arguments
        first = args[0] if args and line.path is None else None
        is_the_models = isinstance(first, Tensor) or (isinstance(first, _Slot) and first in own)
        is_in_place = name.startswith(("__set", "__i")) or (name[-1:] == "_" and name[-2:] != "__")
        if name == "batch_norm" or (is_the_models and is_in_place):
            return True
        own.update(line.results if is_the_models and line.is_a_view else ())
    return False


def _resized(args: tuple[Any, ...], old: int | None, new: int | None) -> tuple[Any, ...]:
    """With the first integer that is the `old` batch size replaced."""
    plain = tuple(tuple(x) if isinstance(x, tuple) else x for x in args)
    leaves, spec = pytree.tree_flatten(plain)
    places = (i for i, leaf in enumerate(leaves) if type(leaf) is int and leaf == old)
    if (place := next(places, None)) is not None:
        leaves[place] = new
    return tuple(pytree.tree_unflatten(leaves, spec))
