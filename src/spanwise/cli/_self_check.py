"""Each operation on a small input, against float64 on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import spanwise as sw
from spanwise._kernels.torch_fp8 import E4M3
from spanwise.compat import flashinfer
from spanwise.testing._reference import dense_attention

Pairs = list[tuple[Tensor, Tensor]]
"""Each result, and what it should be."""


def _draw(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def _masks(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    here, host = (sw.masks.documents([170, 30, 100], device=where).to_dense() for where in (device, "cpu"))
    return [(here, host)]


def _attention(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    *inputs, dout = _draw(dtype, (1, 300, 4, 128), (1, 300, 2, 128), (1, 300, 2, 128), (1, 300, 4, 128))
    mask = sw.masks.documents([170, 30, 100])
    q, k, v = (x.detach().to(device).requires_grad_() for x in inputs)
    out = sw.attention(q, k, v, mask.to(device), backend=backend)
    got = (out, *torch.autograd.grad(out, (q, k, v), dout.to(device)))
    q, k, v = (x.double().requires_grad_() for x in inputs)
    out, _ = dense_attention(q, k, v, mask.to_dense())
    return list(zip(got, (out, *torch.autograd.grad(out, (q, k, v), dout.double())), strict=True))


def _paged(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    """A decode and a prefill chunk, on the same pages."""
    q, k, v = _draw(dtype, (41, 4, 128), (150, 2, 128), (150, 2, 128))
    table, lengths, boundaries = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in ([[2, 0, 1]] * 2, [150] * 2, [0, 1, 41])
    )
    caches = q.new_zeros(2, 3, 64, 2, 128, device=device).unbind()
    slots = (table[0, :, None] * 64 + torch.arange(64, device=device)).flatten()[:150]
    sw.paged_append(caches[0], caches[1], k.to(device), v.to(device), slots, backend=backend)
    out, lse = sw.paged_attention(
        q.to(device), caches[0], caches[1], table, lengths, cu_seqlens_q=boundaries, backend=backend
    )
    visible = torch.arange(150) <= torch.tensor([149, *range(110, 150)])[:, None]
    expected = dense_attention(q[None].double(), k[None].double(), v[None].double(), visible[None, None])
    return list(zip((out[None], lse[None]), expected, strict=True))


def _mla(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    q, keys = _draw(dtype, (1, 1, 16, 576), (1, 150, 1, 576))
    cache, positions = q.new_zeros(3, 64, 1, 576, device=device), torch.arange(150, device=device)[None]
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[2, 0, 1]], [150]))
    sw.mla_append(cache, keys.to(device), table, positions, backend=backend)
    got = sw.mla_decode(q.to(device), cache, table, lengths, scale=576**-0.5, backend=backend)
    expected = dense_attention(q.double(), keys.double(), keys[..., :512].double(), torch.ones(1, 1, 1, 150).bool())
    return list(zip(got, expected, strict=True))


def _sparse_attention(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    """A latent, which every back end takes. Each row names 100 of the keys, and the mask hides some of those."""
    *inputs, dout = _draw(dtype, (1, 20, 16, 576), (1, 150, 1, 576), (1, 20, 16, 512))
    indices, mask = _draw(torch.float32, (1, 20, 150))[0].topk(100).indices, sw.masks.causal(20, 150)
    q, k = (x.detach().to(device).requires_grad_() for x in inputs)
    out = sw.sparse_attention(q, k, None, indices.int().to(device), mask.to(device), backend=backend)
    got = (out, *torch.autograd.grad(out, (q, k), dout.to(device)))
    q, k = (x.double().requires_grad_() for x in inputs)
    is_selected = torch.zeros(1, 20, 150, dtype=torch.bool).scatter_(2, indices, True)
    out, _ = dense_attention(q, k, k[..., :512], mask.to_dense() & is_selected)
    return list(zip(got, (out, *torch.autograd.grad(out, (q, k), dout.double())), strict=True))


def _index_scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("bih,bihj->bij", weights, torch.einsum("bihd,bjd->bihj", q, k).relu())


def _indexer(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    """Small integers make every score exact. Keys are compared one-hot, so that a near miss is as wrong as any."""
    q, k, weights = (x.round() for x in _draw(dtype, (1, 5, 32, 128), (1, 300, 128), (1, 5, 32)))
    mask, scores = sw.masks.causal(5, 300), _index_scores(q.double(), k.double(), weights.double())
    best = scores.masked_fill(~mask.to_dense()[0], -torch.inf).sort(descending=True, stable=True).indices[..., :40]
    q, k, weights = (x.to(device) for x in (q, k, weights))
    found = [sw.select_keys(q, k, weights, 40, mask.to(device), backend=backend)]
    # Other devices may have no FP8, and still select keys.
    if device.type in ("cpu", "cuda"):
        q, k, positions = q.to(E4M3), k.to(E4M3), torch.arange(300, dtype=torch.int32, device=device)[None]
        cache, scales = positions.new_zeros(5, 64, 1, 132, dtype=torch.uint8), torch.ones(1, 300, device=device)
        found.append(sw.select_keys(q, k, weights, 40, mask.to(device), k_scale=scales, backend=backend))
        sw.indexer_append(cache, k, positions[:, :5], positions, k_scale=scales, backend=backend)
        found.append(sw.select_slots(q, cache, weights, positions[:, :5], positions[:, -1] + 1, 40, backend=backend))
    keys = torch.arange(300)
    return [(x.cpu()[..., None] == keys, best.sort().values[..., None] == keys) for x in found]


def _indexer_loss(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    """The ReLU's gradient jumps at 0, so the indexer's products are exact, and no rounding moves one across."""
    *inputs, q, k = _draw(dtype, (1, 20, 32, 128), (1, 150, 128), (1, 20, 32), (1, 20, 16, 576), (1, 150, 1, 576))
    inputs = [inputs[0].round(), inputs[1].round(), inputs[2] / 64]
    indices = _draw(torch.float32, (1, 20, 150))[0].topk(100).indices
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    (index_q, index_k, weights), selected = leaves, indices.int().to(device)
    losses = sw.indexer_loss(index_q, index_k, weights, q.to(device), k.to(device), selected, backend=backend)
    got = (losses, *torch.autograd.grad(losses.sum(), leaves))
    leaves = [x.double().requires_grad_() for x in inputs]
    logits = torch.einsum("bihd,binhd->bihn", q.double(), k.double()[0, indices]) * 576**-0.5
    target = logits.softmax(3).mean(2)
    losses = (target * (target.log() - _index_scores(*leaves).gather(2, indices).log_softmax(2))).sum(2)
    return list(zip(got, (losses, *torch.autograd.grad(losses.sum(), leaves)), strict=True))


def _collectives(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    x, w, residual = _draw(dtype, (40, 64), (64, 24), (40, 64))
    normed, hidden = sw.all_reduce_rms_norm(x.to(device), residual.to(device), x[0].to(device), None, backend=backend)
    exact = x.double() + residual.double()
    return [
        (sw.all_gather_matmul(x.to(device), w.to(device), None, backend=backend), x.double() @ w.double()),
        (hidden, exact),
        (normed, torch.rms_norm(exact, [64], x[0].double(), 1e-6)),
    ]


def _workspace_exchange(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    out, stats = _draw(torch.float16, (64, 1, 128), (64, 1, 2))
    workspace = torch.empty(1, flashinfer.decode_cp_a2a_workspace_size(1) // 8, dtype=torch.int64, device=device)
    flashinfer.decode_cp_a2a_init_workspace(workspace, 0, 1, timeout=10)
    got = flashinfer.decode_cp_a2a_alltoall(out.to(device), stats.float().to(device), workspace, 0, 1)
    return list(zip(got, (out, stats), strict=True))


def _hadamard(device: torch.device, dtype: torch.dtype, backend: Any) -> Pairs:
    """The identity's result is the matrix, whose rows are orthonormal."""
    (x,), matrix = _draw(dtype, (5, 384)), sw.hadamard(torch.eye(384, dtype=torch.float64))
    return [(sw.hadamard(x.to(device), backend=backend), x.double() @ matrix), (matrix @ matrix.T, torch.eye(384))]


CHECKS: dict[str, Callable[[torch.device, torch.dtype, Any], Pairs]] = {
    "masks": _masks,
    "attention": _attention,
    "paged": _paged,
    "mla": _mla,
    "sparse_attention": _sparse_attention,
    "indexer": _indexer,
    "indexer_loss": _indexer_loss,
    "collectives": _collectives,
    "workspace_exchange": _workspace_exchange,
    "hadamard": _hadamard,
}


def allowed_error(dtype: torch.dtype) -> float:
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def measure_error(operation: str, device: torch.device, dtype: torch.dtype, backend: str) -> float:
    """The largest error of any result, over that result's largest value. A NaN stays."""
    pairs = [[x.detach().cpu().double() for x in pair] for pair in CHECKS[operation](device, dtype, backend)]
    return float(torch.stack([(got - true).abs().max() / true.abs().max() for got, true in pairs]).max())
