"""The steps that vLLM's engine gives the back ends' builders, as `vllm_steps.json` keeps them.

That file has an entry for each case and group of layers: the cache's view, and a line for each step. A step lists its
requests as [queries, length, pages].
"""

import contextlib
import json
from pathlib import Path
from unittest import mock

import numpy as np

PATH = Path(__file__).with_name("vllm_steps.json")
RECORDED = ("gpt_oss", "gemma2+ngram", "deepseek_v3", "deepseek_v3+ngram")
PAGE_SIZE, MAX_LENGTH, MAX_REQUESTS, MAX_TOKENS, DRAFTS = 16, 256, 4, 96, 3
"""The engine's settings. Its CPU platform does not chunk MLA's prefills, so MAX_TOKENS is for GQA only."""


def slots_of(pages, start, stop):
    return [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in range(start, stop)]


def new_slots(step):
    return [slot for queries, length, pages in step for slot in slots_of(pages, length - queries, length)]


@contextlib.contextmanager
def recording(builder_class):
    """Yields {"full" or "window": its entry}, which fills as the engine runs."""
    groups, build = {}, builder_class.build

    def spy(builder, common_prefix_len, common_attn_metadata, **options):
        given, layers = common_attn_metadata, builder.vllm_config.compilation_config.static_forward_context
        # MLA's builder keeps no names, and has every layer.
        cache = layers[next(iter(getattr(builder, "layer_names", layers)))].kv_cache
        tables = [np.trim_zeros(row, "b") for row in given.block_table_tensor.tolist()]
        step = list(zip(given.query_start_loc.diff().tolist(), given.seq_lens.tolist(), tables, strict=True))
        assert given.slot_mapping.tolist() == new_slots(step), "the slots no longer follow from the pages"
        window = getattr(builder.kv_cache_spec, "sliding_window", None)
        entry = {"window": window, "dtype": str(cache.dtype), "shape": cache.shape, "strides": cache.stride()}
        groups.setdefault("window" if window else "full", entry | {"steps": []})["steps"].append(step)
        return build(builder, common_prefix_len, given, **options)

    with mock.patch.object(builder_class, "build", spy):
        yield groups


def load():
    return json.loads(PATH.read_text())


def _text(value, indent):
    inner = indent + "  "
    if isinstance(value, dict):
        lines, brackets = [f'"{name}": {_text(x, inner)}' for name, x in value.items()], "{}"
    elif isinstance(value, list) and isinstance(value[0], list):
        lines, brackets = [json.dumps(step, separators=(",", ":")).replace("]],[", "]], [") for step in value], "[]"
    else:
        return json.dumps(value)
    return brackets[0] + ",".join(f"\n{inner}{line}" for line in lines) + f"\n{indent}{brackets[1]}"


def save(cases):
    PATH.write_text(_text(cases, "") + "\n")
