"""`spanwise demo`: trains on packed documents, then compares with PyTorch's attention under a dense mask."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from tqdm import tqdm

import spanwise as sw
from spanwise.cli import _ranks
from spanwise.cli._corpus import pack, read_documents
from spanwise.cli._model import Attend, ByteModel
from spanwise.platform._choice import BackendName, Needs, choose

_IGNORED = -100


class _Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    length: int
    layers: int
    heads: int
    dim: int

    @property
    def backend(self) -> BackendName:
        return choose(Needs("attention", self.device, self.dtype, self.dim, self.dim))

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        is_lowered = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16) if is_lowered else contextlib.nullcontext()

    def now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


_CPU_SETUP = _Setup(torch.device("cpu"), torch.float32, length=8192, layers=2, heads=2, dim=64)


def _best_setup() -> _Setup:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return _Setup(device, torch.bfloat16, length=16_384, layers=4, heads=8, dim=128)
    return _CPU_SETUP._replace(device=device)


def _load(row: list[bytes], device: torch.device) -> tuple[Tensor, sw.Mask]:
    tokens = torch.frombuffer(bytearray(b"".join(row)), dtype=torch.uint8).to(device).long()[None]
    return tokens, sw.masks.documents([len(piece) for piece in row], device=device)


def _dense_attention(mask: sw.Mask) -> Attend:
    visible = mask.to_dense()

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)

    return attend


def _milliseconds(calls: Sequence[Attend], setup: _Setup) -> list[float]:
    """Each call's median time, forward plus backward, taking turns after a round that warms up."""
    shape = (1, setup.length, setup.heads, setup.dim)
    q, k, v = (torch.randn(shape, dtype=setup.dtype, device=setup.device, requires_grad=True) for _ in range(3))
    rounds = []
    for _ in range(4):
        marks = [setup.now()]
        for attend in calls:
            torch.autograd.grad(attend(q, k, v), (q, k, v), q.detach())
            marks.append(setup.now())
        rounds.append(marks)
    return [1000 * statistics.median(marks[i + 1] - marks[i] for marks in rounds[1:]) for i in range(len(calls))]


class _Outcome(NamedTuple):
    losses: list[float]
    seconds: list[float]
    difference: float
    """Of the trained model's logits from those under PyTorch's attention, over their norm."""


def _step(model: ByteModel, row: list[bytes], setup: _Setup, group: Any) -> tuple[Tensor, Tensor]:
    """(the logits, this rank's share of the loss). Outside training the logits are gathered from all the ranks."""
    tokens, mask = _load(row, setup.device)
    positions = mask.depth()
    # The first token of a document is predicted by nothing.
    labels = tokens.masked_fill(positions == 0, _IGNORED).roll(-1, 1)
    count, placement = (labels != _IGNORED).sum().clamp(min=1), None
    if group is not None:
        placement = sw.place(mask, group)
        tokens, positions, labels = (
            placement.shard(x, fill=fill) for x, fill in ((tokens, 0), (positions, 0), (labels, _IGNORED))
        )
    attend = functools.partial(sw.attention, mask=mask, placement=placement, backend=setup.backend)
    with setup.autocast():
        logits = model(tokens, positions, attend)
        loss = cross_entropy(logits[0], labels[0], reduction="sum") / count
    return logits if placement is None or torch.is_grad_enabled() else placement.unshard(logits), loss


def _train(rank: int, setup: _Setup, documents: list[bytes], steps: int, is_sharded: bool) -> _Outcome:
    group = dist.group.WORLD if is_sharded else None
    torch.manual_seed(0)
    model = ByteModel(setup.layers, setup.heads, setup.dim).to(setup.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.6 / (setup.heads * setup.dim))
    rows = pack(documents, setup.length)
    first_row, losses, seconds = next(rows), [], []
    for _ in (progress := tqdm(range(steps), desc="training", unit="step", leave=False, disable=rank > 0)):
        start = setup.now()
        loss = _step(model, next(rows), setup, group)[1]
        optimizer.zero_grad()
        loss.backward()
        if is_sharded:
            for share in (loss.detach(), *(weight.grad for weight in model.parameters())):
                dist.all_reduce(share)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(setup.now() - start)
        progress.set_postfix(loss=f"{losses[-1]:.2f}")

    with torch.no_grad():
        ours = _step(model, first_row, setup, group)[0].float()
        if rank > 0:
            return _Outcome(losses, seconds, math.nan)
        tokens, mask = _load(first_row, setup.device)
        with setup.autocast():
            theirs = model(tokens, mask.depth(), _dense_attention(mask)).float()
    return _Outcome(losses, seconds, float((ours - theirs).norm() / theirs.norm()))


def demo(files: Sequence[Path], steps: int, ranks: int) -> None:
    setup = _best_setup()
    if ranks > 1 and setup.device.type not in ("cpu", "cuda"):
        setup = _CPU_SETUP
    documents = read_documents(files, (steps + 1) * setup.length)
    row = next(pack(documents, setup.length))
    mask = _load(row, setup.device)[1]
    source = f"{len(documents)} file(s)" if files else f"{len(documents)} files of Python's standard library"
    print(f"Packing {source} into rows of {setup.length:,} bytes. The first row has {len(row)} documents:\n")
    print(f"{mask}\n")
    if ranks > 1:
        print(f"{_ranks.as_text(_ranks.placements(mask, ranks, ranks))}\n")
        gpus = torch.cuda.device_count() if setup.device.type == "cuda" else 0
        sharing = "" if gpus >= ranks else f", which share {f'{gpus} GPU(s)' if gpus else 'the CPU'}"
        print(f"ranks      {ranks} processes{sharing}")
    card = torch.cuda.get_device_name() if setup.device.type == "cuda" else setup.device.type
    print(f"back end   {setup.backend}, on {card}, in {str(setup.dtype).removeprefix('torch.')}", flush=True)

    job = (setup, documents, steps, ranks > 1)
    if ranks > 1:
        outcome = sw.testing.run_ranks(_train, ranks, *job, device=setup.device.type, timeout=600 + 60 * steps)[0]
    else:
        outcome = _train(0, *job)
    print(f"loss       {outcome.losses[0]:.2f} -> {outcome.losses[-1]:.2f} in {steps} step(s)")
    print(f"speed      {setup.length / statistics.median(outcome.seconds):,.0f} tokens a second, in the median step")
    print(
        f"agreement  logits differ by {outcome.difference:.1e} of their norm from PyTorch's, which uses the dense mask",
        flush=True,
    )
    calls = (functools.partial(sw.attention, mask=mask, backend=setup.backend), _dense_attention(mask))
    fast, slow = _milliseconds(calls, setup)
    what = "attention on one rank" if ranks > 1 else "attention"
    print(f"speed-up   {slow / fast:.1f}x: {what}, forward plus backward, takes {fast:.1f} ms against {slow:.1f} ms")
