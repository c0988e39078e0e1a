"""Decodes one transformer layer with its heads and hidden units sharded, and compares that with one device.

    torchrun --nproc-per-node 4 examples/tensor_parallel_decode.py

Each rank caches only its own KV heads. The ranks meet twice a layer, after attention and after the MLP, each time in
one call that sums their partial outputs, adds the residual and applies the next RMSNorm.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

import spanwise as sw

WIDTH, HIDDEN, HEADS, KV_HEADS, DIM, EPS = 256, 512, 16, 8, 32, 1e-6
BATCH, PROMPT, LENGTH, PAGE_SIZE = 3, 12, 32, 16
TOLERANCE = 1e-4


class Layer(nn.Module):
    """Llama's, without positions. Every rank draws the whole weights from one seed, and keeps its shard."""

    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)

        def shard(rows: int, columns: int, axis: int) -> nn.Parameter:
            whole = torch.randn(rows, columns, generator=generator) * rows**-0.5
            return nn.Parameter(whole.chunk(ranks, axis)[rank].clone())

        self.q, self.k, self.v = (shard(WIDTH, heads * DIM, 1) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.out = shard(HEADS * DIM, WIDTH, 0)
        self.gate, self.up, self.down = shard(WIDTH, HIDDEN, 1), shard(WIDTH, HIDDEN, 1), shard(HIDDEN, WIDTH, 0)
        self.mlp_norm, self.next_norm = (nn.Parameter(torch.rand(WIDTH, generator=generator) + 0.5) for _ in range(2))

    def project(self, x: Tensor) -> list[Tensor]:
        """q, k and v, each [batch, tokens, heads, dim]."""
        return [(x @ weight).unflatten(-1, (-1, DIM)) for weight in (self.q, self.k, self.v)]

    def mlp(self, x: Tensor) -> Tensor:
        return (silu(x @ self.gate) * (x @ self.up)) @ self.down


def on_one_device(layer: Layer, x: Tensor, residual: Tensor) -> Tensor:
    """Whole sequences, in plain PyTorch. Returns the next layer's normed input and its residual, stacked."""
    q, k, v = (each.transpose(1, 2) for each in layer.project(x))
    attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    residual = residual + attended.transpose(1, 2).flatten(2) @ layer.out
    residual = residual + layer.mlp(rms_norm(residual, [WIDTH], layer.mlp_norm, EPS))
    return torch.stack([rms_norm(residual, [WIDTH], layer.next_norm, EPS), residual])


def across_ranks(layer: Layer, x: Tensor, residual: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The same from a rank's shard of the layer: the prompts in one step, and then a token at a time."""
    pages = BATCH * LENGTH // PAGE_SIZE
    k_cache, v_cache = x.new_zeros(2, pages, PAGE_SIZE, KV_HEADS // group.size(), DIM)
    # The requests take pages in turn, as they would from an engine's pool.
    block_table = torch.arange(pages, dtype=torch.int32, device=x.device).view(-1, BATCH).T.contiguous()
    positions = torch.arange(LENGTH, device=x.device)
    slots = block_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    steps, ends = [], range(PROMPT, LENGTH + 1)
    for start, end in zip([0, *ends], ends, strict=False):
        q, k, v = layer.project(x[:, start:end])
        sw.paged_append(k_cache, v_cache, k, v, slots[:, start:end])
        attended, _ = sw.paged_attention(q, k_cache, v_cache, block_table, block_table.new_full((BATCH,), end))
        partial = attended.flatten(2) @ layer.out
        normed, hidden = sw.all_reduce_rms_norm(partial, residual[:, start:end], layer.mlp_norm, group, eps=EPS)
        normed, hidden = sw.all_reduce_rms_norm(layer.mlp(normed), hidden, layer.next_norm, group, eps=EPS)
        steps.append(torch.stack([normed, hidden]))
    return torch.cat(steps, 2)


@torch.no_grad()
def compare(group: dist.ProcessGroup, device: torch.device) -> float:
    """The largest difference between the two."""
    residual = torch.randn(BATCH, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1)).to(device)
    x = rms_norm(residual, [WIDTH], eps=EPS)
    got = across_ranks(Layer(group.rank(), group.size()).to(device), x, residual, group)
    return (got - on_one_device(Layer().to(device), x, residual)).abs().max().item()


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("start this with torchrun")
    if KV_HEADS % (ranks := int(os.environ["WORLD_SIZE"])):
        raise SystemExit(f"{ranks} ranks cannot share {KV_HEADS} KV heads evenly")
    if 0 < torch.cuda.device_count() <= int(os.environ["LOCAL_RANK"]):
        raise SystemExit("each rank needs a GPU of its own; set CUDA_VISIBLE_DEVICES= to run on the CPU")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    difference = compare(dist.group.WORLD, device)
    if dist.get_rank() == 0:
        print(f"over {LENGTH - PROMPT} decode steps, {ranks} ranks differ from one device by at most {difference:.1e}")
    dist.destroy_process_group()
    if not difference < TOLERANCE:
        raise SystemExit(f"the ranks do not equal one device: rounding explains at most {TOLERANCE}")


if __name__ == "__main__":
    main()
