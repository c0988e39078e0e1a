"""Calls of `flashmask_attention` with their true masks, for one rank or several, in either framework."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

from spanwise.compat.paddle import _SEED_STRIDE, flashmask_attention
from spanwise.testing._reference import dense_attention
from tests.helpers import assert_accurate, differentiate, dropout_factors


class Case(NamedTuple):
    """Lengths are one rank's. There are 4 query heads and 2 KV heads."""

    causal: bool = False
    columns: int = 0
    q_len: int = 37
    k_len: int = 37
    mask_shape: tuple[int, int] = (2, 1)
    window: int | tuple[int, int] | None = None
    has_blocks: bool = False
    scale: float | None = None
    dropout: float = 0.0
    dtype: torch.dtype = torch.float32
    key_order: str | None = None


CASES = {
    "full": Case(k_len=20),
    "causal": Case(True, scale=0.6),
    "causal-few-queries": Case(True, q_len=9),
    "causal-few-keys": Case(True, k_len=9),
    "causal-1": Case(True, 1, dtype=torch.bfloat16),
    "causal-2": Case(True, 2, q_len=21, mask_shape=(1, 2), scale=-0.3),
    "both-ways-2": Case(False, 2, mask_shape=(2, 4), dtype=torch.float16),
    "both-ways-4": Case(False, 4, k_len=50, mask_shape=(2, 2), dtype=torch.float64),
    "window": Case(window=5),
    "uneven-window": Case(window=(40, 3), q_len=30),
    "causal-window": Case(True, window=(6, 9)),
    "blocks": Case(True, 2, 260, 260, has_blocks=True),
    "blocks-alone": Case(q_len=260, k_len=130, mask_shape=(1, 2), has_blocks=True),
    "dropout": Case(True, 1, dropout=0.3),
    "rank-order": Case(False, 2, key_order="rank"),
    "local-last": Case(False, 2, key_order="local_last"),
    "local-last-causal": Case(True, 1, q_len=21, dropout=0.3, key_order="local_last"),
    "local-last-blocks": Case(False, 4, 130, 150, has_blocks=True, key_order="local_last"),
}


def _hidden_by_indices(indices, causal, rows):
    a, b, c, d = (*indices[:, :, None].unbind(4), None, None, None)[:4]
    if indices.shape[3] == 4:
        return ((a <= rows) & (rows < b)) | ((c <= rows) & (rows < d))
    if indices.shape[3] == 1:
        return rows >= a
    return (a <= rows) & (rows < b) if causal else (rows >= a) | (rows < b)


class Problem:
    """The same in every process."""

    def __init__(self, case, ranks=1):
        torch.manual_seed(0)
        self.case, self.ranks = case, ranks
        q_len, k_len = ranks * case.q_len, ranks * case.k_len
        shapes = {"q": (2, q_len, 4, 16), "k": (2, k_len, 2, 16), "v": (2, k_len, 2, 8)}
        self.tensors = {name: torch.randn(shape).to(case.dtype) for name, shape in shapes.items()}
        self.dout, self.dlse = torch.randn(2, q_len, 4, 8).to(case.dtype), torch.randn(2, 4, q_len)
        self.options, visible = zip(*(self._masks(rank) for rank in range(ranks)), strict=True)
        self.visible = torch.cat(visible, 2)

    def _masks(self, rank):
        case, k_len = self.case, self.ranks * self.case.k_len
        options = {"causal": case.causal, "window_size": case.window, "softmax_scale": case.scale}
        rows, keys = torch.arange(case.q_len)[:, None], torch.arange(k_len)
        ahead = keys - (rows + rank * case.q_len + k_len - self.ranks * case.q_len)
        visible = ((ahead <= 0) | (not case.causal)).repeat(*case.mask_shape, 1, 1)
        # As Paddle's callers roll a mask for its kernel.
        shift = -case.k_len * (rank + 1) if case.key_order == "local_last" else 0
        if case.key_order:
            options["key_order"] = case.key_order
        if case.window:
            left, right = case.window if isinstance(case.window, tuple) else (case.window,) * 2
            visible &= (-left <= ahead) & (ahead <= right)
        if case.columns:
            indices = torch.randint(case.q_len + 4, (*case.mask_shape, k_len, case.columns), dtype=torch.int32)
            options["startend_row_indices"] = indices.roll(shift, 2)
            visible &= ~_hidden_by_indices(indices, case.causal, rows)
        if case.has_blocks:
            blocks = (*case.mask_shape, (case.q_len + 127) // 128, (k_len + 127) // 128)
            options["block_mask"] = kept = torch.randint(2, blocks, dtype=torch.int32)
            visible &= kept[:, :, rows // 128, keys.roll(-shift) // 128] == 1
        if case.dropout:
            options |= {"dropout": case.dropout, "fixed_seed_offset": torch.tensor([3, 40])}
        return options, visible

    def share(self, rank, convert):
        """(q, k and v by name, the other arguments, dout, dlse), with `convert` applied to each tensor."""
        tensors = {name: convert(x.chunk(self.ranks, 1)[rank]) for name, x in self.tensors.items()}
        options = {name: convert(x) if torch.is_tensor(x) else x for name, x in self.options[rank].items()}
        upstream = (self.dout.chunk(self.ranks, 1)[rank], self.dlse.chunk(self.ranks, 2)[rank])
        return tensors, options | {"return_softmax_lse": True}, *map(convert, upstream)

    def solve_in_torch(self, rank=0, group=None, device="cpu", call=flashmask_attention):
        tensors, options, *upstream = self.share(rank, lambda x: x.to(device))
        got = differentiate(lambda q, k, v: call(q, k, v, group=group, **options), tensors, *upstream)
        return {name: x.cpu() for name, x in got.items()}

    def solve_in_paddle(self, rank=0, group=None):
        import paddle

        tensors, options, dout, dlse = self.share(rank, in_paddle)
        for x in tensors.values():
            x.stop_gradient = False
        out, lse = flashmask_attention(*tensors.values(), group=group, **options)
        paddle.autograd.backward([out, lse], [dout, dlse])
        got = {"out": out, "lse": lse, **{f"d{name}": x.grad for name, x in tensors.items()}}
        return {name: in_torch(x) for name, x in got.items()}

    def check(self, *shares):
        """Holds the ranks' results, side by side, to the accuracy contract for one device."""
        got = {name: torch.cat([share[name] for share in shares], 2 if name == "lse" else 1) for name in shares[0]}
        assert set(got) == {"out", "lse", "dq", "dk", "dv"} and got["out"].dtype == self.case.dtype
        same = {"visible": self.visible, "scale": self.case.scale}
        if self.case.dropout:
            seed = 3 * _SEED_STRIDE + 40
            same["dropout_factors"] = dropout_factors(seed, self.case.dropout, 2, 4, *self.visible.shape[2:])
        assert_accurate(got, lambda **tensors: dense_attention(**tensors, **same), self.tensors, self.dout, self.dlse)


def in_paddle(x):
    """A copy, in memory that Paddle allocated."""
    import paddle

    return paddle.from_dlpack(x.detach().contiguous()).clone()


def in_torch(x):
    """A copy. It fails for anything but a Paddle tensor."""
    import paddle

    return torch.from_dlpack(paddle.to_dlpack(x)).clone()


def manuals_example(index):
    """Those that need Paddle are marked `py`, which keeps them out of the process that runs the other pages'."""
    page = (Path(__file__).parents[2] / "docs" / "paddle.md").read_text(encoding="utf-8")
    return re.findall(r"```py\n(.*?)```", page, re.DOTALL)[index]
