"""Trains a small transformer on packed documents, with its context and its weights sharded over the ranks.

    torchrun --nproc-per-node 4 examples/train_packed.py [FILE ...]

All the ranks work on the same batch, so the losses do not depend on how many there are.
"""

import argparse
import os
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import spanwise as sw

HEADS, KV_HEADS, DIM, LAYERS, WINDOW = 4, 2, 64, 2, 128
WIDTH = HEADS * DIM
IGNORED = -100


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, :, None, None] * 10_000 ** -(torch.arange(0, DIM, 2, device=x.device) / DIM)
    a, b = x.chunk(2, -1)
    return torch.cat((a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()), -1).to(x.dtype)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor, positions: Tensor, mask: sw.Mask, placement: sw.Placement) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        out = sw.attention(rotate(q, positions), rotate(k, positions), v, mask, placement=placement)
        x = x + self.out(out.flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.logits = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False))

    def forward(self, tokens: Tensor, positions: Tensor, masks: list[sw.Mask], placement: sw.Placement) -> Tensor:
        x = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            x = checkpoint(layer, x, positions, masks[index % len(masks)], placement, use_reentrant=False)
        return self.logits(x).float()


def rows(texts: list[bytes], length: int) -> Iterator[list[bytes]]:
    """Lists of documents that total `length` bytes. The seed is fixed, so every rank draws the same."""
    rng = random.Random(0)
    while True:
        row, room = [], length
        while room:
            text = rng.choice(texts)
            start = rng.randrange(len(text))
            row.append(text[start : start + min(rng.randint(2, length // 2), room)])
            room -= len(row[-1])
        yield row


def train(texts: list[bytes], length: int, steps: int, strategy: str, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(0)
    model = Model().to(device)
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if device.type == "cuda" else MixedPrecisionPolicy()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    for step, row in zip(range(steps), rows(texts, length), strict=False):
        tokens = torch.tensor([list(b"".join(row))], device=device)
        documents = sw.masks.documents([len(document) for document in row], device=device)
        masks = [documents & sw.masks.window(length, WINDOW, device=device), documents]
        placement = sw.place(masks, mesh, strategy=strategy)

        # Positions and labels are made before sharding: a token's neighbour may be on another rank.
        positions = documents.depth()
        labels = tokens.masked_fill(positions == 0, IGNORED).roll(-1, 1)
        logits = model(placement.shard(tokens), placement.shard(positions), masks, placement)
        total = nn.functional.cross_entropy(logits[0], placement.shard(labels, fill=IGNORED)[0], reduction="sum")

        # Ranks hold different numbers of labels, so each divides by the global count. FSDP averages the ranks'
        # gradients, and these must add up.
        share = total / (labels != IGNORED).sum().clamp(min=1)
        (share * mesh.size()).backward()
        optimizer.step()
        optimizer.zero_grad()

        loss = share.detach()
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.6f}", flush=True)
        if not loss.isfinite():
            raise SystemExit(f"training diverged at step {step}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="read as bytes; by default Python's standard library")
    parser.add_argument("--length", type=int, default=4096, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--strategy", choices=["auto", "ring", "gather", "heads"], default="auto")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if args.length < 4 or args.steps < 1:
        parser.error("--length must be at least 4, and --steps at least 1")
    try:
        files = args.files or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        texts = [text for text in map(Path.read_bytes, files) if text]
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if not texts:
        parser.error("every file is empty")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        if int(os.environ["LOCAL_RANK"]) >= torch.cuda.device_count():
            parser.error("each rank needs a GPU of its own; set CUDA_VISIBLE_DEVICES= to run on the CPU")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        train(texts, args.length, args.steps, args.strategy, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
