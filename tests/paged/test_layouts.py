"""Where the inputs lie, and where the output goes."""

import pytest
import torch

import spanwise as sw
from spanwise._runtime.launcher import Launcher
from tests import strategies
from tests.helpers import over
from tests.paging import (
    SETUPS,
    TORCH,
    assert_attends,
    assert_same_bits,
    attend,
    check,
    every_backend,
    make_step,
    none_and_all,
    paginated,
    portable,
)

REQUESTS = [(1, 140), (10, 20)]


def side_by_side(k, v):
    return torch.cat((k, v), 3).split([k.shape[3], v.shape[3]], 3)


def heads_first(k, v):
    return torch.cat((k, v), 3).transpose(1, 2).contiguous().transpose(1, 2).split([k.shape[3], v.shape[3]], 3)


def in_a_pool_of_layers(k, v):
    return torch.stack((torch.full_like(k, 0x7F), k, v), 1).unbind(1)[1:]


def relaid(step, lay):
    """PyTorch has few operations on FP8, so that is laid out as bytes."""
    caches = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (step.k_cache, step.v_cache))
    k_cache, v_cache = (x.view(step.k_cache.dtype) for x in lay(*caches))
    return step._replace(k_cache=k_cache, v_cache=v_cache)


def unaligned(x):
    padded = torch.nn.functional.pad(x, (1, 0), value=0x7F if x.itemsize == 1 else torch.nan)
    return padded[..., 1:]


@pytest.mark.slow_except("torch-", "heads_first")
@every_backend
@none_and_all
@pytest.mark.parametrize("lay", [side_by_side, heads_first, in_a_pool_of_layers])
def test_the_layouts_of_vllm_and_transformers(setup, kind, lay):
    """q is a slice of a fused QKV projection."""
    step = make_step(setup, REQUESTS, kind)
    q = torch.cat((step.q, step.q * torch.nan), 1)[:, :4]
    check(relaid(step._replace(q=q), lay))


@portable
@none_and_all
def test_unaligned_caches_unlike_each_other_and_strided_int64_indices(setup, kind):
    step = relaid(make_step(setup, REQUESTS, kind), lambda k, v: (unaligned(k), strategies.LAYOUTS["tokens last"](v)))
    table, lengths, boundaries = (
        x.long().repeat_interleave(2, -1)[..., ::2] for x in (step.table, step.lengths, step.boundaries)
    )
    if "sinks" in step.options:
        step = step.using(sinks=setup.randn(8)[::2])
    check(step._replace(q=unaligned(step.q), table=table, lengths=lengths, boundaries=boundaries))


@over(*SETUPS[1:])
def test_a_sliced_table_and_an_expanded_mask_are_copied_before_the_first_launch(setup, monkeypatch, untraced):
    """Kernels that run side by side do not wait for a copy between them."""
    step, events = make_step(setup, REQUESTS, "options"), []
    step = step._replace(table=step.table.repeat(1, 2)[:, : step.table.shape[1]])
    step = step.using(draft_mask=step.options["draft_mask"][:1].expand(2, -1, -1))
    contiguous, launch = torch.Tensor.contiguous, Launcher.__call__

    def noted_copy(x):
        events.extend(["copy"] * (not x.is_contiguous()))
        return contiguous(x)

    def noted_launch(*arguments, **options):
        events.append("launch")
        launch(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "contiguous", noted_copy)
        patch.setattr(Launcher, "__call__", noted_launch)
        got = attend(step)
    assert events[:3] == ["copy", "copy", "launch"] and "copy" not in events[3:]
    assert_attends(got, step)


@portable
def test_an_fp8_cache_at_an_odd_address_after_an_even_one(setup):
    """Their shapes and strides are the same, so a repeated call must look at the address."""
    step = make_step(setup, [(1, 30)], "fp8", heads=2, kv_heads=1)
    for offset in (0, 0, 0, 1):
        check(
            relaid(
                step,
                lambda *caches, by=offset: [torch.cat((x.flatten()[:by], x.flatten()))[by:].view_as(x) for x in caches],
            )
        )


@every_backend
def test_requests_may_share_pages(setup):
    step = make_step(setup, [(1, 70), (12, 44)])
    step.keys[1, :32], step.values[1, :32], step.table[1, :2] = (
        step.keys[0, :32],
        step.values[0, :32],
        step.table[0, :2],
    )
    check(step)


@pytest.mark.slow_except("torch-", "plain")
@over(TORCH._replace(dtype=torch.float16), *SETUPS[1:])
@pytest.mark.parametrize("kind", ["plain", "fp8"])
def test_a_page_past_two_to_the_31_elements(setup, kind):
    """A host commits only the memory that is touched."""
    step = make_step(setup, REQUESTS, kind)
    first = 2**31 // step.k_cache[0].numel() + 1
    pool = step.k_cache.new_empty(first + 2 * len(step.k_cache), *step.k_cache.shape[1:])
    pool[first:] = torch.cat((step.k_cache, step.v_cache))
    k_cache, v_cache = pool[: -len(step.k_cache)], pool[len(step.k_cache) :]
    check(step._replace(k_cache=k_cache, v_cache=v_cache, table=step.table + first))


@pytest.mark.slow_except("torch-", "contiguous")
@every_backend
@pytest.mark.parametrize("place", ["contiguous", "heads first", "inside a larger tensor"])
def test_out_is_filled_and_returned_and_nothing_beside_it(setup, place):
    step = make_step(setup, [(1, 140), (0, 3), (9, 9)], padding=2)
    expected, store = check(step), step.q.new_full((14, 4, 2 * setup.v_dim), 7)
    flat = store.view(-1)[setup.v_dim :][: expected[0].numel()]
    out = {
        "contiguous": flat.view(12, 4, -1),
        "heads first": flat.view(4, 12, -1).transpose(0, 1),
        "inside a larger tensor": store[1:-1, :, ::2],
    }[place]
    # The last of these calls runs a trace.
    for _ in range(3):
        version = out.fill_(torch.nan)._version
        got = attend(step, out=out)
        assert got[0] is out and out._version > version
        assert_same_bits(got, expected)
    out.fill_(7)
    assert (store == 7).all()


@over(TORCH._replace(dtype=torch.bfloat16), *SETUPS[1:])
def test_float32_partials_merge_to_the_whole(setup):
    step = make_step(setup, [(1, 200), (12, 150)], causal=False)
    head = paginated(step._replace(requests=[(1, 70), (12, 70)]))
    tail = paginated(step._replace(requests=[(1, 130), (12, 80)], keys=step.keys[:, 70:], values=step.values[:, 70:]))
    parts = attend(head, out_dtype=torch.float32), attend(tail, out=step.q.new_empty(13, 4, setup.v_dim).float())
    assert all(out.dtype == torch.float32 and not torch.equal(out, out.to(setup.dtype).float()) for out, _ in parts)
    out, lse = sw.merge([out[None] for out, _ in parts], [lse[None] for _, lse in parts])
    assert_attends((out[0], lse[0]), step)
