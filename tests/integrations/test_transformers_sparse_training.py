"""The indexers' loss and `shard_batch`, in models whose layers were replaced."""

import copy
import importlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.helpers import DEVICES
from tests.integrations.sparse_models import (
    GLM,
    V4,
    V32,
    each_kind,
    eager_model,
    needs_a_new_release,
    padded_batch,
    pair_of,
    ties_to_the_lower_key,
)
from tests.integrations.tiny_models import (
    VOCAB,
    assert_same,
    each_alone,
    generated,
    gradients,
    packed,
    padding,
    plugin,
    tokens,
    transformers,
    warned,
)

pytestmark = needs_a_new_release
each_stage = pytest.mark.parametrize("stage", ["selected", "dense"])
replace, indexer_losses = plugin.replace_sparse_layers, plugin.indexer_losses
LENGTHS = [17, 1, 23, 2, 9]
ONE_STEP_OF_SGD = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True}
ONE_STEP_OF_SGD |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}


def reference(eager, batch):
    """(the model's output, each indexer's summed loss), from Transformers' own scores and attention weights."""
    kind, seen = eager.config.model_type, []
    module = importlib.import_module(type(eager).__module__)
    name = "select_compression_indices" if kind == V4 else "select_indexer_tokens"
    select, indexer = getattr(module, name), next(x for x in vars(module) if x.endswith("Indexer"))
    forward = getattr(module, indexer).forward

    def record(scores, *args, **keywords):
        seen.append((scores, select(scores.detach(), *args, **keywords)))
        return seen[-1][1]

    def with_gradients(self, *args, **keywords):
        def cut(x):
            return x.detach() if torch.is_tensor(x) else x

        # The outermost wrapper is `no_grad`, where there is one.
        return forward.__wrapped__(self, *map(cut, args), **{key: cut(x) for key, x in keywords.items()})

    with (
        ties_to_the_lower_key(),
        mock.patch.object(module, name, record),
        mock.patch.object(getattr(module, indexer), "forward", with_gradients),
    ):
        out = eager(**batch, use_cache=False, output_attentions=True)
    layers = [layer.self_attn for layer in eager.model.layers]
    owners = [layer.compressor if kind == V4 else layer for layer in layers]
    weights = [p for p, owner in zip(out.attentions, owners, strict=True) if getattr(owner, "indexer", None)]
    totals = []
    for (scores, indices), p in zip(seen, weights, strict=True):
        if kind != V4 and "attention_mask" in batch:
            # Padding has no place among the scores.
            scores = scores.take_along_dim((batch["attention_mask"].cumsum(1) - 1).clamp(min=0)[:, None], 2)
        is_selected = (indices[..., None] == torch.arange(scores.shape[2], device=p.device)).any(2)
        target = p.detach().float().sum(1)[..., -scores.shape[2] :] * is_selected
        target = target / target.sum(2, keepdim=True).clamp(min=1e-30)
        log_q = scores.float().masked_fill(~is_selected, -1e30).log_softmax(2)
        totals.append((torch.xlogy(target, target) - target * log_q).sum())
    return out, torch.stack(totals)


def reference_and_ours(kind, stage, device="cpu", weight=1.0):
    """Selecting every key is dense attention."""
    eager = eager_model(kind, device, **({"index_topk": 64} if stage == "dense" else {}))
    return eager, replace(eager_model(kind, device), indexer_loss=stage, indexer_loss_weight=weight).train()


def results(model, batch):
    loss = model(**batch).loss
    return loss, indexer_losses(model), gradients(model, loss)


@pytest.mark.parametrize("device", DEVICES)
@each_kind
@each_stage
def test_the_loss_and_its_gradients_leave_padding_out(device, kind, stage):
    eager, ours = reference_and_ours(kind, stage, device, weight=0.3)
    batch = padded_batch(padding(device), tokens(4, 19, device=device))
    out, totals = reference(eager, batch)
    loss = out.loss + 0.3 * totals.sum() / (batch["labels"][:, 1:] != -100).sum()
    assert totals.min() > 1
    with warned():
        assert_same(results(ours, batch), (loss, totals / batch["attention_mask"].sum(), gradients(eager, loss)))


RELEASED_HEADS = {"num_attention_heads": 64, "index_n_heads": 32, "index_head_dim": 128, "initializer_range": 0.1}
RELEASED = {
    GLM: RELEASED_HEADS | {"num_key_value_heads": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
    V4: RELEASED_HEADS | {"head_dim": 512, "partial_rotary_factor": 0.125},
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", RELEASED)
@each_stage
def test_heads_of_the_released_sizes_under_autocast(kind, stage):
    """These take the tuned kernels. Every key is selected, since rounding would swap near ties."""
    eager = eager_model(kind, "cuda", index_topk=256, **RELEASED[kind])
    ours = replace(copy.deepcopy(eager), indexer_loss=stage).train()
    keep = (torch.arange(200, device="cuda") >= torch.tensor([[0], [37]], device="cuda")).long()
    batch = padded_batch(keep, tokens(2, 200, device="cuda"))

    def run(model, is_mixed):
        with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
            out, totals = reference(model, batch) if model is eager else (model(**batch), torch.zeros(()))
        found = gradients(model, out.loss + totals.sum() / (batch["labels"][:, 1:] != -100).sum())
        groups = ([g.flatten() for name, g in found.items() if ("indexer" in name) == x] for x in (False, True))
        return out.logits[keep.bool()].float(), *map(torch.cat, groups)

    for truth, theirs, got in zip(run(eager, False), run(eager, True), run(ours, True), strict=True):
        assert (got - truth).norm() <= 2 * (theirs - truth).norm()


@each_kind
@each_stage
def test_packed_documents_have_the_loss_of_their_own_runs(kind, stage):
    eager, ours = reference_and_ours(kind, stage)
    documents, batch = packed(LENGTHS)
    totals = sum(reference(eager, {"input_ids": x[None]})[1] for x in documents)
    ours(**batch)
    assert_same(indexer_losses(ours), totals / sum(LENGTHS))
    got = gradients(ours, indexer_losses(ours).sum())
    assert_same({name: g for name, g in got.items() if g.any()}, gradients(eager, totals.sum() / sum(LENGTHS)))


@each_kind
@each_stage
@pytest.mark.slow_except("selected")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_with_a_scaled_loss_and_two_passes_before_a_backward(kind, stage, is_reentrant):
    _, plain = pair_of(kind, indexer_loss=stage)
    checkpointed = copy.deepcopy(plain)
    checkpointed.activation_checkpointing_enable({"use_reentrant": is_reentrant})
    batches = packed(LENGTHS)[1], padded_batch(padding(), tokens(4, 19))
    got, expected = (
        gradients(model, 3 * model(**batches[0]).loss + 0.5 * model(**batches[1]).loss)
        for model in (checkpointed, plain)
    )
    assert_same(got, expected)
    assert_same(indexer_losses(checkpointed), indexer_losses(plain))


@each_kind
def test_a_frozen_model_warms_its_indexers_up(kind):
    _, ours = pair_of(kind, indexer_loss="dense")
    batch = packed(LENGTHS)[1]
    expected = {name: g for name, g in results(ours, batch)[2].items() if "indexer" in name}
    for name, parameter in ours.named_parameters():
        parameter.requires_grad_("indexer" in name)
    assert_same(results(ours, batch)[2], expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [GLM, V4])
def test_trainer_accumulates_the_gradient_of_the_whole_batch(kind, tmp_path):
    pytest.importorskip("accelerate")
    batch = padded_batch(padding(), tokens(4, 19))
    _, whole = pair_of(kind, indexer_loss="selected")
    model = copy.deepcopy(whole)
    steps = {name: -g for name, g in results(whole, batch)[2].items()}
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "activation_checkpointing": True}
    arguments = transformers.TrainingArguments(tmp_path, **options, **ONE_STEP_OF_SGD)
    rows = [{name: x[row] for name, x in batch.items()} for row in range(4)]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert_same({name: model.get_parameter(name) - whole.get_parameter(name) for name in steps}, steps)


@pytest.mark.slow
def test_trl_trains_the_indexers_once_its_loss_adds_theirs(tmp_path, monkeypatch):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    documents, batch = packed([17, 23, 9])
    _, whole = pair_of(GLM, indexer_loss="selected")
    model = copy.deepcopy(whole)
    logits = whole(**batch).logits[0, :-1]
    loss = torch.nn.functional.cross_entropy(logits, batch["labels"][0, 1:]) + indexer_losses(whole).sum()
    steps = {name: -g for name, g in gradients(whole, loss).items()}

    class WithIndexers(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **keywords):
            loss = super().compute_loss(model, inputs, **keywords)
            return loss + indexer_losses(model).sum() / self.current_gradient_accumulation_steps

    tokenizer = transformers.GPT2Tokenizer(
        vocab={"<|endoftext|>": 0} | {f"t{i}": i for i in range(1, VOCAB)}, merges=[]
    )
    arguments = trl.SFTConfig(tmp_path, packing=True, max_length=64, bf16=False, **ONE_STEP_OF_SGD)
    data = datasets.Dataset.from_dict({"input_ids": [x.tolist() for x in documents]})
    WithIndexers(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    assert_same({name: model.get_parameter(name) - whole.get_parameter(name) for name in steps}, steps)


def test_a_wrapper_that_calls_forward_itself_gets_the_loss():
    """As PEFT's does, which skips the hooks of the model inside."""
    _, ours = pair_of(V32, indexer_loss="selected")
    batch = packed(LENGTHS)[1]
    assert_same(ours.forward(**batch).loss, ours(**batch).loss)


@each_kind
def test_evaluation_and_generate_select_and_have_no_loss(kind):
    eager, ours = pair_of(kind, indexer_loss="dense")
    x = tokens(1, 19)
    ours(x)
    with ties_to_the_lower_key():
        assert_same(generated(ours, x, torch.ones_like(x)), generated(eager, x, torch.ones_like(x)))
        assert_same(ours.eval()(x, labels=x).loss, eager(x, labels=x).loss)
    with pytest.raises(ValueError, match="last pass computed no indexer loss"):
        indexer_losses(ours)
    with pytest.raises(ValueError, match="a cache cannot go with indexer_loss"):
        ours.train()(x, cache=transformers.DynamicCache(config=ours.config))
    with pytest.raises(ValueError, match="a cache cannot go with indexer_loss"):
        ours(x, use_cache=True)


def test_an_indexer_that_would_learn_nothing_warns():
    _, ours = pair_of(V32, indexer_loss="selected")
    x = tokens(1, 9)
    with warned("this backward is of a loss without it"):
        ours(x).logits.sum().backward()
    ours.model.layers[1].self_attn.indexer.requires_grad_(False)
    with warned("parameters are all frozen"):
        ours(x, labels=x).loss.backward()


def _compare_shards(kind, stage, is_packed, group, device="cpu"):
    eager, ours = pair_of(kind, device, indexer_loss=stage)
    documents, batch = packed([17, 1, 131, 8], device)
    if not is_packed:
        batch = padded_batch(padding(device), tokens(4, 19, device=device))
    whole = ours(**batch)
    expected = {"loss": whole.loss} | gradients(ours, whole.loss)
    expected |= {"indexers": indexer_losses(ours)} if stage else {}
    if stage == "selected":
        ours.activation_checkpointing_enable()
    shard = plugin.shard_batch(batch, ours.config, group)
    with warned():
        out = ours(**shard)
    totals = {"loss": out.loss.detach()} | gradients(ours, out.loss)
    totals |= {"indexers": indexer_losses(ours).detach()} if stage else {}
    for total in totals.values() if group is not None else ():
        dist.all_reduce(total)
    assert_same(totals, expected)
    if is_packed and stage != "dense":
        with ties_to_the_lower_key():
            assert_same(shard["placement"].unshard(out.logits), each_alone(eager, documents)[0])


SHARDED = [(V32, None, True), (GLM, "selected", True), (GLM, "dense", True), (V32, "selected", False)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", SHARDED, ids=str)
def test_one_ranks_shard_is_the_whole_batch(device, case):
    _compare_shards(*case, None, device)


def _on_ranks(rank):
    for case in SHARDED:
        _compare_shards(*case, dist.group.WORLD)

    # DDP waits for every parameter's gradient, even if a row is too short for one entry.
    model = torch.nn.parallel.DistributedDataParallel(pair_of(V4, indexer_loss="selected")[1])
    for x in (tokens(1, 2 if rank else 19), tokens(1, 19)):
        model(x, labels=x).loss.backward()

    # With the rest frozen, no layer's output would have a gradient of its own to make FSDP gather the weights.
    _, ours = pair_of(GLM, indexer_loss="dense")
    for name, parameter in ours.named_parameters():
        parameter.requires_grad_("indexer" in name)
    batch, mesh = packed(LENGTHS)[1], init_device_mesh("cpu", (dist.get_world_size(),))
    expected = results(copy.deepcopy(ours), batch)[2]
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=mesh)
    shard = plugin.shard_batch(batch, ours.config, mesh)
    got = gradients(ours, ours(**shard).loss * mesh.size())
    assert_same({name: g.full_tensor() for name, g in got.items()}, expected)
    with pytest.raises(ValueError, match="labels would be shifted within this rank's shard"):
        ours(**shard | {"shift_labels": None})


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_ranks_shares_add_up(rank_pool, ranks):
    rank_pool.run(_on_ranks, ranks)


def test_shards_that_cannot_be_served_raise():
    eager, ours = pair_of(GLM)
    batch = {"input_ids": tokens(1, 9)}
    shard = plugin.shard_batch(batch, ours.config, None)
    with pytest.raises(ValueError, match=r"call replace_sparse_layers\(model\)"):
        eager(**shard)
    for dropped in (["placement"], ["placement", "spanwise_mask"]):
        with pytest.raises(ValueError, match="a shard without its placement"):
            ours(**{name: x for name, x in shard.items() if name not in dropped})
    with pytest.raises(ValueError, match=r"cannot shard a deepseek_v4.*layers would see only this rank's tokens"):
        plugin.shard_batch(batch, pair_of(V4)[1].config, None)
