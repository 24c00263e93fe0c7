"""A simulated accelerator with real values, which keeps the rules of CUDA and of NCCL.

It is torch's PrivateUse1 backend in Python, whose tensors hold CPU ones. Importing this registers
it for good, so that needs a process of its own.

It refuses to mix devices, has a random stream of its own, and counts the times that the host would
wait, and the bytes and products of its operations. It does not model rounding, cuSOLVER,
memory, CUDA graphs or more than one stream.
"""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from pytorch_lightning.accelerators import Accelerator
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

aten = torch.ops.aten


@dataclass
class Rules:
    has_float64: bool = True  # MPS has none.
    solver_fails: bool = False


RULES, COUNTS = Rules(), Counter()
_RANDOM = torch.Generator().manual_seed(1)
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
_WAITING |= {aten._linalg_eigh, aten._linalg_svd, aten._linalg_check_errors}
_PRODUCTS = {aten.mm, aten.addmm}
_ALLOCATING = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}
# Copies to the host that have not arrived, as (target, values). Until then a target holds nonsense.
_UNDER_WAY = []


class _Event:
    """Waiting for it costs nothing once a later step, as `COUNTS` has them, has been queued."""

    def __init__(self):
        self._step, self._copies = COUNTS["steps"], _UNDER_WAY.copy()
        _UNDER_WAY.clear()

    def synchronize(self):
        COUNTS["waits"] += self._step == COUNTS["steps"]
        for target, values in self._copies:
            target.data.copy_(values)


class _Backend(backend_registration._DummyBackendModule):
    def current_stream(self, device=None):
        return SimpleNamespace(record_event=_Event)

    def get_rng_state(self, device=None):
        return _RANDOM.get_state()

    def set_rng_state(self, state, device=None):
        _RANDOM.set_state(state)

    def manual_seed(self, seed):
        _RANDOM.manual_seed(seed + 1)

    manual_seed_all = manual_seed

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("sim", _Backend())
DEVICE = torch.device("sim", 0)
torch._C._accelerator_isAllocatorInitialized = lambda: False  # Accelerate would empty its cache.
torch.Tensor.pin_memory = lambda self: self


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64 and not RULES.has_float64:
            raise TypeError("This device has no float64.")
        layout = held.shape, held.stride(), held.storage_offset()
        self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})

    def __repr__(self):
        return f"Simulated({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()


def _check(op, args, kwargs):
    kind = op.overloadpacket
    if kind is aten._linalg_eigh and RULES.solver_fails:
        raise torch.linalg.LinAlgError("The algorithm failed to converge.")
    # So it is on CUDA before torch 2.6.
    is_unordered_sum = kind is aten.cumsum and args[0].is_floating_point()
    if is_unordered_sum and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError("cumsum has no deterministic implementation.")
    if kind in _INDEXING:
        if args[0].is_cpu:
            raise RuntimeError("A tensor on the CPU cannot take indices from a device.")
        args = args[2:]
    first = op._schema.arguments[0].alias_info
    written = [args[0]] if args and first and first.is_write else [kwargs.get("out")]
    for part in () if kind in _COPIES else pytree.tree_leaves((args, kwargs)):
        if isinstance(part, torch.Generator):
            raise RuntimeError("The generator is on the CPU.")
        if isinstance(part, torch.Tensor) and part.is_cpu:
            is_number = not part.ndim and kind not in (aten.stack, aten.cat)
            if not is_number or part is written[0]:
                raise RuntimeError(f"{op} got tensors on two devices.")


def _makes_the_host_wait(op, args, kwargs, leaves):
    kind = op.overloadpacket
    if kind in _INDEXING:
        return any(i is not None and (i.dtype == torch.bool or i.is_cpu) for i in args[1])
    if kind is aten.copy_:
        return args[0].device != args[1].device and not any(args[2:])
    return kind in _WAITING or (kind is aten._to_copy and leaves and not kwargs.get("non_blocking"))


def _run(op, *args, **kwargs):
    if op.namespace == "aten" and op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
        return op.decompose(*args, **kwargs)  # In inference mode, these arrive whole.
    _check(op, args, kwargs)
    leaves = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    COUNTS["waits"] += _makes_the_host_wait(op, args, kwargs, leaves)
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    owners = {}

    def unwrap(tensor):
        held = getattr(tensor, "held", tensor)
        owners[id(held)] = tensor
        return held

    def wrap(held):
        owner = None if op.is_view else owners.get(id(held))
        if isinstance(owner, Simulated) and (owner.shape, owner.stride()) != (
            held.shape,
            held.stride(),
        ):
            owner.data = Simulated(held)
        if owner is not None or leaves:
            return held if owner is None else owner
        with torch.inference_mode(args[0].is_inference()) if op.is_view else nullcontext():
            return Simulated(held)

    result = _on_the_cpu(op, *pytree.tree_map_only(torch.Tensor, unwrap, (args, kwargs)))
    _count_work(op, args, kwargs, result)
    if leaves and kwargs.get("non_blocking"):
        _UNDER_WAY.append((torch.full_like(result, 77), result))
        return _UNDER_WAY[-1][0]
    return pytree.tree_map_only(torch.Tensor, wrap, result)


def _count_work(op, args, kwargs, result):
    """Each operand is read once and each result written once, with no fusing and no cache."""
    kind = op.overloadpacket
    if op.is_view or kind in _ALLOCATING:
        return
    if kind in _PRODUCTS and min(result.shape) > 1:
        COUNTS["multiplications"] += result.numel() * args[-1].shape[0]
        return
    read = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
    written = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
    if kind in (aten.copy_, aten.fill_, aten.zero_) or op.name().startswith("aten::new_"):
        read = read[1:]
    elif kind is aten.index_select:
        read = written
    elif kind in (aten.sum, aten.linalg_vector_norm) and result.dtype != read[0].dtype:
        COUNTS["bytes"] += 2 * read[0].numel() * result.element_size()  # CUDA converts it first.
    COUNTS["bytes"] += sum(x.nbytes for x in read + written)


def _on_the_cpu(op, args, kwargs):
    if torch.Tag.nondeterministic_seeded in op.tags:
        with torch.random.fork_rng([]):
            torch.set_rng_state(_RANDOM.get_state())
            result = op(*args, **kwargs)
            _RANDOM.set_state(torch.get_rng_state())
        return result
    result = op(*args, **kwargs)
    if op.namespace == "c10d":  # NCCL would order later work after this on its stream.
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    return result


def _empty(size, dtype=None, memory_format=None, **_):
    return Simulated(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return Simulated(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, target, non_blocking=False):
    COUNTS["waits"] += not non_blocking
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _autocast_linear(*parts):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        cast = (x if x is None or x.dtype == torch.float64 else x.to(dtype) for x in parts)
        return torch.nn.functional.linear(*cast)


_ATEN, _ANY = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_ATEN.impl("empty.memory_format", _empty, "PrivateUse1")
_ATEN.impl("empty_strided", _empty_strided, "PrivateUse1")
_ATEN.impl("_copy_from", _copy_from, "PrivateUse1")
_ATEN.impl("linear", _autocast_linear, "AutocastPrivateUse1")
_ANY.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_ANY.fallback(_run, "PrivateUse1")
# `Module.to` must make new Parameters, since one cannot change its class.
torch._has_compatible_shallow_copy_type = lambda a, b: type(a) is type(b) and a.device == b.device


class _Accelerator(Accelerator):
    def setup_device(self, device): ...
    def teardown(self): ...

    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE] * devices)
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "sim")


class _DDP(DDPStrategy):
    def determine_ddp_device_ids(self):
        return None

    def setup_distributed(self):
        self.set_world_ranks()

    def barrier(self, *args, **kwargs):
        dist.all_reduce(torch.zeros(1, device=DEVICE))


def trainer_settings():
    if dist.is_initialized():
        return {"accelerator": _Accelerator(), "strategy": _DDP(), "devices": dist.get_world_size()}
    return {"accelerator": _Accelerator(), "strategy": SingleDeviceStrategy(DEVICE), "devices": 1}


def turn_gloo_into_nccl():
    """From now on the world takes this device's tensors, and refuses the CPU's."""
    group = dist.group.WORLD
    gloo = group._get_backend(torch.device("cpu"))
    group._register_backend(DEVICE, dist.ProcessGroup.BackendType.GLOO, gloo)
    dist.get_backend = lambda group=None: "nccl"

    def refusing(collective):
        def checked(*args, **kwargs):
            if any(isinstance(x, torch.Tensor) and x.is_cpu for x in pytree.tree_leaves(args)):
                raise RuntimeError("NCCL takes no tensor on the CPU.")
            return collective(*args, **kwargs)

        return checked

    for name in ("all_reduce", "all_gather", "broadcast", "reduce", "all_gather_into_tensor"):
        setattr(dist, name, refusing(getattr(dist, name)))
