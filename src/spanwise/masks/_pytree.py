"""`Mask` as a pytree, which lets it be an input of `torch.export`.

It has two leaves: the plan's data, and an empty tensor [1, q_len, k_len, 0] whose shape lets the lengths be dynamic.
Its first axis is there for a map that cuts or repeats a batch to act on.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from spanwise._runtime import torch_private
from spanwise.masks._mask import Mask, wrap
from spanwise.masks._plan import Plan, plane_size


class _Source:
    """Holds the mask that was flattened, but is no part of its structure: an exported program takes other masks."""

    def __init__(self, mask: Mask | None) -> None:
        self.mask = mask

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "..."

    def __reduce__(self) -> tuple[Any, ...]:
        return _Source, (None,)


_Context = tuple[int, bool, _Source | None]
"""The span count, whether rows are dropped, and the source."""

_owners = WeakIdKeyDictionary()
"""From a leaf of lengths to its mask, weakly. Leaves may come back with the equal context of another mask."""


class _NoPlan:
    """Takes the plan's place where a map made something else of the leaves, such as their shapes."""

    def __init__(self, leaves: list[Any], context: _Context) -> None:
        self.leaves, self.context = leaves, context

    def __repr__(self) -> str:
        return repr(self.leaves)

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("__") else ValueError)(
            "this Mask's tensors were cast, cut or replaced by a map over a pytree; "
            "leave it out of the map, and under torch.vmap give it an in_dims of None"
        )


def _flatten(mask: Mask) -> tuple[list[Any], _Context]:
    plan: Any = mask._plan
    if isinstance(plan, _NoPlan):
        return plan.leaves, plan.context
    is_traced, lengths = torch.compiler.is_dynamo_compiling(), mask._lengths
    if lengths is None:
        lengths = plan.data.new_empty(1, plan.q_len, plan.k_len, 0)
        # It is kept, since `torch.export` knows its inputs by their identity. A real mask must not keep a fake one.
        if not is_traced and type(lengths) is type(plan.data):
            mask._lengths, _owners[lengths] = lengths, weakref.ref(mask)
    # A strict export needs constants as the context of its results.
    source = None if is_traced and mask._handle is None else _Source(mask)
    return [plan.data, lengths], (plan.span_count, mask._drops_rows, source)


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Any]], _Context]:
    leaves, context = _flatten(mask)
    return [(torch_private.sequence_key(index), leaf) for index, leaf in enumerate(leaves)], context


def _unflatten(leaves: Iterable[Any], context: _Context) -> Mask:
    (data, lengths), (span_count, drops_rows, held) = leaves, context
    if not isinstance(data, Tensor) and type(data).__name__ == "TensorChunkSpec":
        # Pipeline schedules ask for every tensor to be cut into microbatches. Each of those gets the whole mask.
        data = lengths = torch_private.replicated()
    source = None if held is None else held.mask
    if not _is_plan(data, lengths, span_count):
        # A map that casts or cuts a batch's tensors did not mean the mask.
        if source is not None and isinstance(data, Tensor):
            return source.to(data.device)
        return wrap(_NoPlan([data, lengths], context), drops_rows)  # type: ignore[arg-type]
    if not torch.compiler.is_dynamo_compiling():
        source = _owners[lengths]() if lengths in _owners else source
        # FSDP2 flattens and unflattens each layer's arguments.
        if source is not None and data is source._plan.data:
            return source
    mask = wrap(Plan(data, lengths.shape[1], lengths.shape[2], span_count), drops_rows)
    mask._lengths = lengths
    if source is not None and source._handle is not None and not _is_dynamic(data) and source.shape == mask.shape:
        mask._handle = source._handle
    return mask


def _is_dynamic(data: Tensor) -> bool:
    """Comparing such a tensor's sizes would tie an exported program to its example's."""
    return any(isinstance(size, torch.SymInt) for size in data.shape)


def _is_plan(data: Any, lengths: Any, span_count: int) -> bool:
    if not (isinstance(data, Tensor) and isinstance(lengths, Tensor) and (data.ndim, lengths.ndim) == (3, 4)):
        return False
    if torch.compiler.is_exporting() or _is_dynamic(data) or _is_dynamic(lengths):
        return data.dtype == torch.int32
    one, q_len, k_len, _ = lengths.shape
    return data.dtype == torch.int32 and one == 1 and data.shape[2] == plane_size(q_len, k_len, span_count)


if torch_private.without_pytrees is None:
    torch_private.register_pytree_node(
        Mask,
        _flatten,
        _unflatten,
        serialized_type_name="spanwise.Mask",
        to_dumpable_context=lambda context: context[:2],
        from_dumpable_context=lambda fields: (*fields, None),
        flatten_with_keys_fn=_flatten_with_keys,
    )
