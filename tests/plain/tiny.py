"""Tiny random models, a tokenizer of single letters, and a task for them."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, processors

VOCABULARY = 40
BOS, EOS = 1, 2
LETTERS = "abcdefghijklmnopqrstuvwxyz .,!?"

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
_ALTERNATING = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}

# Each name's model type and settings. They differ in attention, positions and head.
PACKED = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True, "attention_dropout": 0.3}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 3}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 16}),
    "gemma2": ("gemma2", _LLAMA | _ALTERNATING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _LLAMA | _ALTERNATING),
    "gemma4": (
        "gemma4_text",
        _LLAMA
        | _ALTERNATING
        | {"global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "phi": ("phi", _LLAMA),
    "cohere": ("cohere", _LLAMA | {"logit_scale": 0.3}),
    "granite": ("granite", _LLAMA | {"logits_scaling": 3.0, "attention_multiplier": 0.5}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 3, "router_jitter_noise": 0.2}),
    "gpt_oss": ("gpt_oss", _LLAMA | _ALTERNATING | {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "llama4": (
        "llama4_text",
        _LLAMA | {"head_dim": 8, "intermediate_size_mlp": 48, "moe_layers": [], "attention_chunk_size": 4},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {"intermediate_size": 48, "num_key_value_heads": 4, "first_k_dense_replace": 2, "kv_lora_rank": 8}
        | {"q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
    ),
    "dynamic_rope": (
        "llama",
        _LLAMA | {"max_position_embeddings": 10, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "longrope": (
        "phi3",
        _LLAMA
        | {"original_max_position_embeddings": 10}
        | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}},
    ),
}
_DELTA_RULE = _LLAMA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_DELTA_RULE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_RULE |= {"linear_key_head_dim": 32, "linear_value_head_dim": 8}
# They mix tokens in convolutions and scans too, and are packed all the same.
HYBRIDS = {
    "lfm2": ("lfm2", _LLAMA | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "qwen3_5": ("qwen3_5_text", _DELTA_RULE),
    "mamba2": ("mamba2", {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 6, "chunk_size": 4}),
}
PLAIN = {
    "bloom": ("bloom", {}),
    "mamba": ("mamba", {"state_size": 4}),
}
FAMILIES = PACKED | HYBRIDS | PLAIN


def model(family, seed=0, noise=0.12, **changes):
    kind, settings = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **(_COMMON | settings | changes))
    made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # Fresh models attend almost evenly and have zero biases, which would hide most mistakes.
    with torch.no_grad():
        for weight in made.parameters():
            weight += noise * torch.randn_like(weight)
    return made


def tokenizer():
    """It has fewer ids than the models' heads have rows, adds BOS, and has a token "ab" beside "a" and "b"."""
    tokens = ["<unk>", "<s>", "</s>", *LETTERS, "ab", "</answer>"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, extra_special_tokens=["</answer>"])
    made.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}.{% endfor %}"
    return made


def save(folder, made):
    made.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def stored_tensors(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def adapted(folder, config=None, change=None, dtype="auto", **lora):
    """The model in `folder` with an adapter that has been trained a little. `change` edits the base first."""
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    torch.manual_seed(1)
    if change:
        change(base)
    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | lora
    made = peft.get_peft_model(base, config or peft.LoraConfig(**lora))
    with torch.no_grad():
        for weight in made.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    return made.eval()


def change_embeddings(made):
    weight = made.get_input_embeddings().weight
    weight.data = weight.data + 0.3 * torch.randn_like(weight)


@torch.no_grad()
def logits(made):
    return made(input_ids=torch.tensor([[1, 5, 6, 9, 20, 7]])).logits.float()


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) for text in completions]


def run_keys(folder, out):
    return {
        "model": {"name": folder, "dtype": "float32", "device": "cpu"},
        "data": [{"prompt": text} for text in ("a cat", "the dog ran", "why", "no, not so", "hello there!")],
        "rewards": [vowels],
        "sampling": {"max_new_tokens": 8},
        "rollout": {"prompts": 3, "group_size": 4},
        "update": {"lr": 3e-3},
        "steps": 2,
        "out": str(out),
    }


def round_to_nf4(adapted):
    """Makes the base of a float32 LoRA model the dequantized twin of its 4-bit self."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in adapted.named_parameters():
        if name.endswith("base_layer.weight"):
            rounded = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4"))
            assert 0.05 < (rounded - weight).norm() / weight.norm() < 0.15
            weight.data = rounded
    return adapted
