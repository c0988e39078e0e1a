"""Sharded attention under opcheck, compile, checkpointing and CUDA graphs, on two real ranks."""

import functools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import spanwise as sw
from spanwise._runtime import handles
from spanwise.context_parallel._ring import Ring
from spanwise.testing._replay import replay_links
from tests.helpers import HOPPER, TORCH, over, with_gradients
from tests.sharding import STRATEGIES


def shards(setup, placement):
    return [placement.shard(x).requires_grad_() for x in setup.inputs(placement.length)]


def _opcheck(setup):
    mask = sw.masks.documents([30, 11], device=setup.device)
    placement = sw.place(mask, dist.group.WORLD)
    (q, k, v), sinks = shards(setup, placement), torch.randn(2, device=setup.device, requires_grad=True)
    call = (q, k, v, placement._handle, mask._handle, sinks, None, False, False, 0.2, None, 0.0, q.dtype, False)
    torch.library.opcheck(torch.ops.spanwise.sharded_attention, (*call, setup.backend))
    torch.library.opcheck(torch.ops.spanwise.unshard, (q, placement._handle, placement.positions, 1, 41))


def _compiled(setup, strategy):
    torch.compiler.reset()

    def layer(q, k, v, first, second, placement):
        outs = [sw.attention(q, k, v, mask, placement=placement, backend=setup.backend) for mask in (first, second)]
        return placement.unshard(torch.cat(outs, 2))

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for turn, length in enumerate((150, 300, 301, 57)):
        full = sw.masks.documents([30 + turn, length - 30 - turn], device=setup.device)
        masks = [full, full & sw.masks.window(length, 9, device=setup.device)][:: (-1) ** turn]
        placement = sw.place(masks, dist.group.WORLD, strategy=strategy)
        tensors = shards(setup, placement)
        with torch.compiler.set_stance("fail_on_recompile" if turn >= 2 else "default"):
            got = with_gradients(compiled, tensors, *masks, placement)
        torch.testing.assert_close(got, with_gradients(layer, tensors, *masks, placement))


def _checkpointed(setup, saves_attention):
    saved = [torch.ops.spanwise.sharded_attention.default] if saves_attention else []
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    with torch.inference_mode():
        mask = sw.masks.documents([100, 40], causal=False, device=setup.device)
        placement = sw.place(mask, dist.group.WORLD, strategy="ring")
    tensors = shards(setup, placement)

    def layer(q, k, v):
        return sw.attention(q * 2, k, v, mask, causal=True, placement=placement, backend=setup.backend).sin()

    with mock.patch.object(Ring, "forward", autospec=True, side_effect=Ring.forward) as forward:
        got = with_gradients(functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts), tensors)
    assert forward.call_count == (1 if saves_attention else 2)
    torch.testing.assert_close(got, with_gradients(layer, tensors))


def _under_the_tools(rank, setup):
    torch.manual_seed(0)
    _opcheck(setup)
    for strategy in ("ring", "heads"):
        _compiled(setup, strategy)
    for saves_attention in (True, False):
        _checkpointed(setup, saves_attention)


@pytest.mark.slow
@over(TORCH._replace(dim=8), HOPPER)
def test_opcheck_compile_and_checkpointing(rank_pool, setup):
    rank_pool.run(_under_the_tools, 2, setup, device=setup.device)


def _captured(rank, setup):
    mask = sw.masks.documents([500, 100], device="cuda")
    for strategy in STRATEGIES:
        placement = sw.place(mask, dist.group.WORLD, strategy=strategy)
        call = functools.partial(sw.attention, mask=mask, placement=placement, backend=setup.backend)
        tensors = shards(setup, placement)
        with_gradients(call, tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            captured = with_gradients(call, tensors)
            with pytest.raises(ValueError, match="bind"):
                placement.bind(mask)
        for _ in range(2):
            for x in tensors:
                x.detach().normal_()
            graph.replay()
            torch.cuda.synchronize()
            torch.testing.assert_close(captured, with_gradients(call, tensors))
    with pytest.raises(ValueError, match="capture again"):
        mask.copy_(sw.masks.causal(600))
    plans = weakref.ref(handles.resolve(mask._handle))
    del mask, call
    assert plans() is not None


@pytest.mark.slow
@over(HOPPER)
def test_a_cuda_graph_holds_the_transfers(setup):
    sw.testing.run_ranks(_captured, 2, setup, device="cuda", timeout=600)


@over(HOPPER)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_call_never_waits_for_the_device(setup, strategy):
    mask = sw.masks.documents([900, 300], device="cuda")
    placement = sw.place(mask, replay_links(4, "cuda")[1], strategy=strategy)
    placement.bind(None, causal=True)
    call = functools.partial(sw.attention, placement=placement, backend=setup.backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with_gradients(call, shards(setup, placement), mask)
        with_gradients(functools.partial(call, causal=True), shards(setup, placement))
        with pytest.raises(RuntimeError, match="synchronizing"):
            sw.place(mask, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
