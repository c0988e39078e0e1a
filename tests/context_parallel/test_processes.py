"""Real processes: gloo on the CPU, and NCCL with the ranks sharing whatever GPUs there are.

On a GPU they take seconds to start, so each run makes several checks. Every rank draws the same global tensors.
"""

import datetime
import functools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh

import spanwise as sw
from tests import strategies
from tests.helpers import HOPPER, TORCH, TRITON, check, differentiate, few_degrees_of_freedom, over, pooled
from tests.helpers import run as run_call
from tests.sharding import STRATEGIES, on_world, run_on_placement

SMALL = TORCH._replace(dim=8, v_dim=4)


def run(run_ranks, setup, fn, world_size, *args):
    def seeded(rank):
        torch.manual_seed(0)
        return fn(rank, setup, *args)

    return run_ranks(seeded, world_size, device=setup.device, timeout=600)


def draw_cases(count):
    cases = []

    @settings(max_examples=count)
    @given(st.data())
    def collect(data):
        length = data.draw(strategies.lengths(500))
        kind = data.draw(st.sampled_from(["place", "contiguous", "zigzag"]))
        cases.append((length, kind, *data.draw(strategies.masks(length, length, 2, (1, 2, 4)))))

    collect()
    return cases


def _equals_one_device(rank, setup, cases):
    world_size = dist.get_world_size()
    for turn, strategy in enumerate((*STRATEGIES, "auto")):
        holds = functools.partial(check, setup, runner=on_world(strategy), judge=turn % world_size)
        for pool in pooled(setup, few_degrees_of_freedom(torch.ones(1, 1, world_size - 1, world_size - 1).tril())):
            holds(*setup.inputs(world_size - 1), causal=True, pool=pool)
        for length in (7, 698):
            holds(*setup.inputs(length), causal=True)
        for mask in (sw.masks.documents([1, 7, 698]), sw.masks.window(512, 128)):
            holds(*setup.inputs(mask.shape[2]), mask)
        for pool in pooled(setup):
            holds(*setup.inputs(512), mask, sinks=setup.randn(2), pool=pool)
        for length, kind, mask, visible in cases:
            inputs = setup.inputs(length, batch=2, heads=4, kv_heads=2)
            holds(*inputs, mask, visible=visible, lse_loss=True, runner=on_world(strategy, kind))
    return dist.get_backend()


@pytest.mark.slow_except("gloo-2")
@pytest.mark.parametrize(
    ("setup", "world_size"),
    [
        *(pytest.param(SMALL, count, id=f"torch-gloo-{count}") for count in (1, 2, 3, 4, 5, 8)),
        *(pytest.param(HOPPER, count, id=f"hopper-nccl-{count}", marks=HOPPER.param().marks) for count in (2, 3, 4)),
        pytest.param(TRITON._replace(on="cuda"), 2, id="triton-nccl-2", marks=pytest.mark.gpu),
    ],
)
def test_every_strategy_equals_one_device(rank_pool, setup, world_size):
    cases = draw_cases(8 if setup.device == "cpu" else 3)
    expected = "gloo" if setup.device == "cpu" else "nccl"
    assert run(rank_pool.run, setup, _equals_one_device, world_size, cases) == [expected] * world_size


def _documents_are_isolated(setup, strategy):
    mask, (q, k, v) = sw.masks.documents([300, 211]), setup.inputs(511)
    runner = functools.partial(on_world(strategy), setup, dout=v.clone())
    before = runner(q, k, v, mask)["out"]
    k[:, 17], v[:, 17] = 3 * k[:, 17], v[:, 17] + 50
    after = runner(q, k, v, mask)["out"]
    assert torch.equal(before[:, 300:], after[:, 300:])
    assert not torch.equal(before[:, 299], after[:, 299])


def _one_placement_serves_all_layers(setup, strategy):
    full = sw.masks.documents([400, 250])
    window, late = full & sw.masks.window(650, 64), sw.masks.prefix(650, 300)
    placement = sw.place([window, full], dist.group.WORLD, strategy=strategy)
    placement.bind(late)
    for mask in (window, full, late, None, window):
        check(setup, *setup.inputs(650), mask, runner=functools.partial(run_on_placement, placement))


def _unshard_undoes_shard(setup):
    placement = sw.place(sw.masks.causal(11), dist.group.WORLD)
    for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.complex64):
        for device in ("cpu", setup.device):
            x = torch.randint(3, (2, 3, 11), device=device).to(dtype)
            assert torch.equal(placement.unshard(placement.shard(x, -1), -1), x)
    x, grad = torch.randn(2, 11, 3, device=setup.device, requires_grad=True), setup.randn(2, 11, 3).float()
    local = placement.shard(x)
    assert torch.equal(torch.autograd.grad(placement.unshard(local), local, grad)[0], placement.shard(grad))


def _a_callers_own_chunks_need_no_padding(rank, setup):
    placement, whole = sw.Placement.contiguous(301, dist.group.WORLD), setup.inputs(301)

    def on_chunks(setup, q, k, v, mask, *, dout, dlse, **options):
        q, k, v, dout = (x.chunk(2, 1)[rank] for x in (q, k, v, dout))
        got = run_call(setup, q, k, v, dout=dout, dlse=dlse.chunk(2, 2)[rank], placement=placement, **options)
        assert got["out"].shape == dout.shape
        return {name: placement.unshard(x, 2 if name == "lse" else 1) for name, x in got.items()}

    check(setup, *whole, causal=True, lse_loss=True, runner=on_chunks)


def _only_one_rank_wants_the_lse(rank, setup, strategy):
    """With sinks, that rank adds them after the op, to a float32 output. The ranks must still send the same."""
    setup = setup._replace(dtype=torch.bfloat16)
    mask = sw.masks.documents([200, 101])
    placement = sw.place(mask, dist.group.WORLD, strategy=strategy)

    def attend(q, k, v, sinks):
        result = sw.attention(
            q, k, v, mask, sinks=sinks, return_lse=rank == 0, placement=placement, backend=setup.backend
        )
        return result[0] if rank == 0 else result

    def runner(call, setup, *inputs, dout, dlse, sinks):
        q, k, v, dout = map(placement.shard, (*inputs[:3], dout))
        got = differentiate(lambda **x: (call(**x), None), {"q": q, "k": k, "v": v, "sinks": sinks}, dout)
        dist.all_reduce(got["dsinks"])
        return {name: x if name == "dsinks" else placement.unshard(x) for name, x in got.items()}

    compiled = [torch.compile(attend, fullgraph=True, backend="aot_eager")] * (strategy == "heads")
    with mock.patch.dict(os.environ, SPANWISE_CHECK="1"):
        for call in (attend, *compiled):
            inputs, sinks = setup.inputs(301, heads=16), setup.randn(16).float() + 3
            check(setup, *inputs, mask, sinks=sinks, runner=functools.partial(runner, call))


def _as_a_model_uses_it(rank, setup):
    for strategy in STRATEGIES:
        _only_one_rank_wants_the_lse(rank, setup, strategy)
        _documents_are_isolated(setup, strategy)
        _one_placement_serves_all_layers(setup, strategy)
    _unshard_undoes_shard(setup)
    _a_callers_own_chunks_need_no_padding(rank, setup)


@pytest.mark.slow
@over(SMALL, HOPPER)
def test_isolated_documents_mixed_layers_and_unshard(rank_pool, setup):
    run(rank_pool.run, setup, _as_a_model_uses_it, 2)


def _on_a_mesh(rank, setup):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "data"))
    with pytest.raises(ValueError, match="mesh with 2 axes"):
        sw.place(sw.masks.causal(9), mesh)
    # The groups are ranks 0 and 2, and ranks 1 and 3. Each has a batch of its own.
    torch.manual_seed(rank % 2)
    mask = sw.masks.documents([200 + 50 * (rank % 2), 30])
    for strategy in STRATEGIES:
        placement = sw.place(mask, mesh["cp"], strategy=strategy)
        check(setup, *setup.inputs(mask.shape[2]), mask, runner=functools.partial(run_on_placement, placement))
    alone = sw.place(mask, None)
    return placement.rank, placement.world_size, alone.world_size


@pytest.mark.slow
def test_groups_within_a_mesh(rank_pool):
    assert run(rank_pool.run, SMALL, _on_a_mesh, 4) == [(0, 2, 1), (0, 2, 1), (1, 2, 1), (1, 2, 1)]


def _disagreeing(rank, setup):
    group, is_odd = dist.group.WORLD, rank == 1
    mask, other = sw.masks.documents([200, 100]), sw.masks.documents([199, 101])
    disagrees = functools.partial(pytest.raises, ValueError, match=r"(?s)ranks disagree.*rank\(s\) \[1\]")
    with disagrees():
        sw.place(other if is_odd else mask, group)
    with disagrees():
        sw.place([mask] * (1 + is_odd), group)
    with disagrees():
        sw.place(mask, group, strategy="ring" if is_odd else "gather")
    with disagrees():
        sw.Placement.zigzag(300 + is_odd, group)
    with pytest.raises(TypeError if is_odd else ValueError, match="must be a Mask, not str"):
        sw.place("mask" if is_odd else mask, group)

    placement = sw.place(mask, group)
    with disagrees():
        placement.bind(other if is_odd else sw.masks.causal(300))
    with pytest.raises(ValueError, match="needs the placement's 300"):
        placement.bind(sw.masks.causal(300 + is_odd))
    q, k, v = map(placement.shard, setup.inputs(300))
    if is_odd:
        # Alone: had it begun to communicate, the calls below would be out of step.
        with pytest.raises(ValueError, match="not bound"):
            sw.attention(q, k, v, other, placement=placement)

    placement.bind(other)
    with mock.patch.dict(os.environ, SPANWISE_CHECK="1"):
        for odd_call in (
            (q, k, v, other),
            (q, k, v, sw.masks.causal(300)),
            (q, k, v, None),
            (q.double(), k.double(), v.double(), mask),
            (q, k[:, :, :1], v[:, :, :1], mask),
            (q[:, 1:], k, v, mask),
            (q.detach().requires_grad_(), k, v, mask),
        ):
            with disagrees():
                sw.attention(*odd_call if is_odd else (q, k, v, mask), placement=placement)
        with disagrees():
            sw.attention(q, k, v, mask, scale=1 + is_odd, placement=placement)
        with disagrees():
            sw.attention(q, k, v, mask, alibi_slopes=q.new_full((2,), 0.5 + is_odd / 4), placement=placement)
        with disagrees():
            placement.unshard(q.half() if is_odd else q.bfloat16())
        check(setup, *setup.inputs(300), mask, runner=functools.partial(run_on_placement, placement))


@pytest.mark.slow
@over(SMALL, HOPPER)
def test_ranks_that_disagree_all_raise_and_can_go_on(rank_pool, setup):
    run(rank_pool.run, setup, _disagreeing, 3)


def _beside_a_lost_rank(rank, setup, strategy, fate, folder):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    dist.barrier()
    placement = sw.Placement.zigzag(600, group, strategy=strategy)
    q, k, v = setup.inputs(200, heads=3)
    sw.attention(q, k, v, placement=placement)
    dist.barrier()
    if rank == 1:
        return os._exit(7) if fate == "dies" else None
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        sw.attention(q, k, v, placement=placement)
    (folder / str(rank)).write_text(str(time.monotonic() - start))


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "fate"), [("ring", "dies"), ("gather", "leaves"), ("heads", "dies")])
def test_a_lost_rank_is_an_error_on_the_others(strategy, fate, tmp_path):
    if fate == "dies":
        with pytest.raises(RuntimeError, match="rank 1 died with exit status 7"):
            run(sw.testing.run_ranks, SMALL, _beside_a_lost_rank, 3, strategy, fate, tmp_path)
    else:
        run(sw.testing.run_ranks, SMALL, _beside_a_lost_rank, 3, strategy, fate, tmp_path)
    # The group's own time-out ended the wait, not the default group's 600 seconds.
    assert all(float((tmp_path / rank).read_text()) < 60 for rank in "02")
