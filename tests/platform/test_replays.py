"""A repeated call is replayed, and nothing but its time shows it."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import spanwise as sw
from spanwise._runtime.eager import is_plain, is_unobserved
from spanwise._runtime.launcher import Launcher
from spanwise._runtime.tracing import Replayed, allocate, note_launch
from tests.helpers import HOPPER, TRITON, check, over, pooled, with_gradients


def test_a_replay_launches_on_its_own_tensors_and_buffers():
    launches = []

    def work(x, y, size):
        out, scratch = (allocate(x, size, dtype=torch.float32) for _ in range(2))
        note_launch(lambda *arguments: launches.append(arguments), (x, (y, size), out, scratch))
        return out

    replayed, x, y = Replayed(work), torch.zeros(4), torch.zeros(4)
    for _ in range(2):
        replayed((x, x), (3,))
    assert launches == []
    out = replayed((x, y), (3,))
    [(*given, scratch)] = launches
    assert given == [x.data_ptr(), (y.data_ptr(), 3), out.data_ptr()] and scratch not in (0, out.data_ptr())


def test_a_replay_gives_an_inference_tensor_only_in_inference_mode():
    def work(x):
        note_launch(lambda *arguments: None, (out := allocate(x, 1, dtype=x.dtype),))
        return out

    replayed, x = Replayed(work), torch.zeros(1)
    for is_on in (True, True, True, False, True):
        with torch.inference_mode(is_on):
            assert replayed((x,), ()).is_inference() == is_on


@pytest.mark.parametrize("fault", ["a view", "a result of its own", "an unbuilt kernel", "a mutable option"])
def test_a_call_that_does_more_than_launch_is_not_replayed(fault):
    def work(x, option):
        out = allocate(x, 1, dtype=x.dtype)
        note_launch(None if fault == "an unbuilt kernel" else pytest.fail, (x[1:] if fault == "a view" else x, out))
        return out + 1 if fault == "a result of its own" else out

    call = mock.Mock(wraps=work)
    replayed, option = Replayed(call), torch.ones(()) if fault == "a mutable option" else 1
    for _ in range(5):
        replayed((torch.zeros(4),), (option,))
    assert call.call_count == 5


def test_a_call_that_differs_in_anything_is_not_replayed():
    def work(x, y, option):
        note_launch(lambda *arguments: None, (out := allocate(x, 1, dtype=x.dtype),))
        return out

    call = mock.Mock(wraps=work)
    replayed, x = Replayed(call), torch.zeros(2, 2)
    for _ in range(5):
        replayed((x, None), (1,))
    assert call.call_count == 2
    changed = [(y, None) for y in (x[:1], x.T, x.int(), torch.zeros(5)[1:].view(2, 2))] + [(x, x)]
    for tensors, option in [*((each, 1) for each in changed), *(((x, None), each) for each in (2, True, 1.0, [1]))]:
        call.reset_mock()
        replayed(tensors, (option,))
        assert call.called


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
def test_replayed_attention_is_right_on_new_tensors_masks_and_streams(setup, q_len, heads):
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
    with mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not replayed")), torch.cuda.stream(stream):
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
    """Those that end with ops of PyTorch's, to sum a group's gradients or the sinks', must not be replayed."""
    for cut in (100, 300, 500, 700, 900):
        mask, tensors = (
            sw.masks.documents([cut, 1200 - cut], device="cuda"),
            setup.inputs(1200, heads=heads, kv_heads=kv_heads),
        )
        is_replayed = cut == 900 and heads == kv_heads and not has_sinks
        refusing = mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not replayed"))
        with refusing if is_replayed else contextlib.nullcontext():
            for pool in pooled(setup) if has_sinks else [None]:
                check(setup, *tensors, mask, sinks=setup.randn(heads).float() if has_sinks else None, pool=pool)


@over(TRITON._replace(on="cuda"), HOPPER)
@pytest.mark.hardware
def test_replayed_mla_follows_new_lengths_and_indices(setup):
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
    with mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not replayed")):
        assert all(map(torch.equal, calls(), expected))
