"""Builders of masks. Each returns a `spanwise.Mask`; combine them with `&` and `|`."""

from spanwise.masks import _pytree  # noqa: F401 (it registers Mask)
from spanwise.masks._compressed import compressed
from spanwise.masks._documents import blockwise, documents
from spanwise.masks._patterns import bidirectional_spans, causal, eviction, global_window, padding, prefix, window
from spanwise.masks._trees import shared_prompt, tree

__all__ = [
    "bidirectional_spans",
    "blockwise",
    "causal",
    "compressed",
    "documents",
    "eviction",
    "global_window",
    "padding",
    "prefix",
    "shared_prompt",
    "tree",
    "window",
]
