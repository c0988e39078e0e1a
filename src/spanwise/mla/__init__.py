"""Multi-head latent attention over a paged cache. Other operations may call what is named here."""

from spanwise.mla._ops import attend_lists

__all__ = ["attend_lists"]
