"""The workloads of `sparse_attention`."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import spanwise as sw
from spanwise.platform._choice import Needs, choose

LATENTS = ((576, 512), (512, 512))
LATENT_HEADS = (16, 32, 64)
"""The portable kernels take heads in blocks of these sizes."""
_HOST = torch.device("cpu")
_TOKENS = 32


def _differentiate(*outputs: Tensor) -> None:
    torch.autograd.backward(outputs, [torch.zeros_like(x) for x in outputs], retain_graph=True)


def train(dtype: torch.dtype, dims: tuple[int, int], group: int, block: int | None, chosen: tuple[str, ...]) -> None:
    """With no `block` the keys are a latent."""
    (dim, v_dim), kv_heads = dims, 1 if block is None else 2
    options: dict[str, Any] = {"v_dim": v_dim, "block": block or 1, "deterministic": "deterministic" in chosen}
    features = ("latent",) if block is None else ()
    # Naming the back end makes a failure to build an error, not a warning.
    options["backend"] = choose(Needs("sparse_attention", _HOST, dtype, dim, v_dim, features))
    options["sinks"] = torch.zeros(kv_heads * group) if "sinks" in chosen else None
    causal = sw.masks.causal(_TOKENS)
    # One rank takes the same kernels as many.
    placement = sw.place(causal, None) if "ranks" in chosen else None

    def zeros(heads: int, size: int) -> Tensor:
        return torch.zeros(1, _TOKENS, heads, size, dtype=dtype, requires_grad=True)

    tensors = zeros(kv_heads * group, dim), zeros(kv_heads, dim), None if block is None else zeros(kv_heads, v_dim)
    for mask, index_dtype in product((None, causal), (torch.int32, torch.int64)):
        indices = torch.zeros(1, _TOKENS, 2, dtype=index_dtype)
        attend = partial(sw.sparse_attention, *tensors, indices, mask, placement=placement, **options)
        _differentiate(attend())
        # `return_lse` moves the sinks to a merge, and a loss on the LSE takes another kernel.
        out, lse = attend(return_lse=True)
        _differentiate(out)
        _differentiate(out, lse)
        # A partial result, for `merge`.
        _differentiate(*attend(return_lse=True, out_dtype=torch.float32))
