"""The one way in which this package runs a model: as its author does, and leaving no trace.

It runs the probe, the finder's looks and the analysis tools. It never tries an input to see whether
it fails, since on CUDA a bad index ends the process.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_fk._features.batches import map_tensors, tensors_of_batch
from lightning_fk._features.capture import Calls, Capture, Step
from lightning_fk._features.choice import Stage
from lightning_fk._features.hooks import Hook
from lightning_fk._features.host import Host, ModelCall
from lightning_fk._features.layers import has_lazy_weights
from lightning_fk._features.modules import is_within
from lightning_fk._features.sharding import is_sharded
from lightning_fk._features.trace import Trace
from lightning_fk._features.values import tensors_in
from lightning_fk._probe.isolation import Snapshot, TraceLeftError, is_cheap_to_copy, left_untouched
from lightning_fk._torch import (
    is_in_custom_function,
    is_strided,
    shows_collectives_to_modes,
    storage_of,
    uncompiled,
)

# After one of these, a step may write a prediction to a file.
_LEAVING_TORCH = {"item", "tolist", "numpy", "__array__", "__float__", "__int__"}
_LEAVING_TORCH |= {"__repr__", "__format__", "__reduce_ex__"}
_MISSING_FORWARDS = "_forward_unimplemented", "LightningModule.forward"


class NoSafeCallError(TypeError):
    """No way is known to run the model on these batches."""


class _Enough(BaseException):
    """Ends a step early. It passes through the step's own `except Exception`."""


class _CutShort(_Enough):
    """Ends a step that may not have run all its layers yet."""


class Runner:
    """Runs the model of `host`. All ranks must make each call, but for `look` if it is whole."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._has_hidden_compiled_code = False

    def note_compiled_code(self) -> None:
        """Learn that a step has run the model within a compiled function of its own."""
        self._has_hidden_compiled_code = True

    @contextmanager
    def isolated(
        self, call: ModelCall | None, data: Iterable[object] = (), *, keeps_lists: bool = False
    ) -> Iterator[None]:
        """A context for runs of `call`, after which the model, its loop and `data` are as before.

        With `keeps_lists`, what the runs add to the model's lists and dicts stays.
        """
        host, snapshot = self._host, Snapshot(restores_containers=not keeps_lists)
        copies_weights = call is not None and call.may_change_weights
        with ExitStack() as stack:
            stack.enter_context(left_untouched(host.model, snapshot, host.device, copies_weights))
            snapshot.add([*data, *host.batch_preparers()])
            snapshot.add(host.state_of_loop(), with_objects=False)
            if call is not None and call.step is not None:
                snapshot.add([call.step], with_tensors=True)
            stack.enter_context(host.muted())
            # Compiled code would compile again, or under CUDA graphs overwrite the gradients.
            if self._has_hidden_compiled_code or host.is_compiled:
                stack.enter_context(uncompiled())
            if call is not None:
                stack.enter_context(snapshot.copying_on_write())
            stack.enter_context(torch.no_grad())
            yield

    def run(self, capture: Capture[Any], call: ModelCall, batch: Any) -> Calls:
        """Within `isolated`, the rows of `call` on a batch that is on the device."""
        with capture.step(batch, Stage.PROBE) as step:
            first_view = self._run_in(step, capture, call, batch)
            return step.rows(cut=first_view.cut if call.step else None)

    def count_reached(self, capture: Capture[Any], call: ModelCall, batch: Any) -> int:
        """Within `isolated`, how many of the watched modules `call` runs."""
        batch = map_tensors(torch.clone, batch)
        with capture.step(batch, Stage.PROBE) as step:
            self._run_in(step, capture, call, batch)
            return sum(step.modules_that_ran().values())

    def _run_in(self, step: Step, capture: Capture[Any], call: ModelCall, batch: Any) -> _FirstView:
        """Make the call, and end an author's step as soon as the watched modules have run."""
        model, first_view = self._host.model, _FirstView(batch)
        with ExitStack() as stack, suppress(_Enough):
            stack.enter_context(self._host.forward_context())
            if call.step is not None:
                together = stack.enter_context(_InLockstep(self._host))
                end = stack.enter_context(_EarlyEnd(step, first_view, batch))
                end.attach_around(model, [tap.place.path for tap in capture.taps.values()])
                # A training step is the last resort, so it may take a number out halfway.
                if not call.may_change_weights:
                    stack.enter_context(_EndBeforeOutput(end, together))
            call.run(model, batch)
        return first_view

    def look(self, call: ModelCall, batch: Any, trace: Trace) -> list[Any] | None:
        """Run `call` on `batch` under `trace`, with a graph that holds no activations.

        Returns the call's result in a list, or None if the model could not be run.
        """
        found = self._look(call, batch, trace)
        has_failed = is_sharded(self._host.model) and self._host.ranks.any(found is None)
        return None if has_failed else found

    def _look(self, call: ModelCall, batch: Any, trace: Trace) -> list[Any] | None:
        model = self._host.model
        if has_lazy_weights(model) or (call.may_change_weights and not is_cheap_to_copy(model)):
            return None
        # A look that ends early on one rank must be able to end at a collective on the others.
        may_end = not call.step or self._host.ranks.is_alone or shows_collectives_to_modes()
        if not (may_end or call.may_change_weights):
            return None
        trace.stop()
        # The user's own step is about to make any change that could not be undone.
        with suppress(TraceLeftError), ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self.isolated(call))
            batch = map_tensors(lambda tensor: tensor.detach().clone(), batch)
            # FSDP2 and ZeRO would prepare for a backward pass that never comes.
            if not is_sharded(model):
                stack.enter_context(_with_graph(model, forces=not call.may_change_weights))
            stack.callback(trace.stop)
            trace.start(is_users_step=False)
            try:
                with (
                    self._host.forward_context(),
                    _InLockstep(self._host) as together,
                    _EndOfLook(trace, together, may_end, not call.may_change_weights),
                ):
                    result = call.run(model, batch)
            except _CutShort:
                return None
            except _Enough:
                return []
            except Exception:
                # What follows the model, such as a Metric's update, may not work with a graph.
                return [] if trace.is_between_calls and trace.has_run_all_layers else None
            trace.note_scalars(x for x in tensors_in(result) if not x.ndim)
            trace.note_results(tensors_in(result))
            return [result]
        return None


def call_on_inputs(argument: str) -> ModelCall:
    """The model's `forward` on a batch's inputs. An error advises the user's `argument`."""
    return ModelCall("forward", partial(_forward_on_inputs, argument=argument))


def no_safe_call(problem: str, argument: str, batch: Any) -> NoSafeCallError:
    """An error that shows how to say what the model is to be run on."""
    inputs = "batch[0]" if isinstance(batch, list | tuple) else "batch"
    inputs = "**batch" if isinstance(batch, Mapping) else inputs
    return NoSafeCallError(
        f"{problem} Pass a function that prepares a batch and runs the model on it, starting from "
        f"`{argument}=lambda module, batch: module({inputs})`."
    )


def _forward_on_inputs(model: nn.Module, batch: Any, argument: str) -> Any:
    """Call `model` on a tensor, on the first item of a sequence, or on the keys that it names."""
    name, inputs = type(model).__name__, batch[0] if isinstance(batch, list | tuple) else batch
    if getattr(model.forward, "__qualname__", "") in _MISSING_FORWARDS:
        problem = f"To be run, {name} needs a `forward`, and it has none."
        raise no_safe_call(problem, argument, batch)
    named = {}
    if isinstance(inputs, Mapping):
        parameters = inspect.signature(model.forward).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        named = {key: x for key, x in inputs.items() if takes_any or key in parameters}
        needed = [key for key, p in parameters.items() if p.default is p.empty and p.kind < 2]
        named = named if named.keys() >= set(needed) else {}
    with _IndexCheck(model):
        try:
            if _FirstView(batch).is_of_views:
                # A list for a tensor fails in Python, before any index is used.
                with suppress(TypeError, AttributeError):
                    return model(inputs)
                inputs = inputs[0]
            return model(**named) if named else model(inputs)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:
            problem = f"Could not call {name}.forward on the inputs of a batch ({error})."
            raise no_safe_call(problem, argument, batch) from error


class _IndexCheck(Hook):
    """Raises before an Embedding of `model` is given an index beyond its table."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        for module in model.modules():
            if type(module) is nn.Embedding:
                self.attach(module, before=True, is_first=True)

    def __call__(self, table: nn.Embedding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for ids in tensors_in((args, kwargs)):
            if not ids.is_nested and ((ids < 0) | (ids >= table.num_embeddings)).any():
                raise IndexError(f"an index is beyond an Embedding of {table.num_embeddings} rows")


class _FirstView:
    """Of a batch ([view, view, ...], labels), only the rows of the first view have those labels."""

    def __init__(self, batch: Any) -> None:
        views = batch[0] if isinstance(batch, list | tuple) and batch else None
        are_views = isinstance(views, list | tuple) and all(isinstance(x, Tensor) for x in views)
        self._views: Any = views if are_views and _are_alike(views) else []
        self._are_joined = False

    @property
    def is_of_views(self) -> bool:
        return len(self._views) > 1

    def note_input(self, value: Any) -> None:
        """Note whether a module is given several views in one tensor, with the first one first."""
        if self._views and isinstance(value, Tensor) and value.ndim:
            first = self._views[0]
            self._are_joined |= len(value) > len(first) and torch.equal(value[: len(first)], first)

    def cut(self, calls: Calls) -> Calls:
        if not self.is_of_views:
            return calls
        count = len(self._views[0]) if self._are_joined else None
        return {at: [rows.at(slice(count)) for rows in calls[at][:1]] for at in calls}


def _are_alike(tensors: Any) -> bool:
    """Whether `tensors` could be views of the same samples, unlike tokens and their mask."""
    kinds = {(tensor.ndim, tensor.shape[:1], tensor.is_floating_point()) for tensor in tensors}
    return len(kinds) == 1 and tensors[0].ndim > 1 and tensors[0].is_floating_point()


class _InLockstep(Hook):
    """Has all ranks leave a step on a sharded model together, since its calls gather weights.

    A rank that leaves says so, and the others hear it before their next outermost call of a module.
    """

    def __init__(self, host: Host) -> None:
        super().__init__()
        self._ranks, self.depth = host.ranks._replace(notes=None), 0
        self._must_tell = is_sharded(host.model)
        for module in host.model.modules() if self._must_tell else ():
            if not isinstance(module, torch.jit.ScriptModule):
                self.attach(module, before=True, is_first=True)
                self.attach(module)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
        self.depth += -1 if output else 1
        if self.depth == 1 and not output and self._ranks.any(False):
            self._must_tell = False
            raise _Enough

    def __exit__(self, *_: object) -> None:
        self.detach()
        if self._must_tell:
            self._ranks.any(True)


class _EarlyEnd(Hook):
    """Ends a step when an outermost call returns and all watched modules have run on its batch."""

    def __init__(self, step: Step, first_view: _FirstView, batch: Any) -> None:
        super().__init__()
        self._step, self._first_view, self._depth = step, first_view, 0
        self._entries = [x for x in tensors_of_batch(batch) if is_strided(x)]
        self._has_run = self._chunks_follow = False

    def attach_around(self, model: nn.Module, paths: list[str]) -> None:
        """Go on the modules at `paths`, on those that hold them, and on the children of these."""
        for name, module in model.named_modules():
            parent = name.rpartition(".")[0]
            is_near = not parent or any(is_within(path, parent) for path in paths)
            if is_near and not isinstance(module, torch.jit.ScriptModule):
                self.attach(module, before=True)
                self.attach(module)

    def is_past_a_module(self) -> bool:
        """Whether the step's own code is running, after a call of one of the model's modules."""
        return self._has_run and not self._depth

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
        self._depth, self._has_run = self._depth + (-1 if output else 1), True
        if not output:
            first = next(iter(tensors_in((args, kwargs))), None)
            self._first_view.note_input(first)
            if first is not None and (entry := self._entry_that_holds(first)) is not None:
                start = (first.storage_offset() - entry.storage_offset()) // entry.stride(0)
                self._chunks_follow = start + len(first) < len(entry)
        is_pause = output and not (self._depth or self._chunks_follow)
        if is_pause and all(self._step.modules_that_ran().values()):
            raise _Enough

    def _entry_that_holds(self, tensor: Tensor) -> Tensor | None:
        """The batch's tensor of which `tensor` is some of the samples, if there is one."""
        if not (is_strided(tensor) and tensor.ndim):
            return None
        for entry in self._entries:
            is_alike = entry.stride() == tensor.stride() and entry.shape[1:] == tensor.shape[1:]
            if is_alike and all(entry.stride()) and storage_of(entry) is storage_of(tensor):
                return entry
        return None


class _EndBeforeOutput(TorchFunctionMode):
    """Ends a step that is past a module, as it takes a result out of torch or to another rank."""

    def __init__(self, end: _EarlyEnd, together: _InLockstep) -> None:
        super().__init__()
        self._end, self._together = end, together

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not (torch.compiler.is_compiling() or self._together.depth):
            # Integers may be the batch's own, such as the lengths of sequences.
            is_leaving = getattr(function, "__name__", "") in _LEAVING_TORCH
            is_output = is_leaving and args[0].is_floating_point()
            if (is_output or _is_collective(function)) and self._end.is_past_a_module():
                raise _Enough
        return function(*args, **(kwargs or {}))


def _is_collective(function: Callable[..., Any]) -> bool:
    return "c10d" in str(getattr(function, "__module__", ""))


class _EndOfLook(TorchFunctionMode):
    """Notes the scalars of a look, skips its backward pass, and ends it before it can write.

    A step cannot write a result to a file without taking that result out of torch.
    """

    def __init__(
        self, trace: Trace, together: _InLockstep, may_end: bool, stops_at_numbers: bool
    ) -> None:
        super().__init__()
        self._together = together
        self._may_end, self._stops_at_numbers = may_end, stops_at_numbers
        self._trace, self._made = trace, WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        trace, name = self._trace, getattr(function, "__name__", "")
        if torch.compiler.is_compiling() or self._together.depth or not trace.is_between_calls:
            return function(*args, **(kwargs or {}))
        if _is_collective(function):  # Another rank's look may have ended already.
            raise _Enough
        given = [x for x in tensors_in((args, kwargs)) if x.grad_fn or x in self._made]
        if given and name == "backward":
            return trace.note_loss(given[0])
        if given and name in _LEAVING_TORCH and self._may_end:
            if given[0].numel() > 1 or trace.has_run_all_layers:
                raise _Enough
            if self._stops_at_numbers:  # It may be a statistic from halfway through the model.
                raise _CutShort
        result = function(*args, **(kwargs or {}))
        for tensor in tensors_in(result) if given else ():
            self._made[tensor] = None
            if not tensor.ndim:
                trace.note_scalars([tensor])
        return result


@contextmanager
def _with_graph(model: nn.Module, *, forces: bool) -> Iterator[None]:
    """Make a graph that keeps only indices, and if it `forces`, also through frozen parts."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_only_indices, lambda x: x))
        if forces:
            for weight in (x for x in model.parameters() if x.is_floating_point()):
                if not (weight.requires_grad or weight.is_inference()):
                    stack.callback(weight.requires_grad_, False)
                    weight.requires_grad_(True)
            hook = stack.enter_context(_GradientsOn())
            for module in model.modules():
                hook.attach(module, before=True, is_first=True)
        yield


def _only_indices(tensor: Tensor) -> Tensor | None:
    return None if tensor.is_floating_point() else tensor


class _GradientsOn(Hook):
    """Undoes a `torch.no_grad` of the step's own, until that block ends."""

    def __call__(self, *_: object) -> None:
        if not (torch.compiler.is_compiling() or is_in_custom_function()):
            torch.set_grad_enabled(True)
