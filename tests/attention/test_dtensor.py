"""DTensors on four gloo ranks. Every rank draws the same global tensors."""

import functools
import subprocess
import sys
import uuid

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import spanwise as sw
from spanwise.compat.sdpa import scaled_dot_product_attention
from tests import test_forward_mode
from tests.helpers import TORCH, alibi_slopes, differentiate
from tests.sharding import STRATEGIES

SETUP = TORCH._replace(dim=8, v_dim=4, dtype=torch.float64)
LENGTH = 38
BATCH, TOKENS, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


@pytest.fixture
def on_ranks(rank_pool):
    """Runs `fn(mesh, *args)` on a mesh of that shape."""

    def run(shape, fn, *args):
        # New names, or DTensor's caches would hand out an equal mesh of an earlier call, whose groups are gone.
        names = tuple(f"{name} {uuid.uuid4().hex}" for name in ("outer", "inner")[-len(shape) :])

        def on_mesh(rank):
            torch.manual_seed(0)
            return fn(init_device_mesh("cpu", shape, mesh_dim_names=names), *args)

        return rank_pool.run(on_mesh, torch.Size(shape).numel(), timeout=300)

    return run


def outer(mesh):
    return mesh[mesh.mesh_dim_names[0]]


def inner(mesh):
    return mesh[mesh.mesh_dim_names[1]]


def spread(x, mesh, shardings):
    return distribute_tensor(x, mesh, shardings, src_data_rank=None)


def moved(shardings, axes):
    """Those of a tensor that has q's axis i at `axes[i]`, or lacks it."""
    return tuple(Shard(axes[each.dim]) if each != WHOLE and each.dim in axes else WHOLE for each in shardings)


def random_mask(batch, heads):
    return sw.Mask.from_dense(torch.rand(batch, heads, LENGTH, LENGTH) < 0.3)


def draw(batch=2, heads=4, kv_heads=4):
    q, k, v = SETUP.inputs(LENGTH, batch=batch, heads=heads, kv_heads=kv_heads)
    return {"q": q, "k": k, "v": v, "sinks": SETUP.randn(heads)}


def attention(**options):
    return functools.partial(sw.attention, return_lse=True, **options)


def assert_as_one_device(call, tensors, mesh, shardings, *, wrap=lambda call: call, placed=(None, None), **others):
    """`others` has the shardings of the tensors that lack q's. Any but q, k and v stays plain unless it is named there.

    `placed` is a placement and its 1-D mesh. If `mesh` lacks that axis, the DTensors hold this rank's tokens.
    """
    placement, cp = placed
    dout, dlse = (torch.randn_like(x) for x in call(**tensors))
    expected = differentiate(call, tensors, dout, dlse)
    shardings_of = dict.fromkeys(("q", "k", "v", "out"), shardings) | {"lse": moved(shardings, {0: 0, 1: 2, 2: 1})}
    shardings_of |= others

    def given(name, x, fill=0):
        if placement is not None and name != "sinks":
            tokens = 2 if name == "lse" else 1
            x = placement.shard(x, tokens, fill)
            if TOKENS in shardings:
                x = DTensor.from_local(x, cp, [Shard(tokens)]).full_tensor()
        return spread(x, mesh, shardings_of[name]) if name in shardings_of else x

    inputs = {name: given(name, x) for name, x in tensors.items()}
    on_mesh = wrap(functools.partial(call, placement=placement))
    for name, x in differentiate(on_mesh, inputs, given("out", dout), given("lse", dlse)).items():
        wanted = given(name.removeprefix("d"), expected[name], -torch.inf if name == "lse" else 0)
        assert type(x) is type(wanted), name
        if isinstance(x, DTensor):
            assert (x.device_mesh, x.placements, x.shape) == (mesh, wanted.placements, wanted.shape), name
            x, wanted = x.to_local(), wanted.to_local()
        if name == "dsinks" and placement is not None and TOKENS not in shardings:
            dist.all_reduce(x, group=cp.get_group())
        torch.testing.assert_close(x, wanted, msg=lambda text, name=name: f"{name}: {text}")


def _every_axis(mesh, shardings, batch, heads, kv_heads):
    holds = functools.partial(
        assert_as_one_device, tensors=draw(batch, heads, kv_heads), mesh=mesh, shardings=shardings
    )
    holds(attention(causal=True, alibi_slopes=alibi_slopes(heads)))
    holds(attention(mask=random_mask(batch, 1)), sinks=moved(shardings, {2: 0}))
    holds(attention(mask=random_mask(1, kv_heads)), k=moved(shardings, {0: 0}), v=[WHOLE] * mesh.ndim)
    options = {"dropout": 0.3, "seed": -(3**39), "alibi_slopes": alibi_slopes(batch, heads)}
    holds(attention(mask=random_mask(batch, heads), **options), sinks=[WHOLE] * mesh.ndim)


@pytest.mark.slow_except("batch-heads")
@pytest.mark.parametrize(
    ("shape", "shardings", "batch", "heads", "kv_heads"),
    [
        pytest.param((2, 2), (BATCH, HEADS), 4, 8, 2, id="batch-heads"),
        pytest.param((2, 2), (HEADS, WHOLE), 2, 4, 4, id="heads-replicated"),
        pytest.param((2, 2), (WHOLE, WHOLE), 2, 4, 2, id="replicated"),
        pytest.param((2, 2), (HEADS, HEADS), 2, 10, 5, id="heads-twice"),
        pytest.param((2, 2), (HEADS, BATCH), 3, 12, 3, id="uneven"),
        pytest.param((4,), (HEADS,), 2, 8, 2, id="too-few-kv-heads"),
        pytest.param((4,), (HEADS,), 2, 3, 3, id="a-rank-with-no-head"),
        pytest.param((4,), (BATCH,), 5, 4, 1, id="a-rank-with-no-entry"),
    ],
)
def test_masks_sinks_alibi_and_dropout_equal_one_device(on_ranks, shape, shardings, batch, heads, kv_heads):
    on_ranks(shape, _every_axis, shardings, batch, heads, kv_heads)


def _other_forms(mesh):
    tensors, shardings, slopes = draw(batch=4), (BATCH, HEADS), alibi_slopes(4, 4)
    visible = torch.rand(4, 4, LENGTH, LENGTH) < 0.3
    own_mask = sw.Mask.from_dense(visible.chunk(2)[mesh.get_local_rank(0)])
    call = attention(mask=sw.Mask.from_dense(visible), alibi_slopes=slopes, dropout=0.2, seed=5)
    forms = {"mask": own_mask, "alibi_slopes": spread(slopes, mesh, (Shard(0), Shard(1))), "seed": torch.tensor([5])}
    assert_as_one_device(call, tensors, mesh, shardings, wrap=lambda call: functools.partial(call, **forms))

    q, k, v = tensors["q"].float(), tensors["k"].bfloat16(), tensors["v"].float()
    with torch.autocast("cpu"), torch.no_grad():
        out = sw.attention(*(spread(x, mesh, shardings) for x in (q, k, v)))
        torch.testing.assert_close(out.full_tensor(), sw.attention(q, k, v))


@pytest.mark.slow
def test_a_mask_of_this_ranks_batch_sharded_slopes_and_autocast(on_ranks):
    on_ranks((2, 2), _other_forms)


def _dropped(mesh, shardings, are_in_step):
    """This rank's patterns, one for each entry and head."""
    torch.manual_seed(0 if are_in_step else dist.get_rank())
    q, v = torch.zeros(4, 16, 4, 16), torch.eye(16)[:, None].expand(4, -1, 4, -1)
    out = sw.attention(*(spread(x, mesh, shardings) for x in (q, q, v)), dropout=0.5)
    return [tuple(x) for x in (out.to_local() == 0).transpose(1, 2).reshape(-1, 256).tolist()]


@pytest.mark.slow
def test_with_no_seed_shards_drop_differently_and_replicas_alike(on_ranks):
    assert len({each for own in on_ranks((2, 2), _dropped, (BATCH, HEADS), True) for each in own}) == 16
    first, second, third, fourth = on_ranks((2, 2), _dropped, (WHOLE, HEADS), False)
    assert (first, second) == (third, fourth)
    assert len({*first, *second}) == 16


def _beside_a_placement(mesh, strategy):
    cp, by_kv_head, by_head = outer(mesh), random_mask(2, 3), random_mask(2, 6)
    documents, tensors = sw.masks.documents([30, 8]), draw(2, 6, 3)
    placed = sw.place([documents, by_kv_head, by_head], cp, strategy=strategy), cp
    options = {"dropout": 0.3, "seed": 7, "alibi_slopes": alibi_slopes(2, 6)}
    for on, shardings in ((inner(mesh), (HEADS,)), (mesh, (TOKENS, HEADS)), (mesh, (TOKENS, BATCH))):
        holds = functools.partial(assert_as_one_device, tensors=tensors, mesh=on, shardings=shardings, placed=placed)
        holds(attention(mask=documents))
        holds(attention(mask=by_kv_head, causal=True))
        holds(attention(mask=by_head, **options))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_beside_a_placement_on_the_sub_mesh_or_the_whole_mesh(on_ranks, strategy):
    on_ranks((2, 2), _beside_a_placement, strategy)


def _uneven_tokens(mesh):
    whole = SETUP.inputs(37)
    placement = sw.Placement.contiguous(37, outer(mesh))
    inputs = (spread(x, mesh, (TOKENS, HEADS)) for x in whole)
    got = sw.attention(*inputs, causal=True, return_lse=True, placement=placement)
    torch.testing.assert_close(tuple(x.full_tensor() for x in got), sw.attention(*whole, causal=True, return_lse=True))


@pytest.mark.slow
def test_tokens_in_their_own_order_go_with_a_contiguous_placement(on_ranks):
    on_ranks((2, 2), _uneven_tokens)


def checkpointed(call):
    return lambda **tensors: checkpoint(call, **tensors, use_reentrant=False)


def _under_tools(mesh):
    cp, mask = outer(mesh), random_mask(3, 3)
    call = attention(mask=mask, dropout=0.3, seed=7, alibi_slopes=alibi_slopes(6))
    placed = sw.place(mask, cp), cp
    for wrap in (checkpointed, functools.partial(torch.compile, fullgraph=True, backend="aot_eager")):
        assert_as_one_device(call, draw(3, 6, 3), mesh, (BATCH, HEADS), wrap=wrap)
        assert_as_one_device(call, draw(3, 6, 3), mesh, (TOKENS, HEADS), wrap=wrap, placed=placed)


@pytest.mark.slow
def test_compile_and_checkpointing(on_ranks):
    on_ranks((2, 2), _under_tools)


def _new_batches(mesh):
    graphs = []
    compiled = torch.compile(sw.attention, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    for length in (150, 170):
        mask, whole = sw.masks.documents([length - 9, 9]), SETUP.inputs(length, heads=4)
        placement = sw.place(mask, outer(mesh))
        out = compiled(*(spread(placement.shard(x), inner(mesh), [HEADS]) for x in whole), mask, placement=placement)
        torch.testing.assert_close(placement.unshard(out.full_tensor()), sw.attention(*whole, mask))
    return len(graphs)


@pytest.mark.slow
def test_a_new_length_mask_and_placement_compile_nothing(on_ranks):
    assert on_ranks((2, 2), _new_batches) == [1] * 4


def _selected_keys(mesh):
    def sparse(indices, **options):
        def call(q, k, v=None, placement=None, **sinks):
            own = indices if placement is None else placement.shard(indices)
            if isinstance(q, DTensor) and q.device_mesh.ndim == 2:
                own = spread(own, mesh, (BATCH, HEADS if own.ndim == 4 else WHOLE))
            return sw.sparse_attention(q, k, v, own, return_lse=True, placement=placement, **sinks, **options)

        return call

    shared, by_head = torch.randint(LENGTH, (2, LENGTH, 5)), torch.randint(LENGTH // 2, (2, LENGTH, 3, 4))
    latent, mask = {name: x for name, x in draw(2, 6, 1).items() if name != "v"}, random_mask(2, 6)
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    assert_as_one_device(sparse(shared, v_dim=4), latent, mesh, (BATCH, HEADS), k=(BATCH, WHOLE))
    assert_as_one_device(sparse(by_head, mask=mask, block=2), draw(2, 6, 3), mesh, (BATCH, HEADS))
    placed = sw.place(mask, outer(mesh)), outer(mesh)
    assert_as_one_device(sparse(by_head, mask=mask), draw(2, 6, 3), inner(mesh), (HEADS,), placed=placed, wrap=compiled)


@pytest.mark.slow
def test_sparse_attention_equals_one_device(on_ranks):
    on_ranks((2, 2), _selected_keys)


def _as_torchs(mesh):
    shardings, visible = (Shard(0), Shard(1)), torch.rand(3, 6, 9, 12) < 0.7
    whole = {"query": SETUP.randn(3, 6, 9, 8), "key": SETUP.randn(3, 3, 12, 8), "value": SETUP.randn(3, 3, 12, 4)}
    inputs, dout = {name: spread(x, mesh, shardings) for name, x in whole.items()}, SETUP.randn(3, 6, 9, 4)

    def run(sdpa, tensors, dout, mask):
        options = {"attn_mask": mask, "is_causal": mask is None, "enable_gqa": True}
        return differentiate(lambda **x: (sdpa(**x, **options), None), tensors, dout)

    ours = scaled_dot_product_attention
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for sdpa, mask in ((ours, None), (compiled, None), (ours, visible), (ours, spread(visible, mesh, shardings))):
        expected = run(torch.nn.functional.scaled_dot_product_attention, whole, dout, None if mask is None else visible)
        for name, x in run(sdpa, inputs, spread(dout, mesh, shardings), mask).items():
            assert x.placements == shardings
            torch.testing.assert_close(x.full_tensor(), expected[name])

    placement, x = sw.Placement.zigzag(12, outer(mesh)), whole["key"]
    out = ours(*[spread(placement.shard(x, 2), inner(mesh), [Shard(1)])] * 3, is_causal=True, placement=placement)
    torch.testing.assert_close(placement.unshard(out.full_tensor(), 2), ours(x, x, x, is_causal=True))


@pytest.mark.slow
def test_sdpa_equals_torchs(on_ranks):
    on_ranks((2, 2), _as_torchs)


def _bad_arguments(mesh):
    plain, indices = torch.randn(2, 8, 4, 8), torch.zeros(2, 8, 2, dtype=torch.int32)
    on = functools.partial(spread, plain, mesh)
    q, tokens, placement = on((BATCH, HEADS)), on((TOKENS, HEADS)), sw.Placement.contiguous(16, outer(mesh))
    partial = DTensor.from_local(plain, mesh, (WHOLE, Partial()))
    sdpa, sinks = scaled_dot_product_attention, spread(torch.zeros(4), mesh, (Shard(0), WHOLE))
    for error, message, call in (
        (ValueError, r"q is Shard\(dim=3\) on mesh axis 'inner", lambda: sw.attention(on((BATCH, Shard(3))), q, q)),
        (ValueError, "q is Partial.* redistribute", lambda: sw.attention(partial, q, q)),
        (ValueError, r"v is Partial.* must be Shard\(dim=2\) or Replicate", lambda: sw.attention(q, q, partial)),
        (ValueError, "k is Shard.* splits nothing of q", lambda: sw.attention(on((BATCH, WHOLE)), q, q)),
        (ValueError, "q is .* splits its tokens .* pass a placement", lambda: sw.attention(tokens, tokens, tokens)),
        (ValueError, "splits its tokens", lambda: sw.attention(*[on((TOKENS, TOKENS))] * 3, placement=placement)),
        (ValueError, "'outer.*, but the placement deals", lambda: sw.attention(q, q, q, placement=placement)),
        (ValueError, "k is Replicate", lambda: sw.attention(tokens, on((WHOLE, HEADS)), tokens, placement=placement)),
        (TypeError, "placement must be a Placement", lambda: sw.attention(q, q, q, placement=q.placements)),
        (ValueError, "k is on .* q's mesh", lambda: sw.attention(q, spread(plain, inner(mesh), [HEADS]), q)),
        (TypeError, "k is a plain tensor", lambda: sw.attention(q, plain, q)),
        (TypeError, "v must be a tensor", lambda: sw.attention(q, q, None)),
        (TypeError, "k is a DTensor", lambda: sw.attention(plain, q, plain)),
        (TypeError, "v is a DTensor", lambda: sw.attention(plain, plain, q, placement=placement)),
        (TypeError, "sinks is a DTensor", lambda: sw.attention(plain, plain, plain, sinks=sinks)),
        (TypeError, "seed is a DTensor", lambda: sw.attention(q, q, q, dropout=0.1, seed=q.long().max())),
        (ValueError, "sinks is Shard.* splits the batch", lambda: sw.attention(q, q, q, sinks=sinks)),
        (ValueError, "alibi_slopes is Shard", lambda: sw.attention(q, q, q, alibi_slopes=sinks)),
        (ValueError, r"each head: \[4\]", lambda: sw.attention(q, q, q, sinks=torch.zeros(2))),
        (ValueError, "mask has 2 heads", lambda: sw.attention(q, q, q, sw.Mask.from_dense(torch.ones(1, 2, 8, 8) > 0))),
        (TypeError, "indices is a plain", lambda: sw.sparse_attention(*[tokens] * 3, indices, placement=placement)),
        (ValueError, r"query is Shard\(dim=2\) .* splits its tokens", lambda: sdpa(q, q, q)),
        (ValueError, r"query is a DTensor of shape \[2, 8, 4\]", lambda: sdpa(q[..., 0], q, q)),
        (TypeError, "attn_mask is a DTensor", lambda: sdpa(plain, plain, plain, q[..., :4] > 0)),
    ):
        with pytest.raises(error, match=message):
            call()


def test_other_shardings_and_mixtures_raise(on_ranks):
    on_ranks((2, 2), _bad_arguments)


def _other_calls(mesh):
    calls = test_forward_mode.DIFFERENTIABLE | test_forward_mode.OTHERS | {"padding": sw.masks.padding}
    for call in calls.values():
        with pytest.raises(TypeError, match="a DTensor"):
            call(spread(test_forward_mode.X, mesh, [WHOLE]))


@pytest.mark.slow
def test_other_calls_refuse_a_dtensor(on_ranks):
    on_ranks((1,), _other_calls)


@pytest.mark.slow
def test_importing_spanwise_does_not_import_dtensor():
    program = "import sys, spanwise; sys.exit('torch.distributed.tensor' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
