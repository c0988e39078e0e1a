"""Each strategy equals one device. Here the ranks take turns in one process; `test_processes.py` has real ones."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from spanwise.attention._backends import load
from spanwise.context_parallel._ulysses import Ulysses
from spanwise.testing._families import FAMILIES, sample
from spanwise.testing._replay import ReplayLink, replay_links
from tests import strategies
from tests.helpers import HOPPER, HOPPER_64, TORCH, TRITON, Setup, check, few_degrees_of_freedom, over, pooled, run
from tests.sharding import STRATEGIES, replayed

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
by_keys = pytest.mark.parametrize("strategy", ["ring", "gather"])
SMALL = TORCH._replace(dim=8, v_dim=4)


@pytest.mark.slow_except("3-ring", "3-gather", "3-heads")
@over(SMALL, HOPPER)
@every_strategy
@pytest.mark.parametrize("world_size", range(1, 9))
@settings(max_examples=6)
@given(data=st.data())
def test_any_mask_length_and_feature(setup, strategy, world_size, data):
    length, batch = data.draw(strategies.lengths(700)), data.draw(st.integers(1, 2))
    kv_heads = data.draw(st.sampled_from([1, 2, 3]))
    heads = kv_heads * data.draw(st.sampled_from([1, 2, 4]))
    mask, visible = data.draw(strategies.masks(length, length, batch, (1, kv_heads, heads)))
    options = {"causal": data.draw(st.booleans()), "lse_loss": data.draw(st.booleans())}
    if setup.backend == "torch":
        options |= data.draw(st.sampled_from([{}, {"softcap": 2.0}, {"dropout": 0.3, "seed": 5}]))
    torch.manual_seed(length)
    options["sinks"] = data.draw(st.sampled_from([None, setup.randn(heads)]))
    runner = replayed(world_size, strategy, data.draw(st.sampled_from(["place", "place", "contiguous", "zigzag"])))
    seen = visible.expand(batch, -1, -1, -1).tril(0 if options["causal"] else length)
    for pool in pooled(setup, few_degrees_of_freedom(seen, sinks=options["sinks"], lse_loss=options["lse_loss"])):
        inputs = setup.inputs(length, batch=batch, heads=heads, kv_heads=kv_heads)
        check(setup, *inputs, mask, visible=visible, runner=runner, pool=pool, **options)


@over(SMALL, HOPPER, HOPPER_64)
@by_keys
@pytest.mark.parametrize("family", FAMILIES)
def test_the_twelve_families(setup, strategy, family):
    mask = sample(family, 1100, heads=2, device=setup.device).mask()
    check(setup, *setup.inputs(1100), mask, runner=replayed(8, strategy))


@pytest.mark.slow_except("heads")
@over(TRITON._replace(dim=24, v_dim=16), HOPPER)
@every_strategy
def test_the_kernels_with_dropout_and_softcap(setup, strategy):
    mask = sw.masks.documents([250, 20], device=setup.device)
    options = {"softcap": 3.0, "dropout": 0.25, "seed": 7, "sinks": setup.randn(2), "runner": replayed(2, strategy)}
    check(setup, *setup.inputs(270, kv_heads=1), mask, **options)


@pytest.mark.slow_except("torch-")
@over(SMALL, TRITON._replace(dim=16), HOPPER)
def test_a_ring_longer_than_its_buffers(setup):
    """Gradients come back while stages still run. The shards are too short to cut in the interpreter's case."""
    length = 38 if setup.backend == "triton" and setup.device == "cpu" else 1201
    check(setup, *setup.inputs(length, batch=2, heads=1), runner=replayed(4, "ring", "contiguous"))


@over(SMALL, HOPPER)
@pytest.mark.parametrize(("heads", "kv_heads", "world_size"), [(8, 2, 4), (8, 1, 8), (12, 3, 2), (12, 4, 5), (2, 2, 3)])
def test_heads_with_few_or_uneven_heads(setup, heads, kv_heads, world_size):
    mask = sample("random_eviction", 150, heads=kv_heads, device=setup.device).mask()
    inputs = setup.inputs(150, batch=2, heads=heads, kv_heads=kv_heads)
    check(setup, *inputs, mask, sinks=setup.randn(heads), runner=replayed(world_size, "heads"))


@over(SMALL._replace(dtype=torch.float64), SMALL._replace(dtype=torch.float16), HOPPER)
@every_strategy
@pytest.mark.parametrize("layout", ["heads first", "inside NaNs"])
def test_other_dtypes_strides_and_a_wide_output(setup, strategy, layout):
    def strided(x, fill):
        return strategies.LAYOUTS[layout](x)

    shard = sw.Placement.shard
    with mock.patch.object(sw.Placement, "shard", lambda *args, fill: strided(shard(*args, fill=fill), fill)):
        out_dtype = setup.dtype if setup.dtype == torch.float64 else torch.float32
        check(setup, *setup.inputs(200, batch=2), causal=True, out_dtype=out_dtype, runner=replayed(3, strategy))


@every_strategy
@pytest.mark.parametrize(("batch", "length"), [(1, 0), (0, 9)])
def test_no_tokens_or_no_batch(strategy, batch, length):
    q, k, v = SMALL.inputs(length, batch=batch)
    got = replayed(3, strategy)(SMALL, q, k, v, sw.masks.causal(length), dout=v)
    assert (got["out"].shape, got["dk"].shape) == (v.shape, k.shape)


@pytest.mark.slow
@over(TORCH._replace(dtype=torch.bfloat16, dim=32), HOPPER)
@every_strategy
def test_bfloat16_error_stays_flat_over_the_ranks(setup, strategy):
    q, k, v = setup.inputs(1024, heads=8, kv_heads=1)
    options = {"dout": torch.randn_like(q), "causal": True}
    wide = [x.double() for x in (q, k, v)]
    exact = run(Setup("torch", torch.float64), *wide, **options)
    errors = []
    for world_size in (1, 2, 4, 8):
        got = replayed(world_size, strategy)(setup, q, k, v, **options)
        errors.append(torch.stack([(got[name] - exact[name]).norm() for name in ("out", "dq", "dk", "dv")]))
    # One more rounding of each partial to bfloat16 would add a third or more.
    assert (torch.stack(errors) <= 1.05 * errors[0]).all(), errors


@over(SMALL, TRITON._replace(on="cuda"))
@every_strategy
def test_deterministic_gradients_repeat(setup, strategy):
    q, k, v = setup.inputs(600, heads=4, kv_heads=2)
    first, second = (replayed(5, strategy)(setup, q, k, v, dout=v.repeat(1, 1, 2, 1), deterministic=True) for _ in "ab")
    assert all(torch.equal(first[name], second[name]) for name in first)


@by_keys
@settings(max_examples=25)
@given(data=st.data())
def test_a_rank_gets_exactly_the_keys_that_it_sees(strategy, data):
    length, world_size = data.draw(strategies.lengths(400)), data.draw(st.integers(2, 8))
    mask, visible = data.draw(strategies.masks(length, length, 2, (1, 2)))
    owners, links = sw.assign(mask, world_size), replay_links(world_size, "cpu")
    x = torch.arange(length, dtype=torch.float32).view(1, -1, 1, 1).expand(2, -1, 2, 1)
    for link in links:
        placement = sw.place(mask, link, strategy=strategy)
        sw.attention(*[placement.shard(x)] * 3, mask, placement=placement)
    for rank in range(world_size):
        arrived = [key for (_, to, _), part in links[0].mailbox.items() if to == rank for key in part[:, 0, 0].tolist()]
        seen = visible[:, :, owners == rank].flatten(0, 2).any(0) & (owners != rank)
        assert sorted(arrived) == seen.nonzero()[:, 0].tolist()


def record(placement, mask=None, heads=1, **options):
    """One rank's forward and backward, as a list of ("start" or "wait", keys in or out) and ("kernel", keys)."""
    events, start, backend = [], ReplayLink.start, load("torch")

    def starting(link, outgoing, incoming, *args, **kwargs):
        size = max(len(outgoing), len(incoming))
        events.append(("start", size))
        return start(link, outgoing, incoming, *args, **kwargs)._replace(waits=[lambda: events.append(("wait", size))])

    def noted(kernel):
        return lambda problem, *args, **kwargs: (
            events.append(("kernel", problem.k.shape[1])) or kernel(problem, *args, **kwargs)
        )

    x = torch.randn(1, len(placement.positions), heads, 4, requires_grad=True)
    kernels = {name: noted(getattr(backend, name)) for name in ("forward", "backward")}
    with mock.patch.object(ReplayLink, "start", starting), mock.patch.multiple(backend, **kernels):
        sw.attention(x, x, x, mask, placement=placement, backend="torch", **options).sum().backward()
    return events


@by_keys
def test_every_transfer_has_a_kernel_to_hide_behind(strategy):
    events = record(sw.Placement.zigzag(4096, replay_links(8, "cpu")[3], strategy=strategy), causal=True)
    covered, waits = [], 0
    for kind, _ in events:
        if kind == "start":
            covered.append(False)
        elif kind == "kernel":
            covered = [True] * len(covered)
        else:
            waits += 1
            assert covered.pop(0), events
    assert waits >= 3 and not covered


@pytest.mark.parametrize(("world_size", "most"), [(4, 1), (8, 2), (32, 2)])
def test_a_ring_holds_a_few_shards_however_many_ranks(world_size, most):
    events = record(sw.Placement.contiguous(130 * world_size, replay_links(world_size, "cpu")[1], strategy="ring"))
    assert max(size for _, size in events) == 130 * most
    under_way = torch.tensor([{"start": 1, "wait": -1, "kernel": 0}[kind] for kind, _ in events]).cumsum(0)
    assert under_way.max() <= 4


def test_auto_picks_by_traffic_and_balance():
    link = replay_links(8, "cpu")[7]

    def transfers(placement, mask, heads):
        placement.bind(mask)
        with mock.patch.object(Ulysses, "forward", autospec=True, side_effect=Ulysses.forward) as by_heads:
            events = record(placement, mask, heads)
        return "heads" if by_heads.called else sum(kind == "start" for kind, _ in events)

    causal, window = sw.masks.causal(1024), sw.masks.window(1024, 200)
    assert transfers(sw.place(window, link), window, 8) == 3  # One gather forward; another, and its return, backward.
    assert transfers(sw.place(causal, link), causal, 8) == 3 * 4
    assert transfers(sw.Placement.contiguous(1024, link), causal, 8) == "heads"
    assert transfers(sw.Placement.contiguous(1024, link), causal, 6) == 3 * 4


@over(HOPPER)
def test_kernels_leave_sms_to_transfers_under_way(setup):
    backend, (link, _) = load("hopper"), replay_links(2, "cuda")
    placement = sw.Placement.contiguous(1024, link, strategy="gather", spare_sms=12)
    with mock.patch.object(backend, "forward", side_effect=backend.forward) as forward:
        sw.attention(*setup.inputs(512), placement=placement, backend="hopper")
    every = torch.cuda.get_device_properties().multi_processor_count
    assert [call.args[0].target.sm_count for call in forward.call_args_list] == [every - 12, every]
