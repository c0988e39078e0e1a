"""The `Mask` value."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from spanwise._core.checks import count, token_count
from spanwise._runtime import handles, torch_private
from spanwise.masks import _checks, _drawing, _functions, _spans
from spanwise.masks._checks import Device
from spanwise.masks._plan import Plan, pack_flags, unpack_flags
from spanwise.masks._plan_op import build_plan
from spanwise.masks._stored import read_state


class Identity:
    """Stands for a mask's contents, from its first binding to a placement until it is overwritten or freed."""

    is_captured = False
    """Whether a CUDA graph holds a placement's plans for it."""


class Mask:
    """Which query rows see which keys: for each key, a few spans of rows.

    Build one with `spanwise.masks` or a `from_*` method, once for a batch, and give it to every layer. It carries its
    tile plan, and its memory is linear in the lengths.
    """

    # This is no dataclass, since FSDP2 would rebuild one in every layer.
    _plan: Plan
    _drops_rows: bool
    """False if `_plan.kept` keeps every row, and always will."""
    _lengths: Tensor | None = None
    """A pytree leaf, made when it is first asked for."""
    _bound_handle: Tensor | None = None
    _bound_version: int | None = None

    def __init__(self) -> None:
        raise TypeError("build a Mask with spanwise.masks, Mask.from_spans, or another of its from_ methods")

    @staticmethod
    def from_spans(spans: Tensor, q_len: int) -> Mask:
        """Key j is seen by the rows `start <= i < end` of its spans, [B|1, Hm, Sk, n, 2], which may overlap."""
        q_len = token_count("q_len", q_len)
        return assemble("spans", _spans.merged(_checks.spans("spans", spans, q_len), q_len), q_len)

    @staticmethod
    def from_flashmask(startend_row_indices: Tensor, *, causal: bool, q_len: int | None = None) -> Mask:
        """Reads FlashMask's integers [B|1, Hm, Sk, n]. With a, b, c, d for a key's values, row i is hidden when:

        - causal, n = 1: `i >= a`, or by the causal rule;
        - causal, n = 2: `a <= i < b`, or by the causal rule;
        - not causal, n = 2: `i >= a` or `i < b`;
        - not causal, n = 4: `a <= i < b` or `c <= i < d`.
        """
        name = "startend_row_indices"
        indices = _checks.integers(name, startend_row_indices, (4,), "[batch, heads, keys, n]")
        q_len = indices.shape[2] if q_len is None else token_count("q_len", q_len)
        _checks.check_range(name, indices)
        return assemble(name, indices, q_len, causal=bool(causal))

    @staticmethod
    def from_dense(visible: Tensor) -> Mask:
        """From bool [Sq, Sk] or [B|1, Hm, Sq, Sk], where True is visible. Waits for the device."""
        visible = _checks.as_tensor("visible", visible, (2, 4), "[queries, keys] or [batch, heads, queries, keys]")
        if visible.dtype != torch.bool:
            raise TypeError(f"visible must be bool, with True where a row sees a key, not {visible.dtype}")
        visible = visible if visible.ndim == 4 else visible[None, None]
        return assemble("visible", _spans.from_runs(visible.mT, "visible"), visible.shape[2])

    @staticmethod
    def from_function(
        fn: _functions.Rule,
        q_len: int,
        k_len: int | None = None,
        *,
        batch: int = 1,
        heads: int = 1,
        device: Device = None,
    ) -> Mask:
        """From FlexAttention's `mask_mod`: `fn(b, h, row, key)` takes scalar tensors, and says if the row sees the key.

        It tries every pair, in bounded memory, and waits for the device. `fn` is asked about `batch` entries and
        `heads` heads, and the mask repeats over an axis of 1. Tensors that it reads must be on `device`.
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of (b, h, row, key), not {type(fn).__name__}")
        q_len = token_count("q_len", q_len)
        k_len = q_len if k_len is None else token_count("k_len", k_len)
        sizes = count("batch", batch), count("heads", heads), q_len, k_len
        return assemble("fn", _functions.spans_of(fn, *sizes, torch.empty(0, device=device).device), q_len)

    @property
    def shape(self) -> torch.Size:
        """[B|1, Hm, Sq, Sk], the shape of `to_dense()`."""
        return torch.Size((self._plan.data.shape[0], self._plan.data.shape[1], self._plan.q_len, self._plan.k_len))

    @property
    def device(self) -> torch.device:
        return self._plan.data.device

    def to_dense(self) -> Tensor:
        """bool [B|1, Hm, Sq, Sk], where True is visible."""
        rows = torch.arange(self._plan.q_len, device=self.device)
        return _spans.rows_inside(self._plan.read_spans(), rows) & self._keep()[..., None]

    def depth(self) -> Tensor:
        """How many earlier tokens each token sees: its RoPE position. int64 [B|1, Sq], or [B|1, Hm, Sq] if Hm > 1.

        Rows align bottom-right with the keys, as a whole. That does not hold for several documents with `cu_seqlens_k`.
        """
        q_len = self._plan.q_len
        depth = _spans.count_covering(*_spans.later_rows(self._plan.read_spans(), q_len), q_len)
        return torch.where(self._keep(), depth, 0).squeeze(1)

    def previous(self) -> Tensor:
        """The last earlier token that each token sees, whose logits predict it, or -1. Shaped like `depth()`."""
        q_len = self._plan.q_len
        previous = _spans.last_covering(*_spans.later_rows(self._plan.read_spans(), q_len), q_len)
        return torch.where(self._keep(), previous, -1).squeeze(1)

    def rows(self, start: int, stop: int) -> Mask:
        """The mask of query rows `start <= i < stop` against all the keys."""
        start, stop = count("start", start), count("stop", stop)
        if not start <= stop <= self._plan.q_len:
            raise ValueError(f"rows({start}, {stop}) needs start <= stop <= the mask's {self._plan.q_len} rows")
        kept = pack_flags(self._keep()[..., start:stop]) if self._drops_rows else None
        return assemble("mask", self._plan.read_spans() - start, stop - start, kept=kept)

    def to(self, device: torch.device | str | int) -> Mask:
        """This mask on a device; itself if it is there already."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a torch.device or its name, not {device!r}")
        with torch.inference_mode(False):
            data = _checks.send(self._plan.data, device)
        if data is self._plan.data:
            return self
        moved = self._with_data(data)
        moved._handle = self._handle
        return moved

    def copy_(self, other: Mask) -> Mask:
        """Overwrites this mask in place, for a captured CUDA graph.

        `other` has its shape and no more spans a key, and was built with `padding` only if this one was.
        """
        if not isinstance(other, Mask):
            raise TypeError(f"other must be a Mask, not {type(other).__name__}")
        spare = self._plan.span_count - other._plan.span_count
        if other.shape != self.shape or spare < 0:
            raise ValueError(f"cannot copy {other!r} into {self!r}: other needs the same shape and no more spans")
        if other._drops_rows and not self._drops_rows:
            # A graph that captured `&`, `|` or `rows` on this mask does not read its row flags.
            raise ValueError(
                "other was built with padding() and this mask was not; build it with `& padding(keep)` too"
            )
        if self._handle is not None and handles.resolve(self._handle).is_captured:
            raise ValueError(
                "a CUDA graph holds a placement's transfers for this mask, and could not follow the change; "
                "place a new mask, and capture again"
            )
        other = other.to(self.device)
        if spare:
            spans = torch.nn.functional.pad(other._plan.read_spans(), (0, 0, 0, spare))
            other = assemble("other", spans, other._plan.q_len, kept=other._kept())
        self._plan.data.copy_(other._plan.data)
        self._handle = None
        return self

    def __and__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        a, b = _aligned(self, other)
        spans = _spans.intersection(a._plan.read_spans(), b._plan.read_spans(), a._plan.q_len)
        kept = a._plan.read_kept() & b._plan.read_kept() if a._drops_rows or b._drops_rows else None
        return assemble("mask", spans, a._plan.q_len, kept=kept)

    def __or__(self, other: Mask) -> Mask:
        if not isinstance(other, Mask):
            return NotImplemented
        a, b = _aligned(self, other)
        spans = _spans.union(a._spans_beside(b), b._spans_beside(a), a._plan.q_len)
        kept = a._plan.read_kept() | b._plan.read_kept() if a._drops_rows and b._drops_rows else None
        return assemble("mask", spans, a._plan.q_len, kept=kept)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a Mask has no truth value: combine masks with `&` and `|`, not `and` and `or`, "
            "and test for one with `mask is not None`"
        )

    def __repr__(self) -> str:
        if not isinstance(self._plan, Plan):
            return f"Mask({self._plan!r})"
        return f"Mask(shape={list(self.shape)}, spans={self._plan.span_count}, device='{self.device}')"

    def __str__(self) -> str:
        if not isinstance(self._plan, Plan) or not self.shape.numel() or self.device.type == "meta":
            return repr(self)
        fraction = _drawing.visible_pairs(self._plan) / self.shape.numel()
        which = "; batch 0, head 0 is drawn" if self.shape[:2].numel() > 1 else ""
        return f"{self!r}: {fraction:.1%} visible{which}\n{_drawing.as_text(self._plan)}"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what the mask means, so the plan's layout is free to change."""
        keep = self._keep() if self._drops_rows else None
        return {"spans": self._plan.spans.contiguous().clone(), "keep": keep, "q_len": self._plan.q_len}

    def __setstate__(self, state: dict[str, Any]) -> None:
        spans, keep, q_len = read_state(state)
        kept = None if keep is None else pack_flags(keep)
        self.__dict__ = assemble("a stored mask", spans, q_len, kept=kept).__dict__

    @property
    def _handle(self) -> Tensor | None:
        """Set by a placement's `bind`: it names these contents, on any device, until they are overwritten."""
        if self._bound_handle is None or torch.compiler.is_compiling():
            return self._bound_handle
        # The plan is a pytree leaf, so it can be overwritten without `copy_`.
        return self._bound_handle if self._bound_version in (None, self._plan_version()) else None

    @_handle.setter
    def _handle(self, handle: Tensor | None) -> None:
        self._bound_handle, self._bound_version = handle, None if handle is None else self._plan_version()

    def _plan_version(self) -> int | None:
        data = self._plan.data
        return None if torch.compiler.is_compiling() or data.is_inference() else torch_private.version_of(data)

    def _with_data(self, data: Tensor) -> Mask:
        return wrap(self._plan.with_data(data), self._drops_rows)

    def _keep(self) -> Tensor:
        return unpack_flags(self._plan.read_kept(), self._plan.q_len)

    def _kept(self) -> Tensor | None:
        return self._plan.read_kept() if self._drops_rows else None

    def _spans_beside(self, other: Mask) -> Tensor:
        """This mask's spans, less the rows that it drops and `other` keeps: a union has one flag for each row."""
        if not self._drops_rows:
            return self._plan.read_spans()
        allowed = _spans.from_runs(
            (self._keep() | ~other._keep())[:, :, None], "`padded | other` (apply padding last instead)"
        )
        return _spans.intersection(self._plan.read_spans(), allowed, self._plan.q_len)


torch.serialization.add_safe_globals([Mask])


def wrap(plan: Plan, drops_rows: bool) -> Mask:
    if torch_private.without_pytrees is not None and not torch.compiler.is_compiling():
        torch_private.without_pytrees.warn("masks that are not pytrees, and so cannot be inputs of torch.export")
    mask = object.__new__(Mask)
    mask._plan, mask._drops_rows = plan, drops_rows
    return mask


def assemble(
    name: str, spans: Tensor, q_len: int, *, kept: Tensor | None = None, causal: bool = False, device: Device = None
) -> Mask:
    """Plans what the argument `name` gave rise to. `spans` is as `build_plan` takes it, in any integer dtype."""
    batch, heads, k_len, span_count = spans.shape[:4]
    if heads == 0:
        raise ValueError(f"{name} has 0 heads, and needs 1, the KV heads or the query heads")
    token_count(f"the query length of {name}", q_len)
    token_count(f"the key length of {name}", k_len)
    _checks.check_span_count(name, span_count)
    if spans.dtype != torch.int32:
        spans = spans.clamp(0, q_len).int()
    spans = _checks.send(spans, device)
    if kept is not None:
        kept = _checks.send(kept, device).expand(batch, heads, -1)
    return wrap(build_plan(spans, kept, q_len, k_len, causal, spans.device), kept is not None)


def complete(mask: Mask | None, causal: bool, q_len: int, k_len: int, device: torch.device) -> Mask:
    """What a call's `mask` and `causal` come to, on its device."""
    if mask is None:
        return wrap(build_plan(None, None, q_len, k_len, causal, device), False)
    mask = mask if mask.device == device else mask.to(device)
    return assemble("mask", mask._plan.read_spans(), q_len, kept=mask._kept(), causal=True) if causal else mask


def plan_arguments(mask: Mask | None, device: torch.device) -> tuple[Tensor | None, int]:
    """(the plan's data on a device, its span count), for an op whose mask is optional."""
    if mask is None:
        return None, 0
    plan = (mask if mask.device == device else mask.to(device))._plan
    return plan.data, plan.span_count


def _aligned(a: Mask, b: Mask) -> tuple[Mask, Mask]:
    """Brings two masks to one device, and to head counts that broadcast."""
    (a_batch, a_heads, *a_lengths), (b_batch, b_heads, *b_lengths) = a.shape, b.shape
    heads = max(a_heads, b_heads)
    if a_lengths != b_lengths or (a_batch != b_batch and 1 not in (a_batch, b_batch)) or heads % min(a_heads, b_heads):
        raise ValueError(
            f"cannot combine masks of shapes {list(a.shape)} and {list(b.shape)}: their lengths must be equal, "
            "their batch sizes equal or 1, and one's head count a multiple of the other's"
        )
    if a.device != b.device and "cpu" not in (a.device.type, b.device.type):
        raise ValueError(f"cannot combine masks on {a.device} and {b.device}; move one with mask.to(device)")
    device = b.device if a.device.type == "cpu" else a.device
    return _with_heads(a.to(device), heads), _with_heads(b.to(device), heads)


def _with_heads(mask: Mask, heads: int) -> Mask:
    own = mask.shape[1]
    return mask if own in (1, heads) else mask._with_data(mask._plan.data.repeat_interleave(heads // own, 1))
