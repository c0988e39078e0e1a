"""`flashmask_attention` with torch tensors. Paddle's tensors and groups are in `test_from_paddle.py`."""

import os
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import spanwise as sw
from spanwise.compat import _paddle_groups
from spanwise.compat._paddle_bridge import takes_paddle
from spanwise.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache
from spanwise.compat.paddle import flashmask_attention
from tests.compat.paddle_problems import CASES, Case, Problem
from tests.helpers import DEVICES


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, device):
    problem = Problem(CASES[name])
    problem.check(problem.solve_in_torch(device=device))


@pytest.mark.filterwarnings("error:flashmask_attention reads")
@pytest.mark.parametrize("rank", [0, -1])
def test_a_stand_in_for_one_rank_is_the_local_call(rank):
    problem = Problem(CASES["causal-2"])
    problem.check(problem.solve_in_torch(group=SimpleNamespace(id=100, rank=rank, nranks=1)))


@pytest.mark.parametrize(("q_len", "k_len"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(q_len, k_len):
    q, k = torch.randn(1, q_len, 2, 8), torch.randn(1, k_len, 2, 8)
    masks = {"block_mask": torch.ones(1, 1, q_len // 5, k_len // 5).int(), "causal": True}
    out, lse = flashmask_attention(q, k, k, torch.ones(1, 1, k_len, 1).int(), **masks, return_softmax_lse=True)
    assert torch.equal(out, torch.zeros_like(q)) and torch.equal(lse, torch.full((1, 2, q_len), -torch.inf))


def test_the_returned_seed_and_offset_repeat_the_dropout():
    x = torch.randn(3, 1, 30, 2, 8)
    results = flashmask_attention(*x, dropout=0.5, return_softmax_lse=True, return_seed_offset=True, name="layer")
    out, _, pair = results
    assert isinstance(results, list) and pair.dtype == torch.int64
    assert torch.equal(flashmask_attention(*x, dropout=0.5, fixed_seed_offset=pair), out)
    for other in (None, pair + torch.tensor([1, 0]), pair + torch.tensor([0, 1]), pair + torch.tensor([1, -1])):
        assert not torch.equal(flashmask_attention(*x, dropout=0.5, fixed_seed_offset=other), out)
    assert torch.equal(flashmask_attention(*x, dropout=0.5, training=False), sw.attention(*x))


def ints(*shape, fill=1):
    return torch.full(shape, fill, dtype=torch.int32)


TWO_RANKS = SimpleNamespace(id=7, rank=1, nranks=2)


@pytest.mark.parametrize(
    ("indices", "options", "error", "cause"),
    [
        (ints(2, 1, 9, 1), {}, ValueError, "causal=False takes 2 or 4"),
        (ints(2, 1, 9, 4), {"causal": True}, ValueError, "causal=True takes 1 or 2"),
        (ints(2, 1, 8, 2), {}, ValueError, "has 8 keys on axis 2, and needs key's 9"),
        (
            ints(2, 1, 9, 2),
            {"group": TWO_RANKS},
            ValueError,
            "has 9 keys on axis 2, and needs 18: key's 9 tokens times",
        ),
        (ints(3, 1, 9, 2), {}, ValueError, "startend_row_indices has batch size 3"),
        (ints(2, 3, 9, 2), {}, ValueError, "startend_row_indices has 3 heads"),
        (ints(2, 9, 2), {}, ValueError, "startend_row_indices has shape"),
        (ints(2, 1, 9, 2).float(), {}, TypeError, "startend_row_indices is torch.float32"),
        (ints(2, 1, 9, 2, fill=-1), {}, ValueError, "at least 0"),
        (ints(2, 1, 9, 2), {"window_size": 3}, ValueError, "both given"),
        (None, {"window_size": (1, 2, 3)}, ValueError, "one number or"),
        (None, {"window_size": (-1, 2)}, ValueError, "window_size is -1"),
        (None, {"block_mask": ints(2, 1, 2, 1)}, ValueError, "query_blocks 1, key_blocks 1"),
        (None, {"block_mask": ints(2, 1, 1, 1, fill=2)}, ValueError, "1 to keep a block"),
        (None, {"key_order": "local"}, ValueError, "key_order is 'local', and must be 'rank' or 'local_last'"),
        (None, {"dropout": 1.0}, ValueError, "dropout is 1.0"),
        (None, {"fixed_seed_offset": ints(3)}, ValueError, "fixed_seed_offset has shape"),
        (None, {"dropout": 0.1, "rng_name": "local"}, ValueError, "no named generators"),
        (None, {"group": SimpleNamespace(id=7, rank=-1, nranks=2)}, ValueError, "does not hold this process"),
        (None, {"group": "world"}, TypeError, "group must be"),
    ],
)
def test_bad_arguments_are_named(indices, options, error, cause):
    with pytest.raises(error, match=cause):
        flashmask_attention(torch.zeros(2, 9, 4, 8), *torch.zeros(2, 2, 9, 2, 8), indices, **options)


def test_it_compiles_whole():
    problem = Problem(CASES["dropout"])
    problem.check(problem.solve_in_torch(call=compiled(flashmask_attention)))


def test_the_bridged_mla_calls_compile_whole():
    q, cache, indices = torch.randn(1, 1, 2, 576), torch.randn(1, 8, 1, 576), ints(1, 1, 1, fill=5)
    for call, arguments in [
        (flash_mla_with_kvcache, (q, cache, ints(1, 1, fill=0), ints(1, fill=7), 512, None)),
        (flash_mla_sparse_fwd, (q[0], cache[0], indices, 0.1)),
    ]:
        torch.testing.assert_close(compiled(call)(*arguments), call(*arguments))


def test_bridged_functions_do_not_share_a_limit_of_recompiles():
    with torch._dynamo.config.patch(recompile_limit=1):
        for function in (lambda x: x + 1, lambda x: x * 3):
            assert torch.compile(takes_paddle(function), fullgraph=True, backend="eager")(torch.ones(())) == function(1)


RANK_CASES = [*CASES.values(), Case(True, 2, 150, 150, dtype=torch.bfloat16)]


def _on_a_rank(rank, device):
    world = dist.group.WORLD
    warnings.filterwarnings("error", "flashmask_attention reads")
    results = [Problem(case, 3).solve_in_torch(rank, world, device) for case in RANK_CASES]
    problem = Problem(CASES["dropout"], 3)
    results.append(problem.solve_in_torch(rank, world, device, compiled(flashmask_attention)))
    results.append(problem.solve_in_torch(rank, init_device_mesh(device, (3,)), device))

    q, k, v = (x.clone().requires_grad_() for x in torch.randn(3, 1, 200, 2, 8, device=device))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        flashmask_attention(q, k, v, causal=True, group=world)
    assert max(x.numel() for x in saved if x.is_floating_point()) == k.numel(), "the gathered keys were kept"

    _paddle_groups._groups[7], indices = world, torch.full((1, 1, 600, 1), 200, device=device)
    with pytest.warns(RuntimeWarning, match="key_order='local_last'"):
        stand_in = SimpleNamespace(id=7, rank=rank, nranks=3)
        unnamed = compiled(flashmask_attention)(q, k, v, indices, causal=True, group=stand_in)
    torch.testing.assert_close(unnamed, flashmask_attention(q, k, v, causal=True, group=world))

    plan = sw.masks.causal(200, 600, device=device)._plan.data
    arguments = (q, k, v, plan, None, world.group_name, 1, 0.3, 0.0, True)
    torch.library.opcheck(
        torch.ops.spanwise.gathered_attention, arguments, test_utils=("test_schema", "test_faketensor")
    )

    os.environ["SPANWISE_CHECK"] = "1"
    with pytest.raises(ValueError, match="the ranks disagree in flashmask_attention"):
        flashmask_attention(q, k[:, rank:], v[:, rank:], group=world)
    assert "paddle" not in sys.modules
    return results


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_three_ranks_equal_one_device(device):
    results = sw.testing.run_ranks(_on_a_rank, 3, device, device=device, timeout=900)
    for case, *shares in zip([*RANK_CASES, CASES["dropout"], CASES["dropout"]], *results, strict=True):
        Problem(case, 3).check(*shares)
