"""The matrix of `kv_b_proj`, which is absorbed into the queries and the output so that latents are never expanded."""

import torch
from torch import Tensor, nn

from spanwise._core.dtypes import autocast
from spanwise._runtime.torch_private import may_have_forward_hooks
from spanwise.integrations.transformers._require import require

_PROBES = 4
_CURE = "so it cannot be absorbed into the queries"


def matrix_of(projection: nn.Module, like: Tensor, should_check: bool) -> Tensor:
    """[outputs, inputs], with a gradient for whatever the module has learned. `like` is an input of it.

    The `weight` of a module that is wrapped, hooked, quantized or offloaded does not tell what it computes, as with
    LoRA. Its result on the identity does, provided that it is linear. Checking that reads a flag from the device.
    """
    if _is_plain(projection):
        return autocast(projection.weight)  # type: ignore[arg-type]
    for name, part in projection.named_modules():
        if isinstance(part, nn.Dropout) and part.training and part.p:
            raise ValueError(
                f"kv_b_proj.{name} drops other channels for each token, {_CURE}; set its p to 0 (lora_dropout in "
                "PEFT), or give kv_b_proj no adapter"
            )
    size = like.shape[-1]
    identity = torch.eye(size, dtype=like.dtype, device=like.device)
    # Signs survive any quantization of the input. These are fixed, so that no random numbers are used up.
    signs = torch.arange(_PROBES * size, device=like.device).square().remainder(11).lt(4).view(_PROBES, size) * 2 - 1
    columns, probed = projection(torch.cat((identity, signs.to(like.dtype)))[None, None])[0, 0].split([size, _PROBES])
    if should_check:
        with torch.no_grad():
            expected = (signs.to(columns.dtype) @ columns).float()
            # The floor allows for TF32.
            slack = max(4 * torch.finfo(columns.dtype).eps, 4e-3) * expected.norm()
            require(
                ~((probed.float() - expected).norm() > slack),
                f"kv_b_proj, a {type(projection).__name__}, has a bias or is not linear, {_CURE}; remove its adapter "
                "or hook, or do without replace_sparse_layers",
            )
    return columns.T


def _is_plain(projection: nn.Module) -> bool:
    is_hooked = may_have_forward_hooks(projection) or "forward" in vars(projection)
    is_linear = type(projection) is nn.Linear and projection.bias is None and type(projection.weight) is nn.Parameter
    return is_linear and not is_hooked
