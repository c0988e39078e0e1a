"""Every import whose name or place differs between the supported Triton releases, 3.6 to 3.9."""

from collections.abc import Callable
from typing import Any

from triton._C.libtriton import native_specialize_impl as specialize
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.core import _aggregate as aggregate
from triton.runtime import driver

__all__ = [
    "TensorDescriptor",
    "aggregate",
    "async_copy",
    "barrier",
    "copy_async",
    "fence_async_shared",
    "gl",
    "gluon",
    "mbarrier",
    "reinterpret",
    "specialize",
    "tensor_descriptor",
    "tensor_map_maker",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

# The new name is tried first, since some releases keep the old one only to raise.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
tma_store_wait = tma.store_wait
tensor_descriptor = tma.tensor_descriptor


def tensor_map_maker(form: dict[str, Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> Callable[[int], Any]:
    """From an address to a tensor map that pads with zeros. `form` is what the compiler noted of the descriptor."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    fill = getattr(driver.active.utils, "fill_tma_descriptor_tiled", None) or driver.active.utils.fill_tma_descriptor
    element = form["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[form["elem_type"]]
    facts = form["swizzle"], *element, form["block_size"], shape, strides, 0
    return lambda address: fill(address, *facts)
