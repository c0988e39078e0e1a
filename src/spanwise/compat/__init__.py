"""Other libraries' signatures, so that a program switches by changing one import."""

# The bridge comes first: it raises if Paddle stands in for torch, before another import can fail for that.
from spanwise.compat import _paddle_bridge  # noqa: F401

# isort: split
from spanwise.compat import (
    _aten_flash,
    fast_hadamard_transform,
    flash_attn,
    flash_attn_3,
    flash_mla,
    flashinfer,
    paddle,
    sdpa,
    torch_npu,
)

_aten_flash.register()

__all__ = [
    "fast_hadamard_transform",
    "flash_attn",
    "flash_attn_3",
    "flash_mla",
    "flashinfer",
    "paddle",
    "sdpa",
    "torch_npu",
]
