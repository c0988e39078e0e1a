"""ALiBi on one device, and across ranks."""

import functools
from unittest import mock

import pytest
import torch

import spanwise as sw
from tests.helpers import HOPPER, TORCH, TRITON, alibi_slopes, check, every_kernel, over, with_gradients
from tests.sharding import STRATEGIES, replayed

SMALL = TORCH._replace(dim=8, v_dim=4)


def test_the_weights_fall_with_the_distance_from_the_bottom_right_diagonal():
    q, k, v = torch.zeros(1, 2, 1, 4), torch.zeros(1, 4, 1, 4), torch.eye(4)[None, :, None]
    out, lse = sw.attention(q, k, v, alibi_slopes=torch.tensor([2.0]).log(), return_lse=True)
    weights = torch.tensor([[1 / 4, 1 / 2, 1, 1 / 2], [1 / 8, 1 / 4, 1 / 2, 1]])
    torch.testing.assert_close(lse[0, 0], weights.sum(1).log())
    torch.testing.assert_close(out[0, :, 0], weights / weights.sum(1, keepdim=True))


@pytest.mark.slow_except("torch-", "150-270-False-triton")
@every_kernel
@pytest.mark.parametrize(
    ("q_len", "k_len", "causal"), [(150, 270, False), (270, 150, True), (3, 600, True), (40, 9, False)]
)
def test_each_entry_and_head_has_its_slope(setup, q_len, k_len, causal):
    inputs = setup.inputs(q_len, k_len, batch=2, heads=4, kv_heads=2)
    check(setup, *inputs, causal=causal, alibi_slopes=alibi_slopes(2, 4, device=setup.device))


@pytest.mark.slow_except("torch-")
@over(TORCH, SMALL._replace(dtype=torch.float64), TRITON, HOPPER)
def test_with_a_mask_padding_sinks_and_a_loss_on_the_lse(setup):
    mask = sw.masks.documents([140, 20, 130], length=300, causal=False, device=setup.device)
    # A slice of a model's slopes, as tensor parallelism takes them.
    slopes = alibi_slopes(5, device=setup.device).to(setup.dtype)[1::2]
    check(setup, *setup.inputs(300, batch=2), mask, sinks=setup.randn(2), lse_loss=True, alibi_slopes=slopes)


@pytest.mark.slow_except("torch-")
@over(TORCH, TRITON._replace(dim=16))
def test_the_bias_follows_the_cap_whatever_the_scale(setup):
    options = {"alibi_slopes": alibi_slopes(2, device=setup.device), "dropout": 0.2, "seed": 3}
    for scale in (0.4, -0.4, 1e-37, 0.0):
        check(setup, *setup.inputs(70), scale=scale, softcap=1.5, **options)


@over(HOPPER)
def test_a_batch_of_short_rows_keeps_its_slopes_and_its_dropout_in_parts(setup):
    with mock.patch("spanwise.attention._hopper._passes._SHORT_SUM_ELEMENTS", 1):
        slopes = alibi_slopes(3, 2, device=setup.device)
        check(setup, *setup.inputs(20, batch=3), alibi_slopes=slopes, dropout=0.3, seed=2)


@pytest.mark.slow_except("torch-")
@over(SMALL, TRITON._replace(dim=16), HOPPER)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_count_global_positions(setup, strategy):
    mask = sw.masks.documents([250, 51], causal=False, device=setup.device)
    slopes, inputs = alibi_slopes(2, 4, device=setup.device), setup.inputs(301, batch=2, heads=4, kv_heads=2)
    check(setup, *inputs, mask, alibi_slopes=slopes, runner=replayed(3, strategy, "zigzag"))


def test_opcheck():
    q, k, v = (x.requires_grad_() for x in SMALL.inputs(9, 12))
    options = (0, 0.2, None, 0.0, q.dtype, False, None, True)
    alibi = (alibi_slopes(1, 2, 9), torch.arange(9))
    torch.library.opcheck(torch.ops.spanwise.attention, (q, k, v, None, None, None, *options, *alibi))


@pytest.mark.slow
@over(SMALL, HOPPER)
def test_compiles_whole_and_new_slopes_compile_nothing(setup):
    torch.compiler.reset()

    def layer(q, k, v, slopes):
        return sw.attention(q, k, v, causal=True, alibi_slopes=slopes, backend=setup.backend)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for turn, length in enumerate((90, 100, 120)):
        tensors, slopes = [x.requires_grad_() for x in setup.inputs(length)], alibi_slopes(2, device=setup.device)
        with torch.compiler.set_stance("fail_on_recompile" if turn == 2 else "default"):
            got = with_gradients(compiled, tensors, slopes)
        torch.testing.assert_close(got, with_gradients(layer, tensors, slopes))


@pytest.mark.hardware
@over(HOPPER)
def test_a_repeated_call_and_a_graph_follow_their_slopes(setup):
    inputs, slopes = setup.inputs(200), alibi_slopes(2, device="cuda")
    call = functools.partial(sw.attention, *inputs, backend=setup.backend)
    for _ in range(4):
        call(), call(alibi_slopes=slopes)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call(alibi_slopes=slopes)
    slopes.mul_(3)
    graph.replay()
    assert torch.equal(out, check(setup, *inputs, alibi_slopes=slopes)["out"])


def test_vmap_over_the_slopes():
    (q, k, v), slopes = SMALL.inputs(7), alibi_slopes(3, 2)
    gradient = torch.func.grad(lambda q, slopes: sw.attention(q, k, v, alibi_slopes=slopes).square().sum())
    torch.testing.assert_close(
        torch.vmap(gradient, (None, 0))(q, slopes), torch.stack([gradient(q, each) for each in slopes])
    )


@pytest.mark.parametrize(
    ("error", "message", "slopes"),
    [
        (TypeError, "alibi_slopes must be a tensor, not list", [0.5, 0.25]),
        (TypeError, "alibi_slopes is torch.int64", torch.ones(2, dtype=torch.int64)),
        (ValueError, r"shape \[2, 3\], and must be \[heads 2\] or \[batch 3, heads 2\]", torch.ones(2, 3)),
        (ValueError, "alibi_slopes is on meta", torch.ones(2, device="meta")),
        (ValueError, "alibi_slopes requires a gradient", torch.ones(2, requires_grad=True)),
    ],
)
def test_bad_slopes_are_named(error, message, slopes):
    with pytest.raises(error, match=message):
        sw.attention(*SMALL.inputs(5, batch=3), alibi_slopes=slopes)
