import pytest
import torch
import torch.distributed as dist

import spanwise as sw
from tests.helpers import DEVICES
from tests.integrations.tiny_models import (
    IS_OLDER,
    MAIN,
    WINDOW,
    assert_same,
    config_of,
    each_alone,
    gradients,
    packed,
    plugin,
    tokens,
    twins,
    warned,
)

shard_batch = plugin.shard_batch


def _packed(eager, device, lengths=(17, 1, 131, 8), **options):
    """Each case gives (a batch on the host, eager's logits, eager's loss, which tokens count)."""
    documents, batch = packed(lengths, **options)
    return batch, *each_alone(eager, [x.to(device) for x in documents]), slice(None)


def _cu_seq_lens(eager, device):
    return _packed(eager, device, return_position_ids=False, return_flash_attn_kwargs=True)


def _odd_positions(eager, device):
    x, positions = tokens(1, 20), torch.tensor([[*range(4, 13), *range(20, 28), 3, 4, 5]])
    batch = {"input_ids": x, "position_ids": positions, "labels": x}
    out = eager(**{name: x.to(device) for name, x in batch.items()}, use_cache=False)
    return batch, out.logits, out.loss, slice(None)


def _numbered(eager, device):
    x, numbers = tokens(1, 31), torch.tensor([[1] * 17 + [2] * 11 + [0] * 3])
    labels = x.masked_fill((numbers != numbers.roll(1, 1)) | (numbers == 0), -100)
    logits, loss = each_alone(eager, x[0, :28].to(device).split([17, 11]))
    logits = torch.nn.functional.pad(logits, (0, 0, 0, 3))
    return {"input_ids": x, "attention_mask": numbers, "labels": labels}, logits, loss, numbers > 0


def _rows_of_cu_seq_lens(eager, device):
    batch, logits, loss, kept = _packed(eager, device, [9, 12, 1, 20], return_flash_attn_kwargs=True)
    del batch["position_ids"]
    rows = {name: batch[name].view(2, 21) for name in ("input_ids", "labels")}
    return batch | rows, logits.view(2, 21, -1), loss, kept


def _padded(eager, device):
    x, keep = tokens(2, 41), torch.ones(2, 41, dtype=torch.bool)
    keep[0, :7] = keep[1, -25:] = False
    batch = {"input_ids": x, "attention_mask": keep.long(), "labels": x.masked_fill(~(keep & keep.roll(1, 1)), -100)}
    out = eager(**{name: x.to(device) for name, x in batch.items()})
    return batch, out.logits, out.loss, keep


def _shared_prompt(eager, device):
    x, groups = tokens(1, 31), [(11, [12, 8])]
    mask = sw.masks.shared_prompt(groups)
    masks = {"full_attention": mask, "sliding_attention": sw.masks.shared_prompt(groups, window=WINDOW - 1)}
    first, second = (eager(row.to(device)).logits for row in (x[:, :23], torch.cat((x[:, :11], x[:, 23:]), 1)))
    logits, labels = torch.cat((first, second[:, 11:]), 1), tokens(1, 31)
    batch = {"input_ids": x, "position_ids": mask.depth(), "spanwise_mask": masks, "shift_labels": labels}
    loss = torch.nn.functional.cross_entropy(logits[0], labels[0].to(device), reduction="sum") / 50
    return batch | {"num_items_in_batch": 50}, logits, loss, slice(None)


CASES = [
    *((kind, case, "auto") for kind in MAIN for case in (_packed, _padded)),
    ("gpt_oss", _packed, "ring"),
    ("gpt_oss", _packed, "heads"),
    ("mistral", _cu_seq_lens, "auto"),
    ("llama", _rows_of_cu_seq_lens, "auto"),
    ("gemma2", _numbered, "auto"),
    ("llama4_text", _packed, "auto"),
    ("llama4_text", _padded, "auto"),
    *[("llama4_text", _odd_positions, "auto")] * (not IS_OLDER),
    ("gpt2", _packed, "auto"),
    ("gemma2", _shared_prompt, "auto"),
]


def _compare(kind, case, strategy, device, group):
    eager, ours = twins(kind, device)
    batch, logits, loss, kept = case(eager, device)
    if strategy == "ring":
        ours.train().gradient_checkpointing_enable()
    with warned(*["first token has a label"] * (case is _odd_positions)):
        shard = shard_batch(batch, ours.config, group, strategy=strategy, device=device)
        out = ours(**shard)
    totals = gradients(ours, out.loss) | {"loss": out.loss.detach()}
    if group is not None:
        assert shard["input_ids"].shape[1] == (batch["input_ids"].shape[1] + 1) // 2
        for total in totals.values():
            dist.all_reduce(total)
    assert_same(shard["placement"].unshard(out.logits)[kept], logits[kept])
    assert_same(totals, gradients(eager, loss) | {"loss": loss})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "case", "strategy"), CASES)
def test_one_rank_matches_eager(kind, case, strategy, device):
    _compare(kind, case, strategy, device, None)


def _calls_that_a_shard_cannot_serve(device):
    _, model = twins("gpt_oss", device)
    x = tokens(1, 8, device=device)
    shard = shard_batch({"input_ids": x, "labels": x}, model.config, dist.group.WORLD)
    with pytest.raises(ValueError, match=r"balancing loss would cover only this rank's.*router_aux_loss_coef=0"):
        model(**shard, output_router_logits=True)
    model.config.output_router_logits = True
    with pytest.raises(ValueError, match="balancing loss would cover only this rank's"):
        model(**shard)
    assert model(**shard, output_router_logits=False).aux_loss is None

    eager, model = twins("llama", device)
    mask = sw.masks.causal(8)
    placement = sw.place(mask, dist.group.WORLD, device=device)
    by_hand = {"input_ids": placement.shard(x), "spanwise_mask": mask, "placement": placement}
    with warned("each rank counts its shard from 0"):
        model(**by_hand)
    by_hand["position_ids"] = placement.positions[None]
    with warned():
        assert_same(placement.unshard(model(**by_hand).logits), eager(x).logits)
    with pytest.raises(ValueError, match="labels would be shifted within this rank's shard"):
        model(**by_hand, labels=placement.shard(x))
    with warned("dynamic RoPE would follow each rank's own"):
        twins("llama", device, rope_parameters=DYNAMIC)[1](**by_hand)


def _on_two_ranks(rank, device):
    _calls_that_a_shard_cannot_serve(device)
    for case in CASES:
        try:
            _compare(*case, device, dist.group.WORLD)
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from error
    config = config_of("llama", attn_implementation="spanwise")
    with pytest.raises(ValueError, match="the ranks disagree in shard_batch"):
        shard_batch({"input_ids": torch.full((1, 8), rank)}, config, dist.group.WORLD, device=device)
    with pytest.raises(ValueError, match=r"(?s)the ranks disagree in shard_batch.*num_items_in_batch 4"):
        batch = {"input_ids": torch.ones(1, 8).long(), "num_items_in_batch": 3 + rank}
        shard_batch(batch, config, dist.group.WORLD, device=device)
    # One rank's bad batch must not leave the other waiting, not even in a group's first call.
    for group in (dist.group.WORLD, dist.new_group()):
        with pytest.raises(ValueError, match="batch needs input_ids"):
            shard_batch({"input_ids": tokens(1, 8)} if rank else {}, config, group, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_match_eager_and_raise_together(rank_pool, device):
    rank_pool.run(_on_two_ranks, 2, device, device=device)


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"attn_implementation": "sdpa"}, "would ignore the placement"),
        ("llama", {"rope_parameters": DYNAMIC}, "dynamic RoPE"),
        ("llama", {"rope_parameters": LONG}, "longrope RoPE"),
        ("gemma3_text", {"rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": DYNAMIC}}, "dynamic RoPE"),
        ("llama", {"is_causal": False}, "must be a causal language model"),
        ("bert", {}, "must be a causal language model"),
        ("paligemma", {}, "load the language model alone"),
        ("qwen3_next", {}, "linear_attention layers"),
        ("llama4_text", {"attn_temperature_tuning": True}, "attn_temperature_tuning"),
        ("gpt_oss", {"output_router_logits": True}, "balancing loss"),
        ("bloom", {}, "hands keywords on"),
        ("opt", {}, "needs position_ids"),
    ],
)
def test_a_model_that_sharding_would_break_is_refused(kind, changes, message):
    config = config_of(kind, **({"attn_implementation": "spanwise"} | changes))
    with pytest.raises(ValueError, match=message):
        shard_batch({"input_ids": tokens(1, 8)}, config, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pixel_values": torch.zeros(1)}, r"holds \['pixel_values'\]"),
        ({"labels": torch.zeros(1, 7).long()}, r"labels has shape \[1, 7\]"),
        ({"input_ids": torch.zeros(8).long()}, r"must have shape \[batch, tokens\]"),
        ({"input_ids": torch.zeros(1, 0).long()}, "at least one token"),
        ({"input_ids": torch.zeros(1, 8)}, "must hold integers"),
        ({"spanwise_mask": sw.masks.causal(8)}, "would drop the sliding_attention"),
    ],
)
def test_a_bad_batch_is_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shard_batch({"input_ids": tokens(1, 8)} | changes, config_of("gemma2", attn_implementation="spanwise"), None)


def test_a_shard_that_loses_its_placement_raises():
    _, model = twins("llama")
    shard = shard_batch({"input_ids": tokens(1, 8)}, model.config, None)
    with pytest.raises(ValueError, match="a shard without its placement"):
        model(**{name: x for name, x in shard.items() if torch.is_tensor(x)})
    # This one's layers do not hand their keywords on.
    _, model = twins("nemotron", num_key_value_heads=2)
    with pytest.raises(ValueError, match="a shard without its placement"):
        model(**shard_batch({"input_ids": tokens(1, 8)}, model.config, None))
    mask = sw.masks.causal(8)
    with pytest.raises(ValueError, match="a shard without its placement"):
        model(tokens(1, 8), spanwise_mask=mask, placement=sw.place(mask, None))


def test_one_rank_has_the_whole_balancing_loss_unless_it_would_count_padding():
    eager, ours = twins("gpt_oss")
    x = tokens(2, 8)
    batch = {"input_ids": x, "labels": x, "attention_mask": torch.ones_like(x)}
    out = ours(**shard_batch(batch, ours.config, None), output_router_logits=True)
    assert_same(out.aux_loss, eager(**batch, output_router_logits=True).aux_loss)
    batch["attention_mask"][0, 5:] = 0
    with pytest.raises(ValueError, match="balancing loss would cover the padding"):
        ours(**shard_batch(batch, ours.config, None), output_router_logits=True)


def test_a_shard_attends_both_ways_only_under_a_mask_that_says_so():
    eager, ours = twins("llama")
    batch = {"input_ids": tokens(1, 8)}
    with pytest.raises(ValueError, match="shard_batch made causal masks"):
        ours(**shard_batch(batch, ours.config, None), is_causal=False)
    shard = shard_batch(batch | {"spanwise_mask": sw.masks.prefix(8, 8)}, ours.config, None)
    assert_same(ours(**shard, is_causal=False).logits, eager(**batch, is_causal=False).logits)


def test_a_batch_with_nothing_to_predict_has_loss_0():
    _, model = twins("llama")
    batch = {"input_ids": tokens(1, 8), "labels": torch.full((1, 8), -100)}
    assert model(**shard_batch(batch, model.config, None)).loss == 0
