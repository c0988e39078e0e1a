"""Collectives that carry their compute with them. Other operations may call what is named here."""

from spanwise.collectives._exchange import attend_across

__all__ = ["attend_across"]
