"""Run a model apart from its training, and put back all that the run has changed."""

from __future__ import annotations

import inspect
import random
import sys
import threading
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from lightning_fk._features.hooks import hooks_paused
from lightning_fk._features.sharding import is_spread, reshard
from lightning_fk._features.values import tensors_in
from lightning_fk._torch import is_strided, storage_of, version_of

_MOST_BYTES_OF_WEIGHTS = 2**31  # that are copied so that a training step can be run
_MOST_BYTES_OF_SMALL_WEIGHTS = 4 * 2**20  # A first batch may set those, as in ActNorm.
_MOST_BYTES_OF_AN_ATTRIBUTE = 64 * 2**20
_MOST_ITEMS = 1000  # A longer container is data, and only what is added to it is undone.
_MOST_DEPTH, _MOST_OBJECTS = 10, 200_000

PLAIN_TYPES: set[type] = {Tensor, nn.Parameter}  # A subclass may be a shard, or quantised.
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv"))}
_CONTAINERS = dict, list, set, deque
# Objects of these packages run the training, and are no part of a model's or a data set's state.
_MACHINERY = {*sys.stdlib_module_names, "torch", "lightning", "lightning_fabric", "accelerate"}
_MACHINERY = _MACHINERY - {"__main__", "test"} | {"pytorch_lightning", "lightning_fk", "deepspeed"}
_SHARED_WITH_THREADS = threading.Thread, threading.Condition, type(threading.Lock())


class TraceLeftError(RuntimeError):
    """A run has changed a tensor that was too large to keep a copy of."""


class Snapshot:
    """The state of objects and of all that they hold, which `restore` puts back in place.

    Each random generator among them is seeded, so that every run draws the same numbers.
    """

    def __init__(self, *, restores_containers: bool = True) -> None:
        self._restores_containers = restores_containers
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        # By their storage: each tensor, an alias of its data, and its version.
        self._not_copied: dict[object, list[tuple[Tensor, Tensor, int]]] = defaultdict(list)
        self._tables: list[dict[Any, Any] | list[Any]] = []  # that `restore` puts back whole
        self._generators = 0

    def add_model(self, model: nn.Module, *, copies_weights: bool) -> None:
        """Unless it `copies_weights`, all but the smallest are left to `copying_on_write`."""
        room = _MOST_BYTES_OF_SMALL_WEIGHTS
        weights = [weight for weight in model.parameters() if not is_lazy(weight)]
        for weight in sorted(weights, key=Tensor.numel):
            room -= weight.numel() * weight.element_size()
            self._add_tensor(weight, copies=copies_weights or room >= 0)
            if not (_is_plain(weight) or is_spread(weight)):
                self._add_quantised(weight)
        metrics = (module for module in model.modules() if hasattr(module, "_defaults"))
        states = (value for metric in metrics for value in vars(metric).values())
        for tensor in chain(model.buffers(), states):
            if isinstance(tensor, Tensor):
                self._add_tensor(tensor, copies=True)
        self.add(model.modules(), with_tensors=True)
        for table in self._tables:
            entries = dict.items(table) if isinstance(table, dict) else enumerate(table)
            for key, value in list(entries):
                if isinstance(value, Iterator):
                    table[key] = _OutOfReach()

    def add(
        self, roots: Iterable[object], *, with_tensors: bool = False, with_objects: bool = True
    ) -> None:
        """Note the containers under `roots`, and on request their tensors and other objects."""
        waiting, most = deque((root, 0) for root in roots), len(self._seen) + _MOST_OBJECTS
        while waiting and len(self._seen) < most:
            value, depth = waiting.popleft()
            if isinstance(value, str | int | float | None) or id(value) in self._seen:
                continue
            if isinstance(value, Tensor):
                if with_tensors and not is_lazy(value):
                    size = value.numel() * value.element_size()
                    self._add_tensor(value, copies=size <= _MOST_BYTES_OF_AN_ATTRIBUTE)
            elif isinstance(value, np.ndarray):
                if with_tensors:
                    self._add_array(value)
            elif with_objects or isinstance(value, (*_CONTAINERS, tuple, *_GENERATORS)):
                self._seen[id(value)] = value
                parts = self._add_value(value)
                waiting += ((part, depth + 1) for part in parts if depth < _MOST_DEPTH)

    def copying_on_write(self) -> AbstractContextManager[object]:
        """A context in which each tensor that has no copy gets one just before it is changed."""
        return _BeforeWrites(self._copy_now) if self._not_copied else nullcontext()

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()
        not_copied = list(chain.from_iterable(self._not_copied.values()))
        for tensor, data, _ in not_copied:
            if storage_of(tensor) is not storage_of(data):
                tensor.data = data
        if any(version_of(tensor) != version for tensor, _, version in not_copied):
            raise TraceLeftError(
                "The model changed a large tensor of its own in place while it was run for the "
                "probe, in a way that cannot be undone. Leave `probe=` out, or pass a "
                "`probe_forward=` that changes nothing."
            )

    def _add_value(self, value: Any) -> Iterable[object]:
        """Note one value, and give the values within it."""
        if isinstance(value, _GENERATORS):
            self._generators += 1
            self._undo.append(_seed_generator(value, self._generators))
            return ()
        if isinstance(value, _CONTAINERS):
            if self._restores_containers:
                self._add_container(value)
            items = dict.values(value) if isinstance(value, dict) else value
            return list(items) if len(items) <= _MOST_ITEMS else ()
        if isinstance(value, tuple):
            return value[:_MOST_ITEMS]
        if isinstance(value, partial):
            return value.func, *value.args, *value.keywords.values()
        if inspect.ismethod(value):
            return value.__self__, value.__func__
        if inspect.isfunction(value):
            return self._add_function(value)
        if isinstance(value, type):
            return _generators_of_class(value)
        if not _holds_state(value):
            return ()
        for name in ("_parameters", "_buffers") if isinstance(value, nn.Module) else ():
            if isinstance(table := vars(value).get(name), dict):
                self._add_container(table)
        self._add_container(vars(value))
        return type(value), *vars(value).values()

    def _add_function(self, function: Any) -> Iterator[object]:
        """Note the variables that a function shares with the code around it."""
        if _is_machinery(function):
            yield getattr(function, "__wrapped__", None)
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable may have no value yet.
                self._undo.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
                yield cell.cell_contents
        named = map(function.__globals__.get, function.__code__.co_names)
        yield from (value for value in named if isinstance(value, (list, Tensor, *_GENERATORS)))

    def _add_container(self, container: Any) -> None:
        if len(container) <= _MOST_ITEMS:
            self._undo.append(partial(_restore_items, container, _items_of(container)))
            self._tables += [container] if isinstance(container, dict | list) else []
        elif not isinstance(container, set):
            self._undo.append(partial(_shorten, container, len(container)))

    def _add_tensor(self, tensor: Tensor, *, copies: bool) -> None:
        if id(tensor) in self._seen or not _is_plain(tensor):
            return
        self._seen[id(tensor)] = tensor
        if isinstance(tensor, nn.Parameter):
            self._undo.append(partial(setattr, tensor, "grad", tensor.grad))
            if not tensor.is_inference():
                self._undo.append(partial(tensor.requires_grad_, tensor.requires_grad))
            tensor.grad = None  # The run must neither add to the gradient nor step by it.
        if copies:
            self._copy(tensor, tensor.detach())
        else:
            entry = tensor, tensor.detach(), version_of(tensor)
            self._not_copied[storage_of(tensor)].append(entry)

    def _add_quantised(self, weight: Tensor) -> None:
        """Its layer may repack it, or take its scales from it, when that layer first runs."""
        if type(weight).__torch_dispatch__ is Tensor.__torch_dispatch__:
            self._undo.append(partial(setattr, weight, "data", weight.data))
        self.add([vars(weight)])

    def _add_array(self, array: NDArray[Any]) -> None:
        self._seen[id(array)] = array
        if array.flags.writeable and array.nbytes <= _MOST_BYTES_OF_AN_ATTRIBUTE:
            self._undo.append(partial(_restore_array, array, array.copy()))

    def _copy_now(self, written: Tensor) -> None:
        if _is_plain(written):
            for tensor, data, _ in self._not_copied.pop(storage_of(written), ()):
                self._copy(tensor, data)

    def _copy(self, tensor: Tensor, data: Tensor) -> None:
        # On the CPU, since an accelerator's memory may be full.
        self._undo.append(partial(_restore_tensor, tensor, data, data.to("cpu", copy=True)))


class _OutOfReach:
    """Stands in for an iterator or an open file of the model's, whose use could not be undone."""

    def __next__(self) -> NoReturn:
        raise RuntimeError("it uses an iterator or a file, and that could not be undone")

    def __iter__(self) -> _OutOfReach:
        return self


class _BeforeWrites(TorchFunctionMode):
    """Calls `action(tensor)` before a torch function changes that tensor in place."""

    def __init__(self, action: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._action = action

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            name, written = getattr(function, "__name__", ""), [kwargs.get("out")]
            is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
            if is_in_place or name in _WRITING_OPERATORS:
                written += [*args[:1], kwargs.get("tensor")]
            elif kwargs.get("max_norm") is not None:  # An embedding shortens its rows.
                written += args
            for tensor in tensors_in(written):
                self._action(tensor)
        return function(*args, **kwargs)


def _restore_array(array: NDArray[Any], saved: NDArray[Any]) -> None:
    if array.shape == saved.shape and array.tobytes() != saved.tobytes():
        array[...] = saved


@contextmanager
def left_untouched(
    model: nn.Module, snapshot: Snapshot, device: torch.device, copies_weights: bool
) -> Iterator[None]:
    """Run `model` in eval mode with fixed random numbers, unseen by whoever else watches it.

    The mode is set directly, since an overridden `train()` may change weights, as by merging a LoRA
    adapter, in a way that does not undo bit for bit.
    """
    with ExitStack() as stack:
        stack.callback(snapshot.restore)
        reshard(model)
        snapshot.add_model(model, copies_weights=copies_weights)
        stack.callback(reshard, model)
        modes = {module: module.training for module in model.modules()}
        for module, training in modes.items():
            stack.callback(setattr, module, "training", training)
            module.training = False
        # To set a GPU's generator, even back to its own state, reseeds cuDNN's dropout.
        has_dropout = any(isinstance(module, nn.RNNBase) and module.dropout for module in modes)
        stack.enter_context(fixed_randomness(device, seeds_device=not has_dropout))
        stack.enter_context(hooks_paused(model))
        # The weights that an autocast around the run has cast are kept for the user's own calls.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextmanager
def fixed_randomness(device: torch.device, *, seeds_device: bool = True) -> Iterator[None]:
    """Seed the global generators of the CPU and `device` alike each time, and then restore them."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(_restore_device_generator, device, backend.get_rng_state(device))
            with backend.device(device) if hasattr(backend, "device") else nullcontext():
                if seeds_device:
                    backend.manual_seed(0)
        yield


def overrides_train(model: nn.Module) -> str | None:
    """The name of a class in `model` whose own `train()` is passed over by `left_untouched`."""
    kinds = (type(module) for module in model.modules())
    # The method of transformers' models only picks faster kernels.
    harmless = "Module.train", "PreTrainedModel.train"
    return next((kind.__name__ for kind in kinds if kind.train.__qualname__ not in harmless), None)


def is_cheap_to_copy(model: nn.Module) -> bool:
    """Whether all weights are plain tensors, of less than 2 GiB together."""
    weights = [*model.parameters(), *model.buffers()]
    return all(map(_is_plain, weights)) and sum(x.nbytes for x in weights) < _MOST_BYTES_OF_WEIGHTS


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in PLAIN_TYPES and is_strided(tensor)
    return is_dense and not (tensor.is_meta or tensor.is_quantized or is_spread(tensor))


def _is_machinery(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] in _MACHINERY


def _holds_state(value: object) -> bool:
    """Whether the attributes of `value` are the user's state, which no other thread changes."""
    if isinstance(value, nn.Module | SimpleNamespace | Namespace | torch.utils.data.Dataset):
        return True
    home = str(type(value).__module__)
    is_machinery = _is_machinery(type(value)) and not home.startswith("lightning_fk._stats")
    # A subclass of a Trainer or a logger is machinery too.
    is_machinery |= any(kind.__name__ in ("Trainer", "Logger") for kind in type(value).__mro__)
    if is_machinery or not isinstance(getattr(value, "__dict__", None), dict):
        return False
    return not any(isinstance(part, _SHARED_WITH_THREADS) for part in vars(value).values())


def _generators_of_class(kind: type) -> Iterator[object]:
    """The random generators that a class has as attributes, or that its modules have as globals."""
    for base in kind.__mro__:
        if not _is_machinery(base):
            around = getattr(sys.modules.get(base.__module__), "__dict__", {})
            for value in (*vars(base).values(), *around.values()):
                if issubclass(type(value), _GENERATORS):
                    yield value


def _seed_generator(generator: Any, seed: int) -> Callable[[], object]:
    """Returns the function that gives `generator` its state back."""
    if isinstance(generator, torch.Generator):
        restore: Callable[[], object] = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore = partial(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, np.random.RandomState):
        restore = partial(generator.set_state, generator.get_state(legacy=False))
        generator.seed(seed)
    elif isinstance(generator, random.SystemRandom):  # It has no state.
        restore = bool
    else:
        restore = partial(generator.setstate, generator.getstate())
        generator.seed(seed)
    return restore


def _restore_device_generator(device: torch.device, state: Tensor) -> None:
    backend = torch.get_device_module(device)
    if not torch.equal(backend.get_rng_state(device), state):
        backend.set_rng_state(state, device)


def _items_of(container: Any) -> list[Any]:
    """For a dict, each key and then its value."""
    return list(chain(*dict.items(container)) if isinstance(container, dict) else container)


def _restore_items(container: Any, items: list[Any]) -> None:
    if list(map(id, _items_of(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _shorten(container: Any, length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


def _restore_tensor(tensor: Tensor, alias: Tensor, saved: Tensor) -> None:
    """Put the values back into the old memory, which views and CUDA graphs may point to."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if not torch.equal(alias.cpu(), saved):
            alias.data.copy_(saved)
        if storage_of(tensor) is not storage_of(alias) or tensor.shape != alias.shape:
            tensor.data = alias
