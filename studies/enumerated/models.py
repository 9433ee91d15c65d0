"""The model, which is pre-trained on the spot."""

from typing import Any

import torch
import transformers
from torch import Tensor

from studies.enumerated import task

_BATCH = 64
_RIGHT_SHARE = 0.3  # of the pre-training answers; the others are random digits


def untrained() -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=task.DIGITS,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def pretrain(model: Any, steps: int) -> None:
    """Like a base model, it learns many ways to be right and is still mostly wrong."""
    right = task.right_answers(task.solvable()).float()
    answer_weights = _RIGHT_SHARE * right / right.sum(1, keepdim=True) + (1 - _RIGHT_SHARE) / len(task.TRIPLES)
    prompts, answers = task.ids(task.solvable()), task.ids(task.TRIPLES)
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in range(steps):
        rows = torch.randint(len(prompts), (_BATCH,), generator=generator)
        chosen = answers[torch.multinomial(answer_weights[rows], 1, generator=generator)[:, 0]]
        logits = model(input_ids=torch.cat([prompts[rows], chosen[:, :-1]], 1), use_cache=False).logits
        targets = _next_digit_shares(answer_weights[rows], chosen)
        torch.nn.functional.cross_entropy(logits[:, task.LENGTH - 1 :].flatten(0, 1), targets.flatten(0, 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _next_digit_shares(weights: Tensor, answers: Tensor) -> Tensor:
    """[rows, 3, 10]. As targets these give the same expected gradient as the answers' own digits, with less noise."""
    rows, shares = torch.arange(len(answers)), []
    for digit in answers.T:
        by_digit = weights.view(len(answers), task.DIGITS, -1)
        shares.append(by_digit.sum(2) / weights.sum(1, keepdim=True))
        weights = by_digit[rows, digit]
    return torch.stack(shares, 1)
