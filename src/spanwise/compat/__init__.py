"""Other libraries' signatures, so that a program switches by changing one import."""

from spanwise.compat import flash_mla, sdpa

__all__ = ["flash_mla", "sdpa"]
