"""The public calls that span operations: each runs on one device, or across a placement's ranks."""

from spanwise._api._attention import attention, attention_backward
from spanwise._api._indexer import indexer_loss, select_keys
from spanwise._api._sparse import sparse_attention

__all__ = ["attention", "attention_backward", "indexer_loss", "select_keys", "sparse_attention"]
