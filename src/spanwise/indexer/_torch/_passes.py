"""The `torch` back end's entry."""

from spanwise.indexer._torch._loss import loss, loss_backward
from spanwise.indexer._torch._select import append, select_keys, select_slots

__all__ = ["append", "loss", "loss_backward", "select_keys", "select_slots"]
