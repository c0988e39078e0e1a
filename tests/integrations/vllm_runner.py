"""One attention layer on a back end's real classes, called as vLLM's model runner calls it on a GPU."""

from itertools import accumulate
from types import SimpleNamespace as Namespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.attention.backend import CommonAttentionMetadata

from spanwise.integrations.vllm import _gqa, _mla
from tests.integrations.vllm_operators import append_latents
from tests.integrations.vllm_recording import MAX_LENGTH, MAX_REQUESTS, PAGE_SIZE, new_slots

MOST_TOKENS = MAX_REQUESTS * MAX_LENGTH
LATENT_DIMS = {"q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
LATENT_DIMS |= {"v_head_dim": 128}


def _config(layer, dtype, cache_dtype, drafts):
    """What the base classes read. A whole `VllmConfig` would need a checkpoint, and vLLM's compiled extensions."""
    sizes = {"get_num_attention_heads": lambda _: layer.heads, "get_head_size": lambda: layer.dim}
    parallel = {"decode_context_parallel_size": 1, "prefill_context_parallel_size": 1, "cp_kv_cache_interleave_size": 1}
    return Namespace(
        model_config=Namespace(dtype=dtype, max_model_len=MAX_LENGTH, **sizes),
        cache_config=Namespace(block_size=PAGE_SIZE, cache_dtype=cache_dtype),
        scheduler_config=Namespace(max_num_seqs=MAX_REQUESTS),
        parallel_config=Namespace(**parallel),
        attention_config=Namespace(use_prefill_query_quantization=False),
        compilation_config=Namespace(static_forward_context={"layer": layer}),
        speculative_config=Namespace(num_speculative_tokens=drafts, parallel_drafting=False) if drafts else None,
    )


class Layer:
    """`options` are under `sw.paged_attention`'s names. `inputs` and `output` stay in place from step to step."""

    def __init__(self, setup, view, options, drafts):
        self._k_scale, self._v_scale = options.get("k_scale"), options.get("v_scale")
        self.cache_dtype = "auto" if self._k_scale is None else "fp8"
        like = {"dtype": setup.dtype, "device": setup.device}
        cache = torch.empty_strided(view["shape"], view["strides"], **like).fill_(torch.nan)
        self.cache = cache if self._k_scale is None else cache.to(torch.float8_e4m3fn).view(torch.uint8)
        assert list(self.cache.stride()) == view["strides"]
        self.inputs = torch.zeros(MOST_TOKENS, sum(self.head_counts), self.dim, **like)
        self.output = torch.zeros(MOST_TOKENS, self.heads, self.v_dim, **like)
        config, spec = _config(self, setup.dtype, self.cache_dtype, drafts), Namespace(block_size=PAGE_SIZE)
        with set_current_vllm_config(config), torch.device(setup.device):
            self.impl = self.make_impl(options)
        self.builder = self.backend.get_builder_cls()(spec, ["layer"], config, torch.device(setup.device))


class Gqa(Layer):
    backend, heads, kv_heads, dim, v_dim = _gqa.Backend, 8, 2, 128, 128
    head_counts = (heads, kv_heads, kv_heads)

    def make_impl(self, options):
        window, slopes = options.get("window"), options.get("alibi_slopes")
        return self.backend.get_impl_cls()(
            *(self.heads, self.dim, options["scale"], self.kv_heads),
            *(None if slopes is None else slopes.tolist(), None if window is None else window + 1),
            *(self.cache_dtype, options.get("softcap"), "decoder", None),
            sinks=options.get("sinks"),
        )

    def qkv(self):
        return self.inputs.split(self.head_counts, 1)

    def served(self, step, metadata):
        return step

    def __call__(self, metadata, slots):
        q, k, v = (x[: len(slots)] for x in self.qkv())
        self.impl.do_kv_cache_update(self, k, v, self.cache, slots)
        self.impl.forward(self, q, k, v, self.cache, metadata, self.output[: len(slots)])


class Mla(Layer):
    backend, heads, kv_heads, dim, v_dim = _mla.Backend, 16, 1, 576, 512
    head_counts = (heads, kv_heads)

    def make_impl(self, options):
        vars(self).update(LATENT_DIMS, prefill_backend=mock.Mock())
        return self.backend.get_impl_cls()(
            *(self.heads, self.dim, options["scale"], 1, None, None, self.cache_dtype, None, "decoder", None),
            **LATENT_DIMS | {"qk_head_dim": 192, "kv_b_proj": None},
        )

    def qkv(self):
        q, k = self.inputs.split(self.head_counts, 1)
        return q, k, k[..., : self.v_dim]

    def served(self, step, metadata):
        """The others are vLLM's to prefill."""
        return step[: metadata.num_decodes]

    def __call__(self, metadata, slots):
        q, k, _ = (x[: len(slots)].tensor_split([self.v_dim], 2) for x in self.qkv())
        with mock.patch("vllm._custom_ops.concat_and_cache_mla", append_latents):
            self.impl.do_kv_cache_update(k[0][:, 0], k[1], self.cache, slots, self.cache_dtype, self._k_scale)
        if count := metadata.num_decode_tokens:
            cache = self.cache if self._k_scale is None else self.cache.view(torch.float8_e4m3fn)
            self.output[:count] = self.impl.forward_mqa(tuple(x[:count] for x in q), cache, metadata, self)[0]


class Runner:
    """Captures a graph for each of `sizes`, in tokens. On a CPU a graph is the call, on its first metadata."""

    def __init__(self, layer, sizes):
        self.layer, device = layer, layer.cache.device
        self.boundaries = torch.zeros(MAX_REQUESTS + 1, dtype=torch.int32, device=device)
        self.lengths = self.boundaries.new_zeros(MAX_REQUESTS)
        self.table = self.boundaries.new_zeros(MAX_REQUESTS, MAX_LENGTH // PAGE_SIZE)
        self.slots = self.boundaries.new_zeros(MOST_TOKENS, dtype=torch.int64)
        self.graphs = {size: self._capture(size) for size in sizes}

    def _prepare(self, step, slots, requests, tokens):
        """Padding is requests with no queries, no keys and page 0, and tokens with slot -1."""
        counts, lengths, tables = zip(*step, *[(0, 0, [])] * (MAX_REQUESTS - len(step)), strict=True)
        boundaries = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        self.boundaries.copy_(boundaries)
        self.lengths.copy_(torch.tensor(lengths))
        self.table.copy_(torch.tensor([pages + [0] * (self.table.shape[1] - len(pages)) for pages in tables]))
        self.slots.copy_(torch.tensor(slots + [-1] * (MOST_TOKENS - len(slots))))
        return CommonAttentionMetadata(
            query_start_loc=self.boundaries[: requests + 1],
            query_start_loc_cpu=boundaries[: requests + 1],
            seq_lens=self.lengths[:requests],
            seq_lens_cpu_upper_bound=torch.tensor(lengths[:requests], dtype=torch.int32),
            num_reqs=requests,
            num_actual_tokens=tokens,
            max_query_len=max(counts),
            max_seq_len=max(lengths),
            block_table_tensor=self.table[:requests],
            slot_mapping=self.slots[:tokens],
        )

    def _capture(self, size):
        """The dummy batch shares the tokens evenly, has no history and writes nothing."""
        dummy = self._prepare([(size // MAX_REQUESTS, size // MAX_REQUESTS, [])] * MAX_REQUESTS, [], MAX_REQUESTS, size)
        metadata = self.layer.builder.build_for_cudagraph_capture(dummy)

        def call():
            self.layer(metadata, dummy.slot_mapping)

        call()
        if not self.slots.is_cuda:
            return call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay

    def _graph_for(self, counts):
        takes_any = self.layer.builder._cudagraph_support.name == "ALWAYS"
        fits = (x for x in self.graphs if sum(counts) <= x and (takes_any or set(counts) == {x // MAX_REQUESTS}))
        return min(fits, default=None)

    def run(self, step):
        """Returns the requests that Spanwise served, their output with its padding, and the graph's size or None."""
        size, slots = self._graph_for([queries for queries, _, _ in step]), new_slots(step)
        common = self._prepare(step, slots, MAX_REQUESTS if size else len(step), size or len(slots))
        metadata = self.layer.builder.build(0, common)
        self.layer.output.fill_(torch.nan)
        if size:
            self.graphs[size]()
        else:
            self.layer(metadata, common.slot_mapping)
        served = self.layer.served(step, metadata)
        return served, self.layer.output[: size or sum(queries for queries, _, _ in served)].clone(), size
