"""A custom loss term: penalises a large log-prob margin between the two most likely tokens.

rollgrad train quickstart objective.terms=examples/loss_term.py:margin_penalty
"""

from torch import Tensor

from rollgrad.objective import Tokens, needs


@needs(top_k=2)
def margin_penalty(tokens: Tokens) -> Tensor:
    """Returns one loss per token. rollgrad scales it by `coef`, aggregates it and logs it as loss/margin_penalty."""
    first, second = tokens.stats.top_logprobs_in["tempered"][:, :2].T
    return 0.01 * (first - second - 2).relu()
