"""Which kernel variants a model's calls need on sm_90, and which of those `spanwise precompile` would leave out.

    python -m tests.cli.variants CASE...

Nothing is compiled or launched: it compares the keys that Triton looks its kernels up by.
"""

import itertools
import json
import sys

import torch
import triton

import spanwise as sw
from spanwise.cli._workloads import workloads
from spanwise.collectives._fifo import _merge
from spanwise.collectives._fifo import _protocol as fifo
from spanwise.collectives._norm import Norm, Results
from spanwise.collectives._product import Weights
from spanwise.collectives._staging import _gather, _reduce, _scatter
from spanwise.collectives._staging import _protocol as staging
from spanwise.compat import flashinfer
from spanwise.platform._absent import compile_instead_of_launching
from spanwise.platform._choice import target_for
from spanwise.testing._replay import replay_links
from spanwise.testing._streams import local_workspaces

HOST, DTYPE = torch.device("cpu"), torch.bfloat16
DIMS, WIDTHS = [(128, 128), (192, 128)], (128, 4096, 14336)
GROUPS, BLOCKS, INDEX_HEADS = (3, 16), (1, 64, 128), (24, 64)


def zeros(*shape, dtype=DTYPE, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def train(tokens, dims, mask, **options):
    shapes = ((12, dims[0]), (3, dims[0]), (3, dims[1]))
    sw.attention(*(zeros(1, tokens, *shape, requires_grad=True) for shape in shapes), mask, **options).sum().backward()


def options():
    mask, sinks = sw.masks.documents([200, 133]), torch.zeros(12, requires_grad=True)
    choices = {"sinks": (None, sinks), "softcap": (None, 50.0), "dropout": (0.0, 0.25), "deterministic": (False, True)}
    for dims, values in itertools.product(DIMS, itertools.product(*choices.values())):
        train(333, dims, mask, **dict(zip(choices, values, strict=True)))
    train(333, DIMS[0], mask, alibi_slopes=torch.ones(1, 12))


def ranks():
    mask = sw.masks.documents([1000, 536])
    for link, strategy, dims in itertools.product(replay_links(3, HOST), ("ring", "gather", "heads"), DIMS):
        placement = sw.place(mask, link, strategy=strategy)
        train(len(placement.positions), dims, mask, placement=placement)


def mla():
    table, cache = zeros(5, 9, dtype=torch.int32), zeros(7, 128, 1, 576)
    for heads, tokens, has_sinks in itertools.product((8, 64), (1, 3), (False, True)):
        q, sinks = zeros(5, tokens, heads, 576), torch.zeros(heads) if has_sinks else None
        sw.mla_sparse(q, cache, table[:, None].expand(-1, tokens, -1), scale=0.1, sinks=sinks)
        for drafts in (None, torch.ones(5, tokens, tokens, dtype=torch.bool)):
            sw.mla_decode(q, cache, table, table[:, 0] + 4, scale=0.1, sinks=sinks, draft_mask=drafts)
    indices = table[:, None]
    for heads, size in itertools.product((8, 64), (584, 528)):
        main, extra = (sw.quantize_mla_cache(zeros(7, tokens, 1, 512), token_bytes=size) for tokens in (256, 2))
        sw.mla_append(main, zeros(5, 1, 512), table, table[:, :1])
        for keys in ({}, {"extra_cache": extra, "extra_indices": indices, "extra_topk_length": table[:, 0]}):
            sw.mla_sparse(zeros(5, 1, heads, 512), main, indices, scale=0.1, sinks=torch.zeros(heads), **keys)


def ragged_mla():
    table, boundaries = zeros(5, 9, dtype=torch.int32), zeros(6, dtype=torch.int32)
    for heads, scale in itertools.product((8, 64), (None, 0.5, torch.ones(()))):
        cache = zeros(7, 32, 1, 576, dtype=DTYPE if scale is None else torch.float8_e4m3fn)
        options = {"scale": 0.1, "kv_scale": scale}
        sw.mla_decode(zeros(9, heads, 576), cache, table, table[:, 0] + 4, cu_seqlens_q=boundaries, **options)
        sw.mla_decode(zeros(5, 1, heads, 576), cache, table, table[:, 0] + 4, **options)


def paged():
    table, boundaries = zeros(5, 9, dtype=torch.int32), zeros(6, dtype=torch.int32)
    choices = {"sinks": (None, torch.zeros(12)), "softcap": (None, 50.0), "window": (None, 9)}
    scales = (None, 0.5, torch.ones(3))
    for dims, page_size, scale, *values in itertools.product(DIMS, (32, 5), scales, *choices.values()):
        caches = zeros(7, page_size, 3, sum(dims), dtype=DTYPE if scale is None else torch.float8_e4m3fn).split(dims, 3)
        shared = {"k_scale": scale, "v_scale": scale}
        options = dict(zip(choices, values, strict=True)) | shared
        sw.paged_append(*caches, *zeros(5, 3, sum(dims)).split(dims, 2), table[:, 0].long(), **shared)
        sw.paged_attention(zeros(99, 12, dims[0]), *caches, table, table[:, 0] + 4, cu_seqlens_q=boundaries, **options)
        for tokens in (1, 40):
            sw.paged_attention(zeros(5, tokens, 12, dims[0]), *caches, table, table[:, 0] + 4, **options)
    cache = zeros(7, 32, 3, 128)
    for slopes in (torch.ones(5, 12), torch.ones(18)[6:]):
        sw.paged_attention(zeros(5, 1, 12, 128), cache, cache, table, table[:, 0] + 4, alibi_slopes=slopes)


def train_sparsely(tokens, layer, mask, **options):
    heads, kv_heads, dims, block = layer
    shapes = ((heads, dims[0]), (kv_heads, dims[0]), (kv_heads, dims[1]))
    q, k, v = (zeros(2, tokens, *shape, requires_grad=True) for shape in shapes)
    indices = zeros(2, tokens, kv_heads, 5, dtype=torch.int64 if block == 4 else torch.int32)
    out = sw.sparse_attention(q, k, v if block else None, indices, mask, block=block or 1, **options)
    out.backward(torch.zeros_like(out))


SPARSE_LAYERS = [
    *((heads, 1, dims, None) for heads in (8, 24, 128) for dims in ((576, 512), (512, 512))),
    *((3 * group, 3, dims, block) for group in GROUPS for dims in DIMS for block in (2, 64, 128)),
]


def sparse():
    masks = (None, sw.masks.documents([20, 13]))
    for layer, mask, has_sinks, deterministic in itertools.product(SPARSE_LAYERS, masks, *[(False, True)] * 2):
        sinks = torch.zeros(layer[0], requires_grad=True) if has_sinks else None
        train_sparsely(33, layer, mask, sinks=sinks, deterministic=deterministic)
    for dim in (576, 512):
        # Past some length `hopper` sorts each row's keys.
        q, k = zeros(1, 2, 64, dim, requires_grad=True), zeros(1, 20_000, 1, dim)
        sw.sparse_attention(q, k, None, zeros(1, 2, 2100, dtype=torch.int32)).square().sum().backward()


def sparse_ranks():
    mask = sw.masks.documents([30, 20])
    for link, layer in itertools.product(replay_links(3, HOST), SPARSE_LAYERS):
        placement = sw.place(mask, link)
        train_sparsely(len(placement.positions), layer, mask, placement=placement)


def select_and_train(tokens, index_heads, layer, mask, deterministic=False, **options):
    heads, kv_heads, (dim, _), _ = layer
    trained = [zeros(2, tokens, *shape, requires_grad=True) for shape in ((index_heads, 128), (128,), (index_heads,))]
    q, k = zeros(2, tokens, heads, dim), zeros(2, tokens, kv_heads, dim)
    fp8, k_scale = [x.detach().to(torch.float8_e4m3fn) for x in trained[:2]], torch.ones(2, tokens, 1)
    sw.select_keys(*fp8, trained[2], 2048, mask, k_scale=k_scale, **options)
    selected, lse = sw.select_keys(*trained, 5, mask, **options), torch.zeros(2, heads, tokens)
    for indices, given in itertools.product((None, selected), ({}, {"lse": lse, "sinks": torch.zeros(heads)})):
        sw.indexer_loss(
            *trained, q, k, indices, mask, deterministic=deterministic, **given, **options
        ).mean().backward()
    sw.indexer_loss(*(x.detach() for x in trained), q, k, selected, mask, **options)


def indexer():
    masks = (None, sw.masks.documents([20, 13]))
    for heads, layer, mask, deterministic in itertools.product(INDEX_HEADS, SPARSE_LAYERS[::2], masks, (False, True)):
        select_and_train(33, heads, layer, mask, deterministic)
    table, dtypes = zeros(5, 9, dtype=torch.int32), (DTYPE, torch.float8_e4m3fn)
    for heads, tokens, page_size, dtype in itertools.product(INDEX_HEADS, (1, 3), (48, 64, 256), dtypes):
        cache, k = zeros(7, page_size, 1, 132, dtype=torch.uint8), zeros(5, tokens, 128, dtype=dtype)
        k_scale = None if dtype == DTYPE else torch.ones(5, tokens, 1)
        sw.indexer_append(cache, k, table, table[:, :tokens].long(), k_scale=k_scale)
        for lengths in (table[:, 0] + 4, table[:, :tokens]):
            sw.select_slots(
                zeros(5, tokens, heads, 128, dtype=dtype), cache, zeros(5, tokens, heads), table, lengths, 9
            )


def indexer_ranks():
    mask = sw.masks.documents([30, 20])
    for link, layer in itertools.product(replay_links(3, HOST), SPARSE_LAYERS[::4]):
        placement = sw.place(mask, link)
        select_and_train(len(placement.positions), 64, layer, mask, placement=placement)


def exchange():
    for size in (1, 2, 3, 4, 8, 16):
        workspace = torch.empty(size, flashinfer.decode_cp_a2a_workspace_size(size) // 8, dtype=torch.int64)
        flashinfer.decode_cp_a2a_init_workspace(workspace, size - 1, size)
        for batch, dim, stats in itertools.product((1, 48), (128, 512), (2, 4)):
            message = zeros(batch, size, dim), torch.zeros(batch, size, stats)
            flashinfer.decode_cp_a2a_alltoall(*message, workspace, size - 1, size)


def hadamard():
    for width, rows, dtype in itertools.product(WIDTHS, (1, 48), (DTYPE, torch.float32)):
        x = zeros(rows, width, dtype=dtype, requires_grad=True)
        sw.hadamard(x, backend="triton").backward(torch.zeros_like(x))
        sw.hadamard_quantize(x.detach(), backend="triton")


def collectives():
    """With no group, it calls the launches as the public calls do."""
    target = target_for("triton", HOST)
    for size in (2, 3, 8):
        workspace = local_workspaces(size, fifo.row_words(size), HOST, 1.0)[-1]
        for batch, heads, has_sinks in itertools.product((1, 5), (1, 16), (False, True)):
            partial = zeros(batch, 1, size * heads, 128), torch.zeros(batch, size * heads, 1)
            _merge.launch(target, workspace, *partial, torch.zeros(heads) if has_sinks else None)
        workspace = local_workspaces(size, staging.row_words(2**22), HOST, 1.0)[-1]
        for m, n, dtype in itertools.product((1, 48, 600), (256, 4096), (DTYPE, torch.int8)):
            x_scale, w_scale = (torch.ones(size * m, 1), torch.ones(1, n)) if dtype == torch.int8 else (None, None)
            x, weights = zeros(size * m, 64, dtype=dtype), Weights(zeros(n, 64, dtype=dtype).T, w_scale, None)
            _gather.launch(target, workspace, x[:m], None if x_scale is None else x_scale[:m], weights, DTYPE)
            _scatter.launch(target, workspace, x, x_scale, weights, DTYPE)
        for tokens, width in itertools.product((1, 16, 129), (2880, 7168)) if size != 3 else ():
            x, scales = zeros(tokens, width), torch.ones(tokens, 1)
            _reduce.launch(target, workspace, x, None, Results(x))
            for results in (Results(x, x), Results(None, x, x.to(torch.float8_e4m3fn), scales)):
                _reduce.launch(target, workspace, x, Norm(x, x[0], 1e-5), results)


CASES = {
    "options": (options, "attention", ["sinks", "alibi", "softcap", "dropout", "deterministic"]),
    "ranks": (ranks, "attention", ["ranks"]),
    "mla": (mla, "mla", ["sinks", "draft-mask"]),
    "ragged-mla": (ragged_mla, "mla", ["ragged", "fp8"]),
    "paged": (paged, "paged", ["sinks", "alibi", "softcap", "fp8"]),
    "sparse": (sparse, "sparse", ["sinks", "deterministic"]),
    "sparse-ranks": (sparse_ranks, "sparse", ["ranks"]),
    "indexer": (indexer, "indexer", ["deterministic"]),
    "indexer-ranks": (indexer_ranks, "indexer", ["ranks"]),
    "exchange": (exchange, "exchange", []),
    "hadamard": (hadamard, "hadamard", []),
    "collectives": (collectives, "collectives", ["sinks"]),
}
"""The calls, and the `--only` and `--with` that should cover them."""


def variants_of(*calls):
    variants = set()

    def record_and_skip(*, key, fn, **others):
        variants.add(f"{fn.name} {key}")
        return True

    triton.knobs.runtime.jit_cache_hook = record_and_skip
    for call in calls:
        call()
    return variants


def main(*names):
    compile_instead_of_launching(90, lambda kernel: None)
    report = {}
    for name in names:
        calls, part, chosen = CASES[name]
        dtypes = [DTYPE] + [torch.float32] * (part == "hadamard")
        work = workloads([part], dtypes, DIMS, chosen, WIDTHS, GROUPS, BLOCKS, INDEX_HEADS)
        built = variants_of(*(each.run for each in work))
        needed = variants_of(calls)
        report[name] = {"needed": len(needed), "missing": sorted(needed - built)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
