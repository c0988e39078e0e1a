"""Long-context attention for PyTorch, with any span mask given as data.

The public names are those in `__all__` here and in the modules that it lists. Whatever starts with an underscore
may change.
"""

from spanwise import compat, masks, platform, testing
from spanwise._api import attention, indexer_loss, select_keys, sparse_attention
from spanwise.attention._merge import merge
from spanwise.collectives._all_reduce import all_reduce, all_reduce_rms_norm
from spanwise.collectives._exchange import exchange, merge_across
from spanwise.collectives._matmul import all_gather_matmul, matmul_reduce_scatter
from spanwise.context_parallel._placement import Placement, assign, place
from spanwise.hadamard._api import hadamard, hadamard_quantize
from spanwise.indexer._cache_api import indexer_append, select_slots
from spanwise.masks._mask import Mask
from spanwise.mla._api import dequantize_mla_cache, mla_append, mla_decode, mla_sparse, quantize_mla_cache
from spanwise.paged._api import paged_append, paged_attention

__version__ = "0.1.0"
__all__ = [
    "Mask",
    "Placement",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "assign",
    "attention",
    "compat",
    "dequantize_mla_cache",
    "exchange",
    "hadamard",
    "hadamard_quantize",
    "indexer_append",
    "indexer_loss",
    "masks",
    "matmul_reduce_scatter",
    "merge",
    "merge_across",
    "mla_append",
    "mla_decode",
    "mla_sparse",
    "paged_append",
    "paged_attention",
    "place",
    "platform",
    "quantize_mla_cache",
    "select_keys",
    "select_slots",
    "sparse_attention",
    "testing",
]
