"""Make a workload ready: its prompts, and a copy of the model whose end-of-sequence ids set the completions' lengths.

Both trainers read those ids from the model's folder, so both get their lengths by the same means.
"""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from benchmarks.prompts import SENTENCES, write_prompts
from benchmarks.records import Job
from benchmarks.workloads import Workload


def stage(name: str, workload: Workload, folder: str) -> Job:
    disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name)
    except OSError:
        raise SystemExit(f"{name} is not a model's folder, and cannot be fetched from the hub.") from None
    prompts = write_prompts(tokenizer, workload.prompts)

    never = _least_likely_token(model, tokenizer)
    if workload.hybrid_layers:
        model = _random_hybrid(model.config, workload.hybrid_layers)
    ends = [never, *(tokenizer.encode(end, add_special_tokens=False)[-1] for end in workload.ends)]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(never)
    model.config.eos_token_id = model.generation_config.eos_token_id = ends
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    body = [
        weight for weight in model.parameters() if weight.ndim > 1 and weight is not embedding and weight is not head
    ]
    return Job(workload, folder, prompts, sum(weight.numel() for weight in body), head.numel())


def prompts_for(name: str, lengths: tuple[int, ...]) -> tuple[str, ...]:
    return write_prompts(AutoTokenizer.from_pretrained(name), lengths)


def _random_hybrid(like: Any, layers: int) -> Any:
    """Three layers in four have the gated delta rule. Those have as many heads as attention, and of the same size."""
    heads, head_dim = like.num_attention_heads, like.hidden_size // like.num_attention_heads
    shared = ("vocab_size", "hidden_size", "intermediate_size", "num_key_value_heads", "tie_word_embeddings")
    sizes = {name: getattr(like, name) for name in shared} | {"num_hidden_layers": layers}
    sizes |= dict.fromkeys(("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"), heads)
    sizes |= dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), head_dim)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **sizes))


@torch.no_grad()
def _least_likely_token(model: Any, tokenizer: Any) -> int:
    ids = tokenizer(" ".join(SENTENCES[:4]), return_tensors="pt").input_ids
    chance = model(ids).logits[0].float().softmax(-1).mean(0)  # [vocabulary]
    return int(chance[: len(tokenizer)].argmin())
