"""`replace_sparse_layers` against Transformers' eager attention."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spanwise as sw
from tests.helpers import DEVICES
from tests.integrations.sparse_models import (
    CSA,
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
    assert_same,
    each_alone,
    generated,
    gradients,
    packed,
    padding,
    plugin,
    tokens,
    transformers,
    twins,
)

pytestmark = needs_a_new_release
on_each_device = pytest.mark.parametrize("device", DEVICES)
replace = plugin.replace_sparse_layers
LENGTHS = [17, 1, 23, 2, 9]


@pytest.fixture(autouse=True)
def stable_reference():
    with ties_to_the_lower_key():
        yield


def results(model, batch):
    out = model(**batch)
    keep = batch.get("attention_mask")
    return out.logits if keep is None else out.logits[keep.bool()], gradients(model, out.loss)


@on_each_device
@each_kind
@pytest.mark.parametrize("use_cache", [False, True])
def test_logits_and_gradients_with_and_without_padding(device, kind, use_cache):
    eager, ours = pair_of(kind, device)
    x, short = tokens(4, 19, device=device), tokens(1, 2, device=device)
    for batch in (
        {"input_ids": x, "labels": x},
        padded_batch(padding(device), x),
        {"input_ids": short, "labels": short},
    ):
        batch["use_cache"] = use_cache
        assert_same(results(ours, batch), results(eager, batch))


@on_each_device
@each_kind
@pytest.mark.parametrize("form", ["position_ids", "cu_seq_lens", "seq_idx", "attention_mask"])
def test_each_packed_document_matches_its_own_run(device, kind, form):
    eager, ours = pair_of(kind, device)
    documents, batch = packed(
        LENGTHS,
        device,
        return_position_ids=form == "position_ids",
        return_flash_attn_kwargs=form == "cu_seq_lens",
        return_seq_idx=form in ("seq_idx", "attention_mask"),
    )
    if form == "attention_mask":
        batch["attention_mask"] = batch.pop("seq_idx") + 1
    out, (logits, loss) = ours(**batch), each_alone(eager, documents)
    assert out.cache is None
    assert_same((out.logits, gradients(ours, out.loss)), (logits, gradients(eager, loss)))


@each_kind
def test_packed_rows_with_padding(kind):
    eager, ours = pair_of(kind)
    numbers = torch.tensor([[0] * 2 + [1] * 10 + [2] * 13, [1] * 16 + [2] * 5 + [0] * 4])
    x = tokens(2, 25)
    logits, _ = each_alone(eager, x[numbers > 0].split([10, 13, 16, 5]))
    assert_same(ours(x, attention_mask=numbers).logits[numbers > 0], logits[0])


@on_each_device
@each_kind
@pytest.mark.slow_except("dynamic")
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 4}, {"use_cache": False}],
    ids=["dynamic", "static", "beams", "chunks", "uncached"],
)
def test_generate_from_left_padded_prompts(device, kind, options):
    eager, ours = pair_of(kind, device)
    x, keep = tokens(3, 13, device=device), torch.ones(3, 13, dtype=torch.long, device=device)
    keep[0, :5] = keep[1, :12] = 0
    assert_same(generated(ours, x, keep, **options), generated(eager, x, keep, **options))


@each_kind
def test_generate_takes_back_rejected_tokens(kind):
    eager, ours = pair_of(kind)
    x = tokens(1, 5).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 3}
    assert_same(generated(ours, x, torch.ones_like(x), **options), generated(eager, x, torch.ones_like(x)))


@each_kind
def test_a_cache_passes_between_the_two(kind):
    eager, ours = pair_of(kind)
    x = tokens(2, 20)
    with torch.no_grad():
        for first, second in ((eager, ours), (ours, eager)):
            assert_same(second(x[:, 11:], cache=first(x[:, :11]).cache).logits, eager(x).logits[:, 11:])


def test_v4_with_windows_alone():
    eager, ours = pair_of(V4, layer_types=["sliding_attention"] * 3)
    x, keep = tokens(4, 19), padding()
    assert_same(results(ours, padded_batch(keep, x)), results(eager, padded_batch(keep, x)))
    assert_same(generated(ours, x[:1], keep[:1]), generated(eager, x[:1], keep[:1]))
    with pytest.raises(ValueError, match="none of this model's layers has an indexer"):
        replace(ours, indexer_loss="dense")


@pytest.mark.parametrize("kind", [V32, GLM])
def test_a_mask_of_the_callers_own(kind):
    eager, ours = pair_of(kind)
    x, mask = tokens(1, 31), sw.masks.shared_prompt([(11, [12, 8])])
    batch = {"input_ids": x, "position_ids": mask.depth(), "spanwise_mask": mask}
    assert_same(ours(**batch).logits[:, 23:], eager(torch.cat((x[:, :11], x[:, 23:]), 1)).logits[:, 11:])
    with pytest.raises(ValueError, match=r"labels\[0, 23\] would be predicted from token 22"):
        replace(ours, indexer_loss="selected")(**batch, labels=x)


@on_each_device
@each_kind
@pytest.mark.parametrize("how", ["weights", "autocast"])
def test_bfloat16_is_as_accurate_as_eager_attention(device, kind, how, tmp_path):
    # Every key is selected, since rounding would swap near ties, in eager attention too.
    exact = eager_model(kind, device, index_topk=64)
    exact.save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16 if how == "weights" else torch.float32, "experts_implementation": "eager"}
    options |= {"attn_implementation": "eager", "use_kernels": False}
    eager = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    ours = replace(copy.deepcopy(eager.to(device)))
    x = tokens(4, 40, device=device)

    def run(model, is_mixed):
        with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
            out = model(x, labels=x)
        return out.logits.float(), torch.cat([g.float().flatten() for g in gradients(model, out.loss).values()])

    for truth, theirs, got in zip(run(exact, False), *(run(m, how == "autocast") for m in (eager, ours)), strict=True):
        assert (got - truth).norm() <= 2 * (theirs - truth).norm()


class LargestTensor(TorchDispatchMode):
    """Sees every tensor that an op returns, in either pass."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.size = max([self.size, *(x.untyped_storage().nbytes() for x in tree_leaves(out) if torch.is_tensor(x))])
        return out


@pytest.mark.parametrize(
    ("kind", "call"),
    [(GLM, "selected"), (V32, "dense"), (V32, "generate"), (V4, "selected"), (V4, "dense"), (V4, "generate")],
)
@pytest.mark.slow
def test_no_tensor_is_quadratic(kind, call):
    """Spanwise's own ops are opaque here. Their tests bound what they hold inside."""

    def largest(model, length):
        x = tokens(1, length)
        with LargestTensor() as seen:
            if call == "generate":
                generated(model.eval(), x, torch.ones_like(x), cache_implementation="static", max_new_tokens=9)
            else:
                model(x, attention_mask=torch.ones_like(x), labels=x).loss.backward()
        return seen.size

    eager, ours = pair_of(
        kind,
        indexer_loss=None if call == "generate" else call,
        index_n_heads=2,
        num_attention_heads=2,
        num_key_value_heads=1 if kind == V4 else 2,
    )
    assert 3.5 * largest(eager, 256) < largest(eager, 512)
    # Less than one byte for each pair of tokens, or for each token and V4's entry.
    assert largest(ours, 2048) < 2048 * 2048 // 3


@pytest.mark.parametrize("kind", [V32, GLM])
def test_latents_are_never_expanded(kind):
    _, ours = pair_of(kind)
    rows = []
    ours.model.layers[0].self_attn.kv_b_proj.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[2]))
    for length in (50, 100):
        ours(tokens(1, length))
    assert rows[0] == rows[1] < 50


class Adapted(nn.Module):
    """Like PEFT's LoRA, whose `weight` is the frozen one."""

    def __init__(self, base, between):
        super().__init__()
        self.base = base
        self.update = nn.Sequential(
            nn.Linear(base.in_features, 3, bias=False), between, nn.Linear(3, base.out_features, bias=False)
        )

    weight = property(lambda self: self.base.weight)

    def forward(self, x):
        return self.base(x) + self.update(x)


def adapt(model, between, names=("_proj", "_mqa", "wq_b", "wk")):
    torch.manual_seed(1)
    for name, module in list(model.named_modules()):
        if "self_attn" in name and name.endswith(names) and type(module) is nn.Linear:
            model.set_submodule(name, Adapted(module, between).to(module.weight.device).train(model.training))
    return model


@on_each_device
@each_kind
def test_adapters_count_whether_they_come_before_or_after(device, kind):
    eager, ours = (adapt(model, nn.Identity()) for model in pair_of(kind, device))
    x = tokens(2, 19, device=device)
    for model in (ours, replace(copy.deepcopy(eager))):
        assert_same(results(model, {"input_ids": x, "labels": x}), results(eager, {"input_ids": x, "labels": x}))
    assert_same(generated(ours, x, torch.ones_like(x)), generated(eager, x, torch.ones_like(x)))


def test_a_hook_on_kv_b_proj_counts():
    eager, ours = pair_of(V32)
    for model in (eager, ours):
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: 2 * out)
    x = tokens(1, 19)
    assert_same(ours(x).logits, eager(x).logits)


@pytest.mark.parametrize(
    ("between", "message"),
    [(nn.ReLU(), "has a bias or is not linear"), (nn.Linear(3, 3), "has a bias"), (nn.Dropout(0.05), "lora_dropout")],
)
def test_an_adapter_that_cannot_be_absorbed_raises(between, message):
    ours = adapt(pair_of(V32)[1].train(), between, "kv_b_proj")
    with pytest.raises(ValueError, match=f"kv_b_proj.*{message}"):
        ours(tokens(1, 9))


@each_kind
def test_the_instance_alone_changes_and_it_can_be_saved_and_copied(kind, tmp_path):
    eager, ours = eager_model(kind), eager_model(kind)
    parameters, x = dict(ours.named_parameters()), tokens(1, 19)
    assert replace(ours, indexer_loss="dense") is ours and replace(ours, indexer_loss="selected") is ours
    assert all(parameters[name] is parameter for name, parameter in ours.named_parameters())
    assert list(ours.state_dict()) == list(eager.state_dict())
    assert eager(x, output_attentions=True).attentions[0].shape[2] == 19

    loss = ours.train()(x, labels=x).loss
    assert_same(loss, eager(x, labels=x).loss + plugin.indexer_losses(ours).sum() * 19 / 18)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(other(x, labels=x).loss, loss)
        assert_same(replace(other)(x, labels=x).loss, eager(x, labels=x).loss)
    assert_same(ours(x, labels=x).loss, loss)

    ours.save_pretrained(tmp_path / "ours")
    eager.save_pretrained(tmp_path / "eager")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "eager" / name).read_bytes()


@each_kind
def test_a_base_model_with_its_other_inputs_and_outputs(kind):
    eager = eager_model(kind).model
    ours, x, keep = replace(copy.deepcopy(eager)), tokens(4, 19), padding()
    assert_same(ours(x, keep, return_dict=False)[0][keep.bool()], eager(x, keep)[0][keep.bool()])
    call = {"inputs_embeds": eager.embed_tokens(x), "output_hidden_states": True}
    assert_same(ours(**call).hidden_states, eager(**call).hidden_states)


@each_kind
def test_weights_that_accelerate_offloads(kind):
    accelerate = pytest.importorskip("accelerate")
    eager, x = eager_model(kind), tokens(2, 19)
    ours = replace(accelerate.cpu_offload(copy.deepcopy(eager), execution_device="cpu"))
    assert ours.model.layers[1].self_attn.q_b_proj.weight.is_meta
    assert_same(generated(ours, x, torch.ones_like(x)), generated(eager, x, torch.ones_like(x)))


@pytest.mark.slow
def test_a_compiled_model_trains_its_indexer():
    one_layer = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
    _, ours = pair_of(V32, indexer_loss="selected", **one_layer)
    _, batch = packed(LENGTHS)
    expected = results(ours, batch)
    ours.compile(backend="aot_eager")
    assert_same(results(ours, batch), expected)


@pytest.mark.slow
def test_the_steps_of_a_static_cache_compile_whole():
    eager, ours = pair_of(V4, num_hidden_layers=1, layer_types=[CSA], experts_implementation="batched_mm")
    ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    x, keep = tokens(1, 11), torch.ones(1, 11, dtype=torch.long)
    options = {"cache_implementation": "static", "max_new_tokens": 2, "min_new_tokens": 2}
    assert_same(generated(ours, x, keep, **options), generated(eager, x, keep, **options))


@each_kind
def test_calls_that_cannot_be_served_raise(kind):
    _, ours = pair_of(kind, attention_dropout=0.1)
    x, positions = tokens(1, 8), torch.arange(8)[None] % 4
    calls = {
        "output_attentions needs": {"output_attentions": True},
        "is_causal=False": {"is_causal": False},
        "no prepared attention_mask": {"attention_mask": torch.ones(1, 1, 8, 8, dtype=torch.bool)},
        "has 7 columns, and needs 8": {"attention_mask": torch.ones(1, 7)},
        "pass a Mask as spanwise_mask": {"attention_mask": sw.masks.causal(8)},
        "cache cannot keep packed documents apart": {"position_ids": positions, "use_cache": True},
        "need a DynamicCache or a StaticCache": {"cache": object()},
        "needs spanwise_mask|pools neighbouring": {"placement": sw.Placement.contiguous(8, None)},
        "no cache with a spanwise_mask|pools neighbouring": {"spanwise_mask": sw.masks.causal(8), "use_cache": True},
    }
    for message, keywords in calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            ours(x, **keywords)
    with pytest.raises(ValueError, match="call the model itself"):
        ours.model.forward(x)
    with pytest.raises(ValueError, match=r"attention_dropout is 0\.1"):
        ours.train()(x)


def test_heads_that_are_split_over_ranks_raise():
    _, ours = pair_of(V32)
    ours.model.layers[0].self_attn.q_b_proj.register_forward_hook(lambda module, args, out: out.chunk(2, 2)[0])
    with pytest.raises(ValueError, match=r"gives 2 of the layer's 4 heads.*tensor parallelism"):
        ours(tokens(1, 8))


def test_models_and_options_that_cannot_be_served_raise():
    with pytest.raises(ValueError, match="knows the model types deepseek_v32, glm_moe_dsa, deepseek_v4, and not llama"):
        replace(twins("llama")[0])
    with pytest.raises(TypeError, match="model must be a model of Transformers, not str"):
        replace("zai-org/GLM-5")
    model = eager_model(V4, layer_types=[CSA] * 3)
    with (
        mock.patch.object(plugin._sparse._replace, "__version__", "5.17.0"),
        pytest.raises(ImportError, match=r"needs Transformers 5\.27"),
    ):
        replace(model)
    with pytest.raises(ValueError, match="holds 2 models"):
        replace(nn.ModuleList([model, copy.deepcopy(model)]))
    with pytest.raises(ValueError, match="indexer_loss is True, and must be 'selected', 'dense' or None"):
        replace(model, indexer_loss=True)
    with pytest.raises(ValueError, match="indexer_loss_weight is nan"):
        replace(model, indexer_loss_weight=float("nan"))
    model.model.layers[2].self_attn.forward = lambda **keywords: None
    with pytest.raises(ValueError, match=r"layers\.2\.self_attn.*given another forward"):
        replace(model)
    model.model.layers[2].self_attn = nn.Identity()
    with pytest.raises(ValueError, match="layer 2 of DeepseekV4Model does not have Transformers' own attention"):
        replace(model)
    assert not any("Spanwise" in type(module).__name__ for module in model.modules())
