"""Find the head, and read the weights that it applies."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_fk._capture.features import CONVOLUTIONS
from lightning_fk._capture.isolation import eval_mode, fixed_randomness, has_lazy_weights
from lightning_fk._capture.modules import named_module
from lightning_fk._stats.head import Head

# How timm and transformers models name their own head.
_HEAD_GETTERS = ("get_classifier", "get_output_embeddings")
_PLAIN_FORWARDS = [kind.forward for kind in (nn.Linear, *CONVOLUTIONS)]


def named_head(model: nn.Module, name: str) -> nn.Module:
    module = named_module(model, name, "head")
    if _can_be_head(module):
        return module
    inside = list(_candidates(module, prefix=name).values())
    example = f", such as {inside[-1]!r}" if inside else ""
    raise ValueError(
        f"The head {name!r} is a {type(module).__name__}, but must be an nn.Linear or a plain 1×1 "
        f"convolution. Name the last linear layer{example}, or watch this module's output with "
        f"`layers=[{name!r}]`."
    )


def guess_head(model: nn.Module, device: torch.device) -> str:
    """The name of the head that a submodule declares, else of the last linear layer defined.

    A model in which nothing trains is likely a teacher, so its head comes after any that trains.
    """
    names = _candidates(model)
    # A model's `get_classifier` may turn out to build a layer, and so draw random numbers.
    with fixed_randomness(device):
        declared = [(owner, head) for owner in model.modules() for head in _declared_heads(owner)]
    # Where adapters train, what trains says nothing of where the model ends.
    trained = [] if any(map(_has_adapter, names)) else list(filter(_trains, names))
    for candidates in (
        [head for owner, head in declared if _trains(owner)],
        trained,
        [head for _, head in declared],
        list(names),
    ):
        if found := [names[module] for module in candidates if module in names]:
            return found[-1]
    raise ValueError(
        f"No head found: {type(model).__name__} has no nn.Linear and no 1×1 convolution. To watch "
        "features without a head, pass `head=False` and name the modules that output them in "
        "`layers=`."
    )


def why_weights_are_unknown(head: nn.Module) -> str | None:
    """Why the head's output may not be `weight` times its input plus `bias`, or None if it is."""
    if _has_adapter(head):
        return "has a LoRA adapter, whose update is not in its `weight` until you merge it"
    kind = f"{type(head).__module__}.{type(head).__name__}"
    if type(head).forward not in _PLAIN_FORWARDS and kind != "timm.layers.linear.Linear":
        return f"is a {kind}, whose own `forward` may not just apply its `weight`"
    return None


def count_outputs(model: nn.Module, head: nn.Module | None, device: torch.device) -> int | None:
    """How many outputs `head` has, or if there is none, the head that would be guessed."""
    with suppress(ValueError):
        head = head or named_head(model, guess_head(model, device))
    return getattr(head, "out_features", getattr(head, "out_channels", None))


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP2 has spread any of the weights over the ranks."""
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    return "FSDPModule" in kinds or any(hasattr(p, "full_tensor") for p in model.parameters())


def attached_head(head: nn.Module) -> Head:
    """The head's weights, with their gradients."""
    # In training mode, merely reading a spectrally normalised weight advances its power iteration.
    with eval_mode(head):
        weight, bias = _current(head, "weight"), _current(head, "bias")
    return Head(weight.flatten(start_dim=1), bias)


def snapshot_head(head: nn.Module | None) -> Head | None:
    """A copy on the CPU, if the weights are known. If they are sharded, all ranks must call."""
    if head is None or why_weights_are_unknown(head) or has_lazy_weights(head):
        return None
    with torch.no_grad():
        weight, bias = attached_head(head)
        return Head(_whole(weight), None if bias is None else _whole(bias)).snapshot()


def _current(head: nn.Module, name: str) -> Any:
    """Hook-based wrappers refresh the attribute only as the head runs, so it lags by a step."""
    for hook in head._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(head)
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(head, do_power_iteration=False)
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(head)
    return getattr(head, name)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _candidates(model: nn.Module, prefix: str = "") -> dict[nn.Module, str]:
    """The modules that could be the head, in order, less the parts of any such module."""
    found: dict[nn.Module, str] = {}
    last = None
    for name, module in model.named_modules(prefix=prefix):
        if name and not (last and name.startswith(f"{last}.")) and _can_be_head(module):
            found[module] = last = name
    return found


def _can_be_head(module: nn.Module) -> bool:
    if isinstance(module, CONVOLUTIONS):
        is_padded = not isinstance(module.padding, str) and any(module.padding)
        return {*module.kernel_size, *module.stride, module.groups} == {1} and not is_padded
    if isinstance(module, nn.Linear):
        return True
    return _has_adapter(module) and any(isinstance(c, nn.Linear) for c in module.children())


def _has_adapter(module: nn.Module) -> bool:
    names = (name.lower() for name in (*module._modules, *module._parameters))
    return any(name.startswith(("lora_a", "lora_b", "lora_up", "lora_down")) for name in names)


def _declared_heads(module: nn.Module) -> list[nn.Module]:
    heads: list[object] = []
    for getter in _HEAD_GETTERS:
        # A backbone may inherit the method and have no head to return.
        with suppress(AttributeError, NotImplementedError, TypeError):
            head = getattr(module, getter)()
            # A distilled model returns its own head, and then the one that mimics a teacher.
            heads.extend(head[:1] if isinstance(head, tuple) else [head])
    return [head for head in heads if isinstance(head, nn.Module)]


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
