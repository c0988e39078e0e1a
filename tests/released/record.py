"""Records a release's interface and samples of its stored formats, in a folder named after its version.

    PYTHONPATH=path/to/the/release/src python -m tests.released.record

Run it once for each release. A test that fails against a folder is never fixed by recording that folder again.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import torch

import spanwise as sw
from tests.released.interface import describe


def fp8_cache():
    """Tokens of very different sizes, as they were given, stored and read back."""
    kv = (torch.randn(4, 576) * torch.tensor([1e-4, 1, 30, 1e4])[:, None]).half()
    raw = sw.quantize_mla_cache(kv)
    return {"kv": kv, "raw": raw, "read": sw.dequantize_mla_cache(raw, dtype=torch.float32)}


def hadamard():
    """Integers and their exact transform, for a width of each construction, most with Sylvester's doublings."""
    rows = {width: torch.randint(-3, 4, (width,)).float() for width in (128, 48, 80, 112, 88, 72, 104, 344, 2880)}
    return {str(width): torch.stack((x, sw.hadamard(x, 1))).short() for width, x in rows.items()}


def masks():
    """Between them: batch entries, heads, several spans for a key, dropped rows, and fewer queries than keys."""
    return {
        "documents": sw.masks.documents([[100, 40], [7, 120]], length=140),
        "scattered": sw.Mask.from_dense(torch.rand(1, 2, 9, 12) < 0.5),
        "padded": sw.masks.window(40, 5) & sw.masks.padding(torch.rand(2, 40) < 0.8),
        "last rows": sw.masks.causal(3, 50),
    }


def main():
    folder = Path(__file__).with_name(sw.__version__)
    folder.mkdir()
    torch.manual_seed(0)
    (folder / "interface.json").write_text(json.dumps(describe(), indent=1) + "\n", encoding="utf-8")
    samples = masks()
    (folder / "masks.pickle").write_bytes(pickle.dumps(samples))
    dense = {name: mask.to_dense() for name, mask in samples.items()}
    for name, arrays in {"fp8_cache": fp8_cache(), "hadamard": hadamard(), "dense_masks": dense}.items():
        np.savez_compressed(folder / name, **{key: x.numpy() for key, x in arrays.items()})


if __name__ == "__main__":
    main()
