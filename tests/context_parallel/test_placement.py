import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from spanwise._runtime import handles
from spanwise.context_parallel._profile import pairs_before
from spanwise.testing._families import FAMILIES, sample
from spanwise.testing._replay import replay_links
from tests import strategies
from tests.helpers import DEVICES, TORCH


def busiest_over_mean(mask, owners, world_size):
    work = torch.zeros(world_size).double().index_add_(0, owners, mask.to_dense().sum((0, 1, 3)).double())
    return work.max() / work.mean()


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=40)
@given(data=st.data())
def test_assign_is_pure_and_deals_even_counts(device, data):
    length, world_size = data.draw(strategies.lengths(600)), data.draw(st.integers(1, 8))
    masks = [data.draw(strategies.masks(length, length, 2, (1, 2)))[0] for _ in range(data.draw(st.integers(1, 2)))]
    owners = sw.assign([mask.to(device) for mask in masks], world_size)
    assert (owners.shape, owners.dtype, owners.device.type) == ((length,), torch.int64, device)
    assert torch.equal(owners.cpu(), sw.assign(pickle.loads(pickle.dumps(masks)), world_size))
    counts = owners.bincount(minlength=world_size)
    assert len(counts) == world_size and counts.max() - counts.min() <= 1

    link = replay_links(world_size, device)[data.draw(st.integers(0, world_size - 1))]
    tokens = (owners == link.rank).nonzero()[:, 0].tolist()
    assert sw.place(masks, link).positions.tolist() == tokens + [-1] * (-(-length // world_size) - len(tokens))


@pytest.mark.parametrize("family", FAMILIES)
def test_work_is_level_by_a_dense_count(family):
    for world_size in (3, 8):
        mask = sample(family, 3001, heads=2, seed=world_size).mask()
        assert busiest_over_mean(mask, sw.assign(mask, world_size), world_size) <= 1.05


@pytest.mark.parametrize("family", FAMILIES)
def test_long_shards_are_level_and_cut_between_tiles(family):
    mask = sample(family, 4 * 16_384, seed=1).mask()
    owners = sw.assign(mask, 4)
    assert owners.bincount().tolist() == [16_384] * 4 and not owners.view(-1, 128).diff().any()
    work = torch.zeros(4).double().index_add_(0, owners, pairs_before(mask).diff().double())
    assert work.max() <= 1.05 * work.mean()


def test_rows_too_heavy_for_whole_tiles_are_dealt_singly():
    mask = sw.masks.global_window(2**17, 64, 128)
    work = torch.zeros(8).double().index_add_(0, sw.assign(mask, 8), pairs_before(mask).diff().double())
    assert work.max() <= 1.05 * work.mean()


def test_window_and_full_layers_are_both_level():
    full = sw.masks.documents([2200, 100, 1300, 496])
    masks = [full & sw.masks.window(4096, 128), full]
    owners = sw.assign(masks, 4)
    assert all(busiest_over_mean(mask, owners, 4) <= 1.1 for mask in masks)


def test_level_documents_stay_whole():
    assert sw.assign(sw.masks.documents([50] * 8), 4).tolist() == [token // 100 for token in range(400)]


@pytest.mark.parametrize(
    ("kind", "length", "expected"),
    [
        ("contiguous", 7, [[0, 1, 2], [3, 4, 5], [6, -1, -1]]),
        ("contiguous", 2, [[0], [1], [-1]]),
        ("zigzag", 12, [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]),
        ("zigzag", 11, [[0, 1, 10, -1], [2, 3, 8, 9], [4, 5, 6, 7]]),
    ],
)
def test_fixed_placements(kind, length, expected):
    assert [getattr(sw.Placement, kind)(length, link).positions.tolist() for link in replay_links(3, "cpu")] == expected


def test_shard_pads_and_routes_its_gradient():
    placement = sw.Placement.zigzag(11, replay_links(3, "cpu")[0])
    x = torch.arange(11.0, requires_grad=True)
    local = placement.shard(x, 0, fill=-100)
    assert local.tolist() == [0, 1, 10, -100]
    assert torch.autograd.grad(local.sum(), x)[0].tolist() == [1, 1] + [0] * 8 + [1]
    assert placement.shard(torch.full((1, 11), 2**60 + 1), fill=-100).tolist() == [[2**60 + 1] * 3 + [-100]]


@pytest.mark.parametrize("fill", [np.int64(-100), np.float32(-100), np.array(-100), torch.tensor(-100)], ids=repr)
def test_numpy_and_tensor_numbers_serve_as_ints(fill):
    placement = sw.Placement.contiguous(np.int64(3), replay_links(2, "cpu")[1], spare_sms=np.int32(4))
    assert placement.shard(torch.tensor([[5, 6, 7]]), np.int64(-1), fill).tolist() == [[7, -100]]


def test_a_change_to_positions_reaches_no_shard():
    placement = sw.Placement.contiguous(3, replay_links(2, "cpu")[1])
    placement.positions.clamp_(min=0)
    assert placement.shard(torch.tensor([[5, 6, 7]]), fill=-100).tolist() == [[7, -100]]


def attend(placement, mask, length=None):
    return sw.attention(*TORCH.inputs(length or len(placement.positions)), mask, placement=placement)


def test_an_overwritten_mask_must_be_bound_again():
    mask, window = sw.masks.causal(9), sw.masks.window(9, 2)
    placement, (q, k, v) = sw.place(mask, None), TORCH.inputs(9)
    mask.copy_(window)
    with pytest.raises(ValueError, match="overwritten since"):
        attend(placement, mask)
    placement.bind(mask)
    torch.testing.assert_close(sw.attention(q, k, v, mask, placement=placement), sw.attention(q, k, v, window))


def test_a_mask_bound_to_another_placement_is_refused():
    mask = sw.masks.causal(9)
    sw.place(mask, None)
    with pytest.raises(ValueError, match="not bound to this placement"):
        attend(sw.Placement.contiguous(9, None), mask)


def test_masks_and_placements_do_not_keep_each_other():
    gc.disable()
    try:
        lasting, placement = sw.masks.causal(300), sw.Placement.zigzag(300, replay_links(2, "cpu")[0])
        state = handles.resolve(placement._handle)
        placement.bind(lasting)
        for width in range(5):
            placement.bind(sw.masks.window(300, width))
        assert len(state._bindings) == 1
        state = weakref.ref(state)
        del placement
        assert state() is None
    finally:
        gc.enable()


def test_a_backward_outlives_the_callers_mask_and_placement():
    tensors = [x.requires_grad_() for x in TORCH.inputs(9)]
    mask = sw.masks.causal(9)
    out = sw.attention(*tensors, mask, placement=sw.place(mask, None))
    del mask
    gc.collect()
    expected = torch.autograd.grad(sw.attention(*tensors, causal=True).sum(), tensors)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), tensors), expected)


def test_a_placement_is_shared_by_copies_and_never_pickled():
    placement = sw.Placement.contiguous(9, None)
    assert copy.deepcopy({"placement": placement})["placement"] is placement
    with pytest.raises(TypeError, match="place them again"):
        pickle.dumps(placement)


CAUSAL = sw.masks.causal(9)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda p: sw.assign(CAUSAL, 0), ValueError, "world_size is 0"),
        (lambda p: sw.assign(CAUSAL, 2.0), TypeError, "world_size"),
        (lambda p: sw.assign(CAUSAL, 4, node_size=0), ValueError, "node_size is 0"),
        (lambda p: sw.place(CAUSAL, None, node_size=8.0), TypeError, "node_size must be an int"),
        (lambda p: sw.assign([], 2), ValueError, "masks is empty"),
        (lambda p: sw.assign(torch.ones(9, 9), 2), TypeError, "masks must be a Mask, not Tensor"),
        (lambda p: sw.assign(sw.masks.causal(4, 9), 2), ValueError, "4 queries and 9 keys"),
        (lambda p: sw.assign([CAUSAL, sw.masks.causal(8)], 2), ValueError, r"masks\[1\] is for 8 tokens"),
        (lambda p: sw.place(CAUSAL, 2), TypeError, "group must be"),
        (lambda p: sw.place(CAUSAL, None, strategy="ulysses"), ValueError, "strategy is 'ulysses'"),
        (lambda p: sw.place(CAUSAL, None, spare_sms=-1), ValueError, "spare_sms"),
        (lambda p: sw.Placement(), TypeError, "spanwise.place"),
        (lambda p: sw.Placement.zigzag(-1, None), ValueError, "length"),
        (lambda p: p.bind(sw.masks.causal(8)), ValueError, "needs the placement's 9"),
        (lambda p: p.shard(torch.zeros(9, 2)), ValueError, "needs 9 tokens along dim 1"),
        (lambda p: p.shard(torch.zeros(9)), ValueError, "dim is 1"),
        (lambda p: p.shard(torch.zeros(1, 9).byte(), fill=-100), ValueError, "uint8 cannot hold"),
        (lambda p: p.shard(torch.zeros(1, 9).long(), fill=-torch.inf), ValueError, "fill is -inf"),
        (lambda p: p.shard(torch.zeros(1, 9), fill=None), TypeError, "fill must be a number"),
        (lambda p: p.shard([1, 2]), TypeError, "x must be a tensor"),
        (lambda p: p.unshard(torch.zeros(1, 9)), ValueError, "needs 5 tokens"),
        (lambda p: attend(p, None, 9), ValueError, "placement.shard"),
        (lambda p: attend(p, sw.masks.causal(5)), ValueError, "global"),
        (lambda p: attend(p, sw.masks.causal(9)), ValueError, "not bound"),
        (lambda p: attend("ring", None, 9), TypeError, "placement must be a Placement"),
    ],
)
def test_bad_arguments_are_named(call, error, cause):
    with pytest.raises(error, match=cause):
        call(sw.place(CAUSAL, replay_links(2, "cpu")[0]))


def test_a_back_end_may_list_devices_that_this_process_lacks():
    """PyTorch's "fake" one, with which jobs are sized on one machine, lists hpu."""
    dist.init_process_group("fake", rank=1, world_size=4)
    try:
        placement = sw.Placement.contiguous(8, dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert placement.positions.tolist() == [2, 3]
