"""Gives a kernel the same key in Triton's cache in every process, without which precompiling would be in vain.

Before 3.8, Triton's key depends on which kernels the process hashed earlier, and on the addresses of modules.
"""

import hashlib
from typing import Any

import triton.language as tl
from triton.runtime.jit import DependenciesFinder, JITFunction

from spanwise._runtime.versions import triton_is_older

PREFIX = "spanwise-"


class _Finder(DependenciesFinder):  # type: ignore[misc]
    """What one function refers to, without what those refer to in turn."""

    def __init__(self, function: Any) -> None:
        super().__init__(function.__name__, function.__globals__, _closure(function.fn), function.src)
        self.callees: list[Any] = []
        self.visit(function.parse())

    def _update_hash(self, callee: Any) -> None:
        self.callees.append(callee)


def _closure(function: Any) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def steady_key(kernel: Any) -> str:
    """A digest of the source and the constants of all that a kernel calls, in the order of a walk from it."""
    digest, functions = hashlib.sha256(), [kernel]
    numbers = {id(kernel): 0}
    for function in functions:
        finder = _Finder(function)
        for callee in finder.callees:
            if numbers.setdefault(id(callee), len(functions)) == len(functions):
                functions.append(callee)
        values = ((name, value) for (name, _), (value, _) in finder.used_global_vals.items())
        constants = [pair for pair in values if isinstance(pair[1], tl.constexpr)]
        calls = [numbers[id(callee)] for callee in finder.callees]
        options = (function.starting_line_number, getattr(function, "noinline", None))
        digest.update(repr((finder.ret, constants, calls, options)).encode())
    return PREFIX + digest.hexdigest()


def keep_keys_steady(*kernels: Any) -> None:
    """The key is made at the first launch, as Triton's would be."""
    for kernel in kernels:
        if isinstance(kernel, JITFunction) and triton_is_older("3.8"):

            def set_key(*args: Any, _kernel: Any = kernel, **kwargs: Any) -> None:
                # Triton's own walk also notes the constants, so that it can tell if one changes later.
                if not _kernel.cache_key.startswith(PREFIX):
                    _kernel.hash = steady_key(_kernel)

            kernel.add_pre_run_hook(set_key)
