"""The inner attention, and the masks that it builds for each microbatch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import spmd_types as spmd
import torch
from torch import Tensor
from torchtitan.models.common.attention import InnerAttention

from spanwise._api._attention import attention
from spanwise.context_parallel._placement import Placement
from spanwise.masks._documents import documents
from spanwise.masks._mask import Mask
from spanwise.platform._choice import BackendName

Window = tuple[int, int]
"""How many earlier and later tokens of its document a token sees; -1 is all of them."""


class Metadata(NamedTuple):
    """torchtitan builds one for each class of inner attention, from its first layer. So it has every layer's mask."""

    masks: dict[Window, Mask]
    placement: Placement | None = None


class SpanwiseInnerAttention(InnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        window: Window
        model_windows: tuple[Window, ...]
        """Those of all the model's layers."""
        backend: BackendName | None

        @property
        def is_full_attention(self) -> bool:
            return self.window in ((-1, 0), (-1, -1))

        def build_attention_metadata(self, positions: Tensor, **unused: Any) -> Any:
            """Padding needs no rule, since torchtitan's positions make documents of it."""
            # Only a position of 0 starts a document here, whatever gaps the others have.
            ids = torch.arange(len(positions), device=positions.device) + (positions == 0).cumsum(0)
            return Metadata({window: _document_mask(ids, window) for window in self.model_windows})

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.window, self.backend = config.window, config.backend

    # A model's `sharding_config` finds the first three arguments by these names.
    def forward(
        self,
        q_THK: Tensor,
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Metadata | None,
        scale: float | None = None,
        enable_gqa: bool = False,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        if not isinstance(attention_metadata, Metadata):
            raise TypeError(
                f"attention_metadata is {type(attention_metadata).__name__}, and must come from the model's "
                "preprocess_inputs, on a batch that has `positions`"
            )
        masks, placement = attention_metadata
        with spmd.no_typecheck():
            # A norm or RoPE may leave q and k wider than v.
            q, k, v = (x[None].to(v_THV.dtype) for x in (q_THK, k_THK, v_THV))
            out, lse = attention(
                q, k, v, masks[self.window], scale=scale, return_lse=True, placement=placement, backend=self.backend
            )
            out, lse = out.squeeze(0).to(q_THK.dtype), lse.squeeze(0).T
        if spmd.is_type_checking():
            for result in (out, lse):
                spmd.assert_type(result, spmd.get_local_type(q_THK))
        return out if out_transform is None else out_transform(out, lse)


def _document_mask(position_ids: Tensor, window: Window) -> Mask:
    left, right = (len(position_ids) if side == -1 else side for side in window)
    return documents(position_ids=position_ids, causal=False, window=(left, right))
