"""Runs Triton's own launcher on host tensors, against a CUDA driver that only notes what it is asked to launch.

    python -m tests.runtime.mock_driver

It makes a series of calls through Triton's look-up, past it, and as traces, and prints the launches as JSON.
"""

import ctypes
import functools
import itertools
import json
import os
import random
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction

import spanwise as sw
from spanwise._kernels import page_checks
from spanwise._runtime import eager, tracing
from spanwise._runtime.launcher import Launcher
from spanwise._runtime.tracing import Traced
from spanwise.paged import _checks as paged_checks
from spanwise.platform._target import Target, pretend

_SOURCE = """
#include <string.h>
void (*listener)(unsigned *config, void *kernel, void **parameters);
int cuLaunchKernelEx(unsigned *config, void *kernel, void **parameters, void **extra) {
    if (listener) listener(config, kernel, parameters);
    return 0;
}
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13020; return 0; }
int cuPointerGetAttribute(long *out, int attribute, long pointer) { *out = pointer; return 0; }
int cuTensorMapEncodeTiled(long *map, int type, int rank, long base, long *shape, long *strides, int *box,
                           int *steps, int interleave, int swizzle) {
    memset(map, 0, 128);
    map[0] = base, map[1] = type, map[2] = swizzle;
    for (int i = 0; i < rank; i++) map[3 + i] = shape[i], map[7 + i] = box[i], map[11 + i] = i ? strides[i - 1] : 0;
    return 0;
}
"""
_LISTENER = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


def install(folder):
    """Returns the library, and the PTX of each kernel by its handle. Every other call of the driver just succeeds."""
    header = (Path(nvidia.__file__).parent / "include" / "cuda.h").read_text()
    others = set(re.findall(r"\bcu[A-Z]\w+", header)) - set(re.findall(r"\bcu[A-Z]\w+", _SOURCE))
    source, path = _SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in others), f"{folder}/libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder
    library, driver, loaded = ctypes.CDLL(path), nvidia.CudaDriver(), {}
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.utils.get_device_properties = lambda device: {"max_shared_mem": 227 * 1024}
    handles = itertools.count(1)
    driver.utils.load_binary = lambda *arguments: (1, next(handles), 0, 0, 1024)
    driver.utils.unload_module = lambda module: None
    triton.runtime.driver.set_active(driver)
    pretend(Target("cuda", 90, 4, 227 * 1024))
    run = JITFunction.run

    def note_kernel(*arguments, **options):
        # It is loaded first, so that the listener knows its parameters.
        compiled = run(*arguments, **options | {"warmup": True})
        _ = compiled[1, 1, 1]
        loaded[compiled.function] = compiled
        return run(*arguments, **options)

    JITFunction.run = note_kernel
    return library, loaded


def parameter_sizes(compiled):
    declared = re.findall(
        r"\.param .*?\.[bufs](\d+) .*?_param_\d+(?:\[(\d+)\])?", compiled.asm["ptx"].partition(")\n")[0]
    )
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def draw():
    shapes = ((2, 1000, 2, 64), (2, 1000, 2, 72), (4, 64, 1, 576), (2, 3, 16, 576))
    floats = [torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes]
    return [*floats, torch.ones(2, 3, dtype=torch.int32), torch.ones(2, dtype=torch.int32), torch.zeros(2)]


def traceable(inputs, mask):
    """Each differs from an earlier one in a way that needs another kernel, other arguments, or both."""
    q, wide, cache, rows, table, lengths, sinks = inputs
    for tokens, keys, causal in ((1, 100, False), (2, 1000, True), (200, 200, True), (700, 129, False)):
        yield sw.attention(q[:, :tokens], q[:, :keys, :1], q[:, :keys, 1:], causal=causal, backend="hopper")
    yield sw.attention(q, q, q, mask, backend="hopper")
    yield sw.attention(q, wide[..., 8:72], q, mask, backend="hopper")
    yield sw.attention(q, q, q, mask, scale=0.5, sinks=sinks, backend="hopper")
    yield from sw.attention(q, q, q, mask, return_lse=True, backend="hopper")
    leaf = q.detach().requires_grad_()
    for options in ({"backend": "hopper"}, {"backend": "hopper", "deterministic": True}, {"backend": "triton"}):
        yield (out := sw.attention(leaf, q, q, mask, **options))
        yield from torch.autograd.grad(out, leaf, wide[..., :64])
    first = q[:1].detach().requires_grad_()
    for keys in (q[:1], torch.zeros(1, 40_000, 2, 64, dtype=q.dtype)):
        yield (out := sw.attention(first, keys, keys, causal=True, backend="hopper"))
        yield from torch.autograd.grad(out, first, q[:1])
    for page_size in (64, 16):
        yield from sw.mla_decode(rows, cache[:, :page_size], table, lengths, scale=1.0, backend="hopper")
    yield from sw.mla_sparse(rows, cache, table.view(2, 3, 1), scale=1.0, backend="hopper")
    v4, slots = cache.view(torch.uint8).flatten()[: 4 * 584].view(2, 2, 1, 584), table.view(2, 3, 1)
    extra = {"extra_cache": v4, "extra_indices": slots, "extra_topk_length": lengths}
    yield from sw.mla_sparse(rows[..., :512], v4, slots, scale=1.0, backend="hopper", **extra)
    pages, fp8 = q[:, :64], q.view(torch.float8_e4m3fn)[:, :64, :, :64]
    for caches, scales in (((pages, pages), {}), ((fp8, fp8), {"k_scale": sinks, "v_scale": 0.5})):
        sw.paged_append(*caches, q[0, :3], q[1, :3], table[0], **scales)
        yield from sw.paged_attention(q[:, :1], *caches, table, lengths, sinks=sinks, **scales)
        yield from sw.paged_attention(q[0], *caches, table, lengths, cu_seqlens_q=table[0], out=q[1], **scales)
    yield sw.attention(wide, wide, wide, causal=True, backend="hopper")
    for backend in ("hopper", "triton"):
        yield from selections(inputs, 2, 3, 64, backend)


def selections(inputs, batch, tokens, keys, backend):
    _, _, cache, rows, table, *_ = inputs
    q, k = rows[:batch, :tokens, :, :128], cache[:batch, :keys, 0, :128]
    weights = cache.view(torch.float32).flatten()[: q.shape[:3].numel()].view(q.shape[:3])
    yield sw.select_keys(q, k, weights, 2, rows_mask(tokens, keys), backend=backend)
    pages = cache.view(torch.uint8).flatten()[: 2 * 64 * 132].view(2, 64, 1, 132)
    fp8, counts = rows.view(torch.float8_e4m3fn)[:batch, :tokens, :, :128], table[:batch, :tokens]
    yield sw.select_slots(fp8, pages, weights, table[:batch], counts, 2, backend=backend)


def changing(inputs, mask, seed):
    """Lengths, batch sizes and strides on both sides of every choice that the host code makes by them."""
    (q, _, cache, rows, table, lengths, _), draw = inputs, random.Random(seed)
    for _ in range(150):
        batch, tokens = draw.choice((1, 2)), draw.choice((1, 1, 2, 17, 64, 65, draw.randrange(1, 1000)))
        keys = draw.choice((1, 16, 255, 256, 512, draw.randrange(1, 1000), draw.randrange(1, 1000)))
        k = q[:batch, :keys]
        if draw.random() < 0.5:
            k = q.flatten()[: k.numel()].view(batch, 2, keys, 64).transpose(1, 2)
        yield sw.attention(q[:batch, :tokens], k, k, causal=True, backend=draw.choice(("hopper", "triton")))
        pages = table[:batch, : 3 if batch == 2 else draw.randint(1, 3)]
        yield from sw.mla_decode(rows[:batch, : draw.randint(1, 3)], cache, pages, lengths[:batch], scale=1.0)
        ragged = {"cu_seqlens_q": table[0, : batch + 1], "scale": 1.0}
        yield from sw.mla_decode(rows[0, : draw.randint(1, 3)], cache, pages, lengths[:batch], **ragged)
        yield from sw.paged_attention(q[0, :tokens], k, k, pages, lengths[:batch], cu_seqlens_q=table[0, : batch + 1])
        yield from selections(inputs, batch, 3 if batch == 2 else draw.randint(1, 3), draw.randint(1, 64), "hopper")


@functools.cache
def rows_mask(tokens, keys):
    return sw.masks.causal(tokens, keys)


def growing(inputs, mask, first):
    """One query on a cache that Transformers makes anew for each token."""
    q = inputs[0]
    for keys in range(first, 1000, 7):
        k = q.flatten()[: keys * 64].view(1, 1, keys, 64).transpose(1, 2)
        yield sw.attention(q[:1, :1], k, k, backend="hopper")
        yield sw.attention(q[:1, :1], k, k, rows_mask(1, keys), backend="hopper")


def others(inputs, mask):
    """These run ops of PyTorch's too."""
    q, wide, cache, rows, table, *_ = inputs
    leaf, odd = q.detach().requires_grad_(), wide[..., 1:65]
    for dout in (q, odd, q[:1, :1, :1, :1].expand_as(q)):
        yield from torch.autograd.grad(sw.attention(leaf, q, q, mask, backend="hopper"), leaf, dout)
    for x in (q, odd, wide[..., 8:72]):
        for backend in ("triton", "hopper"):
            yield sw.attention(x, x, x, dropout=0.5, seed=table[0, 0], backend=backend)
    yield sw.attention(odd, q, q, mask, backend="hopper")
    yield from sw.mla_decode(cache[:2, :3].transpose(1, 2), cache, table, table[:, 0], scale=1.0, backend="hopper")
    latents, indices = rows.detach().requires_grad_(), table[:, :, None]
    yield (out := sw.sparse_attention(latents, cache[:2], None, indices, backend="hopper"))
    yield from torch.autograd.grad(out, latents, rows[..., :512])
    for block in (1, 32):
        yield (out := sw.sparse_attention(leaf[:, :3], q, q, indices, block=block, backend="triton"))
        yield from torch.autograd.grad(out, leaf, q[:, :3])
    trained = latents[..., :128], cache[:2, :, 0, :128], rows[..., 0]
    pages, fp8 = table.new_zeros(2, 64, 1, 132, dtype=torch.uint8), rows[..., :128].to(torch.float8_e4m3fn)
    for backend in ("triton", "hopper"):
        sw.indexer_append(pages, rows[:, :, 0, :128], table, table, backend=backend)
        yield sw.select_slots(fp8, pages, trained[2], table, table[:, 0], 2, backend=backend)
        yield sw.select_keys(*trained, 2, backend=backend)
        yield (out := sw.indexer_loss(*trained, rows, cache[:2], indices, backend=backend))
        yield from torch.autograd.grad(out.sum(), latents)


def main(folder):
    library, loaded = install(folder)
    launches = []
    tracing.MISSES_PER_TRACE = 1
    # As on a device, where no check reads a value.
    page_checks.is_readable = paged_checks.is_readable = lambda tensor: False

    @_LISTENER
    def listen(config, handle, parameters):
        data = [ctypes.string_at(parameters[index], size) for index, size in enumerate(parameter_sizes(loaded[handle]))]
        words = [int.from_bytes(each[at : at + 8], "little") for each in data for at in range(0, len(each), 8)]
        launches.append((loaded[handle].name, handle, config[:7], words))

    def launches_of(calls):
        """On new tensors. An address is given as a place in an input or a result, or else as a buffer's number."""
        inputs, mask, named = draw(), sw.masks.causal(1000), []
        launches.clear()
        for result in calls(inputs, mask):
            known, buffers = [*inputs, mask._plan.data, result], {}

            def name(word, known=known, buffers=buffers):
                for index, x in enumerate(known):
                    if 0 <= word - x.data_ptr() < x.nbytes:
                        return f"tensor {index} + {word - x.data_ptr()}"
                return f"buffer {buffers.setdefault(word, len(buffers))}" if 2**40 < word < 2**48 else word

            named += [[*launch[:3], list(map(name, launch[3]))] for launch in launches]
            named.append([list(result.shape), str(result.dtype), result.requires_grad])
            launches.clear()
        if calls is others:
            # These free buffers on the way, which later ones may or may not reuse.
            return json.loads(re.sub(r'"buffer \d+"|"tensor 8 [^"]*"', '"buffer"', json.dumps(named)))
        return named

    def untraced(self, *arguments):
        return self.function(*arguments)

    def everything(seed):
        varied = (functools.partial(changing, seed=seed), functools.partial(growing, first=2 + seed))
        return [launch for calls in (traceable, *varied, others) for launch in launches_of(calls)]

    ctypes.c_void_p.in_dll(library, "listener").value = ctypes.cast(listen, ctypes.c_void_p).value
    refusing = {"side_effect": AssertionError("a known call took the long way")}
    # The registered op would write a tensor of its own, and copy that to `out`.
    with mock.patch.object(eager, "is_on", False), mock.patch("spanwise.paged._api.is_unobserved", return_value=True):
        report = {"through": everything(0)}
    with mock.patch.object(Traced, "__call__", untraced), mock.patch.object(JITFunction, "run", **refusing):
        report["past"] = everything(0)
    for _ in range(4):
        launches_of(traceable), launches_of(functools.partial(growing, first=5))
    with mock.patch.object(Launcher, "__call__", **refusing):
        launches_of(traceable), launches_of(functools.partial(growing, first=6))
    everything(1)
    report["traced"] = everything(0)
    print(json.dumps(report))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
