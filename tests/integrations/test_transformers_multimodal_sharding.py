import pytest
import torch
import torch.distributed as dist

from tests.integrations.multimodal_models import multimodal_twins
from tests.integrations.tiny_models import assert_same, each_alone, gradients, packed, plugin, tokens

MULTIMODAL = plugin._shard_rules.MULTIMODAL


def _compare(kind, group):
    eager, ours = multimodal_twins(kind)
    documents, batch = packed([17, 1, 31, 8])
    batch["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = torch.zeros_like(batch["input_ids"])
    shard = plugin.shard_batch(batch | {"pixel_values": None}, ours.config, group)
    out, (logits, loss) = ours(**shard), each_alone(eager, documents)
    totals = gradients(ours, out.loss) | {"loss": out.loss.detach()}
    for total in totals.values() if group else ():
        dist.all_reduce(total)
    assert_same(shard["placement"].unshard(out.logits), logits)
    assert_same(totals, gradients(eager, loss) | {"loss": loss})


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_text_on_one_rank_matches_eager(kind):
    _compare(kind, None)


def _on_two_ranks(rank):
    for kind in MULTIMODAL:
        _compare(kind, dist.group.WORLD)


@pytest.mark.slow
def test_text_on_two_ranks_matches_eager(rank_pool):
    rank_pool.run(_on_two_ranks, 2)


@pytest.mark.parametrize("name", ["pixel_values", "token_type_ids", "mm_token_type_ids", "input_features"])
def test_images_and_audio_are_refused(name):
    _, model = multimodal_twins("gemma3")
    with pytest.raises(ValueError, match=rf"images, video or audio, in \['{name}'\]"):
        plugin.shard_batch({"input_ids": tokens(1, 8), name: torch.eye(8)[:1]}, model.config, None)


def test_it_is_the_language_model_that_must_suit():
    _, model = multimodal_twins("llava")
    model.set_attn_implementation({"text_config": "sdpa"})
    with pytest.raises(ValueError, match="attention is 'sdpa'"):
        plugin.shard_batch({"input_ids": tokens(1, 8)}, model.config, None)
    model.config.text_config.rope_parameters["rope_type"] = "dynamic"
    with pytest.raises(ValueError, match="dynamic RoPE"):
        plugin.shard_batch({"input_ids": tokens(1, 8)}, model.config, None)
