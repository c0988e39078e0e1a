"""Importing this module makes `attn_implementation="spanwise"` available to Transformers' models."""

from spanwise._runtime.versions import version_numbers

try:
    from transformers import AttentionInterface, AttentionMaskInterface, __version__

    if version_numbers(__version__) < (5, 17):
        raise ImportError(f"{__version__} is installed")
except ImportError as error:
    raise ImportError(
        f"spanwise.integrations.transformers needs Transformers 5.17 or newer ({error}); "
        "pip install 'transformers>=5.17'"
    ) from error

from spanwise.integrations.transformers import _attention, _batching, _mask_interface
from spanwise.integrations.transformers._batching import generate_batch
from spanwise.integrations.transformers._sharding import shard_batch
from spanwise.integrations.transformers._sparse._replace import indexer_losses, replace_sparse_layers
from spanwise.integrations.transformers._trainer import ContextParallelMixin

__all__ = ["ContextParallelMixin", "generate_batch", "indexer_losses", "replace_sparse_layers", "shard_batch"]

AttentionInterface.register("spanwise", _attention.attend)
AttentionInterface.register(_batching.NAME, _attention.attend)
AttentionMaskInterface.register("spanwise", _mask_interface.create)
