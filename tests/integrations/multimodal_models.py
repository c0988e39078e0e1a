"""A small config of each multimodal type that `shard_batch` takes."""

from tests.integrations.tiny_models import GROUPED, LOCAL, VOCAB, transformers, twins

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_GEMMA = GROUPED | LOCAL | {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 = _GEMMA | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
_QWEN = GROUPED | {"hidden_size": 64}
_QWEN |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_PARTS = {
    "gemma3": (_GEMMA, _VISION | {"image_size": 16, "patch_size": 4}),
    "gemma4": (_GEMMA_4, None),
    "llava": (GROUPED | {"model_type": "llama"}, _VISION | {"model_type": "clip_vision_model"}),
    "mistral3": (GROUPED | LOCAL | {"model_type": "mistral"}, _VISION | {"model_type": "pixtral"}),
    "qwen2_5_vl": (_QWEN, _QWEN_VISION),
    "qwen3_vl": (_QWEN, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
}


def multimodal_twins(kind):
    text, vision = (part and dict(part) for part in _PARTS[kind])
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    return twins(config, auto=transformers.AutoModelForImageTextToText)
