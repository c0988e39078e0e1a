"""Other libraries' signatures, so that a program switches by changing one import."""

from spanwise.compat import sdpa

__all__ = ["sdpa"]
