"""The probability of every one of a prompt's 1,000 completions."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor

from studies.enumerated import task
from studies.enumerated.task import DIGITS, LENGTH

_PREFIXES = [prefix for length in range(LENGTH) for prefix in product(range(DIGITS), repeat=length)]


@dataclass(frozen=True)
class Tree:
    """A policy, as its next-token probabilities after every prefix of a completion."""

    next_token: Tensor  # [prompts, 111 prefixes, 10], float64; prefixes by length, then by value

    @classmethod
    def of(cls, model: Any, prompts: list[str]) -> Self:
        """One forward pass: each prefix is one token, which attends to the prompt and to its own ancestors."""
        last_digits, positions, mask = _layout()
        tokens = torch.cat([task.ids(prompts), last_digits.expand(len(prompts), -1)], 1)
        logits = model(input_ids=tokens, position_ids=positions[None], attention_mask=mask[None, None]).logits
        return cls(logits[:, LENGTH - 1 :].double().softmax(-1))

    def filtered(self, top_p: float) -> Self:
        """The policy that top-p sampling draws from. Which tokens are kept is a constant to autograd."""
        if top_p >= 1:
            return self
        p = self.next_token.detach()
        mass_above = (p[..., None, :] * (p[..., None, :] > p[..., None])).sum(-1)
        kept = self.next_token * (mass_above < top_p)
        return type(self)(kept / kept.sum(-1, keepdim=True))

    def completions(self) -> Tensor:
        """[prompts, 1000], in the order of `task.TRIPLES`."""
        reach = self.next_token.new_ones(len(self.next_token), 1)
        for choices in self.next_token.split([DIGITS**length for length in range(LENGTH)], 1):
            reach = (reach[..., None] * choices).flatten(1)
        return reach


def prefix_index(prefix: list[int]) -> int:
    return _PREFIXES.index(tuple(prefix))


@cache
def _layout() -> tuple[Tensor, Tensor, Tensor]:
    """The ids that follow the prompt, and the positions and additive attention mask of the whole row."""
    # A path spells a token's ancestors and itself, with None for each of the prompt's digits.
    prompt: tuple[int | None, ...] = (None,) * LENGTH
    paths = [prompt[:length] for length in range(1, LENGTH)] + [prompt + prefix for prefix in _PREFIXES]
    sees = torch.tensor([[path[: len(other)] == other for other in paths] for path in paths])
    last_digits = torch.tensor([prefix[-1] for prefix in _PREFIXES[1:]])
    return last_digits, torch.tensor([len(path) - 1 for path in paths]), torch.where(sees, 0.0, -torch.inf)
