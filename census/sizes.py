"""The tiny value of each size in transformers' configs, and the settings of the types that need more than that."""

from typing import Any

VOCABULARY = 96
BOS, EOS = 1, 2
HIDDEN, HEADS, HEAD_DIM = 64, 4, 16
# Longer than the start-up probe's batch, as a real model's window is, and shorter than the census's sequences.
WINDOW = 24

_NAMES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    HIDDEN: "hidden_size d_model n_embd lru_width hidden_size_global text_hidden_size adapter_input_size",
    48: """intermediate_size ffn_dim ffn_hidden_size d_inner dff dim_ff d_ff mlp_dim decoder_ffn_dim encoder_ffn_dim
        feed_forward_size dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp
        mlp_only_intermediate_size prompt_mid_dim""",
    32: """moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size embedding_size input_embedding_size
        output_embedding_size word_embed_proj_dim base_channels output_channels""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads
        num_attention_heads_per_layer linear_num_heads linear_num_value_heads
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    HEAD_DIM: """head_dim d_head d_kv dim_head kv_channels attention_head_size swa_head_dim query_pre_attn_scalar
        index_n_heads indexer_n_heads index_head_dim indexer_head_dim
        mamba_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim v_head_dim linear_value_head_dim
        codebook_size""",
    8: """linear_key_head_dim linear_head_dim qk_rope_head_dim rotary_dim state_size ssm_state_size mamba_d_state
        mamba_n_heads mamba_num_heads chunk_size mamba_chunk_size block_multiple_of hidden_size_per_layer_input
        laurel_rank adapter_rank hc_lowrank loop_gate_rank router_hidden_size""",
    2: """num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads n_groups num_experts_per_tok
        num_experts_per_token moe_k moe_topk zero_expert_num o_groups n_group num_expert_group""",
    1: "topk_group first_k_dense_replace num_dense_layers",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        index_topk indexer_budget local_attention_window_len""",
    256: "max_position_embeddings n_positions n_ctx max_seq_len",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "num_blocks"),
    *("decoder_layers", "encoder_layers", "num_decoder_layers", "num_encoder_layers"),
)


def _layers(*kinds: str) -> dict[str, Any]:
    return {"num_hidden_layers": 2 * len(kinds), "layer_types": [*kinds, *kinds]}


def _rope(**more: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 10_000.0, **more}


_GEMMA4 = {"global_head_dim": 2 * HEAD_DIM, "num_kv_shared_layers": 2}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_MROPE = {"rope_parameters": _rope(mrope_section=[2, 3, 3])}
_HALF_MROPE = {"rope_parameters": _rope(mrope_section=[2, 1, 1])}  # for 8 rotary dimensions
_DOTS3_SLIDING = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 24}
_DOTS3_SLIDING |= {"head_dim": 32, "qk_nope_head_dim": 24, "v_head_dim": 16}
_IMAGE_TOKENS = ("<image>", "<|extra_200|>")

# By the `model_type` of a config or sub-config. Some defaults are incomplete, or leave out the family's own layers.
OVERRIDES: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 80},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(mrope_section=[3, 3, 2])}},
    "cosmos3_edge_text": _MROPE,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": WINDOW}},
    # "doge" keeps its `keep_window_size`, past which its own top-k breaks ties by the input's length.
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {f"swa_{name}": size for name, size in _DOTS3_SLIDING.items()},
    "emu3": {"vocabulary_map": {token: VOCABULARY - 1 - index for index, token in enumerate(_IMAGE_TOKENS)}},
    "ernie4_5_vl_moe_text": {"rope_parameters": _rope(mrope_section=[3, 3, 2]), "moe_intermediate_size": [32, 32]},
    "falcon_h1": {"mamba_d_ssm": 2 * HIDDEN},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": _GEMMA4 | _GEMMA4_EXPERTS | {"enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4,
    "glm4v_moe_text": _HALF_MROPE,
    "glm4v_text": _MROPE,
    "glm5_next_text": {"index_kpool": 4},
    "glm_ocr_text": _MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": _layers("linear_attention", "full_attention"),
    "hunyuan_vl_text": {"rope_parameters": _rope(mrope_section=[2, 2, 2, 2])},
    "hy_v4_vl_text": _HALF_MROPE,
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "n_layers_per_attn_res_block": 2},
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_compression": 4, "index_num_local_tokens": 4, "index_pool_size": 32},
    "lfm2": _layers("conv", "full_attention"),
    "lfm2_moe": _layers("conv", "full_attention"),
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"scale_emb": 2, "dim_model_base": HIDDEN},  # or its tied head is all but certain to repeat the input
    "minimax_m3_vl_text": _layers("full_attention", "indexed_attention")
    | {
        "mlp_layer_types": ["dense", "sparse"] * 2,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": WINDOW // 4,
    },
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "paddleocr_vl_text": _MROPE,
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    # With its 4 heads the indexer scores several keys exactly 0, and its own top-k breaks ties by the input's length.
    "qwen4_moe_text": {"indexer_n_heads": 16},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16], "hash_seed": 0},
    "roc_bert": {"shape_vocab_size": VOCABULARY},
    "step3p5": {"sliding_window": WINDOW},
    "unlimited_ocr_text": {"num_key_value_heads": HEADS},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    # transformers zeroes its padding token's embedding on every load, which would look like part of the update.
    "youtu": {"pad_token_id": None, "initializer_range": 0.02, "embedding_initializer_range": 0.02},
}
