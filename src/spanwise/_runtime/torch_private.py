"""Every private name of PyTorch's that Spanwise uses. Any release may move one, so none is needed for the import.

A wrapper whose names are not all there is a `Missing`, which is false, and raises if it is called. Names are looked up
at import, since Dynamo cannot trace a look-up. Only those in modules that are slow to import wait for their first use.
"""

import datetime
import pkgutil
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

from spanwise._runtime.warn import warn_once

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Missing:
    """Stands for something that this PyTorch lacks."""

    def __init__(self, *names: str) -> None:
        self.names = names
        self.reason = f"torch {torch.__version__} lacks {', '.join(names)}"

    def __bool__(self) -> bool:
        return False

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise RuntimeError(self.refusal("this call"))

    def refusal(self, what: str) -> str:
        return f"{self.reason}, which {what} needs; upgrade Spanwise"

    def warn(self, slower_path: str) -> None:
        warn_once(f"spanwise is using {slower_path}, as {self.reason}; upgrade Spanwise")


def lacking(*wrappers: Any) -> Missing | None:
    """All that is missing of these, as one. Compare it with None."""
    names = [name for each in wrappers if isinstance(each, Missing) for name in each.names]
    return Missing(*dict.fromkeys(names)) if names else None


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name.replace(":", "."))


def _uses(*names: str) -> Callable[[_Function], _Function]:
    absent: Any = lacking(*map(_find, names))
    return lambda function: function if absent is None else absent


# The eager fast path.

missing: list[str] = []
"""The names that the eager fast path needs, and this PyTorch lacks."""


def _for_fast_path(name: str) -> Any:
    if isinstance(found := _find(name), Missing):
        missing.extend(found.names)
    return found


dispatch_keys = _for_fast_path("torch._C:_dispatch_keys")
thread_dispatch_keys = _for_fast_path("torch._C:_dispatch_tls_local_include_set")
frame_callback = _for_fast_path("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
is_profiling = _for_fast_path("torch._C:_autograd._profiler_enabled")
may_autocast = _for_fast_path("torch._C:_is_any_autocast_enabled") or (lambda: True)
"""For a CPU or a CUDA device."""
empty_strided = {kind: _for_fast_path(f"torch._C:_dynamo.guards._empty_strided_{kind}") for kind in ("cpu", "cuda")}
"""From (shape, strides, dtype) to a tensor on the current device, past the dispatcher, as Inductor's code does it."""
_has_level = not isinstance(_for_fast_path("torch.autograd.forward_ad:_current_level"), Missing)


def may_have_tangents() -> bool:
    return not _has_level or forward_ad._current_level >= 0


def key_bits(*names: str) -> int:
    """Those dispatch keys, as `dispatch_keys(x).raw_repr()` would give them."""
    key_set, bits = _for_fast_path("torch._C:DispatchKeySet"), 0
    keys = [_for_fast_path(f"torch._C:DispatchKey.{name}") for name in names]
    _for_fast_path("torch._C:DispatchKeySet.raw_repr")
    for key in () if missing else keys:
        bits |= key_set(key).raw_repr()
    return bits


# torch.func.

_FUNCTORCH, _INTERPRETERS = "torch._C._functorch", "torch._functorch.pyfunctorch"
GRAD, JVP = (_find(f"{_FUNCTORCH}:TransformType.{kind}") for kind in ("Grad", "Jvp"))
_stack, _unwrapped = _find(f"{_FUNCTORCH}:get_interpreter_stack"), _find(f"{_FUNCTORCH}:get_unwrapped")
_level_of = _find(f"{_FUNCTORCH}:maybe_get_level")
_innermost = _find(f"{_INTERPRETERS}:retrieve_current_functorch_interpreter")
_methods = [_find(f"{_INTERPRETERS}:FuncTorchInterpreter.{name}") for name in ("level", "lower")]
without_transforms = lacking(GRAD, JVP, _stack, _find(f"{_FUNCTORCH}:CInterpreter.key"))
"""None if `transforms` works."""
without_unwrapping = lacking(without_transforms, _unwrapped, _level_of, _innermost, *_methods)
"""None if `outside_transform` works too."""


def transforms() -> list[Any]:
    """The kind of each transform that is under way, the innermost last."""
    return [level.key() for level in _stack() or ()]


def outside_transform() -> tuple[AbstractContextManager[Any], Callable[[Tensor], Tensor]]:
    """A context that suspends the innermost transform, and a function that takes its wrapper off a tensor."""
    innermost = _innermost()
    return innermost.lower(), lambda x: _unwrapped(x) if _level_of(x) == innermost.level() else x


# Tensors, pytrees and compiled code.

int_mm = _find("torch:_int_mm")
cpu_attention = _find("torch:_scaled_dot_product_flash_attention_for_cpu")
"""SDPA's kernel, which gives the LSE too."""
register_pytree_node = _find("torch.utils._pytree:register_pytree_node")
sequence_key = _find("torch.utils._pytree:SequenceKey")
without_pytrees = lacking(register_pytree_node, sequence_key)
"""None if both work."""


def flash_operators() -> list[Any]:
    """The forward, that into a given tensor, and the backward; then SDPA's two. Older releases lack the second."""
    own = [f"_flash_attention_{name}" for name in ("forward", "forward_no_dropout_inplace", "backward")]
    of_sdpa = [f"_scaled_dot_product_flash_attention{suffix}" for suffix in ("", "_backward")]
    return [_find(f"torch:ops.aten.{name}.default") for name in own + of_sdpa]


@_uses("torch:_assert_async")
def assert_async(condition: Tensor, message: str) -> None:
    """Fails on the device, with no wait for it."""
    torch._assert_async(condition, message)


_without_versions = lacking(_find("torch:Tensor._version"))


def version_of(x: Tensor) -> int:
    """A number that changes when a tensor is overwritten. It is not an inference tensor."""
    if _without_versions is None:
        return x._version
    _without_versions.warn("checksums, which wait for the device, to tell whether a mask has changed")
    return zlib.crc32(x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())


@_uses("torch.serialization:_legacy_load")
def is_legacy_load(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_legacy_load"


def may_have_forward_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def replicated() -> Any:
    """What tells a pipeline schedule to give every microbatch the whole of an argument."""
    return _find("torch.distributed.pipelining.microbatch:_Replicate")()


def assume_constant_result(function: _Function) -> _Function:
    """`torch.compiler`'s, without importing Dynamo. A PyTorch that ignores the mark traces the function."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Process groups.

_C10D = "torch.distributed.distributed_c10d"
_GROUP, _NCCL = "torch.distributed:ProcessGroup", "torch.distributed:ProcessGroupNCCL"
_c10d: Any = getattr(dist, "distributed_c10d", None)
resolve_group = _find(f"{_C10D}:_resolve_process_group")


@_uses(f"{_C10D}:_world.pg_map", f"{_C10D}:_world.pg_group_ranks")
def all_groups() -> list[Any]:
    """PyTorch's own, and those of `register_group`."""
    return list(_c10d._world.pg_map | _c10d._world.pg_group_ranks)


@_uses(f"{_GROUP}._device_types")
def devices_of(group: Any) -> list[torch.device]:
    return group._device_types


@_uses(f"{_GROUP}._get_backend")
def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


@_uses("torch._C._distributed_c10d:Backend.Options._timeout")
def timeout_in(options: Any) -> datetime.timedelta | None:
    return getattr(options, "_timeout", None)


@_uses(f"{_GROUP}._set_default_backend", f"{_GROUP}._register_backend", f"{_GROUP}._set_group_name")
def equip_group(group: Any, name: str, default: Any, backends: dict[str, tuple[Any, Any]]) -> None:
    """`backends` has a `BackendType` and a back end for each type of device."""
    group._set_default_backend(default)
    for device_type, (kind, backend) in backends.items():
        group._register_backend(torch.device(device_type), kind, backend)
    group._set_group_name(name)


@_uses(f"{_C10D}:_register_process_group", f"{_C10D}:_world.pg_backend_config", f"{_C10D}:_world.pg_group_ranks")
def register_group(group: Any) -> None:
    """Records what `torch.distributed` looks up about a group that has gloo for the CPU, unless that is known."""
    if group not in _c10d._world.pg_backend_config:
        _c10d._register_process_group(group.group_name, group)
        _c10d._world.pg_backend_config[group] = f"cpu:gloo,cuda:{group.name()}"
        _c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}


@_uses(f"{_NCCL}.Options._timeout")
def set_first_timeout(options: Any, timeout: datetime.timedelta) -> None:
    options._timeout = timeout


@_uses(f"{_NCCL}._set_default_timeout")
def set_timeout(nccl: Any, timeout: datetime.timedelta) -> None:
    nccl._set_default_timeout(timeout)


@_uses(f"{_NCCL}._start_coalescing", f"{_NCCL}._end_coalescing")
def coalesced(nccl: Any, start_transfers: Callable[[], None]) -> Any:
    """One `Work` for all of them."""
    nccl._start_coalescing()
    start_transfers()
    return nccl._end_coalescing()


def symmetric_memory() -> tuple[Any, Any, Any]:
    """(get_backend, empty_strided_p2p, rendezvous). It raises unless all are there, so no rank starts in vain."""
    names = ("get_backend", "_SymmetricMemory.empty_strided_p2p", "rendezvous", "_SymmetricMemory.get_buffer")
    found = [_find(f"torch.distributed._symmetric_memory:{name}") for name in names]
    if (absent := lacking(*found)) is not None:
        raise RuntimeError(absent.refusal("peer memory"))
    return found[0], found[1], found[2]
