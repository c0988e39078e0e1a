"""The indexer under PyTorch's tools: opcheck, compile, autocast, checkpointing, `torch.func` and CUDA graphs."""

import functools
import random
from unittest import mock

import pytest
import torch
import triton
from torch.func import grad, vmap
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import spanwise as sw
from spanwise.indexer._backends import load
from tests.helpers import over
from tests.indexer import losses, searches
from tests.indexer.caches import UNUSED, draw_paged
from tests.indexer.losses import and_dense, differentiate
from tests.indexer.searches import E4M3, assert_same_bits

OPS = torch.ops.spanwise
# It is deterministic, so that two ways to make a call can be compared bit for bit.
REPEATABLE = losses.HOPPER._replace(deterministic=True, on="cuda")
on_any_device = over(losses.TORCH, REPEATABLE)
searching_anywhere = over(searches.TORCH, searches.HOPPER._replace(on="cuda"))


def select_and_train(setup, q, k, mask, *trained, topk=20):
    indices = sw.select_keys(*trained, topk, mask, backend=setup.backend)
    return sw.indexer_loss(*trained, q, k, indices, mask, deterministic=setup.deterministic, backend=setup.backend)


def step(problem, call=select_and_train, **options):
    bound = functools.partial(call, problem.layer, problem.q, problem.k, problem.mask, **options)
    return differentiate(bound, problem.trained, problem.dlosses)


@searching_anywhere
@pytest.mark.parametrize("has_all", [False, True], ids=["plain", "with a mask and scales"])
def test_opcheck_of_select_keys(setup, has_all):
    search = setup.draw(9, 70, 5, sw.masks.causal(9, 70, device=setup.device), batch=2)
    others = (search.k_scale, search.mask._plan.data, 1) if has_all else (None, None, 0)
    torch.library.opcheck(OPS.select_keys, (search.q, search.k, search.weights, *others, 5, setup.backend))


@searching_anywhere
def test_opcheck_of_the_calls_on_a_cache(setup):
    (_, q, k, weights, *_), cache, table, lengths = draw_paged(setup, 2, [70, 70], 5, 16)
    torch.library.opcheck(OPS.select_slots, (q, cache, weights, table, lengths, 5, setup.backend))
    positions = torch.arange(70, device=setup.device).repeat(2, 1)
    torch.library.opcheck(OPS.indexer_append, (cache, k.to(q.dtype), None, table, positions, setup.backend))


@over(*and_dense(losses.TORCH, REPEATABLE))
@pytest.mark.parametrize("has_all", [False, True], ids=["plain", "with a mask and LSEs"])
def test_opcheck_of_the_loss(setup, has_all):
    """Without the option to save them, the backward finds the scores' gradients again."""
    problem = setup.draw(9, 70, 12, sw.masks.causal(9, 70, device=setup.device), batch=2)
    lses = problem.sharing_its_softmax("lse", "window_lse").options.values()
    others = (problem.q, problem.k, problem.indices, *((*lses, problem.mask._plan.data) if has_all else [None] * 3))
    options = (int(has_all), setup.dim**-0.5, has_all, setup.deterministic, setup.backend)
    leaves = [x.clone().requires_grad_() for x in problem.trained]
    torch.library.opcheck(OPS.indexer_loss, (*leaves, *others, *options))
    _, dscores = OPS.indexer_loss(*problem.trained, *others, *options)
    torch.library.opcheck(OPS.indexer_loss_backward, (*problem.trained, *others, dscores, problem.dlosses, *options))
    if not has_all:
        call = lambda *trained: OPS.indexer_loss(*trained, *others, *options)[0]  # noqa: E731
        problem._replace(mask=None).judge(differentiate(call, problem.trained, problem.dlosses))


@pytest.mark.slow
@on_any_device
def test_a_training_step_compiles_whole_and_new_lengths_compile_nothing(setup):
    torch.compiler.reset()

    def both_losses(setup, q, k, mask, *trained):
        options = {"deterministic": setup.deterministic, "backend": setup.backend}
        lse = q[..., 0].mT.float()
        dense = sw.indexer_loss(*trained, q, k, None, mask, window_lse=lse, sinks=lse[0, :, 0] * 0, **options)
        return dense + select_and_train(setup, q, k, mask, *trained)

    compiled = torch.compile(both_losses, fullgraph=True, backend="aot_eager")
    for turn, length in enumerate((150, 300, 400, 57)):
        problem = setup.draw(
            length, length, mask=sw.masks.documents([30 + turn, length - 30 - turn], device=setup.device)
        )
        with torch.compiler.set_stance("fail_on_recompile" if turn >= 2 else "default"):
            got = step(problem, compiled)
        assert_same_bits(got, step(problem, both_losses))


@pytest.mark.slow
@on_any_device
def test_inductor_compiles_a_training_step(setup):
    torch.compiler.reset()
    problem = setup.draw(70, 70, mask=sw.masks.causal(70, device=setup.device))
    assert_same_bits(step(problem, torch.compile(select_and_train, fullgraph=True)), step(problem))


@pytest.mark.slow
@over(searches.TORCH_FP8, searches.ON_A_GPU[-1])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_decode_step_compiles_whole_and_new_lengths_compile_nothing(setup, compiler):
    torch.compiler.reset()

    def decode(q, k, weights, k_scale, cache, table, lengths):
        positions = torch.arange(k.shape[1], device=k.device).expand(len(k), -1)
        sw.indexer_append(cache, k, table, positions, k_scale=k_scale, backend=setup.backend)
        return sw.select_slots(q, cache, weights, table, lengths, 9, backend=setup.backend)

    compiled = torch.compile(decode, fullgraph=True, backend=compiler)
    for turn, (batch, length) in enumerate(((2, 70), (3, 150), (5, 300), (7, 40))):
        problem = draw_paged(setup, 1, [length] * batch, 9, 16)
        cache = torch.full_like(problem.cache, UNUSED)
        with torch.compiler.set_stance("fail_on_recompile" if turn >= 2 else "default"):
            problem.judge(compiled(*problem.search[1:5], cache, problem.table, problem.lengths))
        assert torch.equal(cache, problem.cache)


@over(losses.TORCH._replace(dtype=torch.bfloat16), REPEATABLE)
def test_autocast_casts_q_and_k_and_nothing_inside(setup):
    problem = setup.draw(20, 100)
    problem = problem._replace(weights=problem.weights * 1.001)
    wide = problem._replace(**{name: getattr(problem, name).float() for name in ("index_q", "index_k", "q", "k")})
    with torch.autocast(setup.device, setup.dtype):
        got = step(wide)
    assert_same_bits(got, {name: x.float() for name, x in step(problem).items()})


@over(searches.TORCH_FP8, searches.ON_A_GPU[-1])
def test_autocast_leaves_fp8_as_it_is(setup):
    problem, backend = draw_paged(setup, 2, [100], 9), load(setup.backend)
    with (
        torch.autocast(setup.device, torch.bfloat16),
        mock.patch.object(backend, "select_keys", wraps=backend.select_keys) as select,
    ):
        got = problem.search.run(), problem.run()
    assert [x.dtype for x in select.call_args.args[0][:2]] == [E4M3] * 2
    problem.search.judge(got[0]), problem.judge(got[1])


@on_any_device
@pytest.mark.parametrize("saves", [True, False])
def test_selective_checkpointing_saves_the_selection_and_the_loss(setup, saves):
    saved = [OPS.select_keys.default, OPS.indexer_loss.default] if saves else []
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    problem, backend = setup.draw(20, 100), load(setup.backend)

    def layer(*arguments):
        return select_and_train(*arguments).sin()

    with (
        mock.patch.object(backend, "select_keys", wraps=backend.select_keys) as select,
        mock.patch.object(backend, "loss", wraps=backend.loss) as loss,
    ):
        got = step(problem, functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts))
    assert select.call_count == loss.call_count == (1 if saves else 2)
    assert_same_bits(got, step(problem, layer))


@on_any_device
def test_reentrant_checkpointing_runs_the_first_forward_without_gradients(setup):
    problem = setup.draw(20, 100)
    leaves = [x.clone().requires_grad_() for x in problem.trained]
    checkpoint(problem.loss, *leaves, use_reentrant=True).backward(problem.dlosses)
    assert_same_bits([x.grad for x in leaves], list(problem.run().values())[1:])


@on_any_device
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_per_sample_gradients(setup):
    problem = setup.draw(9, 70, mask=sw.masks.causal(9, 70, device=setup.device), batch=2)
    samples = torch.stack([setup.draw(9, 70, batch=2).index_q for _ in range(3)])

    def total(*trained):
        return (select_and_train(setup, problem.q, problem.k, problem.mask, *trained) * problem.dlosses).sum()

    got = vmap(grad(total, (0, 1, 2)), (0, None, None))(samples, problem.index_k, problem.weights)
    for sample, index_q in enumerate(samples):
        assert_same_bits([x[sample] for x in got], list(step(problem._replace(index_q=index_q)).values())[1:])


def test_only_the_indexers_inputs_get_gradients_and_any_may_be_frozen():
    problem = losses.TORCH.draw(9, 70).sharing_its_softmax("lse", "window_lse", "sinks")
    constants = [x.requires_grad_() for x in (problem.q, problem.k, *problem.options.values())]
    problem.loss(problem.index_q, problem.index_k.requires_grad_(), problem.weights).backward(problem.dlosses)
    assert [x.grad for x in constants] == [None] * 5
    problem._replace(q=problem.q.detach(), k=problem.k.detach()).judge({"index_k": problem.index_k.grad})


def test_a_second_derivative_is_refused():
    problem = losses.TORCH.draw(3, 9)
    found = problem.loss(*(x.requires_grad_() for x in problem.trained))
    [dq] = torch.autograd.grad(found.sum(), problem.index_q, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        dq.sum().backward()


def test_a_selection_changed_before_the_backward_is_an_error():
    problem = losses.TORCH.draw(3, 9)
    found = problem.loss(*(x.requires_grad_() for x in problem.trained))
    problem.indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call()


@over(*searches.ON_A_GPU)
def test_a_captured_search_follows_its_weights_and_its_mask(setup):
    search = setup.draw(70, 300, 33, sw.masks.causal(70, 300, device="cuda"))
    graph, got = captured(search.select)
    for left in (200, 20):
        search.weights.neg_()
        search.mask.copy_(sw.masks.window(70, left, k_len=300))
        graph.replay()
        search.judge(got)


@over(*losses.ON_A_GPU, REPEATABLE)
def test_a_captured_loss_follows_its_selection_and_its_mask(setup):
    problem = setup.draw(70, 300, mask=sw.masks.causal(70, 300, device="cuda"))
    graph, got = captured(functools.partial(differentiate, problem.loss, problem.trained, problem.dlosses))
    for left in (200, 100):
        if not setup.dense:
            problem.indices.copy_(setup.select(70, 300, problem.indices.shape[2]))
        problem.mask.copy_(sw.masks.window(70, left, k_len=300))
        graph.replay()
        problem.judge(got)


def calls_of(setup, q_len, k_len, n, mask=None, batch=1):
    """Of each kind that the setup has, with their arguments made already."""
    problem = setup.draw(q_len, k_len, n, mask, batch=batch)
    if isinstance(setup, losses.Layer):
        return [problem.run]
    step = draw_paged(setup, q_len, [k_len] * batch, n)
    positions = torch.arange(k_len, device="cuda").expand(batch, -1)
    append = functools.partial(sw.indexer_append, step.cache, step.search.k, step.table, positions)
    return [problem.run, step.run, functools.partial(append, k_scale=step.search.k_scale, backend=setup.backend)]


@over(*searches.ON_A_GPU, *losses.ON_A_GPU, REPEATABLE)
def test_nothing_waits_for_the_device(setup):
    masks = (None, sw.masks.causal(70, 9000), sw.masks.causal(70, 9000, device="cuda"))
    calls = [call for mask in masks for call in calls_of(setup, 70, 9000, 90, mask)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for call in calls:
            call()
        with pytest.raises(RuntimeError, match="synchronizing"):
            masks[2].to_dense().sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@over(*searches.ON_A_GPU, *losses.ON_A_GPU, REPEATABLE)
def test_new_lengths_and_selections_compile_nothing(setup, monkeypatch):
    """Triton compiles for strides that are multiples of 16 apart, so other dims take a second form at some lengths."""
    setup = setup._replace(**{name: -(-size // 16) * 16 for name, size in setup._asdict().items() if "dim" in name})

    def run(q_len, k_len, n, batch, spans):
        cuts = torch.randint(q_len + 1, (batch, 1, k_len, 2 * spans), device="cuda").sort()[0]
        for call in calls_of(setup, q_len, k_len, n, sw.Mask.from_spans(cuts.unflatten(3, (-1, 2)), q_len), batch):
            call()

    run(70, 100, 9, 2, 1)
    compiled = []

    def note(*, fn, repr, **others):
        if not fn.module.startswith("spanwise.masks"):
            compiled.append(repr)

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    rng = random.Random(0)
    for sizes in ((1, 1, 1), (16, 16, 16), (128, 8193, 64), (3, 20_000, 5000)):
        run(*sizes, 1, 1)
    for _ in range(12):
        run(*(rng.randint(1, most) for most in (300, 12_000, 200, 3, 2)))
    assert compiled == []
    triton.knobs.runtime.jit_cache_hook = lambda **call: note(**call) or True
    searches.TRITON._replace(dim=52).draw(2, 9, 4).select()
    assert compiled, "the hook sees no compile at all"
