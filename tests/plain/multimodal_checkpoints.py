"""Tiny random image-text-to-text checkpoints, for training on text."""

import torch
import transformers

from tests.plain import tiny

_TEXT = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.EOS,
    "pad_token_id": tiny.EOS,
}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP = _VISION | {"image_size": 8, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN3_VISION = _QWEN_VISION | {"patch_size": 2, "num_position_embeddings": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}}
_HYBRID = _MROPE | {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}

# The settings of the text model, of the vision tower and of the whole.
FAMILIES = {
    "qwen3_5": (_HYBRID, _QWEN3_VISION, {}),
    "qwen3_5_moe": (_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 12}, _QWEN3_VISION, {}),
    "qwen2_5_vl": (_MROPE, _QWEN_VISION | {"patch_size": 2}, {}),
    "qwen3_vl": (_MROPE, _QWEN3_VISION | {"deepstack_visual_indexes": [0]}, {}),
    "qwen3_vl_moe": (_MROPE | _EXPERTS, _QWEN3_VISION | {"deepstack_visual_indexes": [0]}, {}),
    "gemma3": (_WINDOWS, _SIGLIP, {"mm_tokens_per_image": 1}),
    "gemma4": (
        _WINDOWS
        | {"global_head_dim": 16, "vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 4},
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 8},
        {},
    ),
    "idefics3": ({"model_type": "llama"}, _SIGLIP, {"pad_token_id": tiny.EOS}),
    "llava": ({"model_type": "llama"}, _SIGLIP | {"model_type": "clip_vision_model"}, {}),
    "mistral3": ({"model_type": "mistral"}, _SIGLIP | {"model_type": "pixtral"}, {}),
    "llama4": (
        {"intermediate_size_mlp": 48, "num_local_experts": 2, "moe_layers": [1], "attention_chunk_size": 4},
        _SIGLIP | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        {},
    ),
}


def model(family, seed=0):
    text, vision, whole = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(vision), **whole)
    made = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in made.parameters():
            weight += 0.12 * torch.randn_like(weight)
    return made.eval()


def save(folder, family, dtype=torch.float32):
    tiny.save(folder, model(family).to(dtype))
    (folder / "preprocessor_config.json").write_text('{"size": 8}')
    return str(folder)
