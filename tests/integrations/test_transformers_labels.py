"""`labels` under a mask, in a plain call and through `shard_batch`."""

import pytest
import torch

import spanwise as sw
from tests.helpers import DEVICES
from tests.integrations.tiny_models import (
    WINDOW,
    assert_same,
    each_alone,
    gradients,
    packed,
    plugin,
    tokens,
    transformers,
    twins,
    warned,
)


def plain(model, batch):
    return model(**batch).loss


def sharded(model, batch):
    return model(**plugin.shard_batch(batch, model.config, None)).loss


either_way = pytest.mark.parametrize("loss_of", [plain, sharded])
ANSWERS = sw.masks.shared_prompt([(3, [2, 2])])


@either_way
@pytest.mark.parametrize(
    "mask",
    [ANSWERS, sw.masks.tree([-1, 0, 1, 2, 3, 2, 5]), sw.Mask.from_dense(ANSWERS.to_dense().expand(1, 2, 7, 7))],
    ids=["shared prompt", "tree", "for each head"],
)
def test_a_label_that_the_wrong_token_would_predict_is_refused(loss_of, mask):
    x = tokens(2, 7)
    labels = x.clone()
    labels[0, 5] = -100
    with pytest.raises(ValueError, match=r"labels\[1, 5\] would be predicted from token 4.*follows token 2\. Repeat"):
        loss_of(twins("llama")[1], {"input_ids": x, "labels": labels, "spanwise_mask": mask})


def test_a_subclass_that_hands_its_labels_to_transformers_is_refused_too():
    model, x = twins("llama")[1], tokens(1, 7)

    class Subclass(type(model)):
        def forward(self, tokens, **keywords):
            return super().forward(tokens, labels=tokens, **keywords)

    model.__class__ = Subclass
    with pytest.raises(ValueError, match=r"labels\[0, 5\]"):
        model(x, spanwise_mask=ANSWERS)


@either_way
def test_padding_between_answers_does_not_hide_the_wrong_token(loss_of):
    x, keep = tokens(1, 7), torch.tensor([[1, 1, 1, 1, 0, 1, 1]])
    batch = {"input_ids": x, "labels": x.masked_fill(keep == 0, -100), "attention_mask": keep}
    with pytest.raises(ValueError, match=r"labels\[0, 5\]"):
        loss_of(twins("llama")[1], batch | {"spanwise_mask": ANSWERS})


@either_way
@pytest.mark.parametrize("device", DEVICES)
def test_repeating_the_prompts_last_token_gives_the_loss_of_separate_rows(loss_of, device):
    eager, ours = twins("gemma2", device)
    rows = torch.cat((tokens(1, 7).expand(2, -1), tokens(2, 3)), 1).to(device)
    expected = eager(rows, labels=rows.masked_fill(torch.arange(10, device=device) < 7, -100)).loss

    x, groups = torch.cat((rows[0], rows[1, 6:]))[None], [(6, [4, 4])]
    labels = x.clone()
    labels[0, :7] = labels[0, 10] = -100
    mask, local = (sw.masks.shared_prompt(groups, window=window, device=device) for window in (None, WINDOW - 1))
    masks = {"full_attention": mask, "sliding_attention": local}
    with warned():
        loss = loss_of(ours, {"input_ids": x, "labels": labels, "position_ids": mask.depth(), "spanwise_mask": masks})
    assert_same(loss, expected)
    assert_same(gradients(ours, loss), gradients(eager, expected))


@either_way
def test_labels_that_the_caller_shifted_are_taken_as_they_are(loss_of):
    _, model = twins("llama")
    x, targets = tokens(2, 1, 7)
    batch = {"input_ids": x, "spanwise_mask": ANSWERS}
    with warned():
        loss = loss_of(model, batch | {"labels": x, "shift_labels": targets})
    assert_same(loss, torch.nn.functional.cross_entropy(model(**batch).logits[0], targets[0]))


def test_labels_that_no_next_token_loss_reads_are_left_alone():
    x = tokens(1, 7)
    _, tagger = twins("llama", auto=transformers.AutoModelForTokenClassification)
    out = tagger(x, labels=x % 2, spanwise_mask=ANSWERS)
    assert_same(out.loss, torch.nn.functional.cross_entropy(out.logits[0], x[0] % 2))
    _, model = twins("llama")
    model.loss_function = lambda logits, **others: logits.sum()
    out = model(x, labels=x, spanwise_mask=ANSWERS)
    assert out.loss == out.logits.sum()


@pytest.mark.parametrize(("loss_of", "has_mask"), [(plain, True), (sharded, True), (sharded, False)])
def test_a_label_on_a_documents_first_token_keeps_transformers_loss_and_warns_once(loss_of, has_mask):
    eager, ours = twins("llama")
    documents, batch = packed([4, 1, 6])
    x, mask = batch["input_ids"], {"spanwise_mask": sw.masks.documents([4, 1, 6])} if has_mask else {}
    with warned():
        assert_same(loss_of(ours, batch | mask), each_alone(eager, documents)[1])
    expected = eager(**(batch | {"labels": x}), use_cache=False).loss
    with warned("first token has a label"):
        for _ in range(2):
            assert_same(loss_of(ours, batch | mask | {"labels": x}), expected)


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
def test_labels_beside_padding_and_at_a_chunks_start_are_ordinary(kind):
    _, model = twins(kind)
    x, keep = tokens(3, 15), torch.ones(3, 15, dtype=torch.long)
    keep[0, :4] = keep[1, -4:] = keep[2, 6:8] = 0
    for labels in (x, x.masked_fill(keep == 0, -100)):
        batch = {"input_ids": x, "labels": labels, "attention_mask": keep}
        with warned():
            assert_same(sharded(model, batch), plain(model, batch))
