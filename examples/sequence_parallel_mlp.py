"""Trains a residual MLP with its tokens sharded between blocks, and its hidden units inside them.

    torchrun --nproc-per-node 4 examples/sequence_parallel_mlp.py

The losses are the same on any number of ranks that divides the sizes.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

import spanwise as sw

TOKENS, WIDTH, HIDDEN = 96, 32, 96


class Block(nn.Module):
    """Every rank draws the whole weights from one seed, and keeps its hidden units."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, rank, ranks = group, group.rank(), group.size()
        self.up = nn.Parameter((torch.randn(WIDTH, HIDDEN) * WIDTH**-0.5).chunk(ranks, 1)[rank].clone())
        self.up_bias = nn.Parameter(torch.zeros(HIDDEN // ranks))
        self.down = nn.Parameter((torch.randn(HIDDEN, WIDTH) * HIDDEN**-0.5).chunk(ranks)[rank].clone())
        self.down_bias = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        hidden = sw.all_gather_matmul(x, self.up, self.group, bias=self.up_bias)
        return x + sw.matmul_reduce_scatter(nn.functional.gelu(hidden), self.down, self.group, bias=self.down_bias)


def train(group: dist.ProcessGroup, device: torch.device, steps: int = 30) -> list[float]:
    torch.manual_seed(0)
    blocks = [Block(group).to(device) for _ in range(2)]
    model, losses = nn.Sequential(*blocks), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(steps):
        x = torch.randn(TOKENS, WIDTH).chunk(group.size())[group.rank()].to(device)
        loss = (model(x) - x.abs()).square().sum() / (TOKENS * WIDTH)
        optimizer.zero_grad()
        loss.backward()
        # Each rank has a copy of this bias, which met only that rank's tokens.
        for block in blocks:
            dist.all_reduce(block.down_bias.grad, group=group)
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total, group=group)
        losses.append(total.item())
        if not total.isfinite():
            raise SystemExit(f"training diverged at step {len(losses) - 1}")
    return losses


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this with torchrun")
    if TOKENS % (ranks := int(os.environ["WORLD_SIZE"])) or HIDDEN % ranks:
        raise SystemExit(f"{ranks} ranks cannot share {TOKENS} tokens and {HIDDEN} hidden units evenly")
    if 0 < torch.cuda.device_count() <= int(os.environ["LOCAL_RANK"]):
        raise SystemExit("each rank needs a GPU of its own; set CUDA_VISIBLE_DEVICES= to run on the CPU")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    losses = train(dist.group.WORLD, device)
    if dist.get_rank() == 0:
        print(f"the loss fell from {losses[0]:.4f} to {losses[-1]:.4f} on {dist.get_world_size()} ranks")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
