"""Launches a kernel past Triton's look-up and its checks of descriptors, which are most of a small call's time."""

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from triton import knobs
from triton.compiler import make_backend
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from spanwise.platform._cache_keys import keep_keys_steady
from spanwise.platform._recording import Derived, is_recording, note_launch
from spanwise.platform._unstable import TensorDescriptor, gl, specialize, tensor_map_maker

_MAPS_KEPT = 128


class Tiled:
    """A tensor that TMA moves in blocks, each swizzled by `swizzle` bytes in shared memory.

    It has the fields of a `TensorDescriptor` that Triton's launcher reads. The driver checks their values.
    """

    __slots__ = ("base", "block", "shape", "strides", "swizzle")
    padding, round_f32_to_tf32 = "zero", False

    def __init__(
        self, base: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], block: tuple[int, ...], swizzle: int = 128
    ) -> None:
        self.base, self.shape, self.strides, self.block, self.swizzle = base, shape, strides, block, swizzle


def _as_descriptor(x: Tiled) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(x.swizzle, 8 * x.base.itemsize, len(x.block))
    return TensorDescriptor(x.base, list(x.shape), list(x.strides), list(x.block), layout)


def _picker(indices: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    return operator.itemgetter(*indices) if len(indices) > 1 else lambda values: tuple(values[i] for i in indices)


def _start(compiled: Any, run: Callable[..., None], device: int, grid: tuple[int, ...], *arguments: Any) -> None:
    entering, leaving = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    stream, hooks = driver.active.get_current_stream(device), (None, None, None)
    if getattr(entering, "calls", entering) or getattr(leaving, "calls", leaving):
        hooks = compiled.launch_metadata(grid, stream), entering, leaving
    run(*grid, stream, compiled.function, compiled.packed_metadata, *hooks, *arguments)


@functools.cache
def _without_descriptors(run: Any) -> Callable[..., None]:
    """Triton's launcher, less the wrapper that turns each descriptor into a tensor map, a shape and strides."""
    if inspect.isfunction(run.launch):
        run = copy.copy(run)
        run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]
    return run


def _record(compiled: Any, device: int, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    forms, expanded = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ()), list[Any]()
    for x in arguments:
        if type(x) is Tiled:
            # A cache stays where it is, and the allocator hands out the same few addresses for the rest.
            make = functools.lru_cache(_MAPS_KEPT)(tensor_map_maker(next(forms), x.shape, x.strides))
            expanded += Derived(x.base, make), *x.shape, *x.strides
        else:
            expanded.append(x)
    note_launch(functools.partial(_start, compiled, _without_descriptors(compiled.run), device, grid), tuple(expanded))


class Launcher:
    """A kernel. It takes all its arguments by position, with `Tiled` for a descriptor, and Triton's options by name.

    A launch goes through Triton until one has been made with the same options, constants and specialisation. Triton
    itself says what that is, for each parameter that can have one.
    """

    def __init__(self, kernel: Any) -> None:
        keep_keys_steady(kernel)
        self._kernel, self._known = kernel, dict[tuple[Any, ...], Any]()
        parameters = kernel.params if isinstance(kernel, JITFunction) else []
        self._constants = _picker([each.num for each in parameters if each.is_constexpr])
        self._variables = _picker([each.num for each in parameters if _is_specialised(each)])

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if self._known:
            device = driver.active.get_current_device()
            if compiled := self._known.get(self._key(device, arguments, options)):
                grid = (*grid, 1, 1)[:3]
                if is_recording():
                    _record(compiled, device, grid, arguments)
                return _start(compiled, compiled.run, device, grid, *arguments)
        note_launch(None)
        # This is None in the interpreter, and in a process that only compiles.
        compiled = self._run(grid, arguments, options, warmup=False)
        if compiled is not None and compiled.metadata.target.backend == "cuda":
            self._known[self._key(driver.active.get_current_device(), arguments, options)] = compiled

    def build(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Compiles and loads the kernel for such a launch, without making it."""
        note_launch(None)
        if (compiled := self._run(grid, arguments, options, warmup=True)) is not None:
            _ = compiled[grid]

    def _run(self, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any], warmup: bool) -> Any:
        described = (_as_descriptor(x) if type(x) is Tiled else x for x in arguments)
        return self._kernel.run(*described, grid=grid, warmup=warmup, **options)

    def _key(self, device: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
        forms, others = list[Any](), list[Any]()
        for x in self._variables(arguments):
            if type(x) is Tiled:
                forms.append((len(others), x.base.dtype, x.block, x.swizzle))
            else:
                others.append(x)
        kinds = specialize(_backend(), tuple(others), False, True, True)
        return device, self._constants(arguments), kinds, *forms, *options.items()


def _is_specialised(parameter: Any) -> bool:
    is_plain_number = parameter.annotation_type and (parameter.do_not_specialize or parameter.annotation_type == "fp32")
    return not (parameter.is_constexpr or is_plain_number)


@functools.cache
def _backend() -> Any:
    return make_backend(driver.active.get_current_target())
