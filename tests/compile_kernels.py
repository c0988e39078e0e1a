"""Compiles the kernels for a GPU that need not be there, through the back ends' own launch code.

    python -m tests.compile_kernels sm_90 hopper bfloat16 128 128 plain

It prints a line of JSON for each kernel. It needs a process of its own, in which Triton's interpreter is off.
With no arguments it answers each line of them, as a JSON list, from a fork: starting takes longer than most compiles.
"""

import importlib
import json
import multiprocessing
import re
import sys
from unittest import mock

import torch
import triton

import spanwise as sw
from spanwise._kernels.sharding import Sharding
from spanwise._runtime.versions import triton_is_older
from spanwise.attention._backends import load
from spanwise.attention._options import Options
from spanwise.attention._problem import Alibi, Gradients, Origin, Partial, Problem, Stage, allocate_keys
from spanwise.cli._workloads import workloads
from spanwise.collectives._norm import Norm, Results
from spanwise.collectives._product import Weights
from spanwise.collectives._staging import _protocol as staging
from spanwise.context_parallel import _wire
from spanwise.masks._plan_kernels import fill_with_kernels
from spanwise.mla import _problem as mla
from spanwise.testing._streams import local_workspaces
from tests.assembly import assemble, awaits_first, count_in_main_loops, disassemble, mixes_swizzles, serialises

TARGETS = {"sm_80": 80, "sm_86": 86, "sm_90": 90, "sm_100": 100, "gfx942": "gfx942"}
END = "exit status "


def report(kernel):
    assert kernel.src.fn.cache_key.startswith("spanwise-") == triton_is_older("3.8"), "see keep_keys_steady"
    # The all-gather's tiles run beside its copiers, and flags order the two.
    if getattr(kernel.metadata, "launch_pdl", False) and kernel.name != "gather_matmul_kernel":
        assert awaits_first(kernel.asm["ttgir"]), (
            f"{kernel.name} starts early, and may race with the kernel ahead of it"
        )
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    words = ("mma", "mfma", "wgmma", "cp.async.bulk.tensor", "setmaxnreg", "sys.release", "sys.acquire")
    uses = [word for word in words if word in assembly]
    uses += ["fence.proxy"] * (kernel.name == "gather_matmul_kernel" and "fence.proxy.async;" in assembly)
    uses += ["mixed swizzles"] * ("wgmma" in uses and mixes_swizzles(assembly))
    spills, barriers = [], []
    if "setmaxnreg" in uses:
        sass = disassemble(kernel.asm["cubin"])
        uses += ["serialised products"] * serialises(sass)
        spills, barriers = (count_in_main_loops(sass, opcodes) for opcodes in ("LDL|STL", r"BAR\.SYNC"))
    # The staging buffers for dQ, and the top-k's candidates, are outside Triton's count.
    own = re.findall(r"\.shared \.align \d+ \.b(\d+) \w+\[(\d+)\]", assembly)
    shared = kernel.metadata.shared + sum(int(bits) // 8 * int(count) for bits, count in own)
    print(json.dumps({"name": kernel.name, "shared": shared, "uses": uses, "spills": spills, "barriers": barriers}))


def report_starved(kernel):
    """A known-bad sample: the same PTX, with too few registers for its workers. ptxas's log confirms both faults."""
    if "setmaxnreg" in kernel.asm["ptx"]:
        kernel.asm["cubin"], log = assemble(re.sub(r"(setmaxnreg\S+\s+)2\d\d;", r"\g<1>96;", kernel.asm["ptx"]))
        assert "instructions are serialized" in log and re.search(r"[1-9]\d* bytes spill loads", log), log
        report(kernel)


MLA_VARIANTS = {
    # heads, page size, whether the cache is FP8
    "plain": (16, 64, False),
    "many heads": (128, 16, False),
    "small pages": (128, 3, False),
    "small pages, few heads": (16, 3, False),
    "everything": (128, 64, True),
    "sparse": (16, 64, True),
    "FP8, few heads": (16, 64, True),
    "plain FP8": (128, 64, True),
    "plain FP8, few heads": (16, 64, True),
    "ragged": (16, 64, False),
    "ragged, plain FP8": (16, 64, True),
    "two lists": (128, 64, False),
    "two lists, 584 bytes": (128, 64, True),
    "two lists, 528 bytes": (128, 64, True),
    "two lists, few heads, 584 bytes": (16, 64, True),
}


def launch_mla(target, backend, dtype, dim, v_dim, variant):
    kernels, (heads, page_size, is_fp8) = (
        importlib.import_module(f"spanwise.mla._{backend}._passes"),
        MLA_VARIANTS[variant],
    )
    width = dim if "plain" in variant or not is_fp8 else 656
    if variant.endswith("bytes"):
        dim, width = 512, int(variant.split()[-2])
    q, table = torch.zeros(2, 1, heads, dim, dtype=dtype), torch.zeros(2, 1, dtype=torch.int32)
    cache, scale = (
        torch.zeros(2, page_size, 1, width, dtype=torch.uint8 if is_fp8 else dtype),
        mla.CacheScale(None, 1.0),
    )
    drafts, sinks = (torch.ones(1, 1, 1, dtype=torch.bool), torch.zeros(heads)) if is_fp8 else (None, None)
    kernels.append(cache, scale, q[:, :, :1], table, table, Sharding())
    result, boundaries = mla.Result(q.new_zeros(2, 1, heads, v_dim), *torch.zeros(2, 2, heads, 1)), None
    if "ragged" in variant:
        q, result, boundaries = q[:, 0], mla.Result(result.out[:, 0], result.lse, None), table.new_zeros(3)
    keys = mla.Paged(table, table[:, 0], True, drafts, Sharding(), boundaries)
    if variant == "sparse" or "two lists" in variant:
        keys = mla.Selected(table[..., None], None if variant == "sparse" else table[:, 0])
    kernels.attend(mla.Problem(q, cache, scale, keys, 0.1, sinks, False, target), result)


def launch_paged(backend, dtype, dim, v_dim, variant, chosen):
    """The variant is the list of blocks, "few" or "many"."""
    tokens, scale = 1 if variant == "few" else 64, torch.ones(2) if "fp8" in chosen else None
    page_size, stored = 1 if "gather" in chosen else 16, dtype if scale is None else torch.uint8
    caches = [torch.zeros(2, page_size, 2, size, dtype=stored) for size in (dim, v_dim)]
    q, table = torch.zeros(2, tokens, 8, dim, dtype=dtype), torch.zeros(2, 1, dtype=torch.int32)
    shared, options = {"k_scale": scale, "v_scale": scale, "backend": backend}, {"window": 9}
    if "options" in chosen:
        options |= {"sinks": torch.zeros(8), "softcap": 5.0, "draft_mask": torch.ones(1, tokens, tokens).bool()}
    if "alibi" in chosen:
        options["alibi_slopes"] = torch.zeros(8)
    sw.paged_append(*caches, *(x[:, 0].to(dtype) for x in caches), table[:, 0], **shared)
    sw.paged_attention(q, *caches, table, table[:, 0], **shared, **options)


def launch_sparse(backend, dtype, dim, v_dim, variant, chosen):
    """The variant is "latent", or the keys of a block."""
    heads = next((int(word) for word in chosen if word.isdigit()), 64)
    q, k, v = (torch.zeros(1, 256, *shape, dtype=dtype) for shape in ((heads, dim), (1, dim), (1, v_dim)))
    options = {"v_dim": v_dim, "deterministic": "deterministic" in chosen, "backend": backend}
    if "options" in chosen:
        options |= {"mask": sw.masks.causal(256), "sinks": torch.zeros(heads), "return_lse": True}
    v, block = (None, 1) if variant == "latent" else (v, int(variant))
    out = sw.sparse_attention(q.requires_grad_(), k, v, torch.zeros(1, 256, 2).int(), block=block, **options)
    (out[0] if "options" in chosen else out).sum().backward()


def launch_indexer(backend, dtype, dim, attention_dim, variant, chosen):
    """The variant is "keys", "slots" or "loss". A number among the chosen is the indexer's heads."""
    heads, mask = next((int(word) for word in chosen if word.isdigit()), 64), sw.masks.causal(256)
    q, k, weights = (
        torch.zeros(1, 256, heads, dim, dtype=dtype),
        torch.zeros(1, 256, dim, dtype=dtype),
        torch.ones(1, 256, heads),
    )
    table, k_scale = torch.zeros(1, 256, dtype=torch.int32), weights[..., 0] if dtype.itemsize == 1 else None
    if variant == "keys":
        sw.select_keys(q, k, weights, 2, mask, k_scale=k_scale, backend=backend)
    elif variant == "slots":
        cache = torch.zeros(2, 64, 1, dim + 4, dtype=torch.uint8)
        sw.indexer_append(cache, k, table, table, k_scale=k_scale, backend=backend)
        sw.select_slots(q, cache, weights, table, table[:, 0], 2, backend=backend)
    else:
        attended = (torch.zeros(1, 256, count, attention_dim, dtype=dtype) for count in (128, 1))
        options = {"deterministic": "deterministic" in chosen, "backend": backend}
        sw.indexer_loss(q.requires_grad_(), k, weights, *attended, table[..., None], mask, **options).sum().backward()


def launch_collectives(target, dtype, rows, variant):
    from spanwise.collectives._fifo import _merge
    from spanwise.collectives._staging import _copiers, _gather, _reduce, _scatter

    workspace = local_workspaces(8, staging.row_words(2**24), torch.device("cpu"), 1.0)[0]
    x, w = torch.empty(8 * rows, 64, dtype=dtype), torch.empty(64, 3584, dtype=dtype)
    x_scale, weights = None, Weights(w.T.contiguous().T, None, None)
    if variant == "everything":
        bias = torch.empty(3584, dtype=torch.int32 if dtype == torch.int8 else torch.bfloat16)
        x_scale, weights = torch.empty(len(x), 1), Weights(w, torch.empty(1, 3584), bias, True)
    _copiers.gather(target, workspace, x[:rows], 0)
    _gather.fused_round(target, workspace, x[:rows], x_scale, weights, torch.bfloat16, 0)
    addend = torch.empty(len(x), 3584, dtype=torch.bfloat16) if variant == "everything" else None
    _scatter.launch(target, workspace, x, x_scale, weights, torch.bfloat16, addend)
    _merge.launch(target, workspace, torch.zeros(2, 1, 16, 512), torch.zeros(2, 16, 1), x_scale)
    x = torch.empty(rows, 2880, dtype=torch.bfloat16)
    norm, results = Norm(x.float(), x[0], 1e-6), Results(x, x.float(), x.to(torch.float8_e4m3fn), torch.empty(rows, 1))
    _reduce.launch(target, workspace, x, *((norm, results) if variant == "everything" else (None, Results(x))))


def main(target, backend, dtype, dim, v_dim, variant):
    from spanwise.platform._absent import compile_instead_of_launching

    variant, *chosen = variant.split("+")
    target = compile_instead_of_launching(TARGETS[target], report_starved if "starved" in chosen else report)
    if backend == "exchange":
        return next(workloads(["exchange"], [], [], [])).run()
    if backend == "hadamard":
        return next(workloads(["hadamard"], [getattr(torch, dtype)], [], [], [int(dim)])).run()
    if backend == "collectives":
        return launch_collectives(target, getattr(torch, dtype), int(dim), variant)
    if backend.startswith("paged "):
        return launch_paged(
            backend.removeprefix("paged "), getattr(torch, dtype), int(dim), int(v_dim), variant, chosen
        )
    if backend.startswith("sparse "):
        return launch_sparse(
            backend.removeprefix("sparse "), getattr(torch, dtype), int(dim), int(v_dim), variant, chosen
        )
    if backend.startswith("indexer "):
        return launch_indexer(
            backend.removeprefix("indexer "), getattr(torch, dtype), int(dim), int(v_dim), variant, chosen
        )
    if backend.startswith("mla "):
        return launch_mla(target, backend.removeprefix("mla "), getattr(torch, dtype), int(dim), int(v_dim), variant)
    q, v = (torch.zeros(1, 256, 2, int(size), dtype=getattr(torch, dtype)) for size in (dim, v_dim))
    plan, lse = sw.masks.causal(256)._plan, torch.zeros(1, 2, 256)
    if "unguarded" in chosen:
        # A known-bad sample: the blocks that the back end avoids.
        mock.patch("spanwise.attention._triton._blocks._is_miscompiled", return_value=False).start()
    options = Options(0.1, 5.0 if "softcap" in chosen else None, 0.0, q.dtype, "deterministic" in chosen, None)
    problem, kernels = Problem(q, q, v, plan, options, target=target), load(backend)
    if "dropout" in chosen:
        problem = problem._replace(options=options._replace(dropout=0.1), seed=torch.tensor(0))
    if "alibi" in chosen:
        problem = problem._replace(alibi=Alibi(torch.zeros(1, 2, 1)))
    if variant in ("unaligned", "transposed"):
        k, values = (torch.zeros(1, 256, 2, x.shape[3] + 1, dtype=x.dtype)[..., 1:] for x in (q, v))
        if variant == "transposed":
            values = torch.zeros(1, 2, v.shape[3], 257, dtype=v.dtype)[..., 1:].permute(0, 3, 1, 2)
        problem = problem._replace(q=k, k=k, v=values)
    if variant == "forward":
        kernels.forward(problem, Partial(v, lse), None)
    elif variant != "everything":
        fill_with_kernels(plan, None, None, 0)
        kernels.forward(problem, Partial(v, lse), None)
        kernels.backward(problem, Partial(v, lse), v, None, Gradients(q, q, v))
    else:
        if backend == "triton":
            origin = Origin(*(torch.zeros(count, dtype=torch.int32) for count in (2, 256, 256)))
            options = options._replace(softcap=5.0, dropout=0.1)
            problem = problem._replace(options=options, seed=torch.tensor(0), origin=origin)
        fill_with_kernels(plan, plan.spans, plan.kept, 0)
        kernels.forward(problem, Partial(v.float(), lse), torch.zeros(2), resume=True)
        sums, slots = allocate_keys(q, v, 256, torch.float32), torch.zeros(1, 256, dtype=torch.int32)
        kernels.backward_in_stages([Stage(problem, sums)], Partial(v.float(), lse), v, lse, q)
        _wire.pack(problem, slots, 256)
        _wire.add_returned(problem, sums, sums, slots, (q, v))


def serve():
    """Each answer ends with a line that holds the fork's exit status."""
    triton.runtime.cache.triton_key()
    importlib.import_module("torch._dynamo")
    for line in sys.stdin:
        fork = multiprocessing.get_context("fork").Process(target=main, args=json.loads(line))
        fork.start()
        fork.join()
        print(f"\n{END}{fork.exitcode}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else serve()
