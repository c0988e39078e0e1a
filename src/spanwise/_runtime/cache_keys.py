"""Gives a kernel the same key in Triton's cache in every process, without which precompiling would be in vain.

Before 3.8, Triton's key depends on which kernels the process hashed earlier, and on the addresses of modules.
"""

import hashlib
from typing import Any

import triton.language as tl
from triton import JITFunction

from spanwise._runtime import triton_private
from spanwise._runtime.versions import triton_is_older
from spanwise._runtime.warn import warn_once

PREFIX = "spanwise-"


def steady_key(kernel: Any) -> str:
    """A digest of the source and the constants of all that a kernel calls, in the order of a walk from it."""
    digest, functions = hashlib.sha256(), [kernel]
    numbers = {id(kernel): 0}
    for function in functions:
        source, values, callees = triton_private.references(function)
        for callee in callees:
            if numbers.setdefault(id(callee), len(functions)) == len(functions):
                functions.append(callee)
        constants = [pair for pair in values if isinstance(pair[1], tl.constexpr)]
        calls = [numbers[id(callee)] for callee in callees]
        options = (function.starting_line_number, getattr(function, "noinline", None))
        digest.update(repr((source, constants, calls, options)).encode())
    return PREFIX + digest.hexdigest()


def _replace_key(kernel: Any) -> None:
    try:
        kernel.hash = steady_key(kernel)
    except (ImportError, AttributeError, TypeError) as error:
        warn_once(f"spanwise is using Triton's own cache keys, which may miss precompiled kernels, as {error}")


def keep_keys_steady(*kernels: Any) -> None:
    """The key is made at the first launch, as Triton's would be."""
    for kernel in kernels:
        if isinstance(kernel, JITFunction) and triton_is_older("3.8"):

            def set_key(*args: Any, _kernel: Any = kernel, **kwargs: Any) -> None:
                # Triton's own walk also notes the constants, so that it can tell if one changes later.
                if not _kernel.cache_key.startswith(PREFIX):
                    _replace_key(_kernel)

            kernel.add_pre_run_hook(set_key)
