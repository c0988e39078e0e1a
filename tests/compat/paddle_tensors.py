"""Tests with Paddle's tensors. `test_from_paddle.py` runs this file in a process of its own."""

import gc
import inspect
import itertools
import weakref

import paddle
import pytest
import torch
from paddle.distributed.fleet.utils import recompute

import spanwise as sw
from spanwise.compat import fast_hadamard_transform, flashinfer
from spanwise.compat._paddle_bridge import takes_paddle
from spanwise.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from spanwise.compat.paddle import flashmask_attention
from spanwise.compat.sdpa import scaled_dot_product_attention
from spanwise.compat.torch_npu import npu_all_gather_base_mm
from tests.compat.fusion_problems import PATTERNS, Fusion
from tests.compat.paddle_problems import CASES, Problem, in_paddle, in_torch, manuals_example
from tests.compat.test_flashinfer import any_bits, assert_exchanged, on_ranks


def leaves(*shape):
    tensors = [paddle.randn(shape) for _ in range(3)]
    for x in tensors:
        x.stop_gradient = False
    return tensors


def assert_same_from_paddle(function, *args, **kwargs):
    def convert(x):
        return in_paddle(x) if torch.is_tensor(x) else x

    got = function(*map(convert, args), **{name: convert(x) for name, x in kwargs.items()})
    expected = function(*args, **kwargs)
    assert type(got) is type(expected)
    torch.testing.assert_close([in_torch(x) for x in got], list(expected), atol=0, rtol=0)


def test_the_signature_is_paddles_with_group():
    theirs, ours = (
        [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (paddle.nn.functional.flashmask_attention, flashmask_attention)
    )
    assert ours[: len(theirs)] == theirs and ours[-1] == ("group", inspect.Parameter.KEYWORD_ONLY, None)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    problem = Problem(CASES[name])
    problem.check(problem.solve_in_paddle())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nothing_is_copied_on_the_way_in_or_out(dtype):
    seen = {}

    @takes_paddle
    def double(x):
        out = x * 2
        seen.update(x=(x.data_ptr(), list(x.stride())), out=out.data_ptr())
        x.register_hook(lambda grad: seen.update(dx=grad.data_ptr()))
        out.register_hook(lambda grad: seen.update(dout=grad.data_ptr()))
        return out

    view = leaves(4, 3, 8)[0].astype(dtype)[:, 1]
    out, theirs = double(view), {}
    out.register_hook(lambda grad: theirs.update(dout=grad.data_ptr()))
    view.register_hook(lambda grad: theirs.update(dx=grad.data_ptr()))
    out.astype("float32").sum().backward()
    assert seen == {"x": (view.data_ptr(), [24, 1]), "out": out.data_ptr(), **theirs}


def test_a_model_gets_the_gradients_of_paddles_own_operations():
    """Views of one fused tensor, a reversed view, one tensor in two roles, and results that are used twice."""
    layer, x = paddle.nn.Linear(16, 32), paddle.randn([2, 11, 16])

    def plain(q, k, v, causal):
        scores = paddle.einsum("bihd,bjhd->bhij", q, k) * 8**-0.5 + paddle.full([11, 11], -1e9).triu(1)
        return paddle.einsum("bhij,bjhd->bihd", paddle.nn.functional.softmax(scores), v)

    def gradients(attend):
        fused = layer(x).reshape([2, 11, 2, 2, 8])
        q, kv = fused[:, :, 0], fused[:, :, 1]
        first = attend(q, kv, kv, causal=True)
        loss = (attend(first, kv[:, ::-1], q, causal=True) * first).sum()
        return [in_torch(grad) for grad in paddle.grad(loss, layer.parameters())]

    torch.testing.assert_close(gradients(flashmask_attention), gradients(plain), atol=1e-4, rtol=1e-5)


def test_gradients_go_only_where_they_are_asked_for_and_add_up():
    q, k, v = leaves(1, 9, 2, 8)
    k.stop_gradient = True
    for _ in range(2):
        _, lse, pair = flashmask_attention(q, k, v, return_softmax_lse=True, return_seed_offset=True)
        lse.sum().backward()
    ours = in_torch(q).requires_grad_()
    sw.attention(ours, in_torch(k), in_torch(v), return_lse=True)[1].sum().backward()
    torch.testing.assert_close(in_torch(q.grad), 2 * ours.grad)
    assert k.grad is None and not in_torch(v.grad).any() and pair.stop_gradient


def test_paddles_grad_mode_decides_and_not_torchs():
    tensors = leaves(1, 9, 2, 8)
    with paddle.no_grad():
        assert flashmask_attention(*tensors).stop_gradient
    with torch.inference_mode():
        flashmask_attention(*tensors).sum().backward()
    assert all(in_torch(x.grad).any() for x in tensors)


def test_paddles_autocast_is_followed(monkeypatch):
    """Paddle will not turn it on for a CPU."""
    monkeypatch.setattr(paddle, "is_autocast_enabled", lambda: True)
    monkeypatch.setattr(paddle, "get_autocast_dtype", lambda: "bfloat16")
    q, k, v = leaves(1, 9, 2, 8)
    out = flashmask_attention(q, k, v.astype("bfloat16"))
    out.astype("float32").sum().backward()
    assert out.dtype == paddle.bfloat16 and q.grad.dtype == paddle.float32


@pytest.mark.parametrize("name", ["query", "key", "value", "a result"])
def test_a_change_in_place_before_the_backward_raises(name):
    tensors = [x * 1 for x in leaves(1, 9, 2, 8)]
    out = flashmask_attention(*tensors)
    loss = out.sum()
    dict(zip(("query", "key", "value", "a result"), (*tensors, out), strict=True))[name].detach()[0].scale_(2)
    with pytest.raises(OSError, match=f"{name} of flashmask_attention changed in place"):
        loss.backward()


def test_indices_may_be_refilled_before_the_backward():
    tensors, indices = leaves(1, 9, 2, 8), paddle.full([1, 1, 9, 1], 6, "int32")
    first, second = (flashmask_attention(*tensors, indices, causal=True).sum() for _ in range(2))
    expected = paddle.grad(first, tensors)
    indices.zero_()
    torch.testing.assert_close(*([in_torch(x) for x in grads] for grads in (paddle.grad(second, tensors), expected)))


@pytest.mark.parametrize("index", [0, 1])
def test_a_second_backward_raises_where_paddle_would_crash(index):
    results = flashmask_attention(*leaves(1, 9, 2, 8), return_softmax_lse=True)
    results[0].sum().backward(retain_graph=True)
    with pytest.raises(OSError, match="only once"):
        results[index].sum().backward()


def test_second_derivatives_raise():
    tensors = leaves(1, 9, 2, 8)
    with pytest.raises(OSError, match="first derivatives only"):
        paddle.grad(flashmask_attention(*tensors).sum(), tensors, create_graph=True)


@pytest.mark.parametrize("goes_backward", [False, True])
def test_the_graph_is_freed_without_the_collector(goes_backward):
    seen = []
    square = takes_paddle(lambda x: seen.append(weakref.ref(x)) or x * x)
    gc.disable()
    try:
        out = square(leaves(5)[0])
        assert seen[0]() is not None
        if goes_backward:
            out.sum().backward()
        else:
            del out
        assert seen[0]() is None
    finally:
        gc.enable()


def test_dropout_follows_paddles_generators():
    tensors = leaves(1, 30, 2, 8)

    def dropped(seed, **options):
        paddle.seed(seed)
        return in_torch(flashmask_attention(*tensors, dropout=0.5, **options))

    assert torch.equal(dropped(1), dropped(1)) and not torch.equal(dropped(1), dropped(2))
    out, pair = flashmask_attention(*tensors, dropout=0.5, return_seed_offset=True)
    assert torch.equal(dropped(3, fixed_seed_offset=pair), in_torch(out))

    for name in ("one", "twin"):
        paddle.framework.random.set_random_seed_generator(name, 5)
    first = dropped(1, rng_name="one")
    assert torch.equal(first, dropped(2, rng_name="twin")) and not torch.equal(first, dropped(1, rng_name="one"))
    with pytest.raises(ValueError, match="rng_name is 'other'"):
        dropped(1, rng_name="other")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_drops_the_same_weights(use_reentrant):
    def attend(*tensors):
        return flashmask_attention(*(x * x for x in tensors), dropout=0.5)

    def gradients(call):
        paddle.seed(1)
        tensors = leaves(1, 30, 2, 8)
        call(*tensors).sum().backward()
        return [in_torch(x.grad) for x in tensors]

    again = gradients(lambda *tensors: recompute(attend, *tensors, use_reentrant=use_reentrant))
    torch.testing.assert_close(again, gradients(attend))


def test_tensors_that_cannot_be_shared_are_named():
    q, k, v = (x.detach() for x in leaves(1, 9, 2, 8))
    released = v.clone()
    released._clear_dataptr()
    for bad, error, cause in [
        (in_torch(v), TypeError, "value is a torch tensor among Paddle's"),
        (v.to_sparse_coo(4), TypeError, "value is a sparse"),
        (released, ValueError, "value has no memory"),
        (v[0], ValueError, "needs 4 axes"),
    ]:
        with pytest.raises(error, match=cause):
            flashmask_attention(q, k, bad)


def test_empty_tensors():
    q, k = leaves(1, 5, 2, 8)[0], paddle.zeros([1, 0, 2, 8])
    out = flashmask_attention(q, k, k)
    out.sum().backward()
    assert out.shape == q.grad.shape == q.shape and not in_torch(out).any() and not in_torch(q.grad).any()
    assert flashmask_attention(k, q, q).shape == k.shape


@pytest.mark.parametrize("is_dense", [False, True])
def test_sdpa(is_dense):
    tensors, mask = leaves(2, 3, 9, 8), sw.masks.documents([4, 5])
    out = scaled_dot_product_attention(*tensors, in_paddle(mask.to_dense()) if is_dense else mask)
    (out * out).sum().backward()
    ours = [in_torch(x).requires_grad_() for x in tensors]
    expected = torch.nn.functional.scaled_dot_product_attention(*ours, mask.to_dense())
    (expected * expected).sum().backward()
    got = [in_torch(x) for x in (out + 0, *(x.grad for x in tensors))]
    torch.testing.assert_close(got, [expected, *(x.grad for x in ours)])


def test_flash_mla():
    q, cache = torch.randn(2, 2, 4, 576).bfloat16(), torch.randn(4, 64, 1, 576).bfloat16()
    table, lengths = torch.tensor([[2, 0], [1, 3]]).int(), torch.tensor([100, 0]).int()
    indices, metadata = torch.randint(-1, 256, (2, 2, 20)).int(), get_mla_metadata(in_paddle(lengths), 8, 1)
    assert_same_from_paddle(flash_mla_with_kvcache, q, cache, table, lengths, 512, *metadata, causal=True)
    sparse = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": torch.randn(4)}
    for dtype in (torch.uint8, torch.float8_e4m3fn):
        fp8 = sw.quantize_mla_cache(cache).view(dtype)
        assert_same_from_paddle(flash_mla_with_kvcache, q, fp8, None, None, 512, *metadata, **sparse)
    assert_same_from_paddle(flash_mla_sparse_fwd, q[0], cache[0], indices[0, :, None], 0.1)


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_flashinfers_grid(size):
    workspace = paddle.full([size, flashinfer.decode_cp_a2a_workspace_size(size) // 8], 77, "int64")
    for rank in range(size):
        assert flashinfer.decode_cp_a2a_init_workspace(workspace, rank, size, timeout=60) is None
    grid = itertools.product([0, 1, 16, 64, 128], [128, 256], [2, 4], [torch.float16, torch.bfloat16])
    for batch, dim, stats, dtype in grid:
        everyone = [any_bits(size, (batch,), *each, "cpu") for each in ((dim, dtype), (stats, torch.float32))]
        messages = [[in_paddle(x[rank]) for x in everyone] for rank in range(size)]

        def work(rank, messages=messages):
            return flashinfer.decode_cp_a2a_alltoall(*messages[rank], workspace, rank, size)

        assert_exchanged([map(in_torch, results) for results in on_ranks(work, size, "cpu")], everyone)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_flashinfers_all_reduce_fills_paddles_tensors(pattern):
    workspace = flashinfer.create_allreduce_fusion_workspace("auto", 1, 0, 5, 640, paddle.bfloat16)
    assert workspace.is_buffer_size_sufficient(1, 5, 640, paddle.bfloat16)
    Fusion(pattern, 1, 5, 640, torch.bfloat16, weight_bias=1.0).check_from_paddle(0, workspace)


def test_torch_npu_with_one_of_paddles_dtypes():
    tensors = {"x1": torch.randint(-10, 10, (4, 32)).char(), "x2": torch.randint(-10, 10, (32, 8)).char()}
    tensors["x2_scale"], options = torch.randn(1, 8), {"hcom": None, "world_size": 1, "gather_output": False}
    theirs = {name: in_paddle(x) for name, x in tensors.items()}
    got = npu_all_gather_base_mm(**theirs, **options, output_dtype=paddle.float16)
    expected = npu_all_gather_base_mm(**tensors, **options, output_dtype=torch.float16)
    torch.testing.assert_close([in_torch(x) for x in got], expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", fast_hadamard_transform.__all__)
def test_fast_hadamard_transform(name):
    transform, (x, dout) = getattr(fast_hadamard_transform, name), torch.randn(2, 3, 100)
    theirs = in_paddle(x)
    theirs.stop_gradient = False
    got = transform(theirs, paddle.to_tensor(0.5))
    got.backward(in_paddle(dout))
    expected = transform(x.requires_grad_(), 0.5)
    assert torch.equal(in_torch(got), expected)
    assert torch.equal(in_torch(theirs.grad), torch.autograd.grad(expected, x, dout)[0])


def test_the_manuals_example_for_one_process():
    exec(manuals_example(0), {})
