"""Fine-tunes a Transformers language model on text files, which are packed into rows with no padding.

    python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct notes/*.txt --out tuned
    torchrun --nproc-per-node 4 examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct notes/*.txt --length 8192

Each file is a document. Under torchrun the ranks share each row's tokens, and the weights too, so the losses do not
depend on how many ranks there are.
"""

import argparse
import os
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from spanwise.integrations.transformers import shard_batch


def read(path: Path, encoding: str) -> str:
    advice = "save it as UTF-8, or name its encoding with --encoding"
    try:
        text = path.read_text(encoding=encoding).removeprefix("\ufeff")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is no text encoding that Python knows") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is binary or UTF-16; {advice}")
    return text


def check_can_save(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, out: Path) -> None:
    """Rehearses saving all but the weights, and sees that there is room for those."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out) as trial:
            for part in (model.config, model.generation_config, tokenizer):
                part.save_pretrained(trial)
            names = os.listdir(trial)
        old_weights = list(out.glob("model*.safetensors"))
        for path in (*old_weights, *(out / name for name in names)):
            if path.exists():
                path.open("ab").close()
        room = shutil.disk_usage(out).free + sum(path.stat().st_size for path in old_weights)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot save the model in {out}: {error}") from None
    if (size := sum(weight.nbytes for weight in model.parameters())) > room:
        raise ValueError(f"cannot save the model in {out}: it takes {size:,} bytes, and {room:,} are free")


def has_overflowed(model: PreTrainedModel) -> bool:
    """The same on every rank. Squares are tested, since a norm layer forms them, and hides their overflow as zeros."""
    norm = torch.nn.utils.get_total_norm([weight.detach() for weight in model.parameters()])
    return not (norm.full_tensor() if isinstance(norm, DTensor) else norm).square().isfinite()


def rows(documents: list[list[int]], length: int) -> Iterator[list[list[int]]]:
    """Endless lists of pieces that total `length` tokens. The seed is fixed, so every rank draws the same."""
    rng = random.Random(0)
    row, room = [], length
    while True:
        for document in rng.sample(documents, len(documents)):
            at = 0
            while at < len(document):
                row.append(document[at : at + room])
                at, room = at + room, room - len(row[-1])
                if not room:
                    yield row
                    row, room = [], length


def train(model: PreTrainedModel, documents: list[list[int]], args: argparse.Namespace, device: torch.device) -> None:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),)) if dist.is_initialized() else None
    model.train()
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    if mesh is None:
        model.to(device)
    else:
        for module in (*(m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)), model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    collate = DataCollatorWithFlattening()

    for step, row in zip(range(args.steps), rows(documents, args.length), strict=False):
        shard = shard_batch(collate([{"input_ids": piece} for piece in row]), model.config, mesh, device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            share = model(**shard).loss
        # The ranks' shares add up to the loss, and so must their gradients, which FSDP averages.
        (share * shard["placement"].world_size).backward()
        optimizer.step()
        optimizer.zero_grad()

        loss = share.detach()
        if mesh is not None:
            dist.all_reduce(loss)
        if shard["placement"].rank == 0:
            print(f"step {step} loss {loss.item():.6f}", flush=True)
        if has_overflowed(model) or not loss.isfinite():
            raise ValueError(f"training diverged at step {step}, so nothing was saved; try an --lr below {args.lr:g}")


def run(args: argparse.Namespace, device: torch.device) -> None:
    texts = [text for path in args.files if (text := read(path, args.encoding)).strip()]
    if not texts:
        raise ValueError("every file is empty")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="spanwise", dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {args.model}: {error}") from None
    ending = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    documents = [tokens + ending for tokens in tokenizer(texts, verbose=False).input_ids]
    longest, limit = min(max(map(len, documents)), args.length), getattr(model.config, "max_position_embeddings", None)
    if longest < 2:
        raise ValueError("no file has two tokens, which leaves nothing to predict")
    if limit and longest > limit:
        raise ValueError(f"a document would fill {longest} positions, and the model has {limit}; pass --length {limit}")
    if args.out:
        check_can_save(model, tokenizer, args.out)
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    if is_first:
        print(f"{sum(map(len, documents)):,} tokens in {len(documents):,} of {len(args.files):,} files", flush=True)

    train(model, documents, args, device)
    if args.out:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        model.save_pretrained(args.out, is_main_process=is_first, state_dict=weights)
        if is_first:
            tokenizer.save_pretrained(args.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--encoding", default="utf-8", help="of the files (default: %(default)s)")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a row (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=20, help="one row each (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=2e-5, help="AdamW's learning rate (default: %(default)s)")
    parser.add_argument("--checkpointing", action="store_true", help="recompute activations, to save memory")
    parser.add_argument("--out", type=Path, help="a folder for the tuned model; without it, nothing is saved")
    args = parser.parse_args()
    if args.length < 2 or args.steps < 1:
        parser.error("--length must be at least 2, and --steps at least 1")
    # AdamW's first step is ten times the rate, and is taken in float32.
    if not 0 <= 10 * args.lr < torch.finfo(torch.float32).max:
        parser.error(f"--lr is {args.lr:g}, and must be a small number that is not negative, such as 2e-5")

    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if 0 < torch.cuda.device_count() <= local_rank:
        parser.error("there are more ranks than GPUs; start fewer, or set CUDA_VISIBLE_DEVICES= to use the CPU")
    device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "LOCAL_RANK" in os.environ:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        run(args, device)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
