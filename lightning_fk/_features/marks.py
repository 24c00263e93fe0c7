"""Read the padding that a model is told of within its own calls.

Two kinds of module declare it: a stack of blocks that takes a mask, as the transformers of Hugging
Face and of torch do, and an Embedding that has a `padding_idx`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lightning_fk._features.hooks import Hook
from lightning_fk._features.modules import WHOLE_MODEL, module_at
from lightning_fk._features.references import Referee, Standing, are_own
from lightning_fk._torch import is_in_backward, is_inside_transform

_INPUTS = "input_ids", "inputs_embeds", "hidden_states", "src", "tgt"
_TORCH_STACKS = nn.TransformerEncoder, nn.TransformerDecoder


class Mark(NamedTuple):
    """What one call of the module `path` was given."""

    path: str
    shape: tuple[int, ...]  # (batch, tokens) for a stack, and for an Embedding that of its input
    ids: Tensor | None
    attention_mask: Tensor | None
    padding_idx: int | None  # None for a stack
    standing: Standing

    def mask(self) -> Tensor | None:
        """Positive for the real tokens, or None if the call was told of no padding."""
        if self.ids is None or self.padding_idx is None:
            return self.attention_mask
        return _real_tokens(self.ids != self.padding_idx)

    def of_last(self, tokens: int) -> Mark:
        """Without what comes before that many `tokens`, such as a prompt or a cached prefix."""
        ids, mask = (x if x is None else x[:, -tokens:] for x in (self.ids, self.attention_mask))
        return self._replace(shape=(self.shape[0], tokens), ids=ids, attention_mask=mask)


class MarkReader(Hook):
    """A hook before each module of `model` that declares padding.

    An error in a call is raised only by `take`, so that it does not end the model's forward pass.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._referee = model, Referee(model)
        self._only_if: Callable[[], bool] | None = None
        # A token that also ends a text is real there, so it cannot mark the padding.
        configs = (vars(module).get("config") for module in model.modules())
        ends = [inspect.getattr_static(config, "eos_token_id", None) for config in configs]
        ends += [token for tokens in ends if isinstance(tokens, list) for token in tokens]
        self._paths: dict[nn.Module, str] = {
            module: path
            for path, module in model.named_modules()
            if isinstance(module, nn.Embedding) and module.padding_idx not in (None, *ends)
        }
        self._paths |= dict(_stacks_in(model, "", is_within_stack=False))
        self._inner = {x for outer in self._paths for x in outer.modules() if x is not outer}
        self._arguments = {x: _arguments_of(x) for x in self._paths}
        # Linked, since torch.compile would compile again for each length of a list.
        self._marks: tuple[Any, ...] = ()
        self._error: Exception | None = None

    @property
    def is_needed(self) -> bool:
        return bool(self._paths)

    @property
    def is_outdated(self) -> bool:
        """Whether one of the modules has been replaced in the model."""
        return any(module_at(self._model, path) is not x for x, path in self._paths.items())

    def attach_to_all(self) -> None:
        for module in self._paths:
            self.attach(module, before=True)

    def listen(self, is_listening: bool, only_if: Callable[[], bool] | None = None) -> None:
        self.is_listening, self._only_if = is_listening, only_if

    def take(self, *, is_training: bool) -> list[Mark]:
        """The marks since last time, in the order of the calls, less those of a reference."""
        linked, error = self._marks, self._error
        self.discard()
        if error is not None:
            raise error
        marks = list(_unlinked(linked))[::-1]
        verdicts = {
            path: iter(
                are_own([x.standing for x in marks if x.path == path], is_training=is_training)
            )
            for path in {mark.path for mark in marks}
        }
        return [mark for mark in marks if next(verdicts[mark.path])]

    def discard(self) -> None:
        self._marks, self._error = (), None

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.is_listening or not (self._only_if is None or self._only_if()):
            return
        if is_inside_transform() or is_in_backward():
            return
        try:
            self._note(module, args, kwargs)
        except Exception as error:
            self._error = error

    def _note(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = self._arguments[module][: len(args)]  # torch 2.5 cannot compile `zip(strict=)`.
        given = {**{name: args[place] for place, name in enumerate(names)}, **kwargs}
        padding_idx = module.padding_idx if isinstance(module, nn.Embedding) else None
        wanted = _INPUTS if padding_idx is None else given
        inputs = [given[name] for name in wanted if isinstance(given.get(name), Tensor)]
        mask = _mask_among(given, module)
        # A stack within another may get the additive form of the outer one's mask.
        is_additive = (
            isinstance(mask, Tensor) and mask.is_floating_point() and module in self._inner
        )
        if isinstance(mask, Tensor) and mask.ndim == 2 and not is_additive:
            shape = tuple(mask.shape)
        elif mask is None and inputs and not inputs[0].is_nested:
            shape = tuple(inputs[0].shape[: 2 if padding_idx is None else None])
        else:
            return
        ids = inputs[0] if inputs and not inputs[0].is_floating_point() else None
        standing = self._referee.standing()
        self._marks = (self._paths[module], shape, ids, mask, padding_idx, standing), self._marks


def fits(shape: Sequence[int], rows: torch.Size) -> bool:
    """Whether tokens of this `shape` can be the `rows`: as they are, swapped, or flattened."""
    is_flattened = len(rows) == 1 and len(shape) == 2 and shape[0] * shape[1] == rows[0]
    return is_flattened or tuple(rows) in (tuple(shape), tuple(shape)[::-1])


def _real_tokens(is_other: Tensor) -> Tensor:
    """Given where tokens are not the padding token, those that are real. This needs no wait.

    Padding lies at one end of all sequences. A token that is scattered means something else, such
    as "none", and one that only begins all sequences is a decoder's start.
    """
    if is_other.ndim != 2:
        return is_other
    real = torch.ones_like(is_other)
    for steps in (is_other.char().diff(dim=axis) for axis in (0, 1) if is_other.shape[axis] > 1):
        real = is_other.where((steps >= 0).all() | (steps <= 0).all(), real)
    started = pad(is_other[:, 1:], (1, 0), value=True)
    return started.where(~is_other[:, 0].any() & (started.char().diff() <= 0).all(), real)


def _mask_among(arguments: dict[str, Any], module: Any) -> Any:
    """The mask in a call of `module`: positive for real tokens, and with the axes of its input."""
    if not isinstance(module, _TORCH_STACKS):
        return arguments.get("attention_mask")
    padding = arguments.get("src_key_padding_mask", arguments.get("tgt_key_padding_mask"))
    if padding is None or padding.ndim != 2:
        return None
    attention = getattr(module.layers[0], "self_attn", None)
    return padding == 0 if getattr(attention, "batch_first", True) else padding.T == 0


def _stacks_in(
    module: nn.Module, path: str, *, is_within_stack: bool
) -> Iterator[tuple[nn.Module, str]]:
    """The modules that take a mask and hold blocks, but not the blocks themselves."""
    if isinstance(module, torch.jit.ScriptModule | nn.DataParallel) or (
        is_within_stack and isinstance(module, nn.ModuleList)
    ):
        return
    takes_mask = "config" in vars(module) and "attention_mask" in _arguments_of(module)
    if takes_mask or isinstance(module, _TORCH_STACKS):
        is_within_stack = True
        yield module, path or WHOLE_MODEL
    for name, child in module.named_children():
        yield from _stacks_in(child, f"{path}.{name}".lstrip("."), is_within_stack=is_within_stack)


def _arguments_of(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def _unlinked(marks: tuple[Any, ...]) -> Iterator[Mark]:
    while marks:
        fields, marks = marks
        mark = Mark(*fields)
        if mark.ids is not None and mark.ids.ndim == 2 and mark.ids.shape[1] < mark.shape[1]:
            mark = mark.of_last(mark.ids.shape[1])
        yield mark
