"""Collectives that carry their compute with them. Other operations may call what is named here."""

from spanwise.collectives._exchange import gather_heads, merge_heads

__all__ = ["gather_heads", "merge_heads"]
