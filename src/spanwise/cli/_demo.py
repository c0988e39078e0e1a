"""`spanwise demo`: trains on packed documents, then compares with PyTorch's attention under a dense mask."""

import functools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from tqdm import tqdm

import spanwise as sw
from spanwise.attention._choice import Needs, choose
from spanwise.cli._corpus import pack, read_documents
from spanwise.cli._model import Attend, ByteModel


class _Setup(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    length: int
    layers: int
    heads: int
    dim: int

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()


def _best_setup() -> _Setup:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return _Setup(device, torch.bfloat16, length=16_384, layers=4, heads=8, dim=128)
    return _Setup(device, torch.float32, length=8192, layers=2, heads=2, dim=64)


def _load(row: list[bytes], device: torch.device) -> tuple[Tensor, sw.Mask]:
    tokens = torch.frombuffer(bytearray(b"".join(row)), dtype=torch.uint8).to(device).long()[None]
    return tokens, sw.masks.documents([len(piece) for piece in row], device=device)


def _loss(logits: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
    """The first token of a document is predicted by nothing."""
    return cross_entropy(logits[0, :-1], tokens[0, 1:].masked_fill(positions[0, 1:] == 0, -100))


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


def demo(files: Sequence[Path], steps: int) -> None:
    setup = _best_setup()
    documents = read_documents(files, (steps + 1) * setup.length)
    rows = pack(documents, setup.length)
    backend = choose(Needs(setup.device, setup.dtype, setup.dim, setup.dim))
    attention = functools.partial(sw.attention, backend=backend)
    torch.manual_seed(0)
    model = ByteModel(setup.layers, setup.heads, setup.dim).to(setup.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.6 / (setup.heads * setup.dim))

    row = next(rows)
    first_tokens, first_mask = _load(row, setup.device)
    source = f"{len(documents)} file(s)" if files else f"{len(documents)} files of Python's standard library"
    print(f"Packing {source} into rows of {setup.length:,} bytes. The first row has {len(row)} documents:\n")
    print(f"{first_mask}\n")
    card = torch.cuda.get_device_name() if setup.device.type == "cuda" else setup.device.type
    print(f"back end   {backend}, on {card}, in {str(setup.dtype).removeprefix('torch.')}", flush=True)

    losses, times = [], []
    for _ in (progress := tqdm(range(steps), desc="training", unit="step", leave=False)):
        start = setup.now()
        tokens, mask = _load(next(rows), setup.device)
        positions = mask.depth()
        with setup.autocast():
            loss = _loss(model(tokens, positions, functools.partial(attention, mask=mask)), tokens, positions)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        times.append(setup.now() - start)
        progress.set_postfix(loss=f"{losses[-1]:.2f}")
    print(f"loss       {losses[0]:.2f} -> {losses[-1]:.2f} in {steps} step(s)")
    print(f"speed      {setup.length / statistics.median(times):,.0f} tokens a second, in the median step", flush=True)

    calls = (functools.partial(attention, mask=first_mask), _dense_attention(first_mask))
    with torch.no_grad(), setup.autocast():
        ours, theirs = (model(first_tokens, first_mask.depth(), attend).float() for attend in calls)
    difference = float((ours - theirs).norm() / theirs.norm())
    print(f"agreement  logits differ by {difference:.1e} of their norm from PyTorch's, which uses the dense mask")
    fast, slow = _milliseconds(calls, setup)
    print(f"speed-up   {slow / fast:.1f}x: attention, forward plus backward, takes {fast:.1f} ms against {slow:.1f} ms")
