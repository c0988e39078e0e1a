"""What a model hands its layers in place of a 4-D mask. It makes one for each kind of layer, in each forward pass."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanwise.integrations.transformers import _rules
from spanwise.integrations.transformers._documents import Packing, document_spans, find_starts
from spanwise.integrations.transformers._rules import Keys, Rule
from spanwise.integrations.transformers._shard_rules import Shard
from spanwise.masks._mask import Mask, assemble

_NO_TENSOR = (
    "this model computes with its attention mask itself, which under attn_implementation='spanwise' is no tensor; "
    "load the model, or that part of it, with 'sdpa' or 'eager'"
)


class LayerMask:
    """The model's own mask, and what it takes to finish it with the keywords that only the attention function sees.

    It is no tensor, so a model that would add it to its scores, or edit it, raises and cannot drop it.
    """

    ndim = 4
    """With `shape`, this makes Transformers pass it on as a mask that is already prepared."""
    k_offset = 0
    """How many tokens a sliding cache has let go."""
    fits_any_shape = False
    shard: Shard | None = None
    """Set if the tokens are a rank's shard."""

    def __init__(
        self, rule: Rule, spans: Tensor | None, keys: Keys, batch: int, runs: Tensor | None, padding: Tensor | None
    ) -> None:
        """`spans` are the rule's, `runs` numbers each token's document, and `padding` is bool [B, Sk].

        `spans` is None if there is one query, and neither the rule nor `runs` hides a key from it.
        """
        self.rule, self.kinds, self.keys, self.runs, self.padding = rule, rule.kinds(), keys, runs, padding
        self.shape = torch.Size((batch, 1, keys.q_len, keys.row.shape[1]))
        if spans is not None and runs is not None:
            spans = self._within(spans, document_spans(runs, keys))
        self.hides_nothing = spans is None and padding is None
        self._mask = None if self.hides_nothing else self._assemble(spans)
        self.finished: tuple[tuple[Any, ...], torch.device, Mask] | None = None
        """The last layer's keywords, its device and its mask, which the next layer is likely to want too."""
        self.keywords: dict[str, Any] = {}
        """From the model's call. They serve a layer that was not handed its own."""

    @property
    def mask(self) -> Mask:
        return self._assemble(None) if self._mask is None else self._mask

    @property
    def layer_type(self) -> str:
        """As a config's `layer_types` spells it."""
        if "chunk" in self.kinds:
            return "chunked_attention"
        return "sliding_attention" if "window" in self.kinds or "near" in self.kinds else "full_attention"

    def usable(self, packing: Packing) -> Packing:
        """Less the positions that describe other tokens than the queries, or that Transformers has read already."""
        positions, (batch, _, q_len, _) = packing.position_ids, self.shape
        # With more axes, they are a language model's multimodal RoPE, or else they place a vision tower's patches.
        ranks = (2, 3) if "causal" in self.kinds else (2,)
        fits = isinstance(positions, Tensor) and positions.ndim in ranks and positions.shape[-1] == q_len
        if fits and positions.shape[-2] in (1, batch) and q_len > 1 and self.runs is None:
            return packing
        return packing._replace(position_ids=None)

    def starts(self, packing: Packing) -> Tensor:
        """bool [B|1, Sq]: the queries, other than the first, at which `packing` starts a document."""
        keys, (batch, _, q_len, k_len) = self.keys, self.shape
        keep = None
        if self.padding is not None:
            keep = self.padding[:, (torch.arange(q_len, device=keys.row.device) - keys.row[0, 0]).clamp(0, k_len - 1)]
        return find_starts(packing, keep, batch, q_len, keys.row.device)

    def packed(self, packing: Packing) -> Mask:
        """The mask, cut into documents. Transformers finds them only from positions, with no cache and no padding."""
        keys, starts = self.keys, self.starts(packing)
        if "unknown" in self.kinds:
            if (starts if self.runs is None else starts[:, 1:] & (self.runs.diff() == 0)).any():
                raise ValueError(
                    "this model's own mask function was not told of the packed documents; describe them with "
                    "position_ids, and pass use_cache=False and no attention_mask, or give each a row"
                )
            return self.mask
        if self.runs is not None:
            starts = starts | pad(self.runs.diff() != 0, (1, 0))
        own = document_spans(starts.cumsum(1), keys)
        spans = self.mask._plan.spans[:, 0]
        # Chunks count from each document's start. Only newer releases of Transformers see to that themselves.
        if "chunk" in self.kinds and "by position" not in self.kinds:
            first = own[:, :, 0, 0]
            spans = _rules.spans_of(self.rule, keys._replace(restart=torch.where(first > 0, keys.row - first, -1)))
        return self._assemble(self._within(spans, own))

    def replacement(self, given: Any, packing: Packing, is_global: bool = False) -> Mask:
        """This kind of layer's mask in `spanwise_mask`, if nothing is lost by it. A global one has its own length."""
        kind = self.layer_type
        if packing.is_explicit():
            raise ValueError("spanwise_mask cannot go with cu_seq_lens_q or seq_idx; put the documents in the mask")
        if "unknown" in self.kinds or "blocks" in self.kinds:
            raise ValueError("spanwise_mask would drop this model's own overlay, such as for images; leave it out")
        if isinstance(given, Mapping) and kind not in given:
            raise ValueError(f"spanwise_mask has masks for {list(given)}, and needs one for {kind!r} too")
        mask = given[kind] if isinstance(given, Mapping) else given
        if not isinstance(mask, Mask):
            raise TypeError(f"spanwise_mask must be a Mask, or a dict of them by layer type, not {type(mask).__name__}")
        if not is_global and (mask.shape[0] not in (1, self.shape[0]) or mask.shape[2:] != self.shape[2:]):
            raise ValueError(
                f"spanwise_mask has shape {list(mask.shape)}, but the {kind} layers have a batch of {self.shape[0]} "
                f"with {self.shape[2]} queries and {self.shape[3]} keys, cached ones included"
            )
        for limit in ("window", "near", "chunk"):
            if mask is given and limit in self.kinds and self.kinds[limit] < self.k_offset + mask.shape[3]:
                raise ValueError(
                    f"one spanwise_mask for all layers would drop the {kind} layers' limit of {self.kinds[limit]} "
                    f"tokens; pass a dict by layer type, such as {{'full_attention': mask, {kind!r}: local_mask}}"
                )
        return mask

    def padded(self, mask: Mask) -> Mask:
        """Another mask of this shape, less this one's padding."""
        if self.padding is None:
            return mask
        mask = mask.to(self.padding.device)
        spans = mask._plan.spans * self.padding[:, None, :, None, None]
        return assemble("spanwise_mask", spans, self.keys.q_len, kept=mask._kept(), device=mask.device)

    def _within(self, spans: Tensor, documents: Tensor) -> Tensor:
        return _rules.intersect(spans, documents, self.keys.q_len)

    def _assemble(self, spans: Tensor | None) -> Mask:
        if spans is None:
            spans = torch.arange(2, dtype=torch.int32, device=self.keys.row.device).expand(1, self.shape[3], 1, 2)
        # As in eager attention, padding is hidden as a key but still attends as a query.
        spans = spans if self.padding is None else spans * self.padding[:, :, None, None]
        return assemble("attention_mask", spans[:, None], self.keys.q_len)

    def __repr__(self) -> str:
        return f"LayerMask({self.layer_type}, shape={list(self.shape)})"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NO_TENSOR} (it asked for .{name})")

    def _refuse(self, *args: Any) -> NoReturn:
        raise ValueError(_NO_TENSOR)

    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __and__ = __or__ = _refuse

    def __eq__(self, other: object) -> bool:
        raise ValueError(_NO_TENSOR)

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(_NO_TENSOR)
