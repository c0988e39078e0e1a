"""Makes a small model sparse by DeepSeek V3.2's recipe, and shows how much of its attention the indexer captures.

    python examples/train_indexer.py [FILE ...]

A byte-level model first learns the text with dense attention. It is then frozen while its indexer learns to imitate
that attention. Last, attention reads only the selected keys, and the model and the indexer both go on learning.
"""

import argparse
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, DeepseekV32Config

from spanwise.integrations.transformers import indexer_losses, replace_sparse_layers

LENGTH, TOPK, BATCH, LAYERS = 128, 16, 8, 2
SIZES = {"vocab_size": 256, "hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": LAYERS}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 16}
SIZES |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "index_n_heads": 4, "index_head_dim": 32}


def model_of(topk: int) -> nn.Module:
    config = DeepseekV32Config(**SIZES, index_topk=topk, mlp_layer_types=["dense"] * LAYERS, use_cache=False)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def rows_of(text: Tensor, count: int) -> Tensor:
    return text[torch.randint(len(text) - LENGTH + 1, (count, 1)) + torch.arange(LENGTH)].long()


@torch.no_grad()
def captured(model: nn.Module, dense: nn.Module, rows: Tensor) -> list[float]:
    """The share of dense attention that falls on TOPK keys: the indexer's, the most recent, and the best there are.

    `dense` runs the model's weights through Transformers' own code, whose indexer ranks all the keys, best first.
    """
    dense.load_state_dict(model.state_dict())
    rankings: list[Tensor] = []
    indexers = [layer.self_attn.indexer for layer in dense.model.layers]
    hooks = [indexer.register_forward_hook(lambda _, __, out: rankings.append(out)) for indexer in indexers]
    weights = torch.stack(dense(rows, output_attentions=True).attentions).mean(2)
    for hook in hooks:
        hook.remove()
    # Earlier queries see so few keys that any selection has them all.
    weights, selected = weights[:, :, TOPK:], torch.stack(rankings)[:, :, TOPK:, :TOPK].long()
    recent = (torch.arange(TOPK, LENGTH)[:, None] - torch.arange(TOPK)).expand_as(selected)
    return [weights.gather(3, keys).sum(3).mean().item() for keys in (selected, recent, weights.topk(TOPK).indices)]


def train(model: nn.Module, text: Tensor, steps: int, rate: float, report: Callable[[int], None]) -> None:
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=rate)
    for step in range(1, steps + 1):
        rows = rows_of(text, BATCH)
        loss = model.train()(rows, labels=rows).loss
        if not loss.isfinite():
            raise SystemExit(f"training diverged at step {step}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(steps // 4, 1) == 0:
            report(step)


def run(text: Tensor, steps: int) -> None:
    torch.manual_seed(0)
    text, held_out = text.tensor_split([len(text) * 9 // 10])
    rows = rows_of(held_out, 32)

    @torch.no_grad()
    def loss_of(model: nn.Module) -> float:
        return model.eval()(rows, labels=rows).loss.item()

    # An indexer that selects every key changes nothing.
    dense = model_of(LENGTH)
    train(dense, text, 4 * steps, 3e-3, lambda step: print(f"pretrain {step:4}  loss {loss_of(dense):.3f}", flush=True))
    model = replace_sparse_layers(model_of(TOPK))
    model.load_state_dict(dense.state_dict())

    def report(stage: str, step: int) -> None:
        # Evaluation computes no indexer loss, so the last step's is read first.
        imitation = f"  indexer's loss {indexer_losses(model).mean().item():.3f}" if step else ""
        selected, recent, best = captured(model, dense, rows)
        print(
            f"{stage:8} {step:4}  loss {loss_of(model):.3f}  captured {selected:.1%} "
            f"(the last {TOPK} keys {recent:.1%}, the best {best:.1%}){imitation}",
            flush=True,
        )

    report("dense", 0)
    for name, weight in model.named_parameters():
        weight.requires_grad_("indexer" in name)
    train(replace_sparse_layers(model, indexer_loss="dense"), text, steps, 3e-3, lambda step: report("dense", step))
    model.requires_grad_()
    train(replace_sparse_layers(model, indexer_loss="selected"), text, steps, 5e-4, lambda step: report("sparse", step))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="read as bytes; by default Python's standard library")
    parser.add_argument("--steps", type=int, default=100, help="of each stage; pretraining takes four times as many")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = b"".join(map(Path.read_bytes, args.files or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    if len(text) < 10 * LENGTH:
        parser.error(f"the files hold {len(text)} bytes, and need at least {10 * LENGTH}")
    run(torch.frombuffer(bytearray(text), dtype=torch.uint8), args.steps)


if __name__ == "__main__":
    main()
