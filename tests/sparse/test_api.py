"""Arguments that are refused, and the choice of a back end."""

from unittest import mock

import pytest
import torch

import spanwise as sw
from spanwise.sparse import _backends
from tests.sparse.problems import HOPPER, TORCH_GQA, TRITON_GQA

Q, K, INDICES = torch.zeros(2, 3, 4, 8), torch.zeros(2, 5, 2, 8), torch.zeros(2, 3, 6, dtype=torch.int32)


def wide(dim):
    return {"q": torch.zeros(2, 3, 4, dim), "k": torch.zeros(2, 5, 2, dim)}


def long(batch, keys):
    k = K[:1, :1].expand(batch, keys, -1, -1)
    return {"q": Q[:1].expand(batch, -1, -1, -1), "k": k, "v": k}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a tensor, not NoneType"),
        ({"q": Q.int()}, TypeError, "q is torch.int32"),
        ({"q": Q[0]}, ValueError, r"q has shape \[3, 4, 8\], and must be \[batch, queries, heads, dim\]"),
        ({"k": K.half()}, TypeError, "k is torch.float16, and must match q's torch.float32"),
        ({"v": K.double()}, TypeError, "v is torch.float64, and must match"),
        ({"k": K[:, :, 0]}, ValueError, r"k has shape \[2, 5, 8\]"),
        ({"k": K[:1]}, ValueError, r"k has shape \[1, 5, 2, 8\], and must be \[batch 2,"),
        ({"k": K[..., :4]}, ValueError, r"k has shape .* dim 8\]"),
        ({"v": K[:, :4]}, ValueError, "v has shape .* keys 5, kv_heads 2"),
        ({"k": K.to("meta")}, ValueError, "k is on meta, and must be on q's device, cpu"),
        ({"q": Q[:, :, :3]}, ValueError, "k has 2 heads, which does not divide q's 3"),
        ({"k": K[:, :, :0], "v": None}, ValueError, "k has 0 heads"),
        (wide(513), ValueError, "q has head dim 513, and it must be from 1 to 512"),
        (wide(577) | {"v": None}, ValueError, "q has head dim 577, .* 576 for a latent"),
        ({"v": K[..., :0]}, ValueError, "v has head dim 0"),
        (long(2, 2**24 + 1), ValueError, "k's length is 16,777,217 tokens, over the limit"),
        (long(128, 2**24), ValueError, "k has 2,147,483,648 keys in all, over the limit"),
        ({"indices": [[0]]}, TypeError, "indices must be a tensor, not list"),
        ({"indices": INDICES.float()}, TypeError, "indices is torch.float32, and must be torch.int32 or torch.int64"),
        ({"indices": INDICES.to("meta")}, ValueError, "indices is on meta"),
        ({"indices": INDICES[0]}, ValueError, r"indices has shape \[3, 6\], and must be \[batch 2, queries 3, n\]"),
        ({"indices": INDICES[:1]}, ValueError, r"indices has shape \[1, 3, 6\]"),
        ({"indices": INDICES[:, :2]}, ValueError, r"indices has shape \[2, 2, 6\]"),
        ({"indices": INDICES[:, :, None].expand(-1, -1, 4, -1)}, ValueError, "indices has shape .* kv_heads 2, n"),
        ({"mask": torch.ones(3, 5).bool()}, TypeError, "mask must be a Mask"),
        ({"mask": sw.masks.causal(3, 6)}, ValueError, "mask is for 3 queries and 6 keys"),
        ({"mask": sw.Mask.from_dense(torch.ones(1, 3, 3, 5).bool())}, ValueError, "mask has 3 heads"),
        ({"v_dim": 4}, ValueError, "v_dim is 4, but v has head dim 8"),
        ({"v": None, "v_dim": 9}, ValueError, "v_dim is 9, .* at most k's dim, 8"),
        ({"v": None, "v_dim": 0}, ValueError, "v_dim is 0, and must be at least 1"),
        ({"v": None, "v_dim": -1}, ValueError, "v_dim is -1, and must be at least 1"),
        (wide(576) | {"v": None, "v_dim": 576}, ValueError, "v_dim is 576, and must be from 1 to 512"),
        ({"v": None, "v_dim": 4.0}, TypeError, "v_dim must be an int"),
        ({"block": 0}, ValueError, "block is 0, and must be at least 1"),
        ({"block": -1}, ValueError, "block is -1, and must be at least 1"),
        ({"block": 2.0}, TypeError, "block must be an int"),
        ({"block": 2**24 + 1}, ValueError, "block is 16,777,217 tokens, over the limit"),
        ({"scale": torch.nan}, ValueError, "scale is nan, and must be finite"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a Python number"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks has shape \[2\], and needs one logit for each head: \[4\]"),
        ({"out_dtype": torch.float16}, TypeError, "out_dtype is torch.float16, and must be q's"),
        ({"backend": "cudnn"}, ValueError, "'hopper', 'triton'"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        sw.sparse_attention(**{"q": Q, "k": K, "v": K, "indices": INDICES} | change)


def test_one_plane_of_indices_serves_every_kv_head():
    problem = TORCH_GQA.draw(5, 20)
    problem.judge(problem._replace(indices=problem.indices[:, :, None]).run())


def test_meta_tensors_give_shapes():
    q, k = (x.to("meta", torch.bfloat16) for x in (Q, K))
    out, lse = sw.sparse_attention(q, k, None, INDICES.to("meta"), v_dim=6, return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == ((2, 3, 4, 6), torch.bfloat16, (2, 4, 3), torch.float32)


@pytest.fixture
def served_by(on_sm_90):
    """Gives the back end that a problem takes. Nothing is launched."""

    def serve(problem, backend=None):
        with mock.patch.object(_backends, "load") as load:
            problem._replace(options={"backend": backend}).attend(**problem.tensors)
        return load.call_args.args[0]

    return serve


LATENT, GQA = HOPPER._replace(on="cpu"), TRITON_GQA._replace(on="cpu")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("layer", "backend"),
    [
        (LATENT, "hopper"),
        (LATENT._replace(dim=512, heads=3, block=4, dtype=torch.float16, deterministic=True), "hopper"),
        (LATENT._replace(dtype=torch.float32), "triton"),
        (LATENT._replace(dim=320, v_dim=256), "triton"),
        (GQA._replace(dim=256, v_dim=256), "triton"),
        (GQA._replace(dtype=torch.float64), "torch"),
    ],
)
def test_the_fastest_back_end_serves_without_a_warning(served_by, layer, backend):
    assert served_by(layer.draw(2, 9)) == backend


@pytest.mark.parametrize(
    ("layer", "backend", "reason"),
    [(LATENT._replace(kv_heads=2), "triton", "one KV head"), (GQA._replace(v_dim=257), "torch", "head dims up to 256")],
)
def test_a_slower_back_end_warns_once_with_the_reason(served_by, layer, backend, reason):
    with pytest.warns(RuntimeWarning, match=f"slower '{backend}' back end for sparse attention.*{reason}") as seen:
        assert [served_by(layer.draw(2, 9)) for _ in range(2)] == [backend] * 2
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (GQA._replace(backend="hopper"), "it takes latents, with v=None"),
        (LATENT._replace(v_dim=256), "not 576 with 256"),
        (LATENT._replace(kv_heads=2), "one KV head"),
        (GQA._replace(dim=257), "head dims up to 256, not 257"),
    ],
)
@pytest.mark.parametrize("q_len", [0, 2])
def test_a_back_end_that_is_named_serves_or_says_why_not(served_by, layer, reason, q_len):
    with pytest.raises(ValueError, match=reason):
        served_by(layer.draw(q_len, 9), layer.backend)
