"""The library on a device that it has never heard of. Inputs are drawn, and results judged, on the host.

The device cannot share pytest's process. So each check is a function of the device, one set of ranks runs a whole
list of them, and each test reports on one.
"""

import contextlib
import functools
import io
import json
import subprocess
import sys
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from spanwise.cli._main import main
from spanwise.testing._families import FAMILIES, sample
from tests import decoding, paging, stand_in
from tests.helpers import TORCH, check, run, with_gradients
from tests.indexer import losses, searches
from tests.sharding import STRATEGIES, on_world
from tests.sparse.problems import ON_TORCH, TORCH_LATENT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stand-in")]

SMALL = TORCH._replace(dim=16, v_dim=8)
EVERY_OPTION = {"softcap": 2.0, "dropout": 0.25, "seed": 2**40 + 5, "lse_loss": True}


def moved(x, device):
    return x.to(device) if isinstance(x, torch.Tensor) else x


def brought_back(x, device):
    assert x.device == device
    return x.cpu()


def on(device, runner=run):
    """A `runner` for `helpers.check`. It leaves the mask where it is, and the choice of back end to the library."""

    def there(setup, *args, **options):
        args, options = [moved(x, device) for x in args], {name: moved(x, device) for name, x in options.items()}
        got = runner(setup._replace(backend=None), *args, **options)
        return {name: brought_back(x, device) for name, x in got.items()}

    return there


def it_is_as_strict_as_an_accelerator(device):
    x, host = torch.arange(6.0).to(device), torch.ones(6)
    assert type(x) is torch.Tensor and x.device.type == "neuron" and "neuron:0" in repr(x)
    for mix in (torch.add, torch.dot, lambda a, b: torch.cat((a, b)), lambda a, b: a.index_select(0, b.long())):
        for pair in ((x, host), (host, x)):
            with pytest.raises(RuntimeError, match="neuron"):
                mix(*pair)
    for refused in (x.numpy, x.double, lambda: x.sum(dtype=torch.float64), lambda: host.double().to(device)):
        with pytest.raises(TypeError, match="neuron"):
            refused()
    for unfit in (host, x[::2]):
        with pytest.raises(RuntimeError, match="needs contiguous tensors on neuron"):
            dist.all_reduce(unfit)
    assert x.new_empty(3).isnan().all()
    x[1::2].mul_(torch.tensor(2.0))
    x.cpu().zero_()
    assert x.tolist() == [0, 2, 2, 6, 4, 10]
    with pytest.raises(RuntimeError, match="already has the device 'neuron'"):
        stand_in.install("npu")


def attention_is_accurate_in_every_dtype(device):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        setup = SMALL._replace(dtype=dtype)
        check(setup, *setup.inputs(150, 300, batch=2, heads=4, kv_heads=2), causal=True, runner=on(device))
        check(setup, *setup.inputs(130), out_dtype=torch.float32, runner=on(device))


def attention_is_accurate_with_every_option(device):
    mask, inputs = sw.masks.documents([[170, 1, 129], [40, 200]]), SMALL.inputs(300, batch=2, heads=4, kv_heads=2)
    for options in ({"sinks": SMALL.randn(4)}, {"scale": -0.3}, {"sinks": SMALL.randn(4), **EVERY_OPTION}):
        for given in (mask, mask.to(device)):
            check(SMALL, *inputs, given, visible=mask.to_dense(), runner=on(device), **options)


def dropout_draws_its_own_seed(device):
    def draw(seed):
        torch.manual_seed(seed)
        return sw.attention(q, q, q, dropout=0.5).cpu()

    q = torch.randn(1, 40, 2, 8).to(device)
    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


def attention_is_accurate_under_every_family_of_masks(device):
    inputs, tokens = SMALL.inputs(300), torch.arange(300)
    for family in FAMILIES:
        indices, causal, rule = sample(family, 300, heads=2)
        mask = sw.Mask.from_flashmask(indices.to(device), causal=causal)
        visible = rule(torch.arange(2)[:, None, None], tokens[:, None], tokens).expand(1, 2, 300, 300)
        check(SMALL, *inputs, mask, visible=visible, runner=on(device))


def _every_mask(device):
    def there(values):
        return torch.as_tensor(values, device="cpu").to(device)

    masks, tokens = sw.masks, torch.arange(140, device="cpu")
    padding, window = masks.padding(there(tokens % 50 > 3)), masks.window(140, 9, 2, device=device)
    return [
        masks.causal(100, 140, device=device),
        masks.global_window(140, 3, 9, device=device),
        masks.prefix(140, there([5, 70])),
        masks.documents([100, 40], causal=False, device=device),
        masks.documents(there([100, 30]), length=140),
        masks.documents(position_ids=there(tokens % 60)),
        masks.documents(ids=there(tokens // 20 % 3 - 1)),
        masks.documents(cu_seqlens=there([0, 3, 9]), cu_seqlens_k=there([0, 100, 140]), length=9, k_len=140),
        masks.blockwise(there([50, 50, 40]), length=140),
        masks.compressed(there([50, 3, 80]), ratio=4, length=140),
        masks.bidirectional_spans(140, there([[3, 40], [100, 131]])),
        masks.eviction(there(tokens * 2)),
        masks.shared_prompt([(40, [50, 50])], window=60, device=device),
        masks.tree(there((tokens - 1) // 2)),
        sw.Mask.from_dense(there((tokens[:, None] + tokens) % 70 < 9)),
        sw.Mask.from_spans(there([[[[[0, 90], [50, 140]]]]]), 140),
        (window & padding).rows(7, 135),
        padding | masks.causal(140, device="cpu"),
        masks.global_window(140, 3, 9, device=device).copy_(masks.causal(140, device="cpu")),
    ]


def masks_built_there_are_those_of_the_host(device):
    for mask, expected in zip(_every_mask(device), _every_mask("cpu"), strict=True):
        assert torch.equal(brought_back(mask._plan.data, device), expected._plan.data)
        assert torch.equal(mask.to("cpu").to_dense(), expected.to_dense())
        for method in (sw.Mask.to_dense, sw.Mask.depth, sw.Mask.previous):
            assert torch.equal(brought_back(method(mask), device), method(expected))
        assert str(mask) == str(expected).replace("cpu", str(device))


def masks_are_built_and_drawn_with_it_as_the_default(device):
    drawings = [str(mask).replace("cpu", str(device)) for mask in _every_mask("cpu")]
    with device:
        assert [str(mask) for mask in _every_mask(device)] == drawings


def attention_runs_with_it_as_the_default(device):
    def runner(*args, **options):
        with device:
            return on_world("ring")(*args, **options)

    inputs, mask = SMALL.inputs(140), sw.masks.documents([100, 30], length=140)
    check(SMALL, *inputs, mask, sinks=SMALL.randn(2), runner=on(device, runner), **EVERY_OPTION)


def partial_results_merge(device):
    def in_halves(setup, q, k, v, mask, *, sinks, **options):
        def attention(q, k, v, *, sinks, mask, **options):
            parts = [whole(q, *keys, **options) for keys in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
            return sw.merge(*zip(*parts, strict=True), sinks=sinks)

        whole = sw.attention
        with mock.patch.object(sw, "attention", attention):
            return run(setup, q, k, v, sinks=sinks, **options)

    check(SMALL, *SMALL.inputs(70, 200), sinks=SMALL.randn(2), lse_loss=True, runner=on(device, in_halves))


def _with_autocast_support():
    """The other checks run without it, as the simplest plug-in would."""
    return mock.patch.object(torch.neuron, "get_amp_supported_dtype", lambda: [torch.bfloat16], create=True)


def autocast_rounds_the_inputs_and_nothing_else(device):
    def lowered(*args, **kwargs):
        with torch.autocast(device.type, enabled=False):
            return torch.baddbmm(*(x.bfloat16() for x in args), **kwargs)

    inputs = [x.to(device).requires_grad_() for x in SMALL.inputs(140)]
    expected = with_gradients(lambda *tensors: sw.attention(*(x.bfloat16() for x in tensors)), inputs)
    with (
        _with_autocast_support(),
        torch.library._scoped_library("_", "IMPL") as others,
        torch.library._scoped_library("aten", "IMPL") as kernels,
    ):
        others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        kernels.impl("baddbmm", lowered, "AutocastPrivateUse1")
        with torch.autocast(device.type, torch.bfloat16):
            got = with_gradients(sw.attention, inputs)
    assert got[0].dtype == torch.bfloat16 and all(map(torch.equal, got, expected))


def the_platform_knows_it_and_the_doctor_passes_it(device):
    found = sw.platform.describe()
    assert (found.platform, list(found.features.values())) == ("neuron", [True, False, True])
    assert {choice.backend for choice in found.operations.values()} == {"torch"}
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["doctor", "--json"]) == 0, output.getvalue()
    assert json.loads(output.getvalue())["devices"][1]["checks"]["hadamard"]["ok"]


def a_kernel_back_end_that_is_named_refuses(device):
    q = torch.randn(1, 8, 2, 64).to(device)
    for backend in ("triton", "hopper"):
        with pytest.raises(ValueError, match=f"backend='{backend}' cannot serve.*neuron"):
            sw.attention(q, q, q, backend=backend)


def mla_decodes(device):
    """Across the ranks, from a cache that they fill there."""
    rank, size = dist.get_rank(), dist.get_world_size()
    lengths, tokens, own = torch.tensor([1, 9, 70, 0]), torch.arange(70), slice(2 * rank, 2 * rank + 2)
    keys, q, sinks = torch.randn(4, 70, 576), torch.randn(4, 3, 2 * size, 576), torch.randn(2 * size)
    positions, table = torch.where(tokens < lengths[:, None], tokens, -1), torch.randperm(20).view(4, 5).to(device)
    options = {"group": dist.group.WORLD, "interleave": 2}
    for width, dtype, draft in ((576, torch.float32, None), (656, torch.uint8, torch.rand(4, 3, 3) < 0.6)):
        cache = torch.empty(20, 16, 1, width, dtype=dtype, device=device)
        sw.mla_append(cache, keys.to(device), table, positions.to(device), **options)
        inputs = (q[:, :, own].to(device), cache, table, lengths.to(device))
        extras = {"sinks": sinks[own].to(device), "draft_mask": moved(draft, device)}
        got = [brought_back(x, device) for x in sw.mla_decode(*inputs, scale=decoding.SCALE, **extras, **options)]
        held = keys if width == 576 else sw.dequantize_mla_cache(sw.quantize_mla_cache(keys), dtype=torch.float32)
        visible = decoding.visibility(lengths, 3, 70, draft_mask=draft)
        decoding.assert_attends(got, q[:, :, own], held, visible, sinks=sinks[own])


def paged_attention_serves_a_mixed_batch(device):
    for kind in ("options", "fp8+options"):
        step = paging.make_step(paging.TORCH, [(1, 70), (0, 3), (9, 20)], kind, padding=2, window=40)
        options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in step.options.items()}
        got = sw.paged_attention(
            *(x.to(device) for x in step.tensors), cu_seqlens_q=step.boundaries.to(device), **options
        )
        paging.assert_attends([brought_back(x, device) for x in got], step)


def sparse_mla_attends(device):
    q, values, indices = torch.randn(2, 1, 4, 576), torch.randn(6, 8, 1, 576), torch.randint(-9, 60, (2, 1, 30))
    cache = sw.quantize_mla_cache(values.to(device))
    assert torch.equal(brought_back(cache, device), sw.quantize_mla_cache(values))
    assert torch.equal(brought_back(sw.dequantize_mla_cache(cache), device), sw.dequantize_mla_cache(cache.cpu()))
    got = sw.mla_sparse(q.to(device), cache, indices.to(device), scale=decoding.SCALE)
    decoding.assert_attends([brought_back(x, device) for x in got], q, *decoding.gathered(cache.cpu(), indices))


def sparse_attention_is_accurate(device):
    for layer in (*ON_TORCH, TORCH_LATENT._replace(dtype=torch.bfloat16)):
        problem = layer.draw(9, 70, mask=sw.masks.causal(9, 70), batch=2, sinks=layer.dtype.itemsize == 4)
        there = problem._make(moved(x, device) for x in problem)._replace(options={"backend": None})
        problem.judge({name: brought_back(x, device) for name, x in there.run().items()})


def the_indexer_selects_and_trains(device):
    search = searches.TORCH.draw(9, 70, 20, sw.masks.causal(9, 70), batch=2)
    search.judge(brought_back(search._make(moved(x, device) for x in search).run(backend=None), device))
    for layer in losses.and_dense(losses.TORCH, losses.TORCH._replace(dtype=torch.bfloat16)):
        problem = layer.draw(9, 70, mask=search.mask, batch=2)
        there = problem._make(moved(x, device) for x in problem).with_options(backend=None)
        problem.judge({name: brought_back(x, device) for name, x in there.run().items()})


def the_strategy_equals_one_device(strategy, device):
    documents = sw.masks.documents([[250, 1, 149], [30, 300]])
    inputs, visible = SMALL.inputs(400, batch=2, heads=4, kv_heads=2), documents.to_dense()
    runner = on(device, on_world(strategy))
    check(SMALL, *inputs, documents.to(device), visible=visible, sinks=SMALL.randn(4), runner=runner, **EVERY_OPTION)
    check(SMALL, *SMALL.inputs(2), causal=True, runner=runner)
    check(SMALL, *SMALL.inputs(301), sw.masks.window(301, 40), runner=on(device, on_world(strategy, "contiguous")))
    half = SMALL._replace(dtype=torch.bfloat16)
    check(half, *half.inputs(301), causal=True, runner=on(device, on_world(strategy, "zigzag")))


def placing_there_agrees_with_the_host(device):
    mask = sw.masks.documents([250, 1, 149]) & sw.masks.padding(torch.arange(400) > 20)
    owners = sw.assign(mask, dist.get_world_size())
    assert torch.equal(brought_back(sw.assign(mask.to(device), dist.get_world_size()), device), owners)
    placement = sw.place(mask, dist.group.WORLD)
    positions = brought_back(placement.positions, device)
    assert torch.equal(positions[positions >= 0], torch.nonzero(owners == dist.get_rank())[:, 0])
    for x in (torch.arange(400)[None], torch.arange(400, device=device)[None]):
        assert torch.equal(placement.unshard(placement.shard(x)), x)
    with pytest.raises(ValueError, match="the ranks disagree in place"):
        sw.place(sw.masks.window(400, dist.get_rank(), device=device), dist.group.WORLD)


def the_collective_matmuls_make_an_mlp(device):
    def sharded(x, up, down):
        return sw.matmul_reduce_scatter(sw.all_gather_matmul(x, up, group).tanh(), down, group)

    group, size, own = dist.group.WORLD, dist.get_world_size(), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    whole = [torch.randn(shape).requires_grad_() for shape in ((2 * size, 5), (5, 2 * size), (2 * size, 4))]
    parts = (own, (slice(None), own), own)
    got = with_gradients(sharded, [x[part].to(device) for x, part in zip(whole, parts, strict=True)])
    expected = with_gradients(lambda x, up, down: (x.double() @ up.double()).tanh() @ down.double(), whole)
    for x, truth, part in zip(got, expected, (own, *parts), strict=True):
        torch.testing.assert_close(brought_back(x, device), truth[part].float())


def _by_name(*checks):
    return {each.__name__: each for each in checks}


ALONE = _by_name(
    it_is_as_strict_as_an_accelerator,
    the_platform_knows_it_and_the_doctor_passes_it,
    attention_is_accurate_in_every_dtype,
    attention_is_accurate_with_every_option,
    dropout_draws_its_own_seed,
    attention_is_accurate_under_every_family_of_masks,
    masks_built_there_are_those_of_the_host,
    masks_are_built_and_drawn_with_it_as_the_default,
    attention_runs_with_it_as_the_default,
    partial_results_merge,
    autocast_rounds_the_inputs_and_nothing_else,
    a_kernel_back_end_that_is_named_refuses,
    paged_attention_serves_a_mixed_batch,
    mla_decodes,
    sparse_mla_attends,
    sparse_attention_is_accurate,
    the_indexer_selects_and_trains,
)
ACROSS = {name: functools.partial(the_strategy_equals_one_device, name) for name in (*STRATEGIES, "auto")} | _by_name(
    placing_there_agrees_with_the_host,
    attention_runs_with_it_as_the_default,
    mla_decodes,
    the_collective_matmuls_make_an_mlp,
)


def _run(rank, checks):
    """Each check's traceback, or None. Among several ranks a failure ends the run, since they have lost step."""
    assert dist.get_backend() == "neuron"
    outcomes = dict.fromkeys(checks)
    for name, each in checks.items():
        torch.manual_seed(0)
        try:
            each(torch.device("neuron", 0))
        except (Exception, pytest.fail.Exception):
            if dist.get_world_size() > 1:
                raise
            outcomes[name] = traceback.format_exc()
    return outcomes


@pytest.fixture(scope="module")
def alone():
    return sw.testing.run_ranks(_run, 1, ALONE, device="neuron", setup=stand_in.install, timeout=600)[0]


@pytest.mark.parametrize("name", ALONE)
def test_alone(alone, name):
    assert alone[name] is None, alone[name]


def test_across_three_ranks():
    outcomes = sw.testing.run_ranks(_run, 3, ACROSS, device="neuron", setup=stand_in.install, timeout=600)
    assert outcomes == [dict.fromkeys(ACROSS)] * 3


def test_a_plug_in_that_loads_with_torch_needs_no_setup(tmp_path):
    """As a vendor's does, through an entry point."""
    (package := tmp_path / "vendor-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[torch.backends]\nvendor = vendor:load\n")
    (tmp_path / "vendor.py").write_text("def load():\n    from tests.stand_in import install\n    install('npu')\n")
    script = f"""
import sys
sys.path[:0] = {[str(tmp_path), *sys.path]!r}
import torch, spanwise
work = lambda rank: (torch.distributed.get_backend(), str(torch.ones(1, device="npu").device))
print(spanwise.testing.run_ranks(work, 1, device=torch.device("npu"), timeout=600))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("[('npu', 'npu:0')]\n")
