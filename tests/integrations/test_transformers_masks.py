"""The masks that the plug-in makes, against the dense ones that Transformers makes for SDPA."""

import runpy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spanwise as sw
from tests.helpers import DEVICES
from tests.integrations.tiny_models import IS_OLDER, config_of, plugin, transformers

masking = transformers.masking_utils
create, attend = transformers.AttentionMaskInterface()["spanwise"], transformers.AttentionInterface()["spanwise"]
BATCH, LENGTH = 2, 24


def tables(low, high, length=LENGTH):
    row = st.lists(st.integers(low, high), min_size=length, max_size=length)
    return st.lists(row, min_size=BATCH, max_size=BATCH).map(torch.tensor)


def functions(device):
    sizes = st.integers(1, 9)
    leaves = st.one_of(
        st.sampled_from([masking.causal_mask_function, masking.bidirectional_mask_function]),
        sizes.map(masking.sliding_window_overlay),
        sizes.map(masking.sliding_window_bidirectional_overlay),
        st.builds(masking.chunked_overlay, sizes, tables(0, 5, 1).map(lambda x: x[:, 0].to(device))),
        tables(-1, 2).map(lambda x: masking.blockwise_overlay(x.to(device))),
    )
    joins = st.sampled_from([masking.and_masks, masking.or_masks])
    return st.recursive(
        leaves, lambda parts: st.builds(lambda join, fs: join(*fs), joins, st.lists(parts, min_size=1, max_size=3))
    )


def never_pair_by_pair():
    return mock.patch.object(plugin._dense, "sdpa_mask", side_effect=AssertionError("quadratic"))


def assert_equals_sdpa(**arguments):
    expected = masking.sdpa_mask(**arguments, allow_is_causal_skip=False)
    assert torch.equal(create(**arguments).mask.to_dense().expand_as(expected), expected)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=150)
@given(data=st.data())
def test_any_mix_of_transformers_functions_is_read_in_linear_time(device, data):
    q_offset, k_offset = data.draw(st.integers(0, 12)), data.draw(st.integers(0, 6))
    # A static cache has a tensor for an offset, and more slots than the padding mask has tokens.
    keep = data.draw(st.none() | tables(0, 3, 15).map(lambda x: (x > 0).to(device)))
    with never_pair_by_pair():
        assert_equals_sdpa(
            batch_size=BATCH,
            q_length=data.draw(st.integers(1, 12)),
            kv_length=data.draw(st.integers(1, 18)),
            q_offset=data.draw(st.sampled_from([q_offset, torch.tensor(q_offset, device=device)])),
            kv_offset=k_offset,
            mask_function=data.draw(functions(device)),
            attention_mask=keep,
            device=device,
        )


OVERLAYS = {
    "none": {},
    "images": {"block_sequence_ids": torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, 1, 1, -1, 0, -1, -1]] * 2)},
    "or": {"or_mask_function": lambda b, h, q, k: k < 2},
    "and": {"and_mask_function": lambda b, h, q, k: (q + k + b) % 3 != 1},
    "ids in any order": {"and_mask_function": masking.packed_sequence_mask_function(torch.arange(28).view(2, 14) % 3)},
    "or by a table": {"or_mask_function": masking.blockwise_overlay(torch.arange(28).view(2, 14) // 4)},
}


@pytest.mark.parametrize("overlay", OVERLAYS)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", ["causal", "sliding_window_causal", "chunked_causal"])
def test_a_models_request_gives_the_mask_that_sdpa_gets(kind, is_packed, overlay):
    if IS_OLDER and (kind, overlay) == ("chunked_causal", "images"):
        pytest.skip("this release of Transformers has no images in chunks")
    # An older release lays images over the documents, where the plug-in cannot read them.
    is_linear = overlay == "none" or (overlay == "images" and not (IS_OLDER and is_packed))
    positions = torch.tensor([[3, 4, 5, 6, 7, 8, 9, 10, 0, 1, 2, 3, 4, 0], [0, 0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 0, 1, 2]])
    masks = []
    for name in ("sdpa", "spanwise"):
        config = config_of("llama", sliding_window=3, attention_chunk_size=4, attn_implementation=name)
        options = OVERLAYS[overlay] | {"allow_is_causal_skip": False, "position_ids": positions if is_packed else None}
        # A few keys at a time, so that the blocks of the quadratic path have to be joined.
        with never_pair_by_pair() if is_linear else mock.patch.object(sw.masks._spans, "_MOST_PAIRS", 100):
            masks.append(getattr(masking, f"create_{kind}_mask")(config, torch.empty(2, 14, 0), None, None, **options))
    assert torch.equal(masks[1].mask.to_dense().expand_as(masks[0]), masks[0])


def test_an_image_needs_no_second_span():
    blocks = masking.blockwise_overlay(torch.tensor([[-1, 0, 0, 0, -1, 1, 1]]))
    function = masking.or_masks(masking.causal_mask_function, blocks)
    assert "spans=1" in repr(create(batch_size=1, q_length=7, kv_length=7, mask_function=function).mask)


def test_a_factory_whose_meaning_changed_is_not_trusted():
    def wider(sliding_window):
        return lambda b, h, q, k: k >= q - sliding_window

    with mock.patch.object(masking, "sliding_window_overlay", wider):
        kinds = plugin._rules._learn_kinds().values()
    assert set(plugin._rules._FACTORIES.values()) - set(kinds) == {"window", *["by position"] * IS_OLDER}


def seen(own, length, batch=1, k_len=None, **keywords):
    """What each query saw, read from the output: every value is one-hot, and every score equal."""
    k_len = k_len or length
    v = torch.eye(k_len).expand(batch, 1, -1, -1)
    return attend(torch.nn.Module(), torch.zeros(batch, 1, length, k_len), v, v, own, **keywords)[0][:, :, 0] > 0


@pytest.mark.parametrize(
    ("keep", "positions", "ids"),
    [
        ([0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 2, 3], [-1, -1, 0, 0, 0, 0]),
        ([1, 1, 0, 0, 1, 1], [0, 1, 0, 0, 2, 3], [0, 0, -1, -1, 0, 0]),
        ([1, 1, 0, 0, 1, 1], [0, 1, 2, 3, 4, 5], [0, 0, -1, -1, 0, 0]),
        ([1, 1, 0, 0, 1, 1], [0, 1, 2, 3, 0, 1], [0, 0, -1, -1, 1, 1]),
        ([1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 7, 8], [0, 0, 0, 0, 0, 0]),
        ([0, 1, 1, 1, 1, 1], [0, 2, 2, 3, 4, 3], [-1, 0, 1, 1, 1, 2]),
        ([1, 1, 1, 1, 1, 0], [7, 8, 0, 0, 1, 0], [0, 0, 1, 2, 2, -1]),
    ],
)
def test_only_a_restart_among_the_kept_tokens_starts_a_document(keep, positions, ids):
    keep = torch.tensor([keep]).bool()
    own = create(batch_size=1, q_length=6, kv_length=6, mask_function=masking.causal_mask_function, attention_mask=keep)
    expected = sw.masks.documents(ids=[ids]).to_dense()[:, 0]
    assert torch.equal(seen(own, 6, position_ids=torch.tensor([positions]))[keep], expected[keep])


def test_only_the_first_new_document_sees_the_cache():
    own = create(batch_size=1, q_length=4, kv_length=7, q_offset=3, mask_function=masking.causal_mask_function)
    visible = seen(own, 4, k_len=7, position_ids=torch.tensor([[3, 4, 0, 1]]))
    assert torch.equal(visible, sw.masks.documents([5, 2]).rows(3, 7).to_dense()[:, 0])


def test_chunks_restart_in_documents_that_transformers_did_not_find():
    keep = torch.tensor([[0] + [1] * 11]).bool()
    function = masking.chunked_causal_mask_function(3, torch.tensor([1]))
    own = create(batch_size=1, q_length=12, kv_length=12, mask_function=function, attention_mask=keep)
    visible = seen(own, 12, position_ids=torch.tensor([[0, 0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6]]))
    assert torch.equal(visible, sw.masks.documents(ids=[[-1, 0, 0, 0, 1, 2, 2, 2, 3, 3, 3, 4]]).to_dense()[:, 0])


def test_a_models_own_function_is_not_cut_into_documents_behind_its_back():
    own = create(batch_size=1, q_length=4, kv_length=4, mask_function=lambda b, h, q, k: (k <= q) | (k < 2))
    assert torch.equal(seen(own, 4, position_ids=torch.arange(4)[None]), sw.masks.prefix(4, 2).to_dense()[:, 0])
    with pytest.raises(ValueError, match="was not told of the packed documents"):
        seen(own, 4, position_ids=torch.tensor([[0, 1, 0, 1]]))


def test_a_mask_of_one_row_serves_every_query():
    keep = torch.tensor([[True, False, True]])
    function = masking.bidirectional_mask_function
    own = create(batch_size=1, q_length=1, kv_length=3, mask_function=function, attention_mask=keep)
    for mask in (own, keep[:, None, None]):
        assert torch.equal(seen(mask, 4, k_len=3), keep.expand(1, 4, 3))
    with pytest.raises(ValueError, match="4 queries and 5 keys, but its mask is for 1 and 3"):
        seen(own, 4, k_len=5)


def test_a_layer_with_no_mask_follows_its_flag_or_raises():
    assert seen(None, 3).all() and seen(None, 1, k_len=3, is_causal=True).all()
    assert torch.equal(seen(None, 3, is_causal=True)[0], torch.ones(3, 3).tril().bool())
    with pytest.raises(ValueError, match="no mask to align its 2 queries"):
        seen(None, 2, k_len=3, is_causal=True)
    with pytest.raises(ValueError, match="sliding window but was given no mask"):
        seen(None, 3, sliding_window=2)


@pytest.mark.parametrize("name", ["position_bias", "sinks", "block_table", "read_index"])
def test_a_keyword_that_would_change_the_result_raises(name):
    with pytest.raises(ValueError, match=f"{name}=.*cannot do"):
        seen(None, 3, **{name: torch.zeros(1)})


@pytest.mark.parametrize(
    "use", [lambda m: torch.zeros(2) + m, lambda m: 1 - m, lambda m: m[:, 0], lambda m: m == 0, lambda m: m.size()]
)
def test_a_layers_mask_cannot_be_taken_for_a_tensor(use):
    own = create(batch_size=1, q_length=2, kv_length=2, mask_function=masking.causal_mask_function)
    with pytest.raises((ValueError, AttributeError), match="computes with its attention mask itself"):
        use(own)


def test_an_older_transformers_is_refused():
    with mock.patch("transformers.__version__", "5.9.0"), pytest.raises(ImportError, match=r"5\.17.*\(5\.9\.0 is"):
        runpy.run_path(plugin.__file__)
