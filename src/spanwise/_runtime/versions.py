"""Which Triton is installed."""

import re

OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)
"""The releases that the kernels are tested with."""


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def triton_version() -> str | None:
    try:
        import triton
    except Exception:
        return None
    return getattr(triton, "__version__", None)


def triton_is_older(version: str) -> bool:
    return version_numbers(triton_version() or "0.0") < version_numbers(version)


def triton_is_untested() -> bool:
    return version_numbers(triton_version() or "0.0") > NEWEST_TRITON
