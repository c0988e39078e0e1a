"""Spanwise's warnings. Each gives a cause and a cure, and comes once."""

import functools
import inspect
import traceback
import warnings

_PASSED_OVER = ("spanwise", "torch", "transformers", "paddle", "contextlib")
"""The packages that may stand between a user's code and a warning."""


@functools.cache
def warn_once(message: str) -> None:
    """A `RuntimeWarning` at the user's own line."""
    frames = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    level = next((level for level, package in enumerate(packages, 1) if package not in _PASSED_OVER), 2)
    warnings.warn(message, RuntimeWarning, stacklevel=level)
