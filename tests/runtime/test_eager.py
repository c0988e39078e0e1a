"""An eager call skips its registered op and runs a trace, and nothing but its time shows it."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import spanwise as sw
from spanwise._runtime import eager
from spanwise._runtime.eager import is_plain, is_unobserved
from spanwise._runtime.launcher import Launcher
from tests.helpers import HOPPER, TRITON, check, over, pooled, with_gradients


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


class Subclass(torch.Tensor):
    pass


def test_whatever_could_tell_gets_the_registered_op():
    x = torch.zeros(2)
    assert is_unobserved(x, None, torch.nn.Parameter(x))
    assert not any(map(is_unobserved, (x.to("meta"), x.as_subclass(Subclass), x._neg_view())))
    for context in (Passing(), torch.profiler.profile(), torch.device("cpu")):
        with context:
            assert not is_unobserved(x)
    torch.vmap(lambda y: pytest.fail("under vmap") if is_unobserved(y) else y)(x)


def test_the_off_switch_sends_every_call_to_its_registered_op():
    program = (
        "import torch, spanwise as sw; q = torch.ones(1, 2, 1, 8, requires_grad=True); "
        "print(type(sw.attention(q, q, q).grad_fn))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"SPANWISE_FAST_PATH": "0"}, capture_output=True
    )
    q = torch.ones(1, 2, 1, 8, requires_grad=True)
    assert b"spanwise_attention_default" in done.stdout, done.stderr
    assert "spanwise_attention_default" not in str(type(sw.attention(q, q, q).grad_fn))


def test_autocast_and_autograd_get_the_whole_call():
    x, leaf = torch.zeros(2), torch.zeros(2, requires_grad=True)
    assert is_plain(x, None) and not is_plain(x, leaf) and not is_plain(x, [0.0])
    with torch.no_grad():
        assert is_plain(leaf)
    for context in (torch.autocast("cpu"), forward_ad.dual_level()):
        with context:
            assert not is_plain(x)


@over(TRITON._replace(on="cuda"), HOPPER)
@pytest.mark.hardware
@pytest.mark.parametrize(("q_len", "heads"), [(1, 2), (1200, 2), (1200, 32)])
def test_traced_attention_is_right_on_new_tensors_masks_and_streams(setup, q_len, heads):
    def draw(cut):
        mask = sw.masks.documents([cut, 1200 - cut], device="cuda").rows(1200 - q_len, 1200)
        return setup.inputs(q_len, 1200, heads=heads, kv_heads=2), mask

    call = functools.partial(sw.attention, backend=setup.backend)
    for cut in range(4):
        tensors, mask = draw(cut)
        call(*tensors, mask)
        with_gradients(call, [x.requires_grad_() for x in tensors], mask)
    tensors, mask = draw(700)
    expected, stream = check(setup, *tensors, mask)["out"], torch.cuda.Stream()
    torch.cuda.synchronize()
    with mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not traced")), torch.cuda.stream(stream):
        assert torch.equal(call(*tensors, mask), expected)
        assert torch.equal(call(tensors[0].requires_grad_(), *tensors[1:], mask), expected)
        with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = call(*tensors, mask)
        graph.replay()
        assert torch.equal(captured, expected)


@over(TRITON._replace(on="cuda"), HOPPER)
@pytest.mark.hardware
@pytest.mark.parametrize(
    ("heads", "kv_heads", "has_sinks"), [(2, 2, False), (16, 16, False), (4, 1, False), (2, 2, True)]
)
def test_a_repeated_backward_is_right_on_new_tensors_and_masks(setup, heads, kv_heads, has_sinks):
    """Those that end with ops of PyTorch's, to sum a group's gradients or the sinks', must not be traced."""
    for cut in (100, 300, 500, 700, 900):
        mask, tensors = (
            sw.masks.documents([cut, 1200 - cut], device="cuda"),
            setup.inputs(1200, heads=heads, kv_heads=kv_heads),
        )
        is_traced = cut == 900 and heads == kv_heads and not has_sinks
        refusing = mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not traced"))
        with refusing if is_traced else contextlib.nullcontext():
            for pool in pooled(setup) if has_sinks else [None]:
                check(setup, *tensors, mask, sinks=setup.randn(heads).float() if has_sinks else None, pool=pool)


@over(TRITON._replace(on="cuda"), HOPPER)
@pytest.mark.hardware
def test_traced_mla_follows_new_lengths_and_indices(setup):
    def calls():
        q, cache = setup.randn(2, 1, 16, 576), setup.randn(40, 64, 1, 576)
        table = torch.randperm(40, dtype=torch.int32, device="cuda").view(2, 20)
        lengths, indices = (torch.randint(1280, size, dtype=torch.int32, device="cuda") for size in ((2,), (2, 1, 500)))
        options = {"scale": 0.04, "backend": setup.backend}
        return *sw.mla_decode(q, cache, table, lengths, **options), *sw.mla_sparse(q, cache, indices, **options)

    torch.manual_seed(1)
    with Passing():
        expected = calls()
    for _ in range(3):
        calls()
    torch.manual_seed(1)
    with mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not traced")):
        assert all(map(torch.equal, calls(), expected))


@over(TRITON._replace(on="cuda"), HOPPER)
@pytest.mark.hardware
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_growing_cache_is_traced_and_gives_the_bits_of_the_slow_path(setup, is_padded):
    def step(keys):
        q, k, v = setup.inputs(1, keys, batch=2, heads=8, kv_heads=2)
        k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
        kept = torch.arange(keys, device="cuda") >= torch.tensor([[0], [keys // 3]], device="cuda")
        mask = sw.Mask.from_dense(kept[:, None, None]) if is_padded else None
        return functools.partial(sw.attention, q, k, v, mask, return_lse=True, backend=setup.backend)

    for keys in (*range(100, 104), *range(300, 304), *range(600, 604)):
        step(keys)()
    for keys in (105, 255, 256, 511, 512, 777, 2049):
        call = step(keys)
        with mock.patch.object(eager, "is_on", False):
            expected = call()
        with mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not traced")):
            assert all(map(torch.equal, call(), expected))


@over(HOPPER)
@pytest.mark.hardware
def test_a_trace_runs_in_a_new_thread_and_makes_its_device_current(setup):
    call = functools.partial(sw.attention, causal=True, scale=0.123, backend=setup.backend)
    tensors = setup.inputs(200)
    # Every second look finds another device, as on a machine with several.
    with mock.patch("torch.accelerator.current_device_index", side_effect=itertools.cycle((1, 0))) as looks:
        expected = call(*tensors)
        for _ in range(2):
            call(*tensors)
        looks.reset_mock()
        copies = [x.clone() for x in tensors]
        with mock.patch.object(Launcher, "__call__", side_effect=AssertionError), ThreadPoolExecutor() as pool:
            assert torch.equal(pool.submit(call, *copies).result(), expected)
    assert looks.call_count == 2
