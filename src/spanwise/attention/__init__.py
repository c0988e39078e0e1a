"""Attention on one device. Other operations may call what is named here."""

from spanwise.attention._merge import merge

__all__ = ["merge"]
