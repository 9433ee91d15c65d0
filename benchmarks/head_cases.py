"""Ways to get per-token statistics and their gradients from hidden states, and the measurement of one of them."""

from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from benchmarks.device import CUDA, DEVICE, DTYPE, now, peak_bytes, used_bytes

TOP_K = 3

Head = Callable[[Tensor, Tensor, Tensor], Tensor]  # hidden [N, H], weight [V, H], targets [N] -> a scalar


def rollgrad_stats(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from rollgrad import token_stats

    stats = token_stats(hidden, weight, targets, entropy=True, top_k=TOP_K)
    return stats.logprob.sum() + stats.entropy.sum() + stats.top_logprobs.sum()


def dense_stats(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logprobs = (hidden @ weight.T).float().log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1)
    return logprobs.gather(-1, targets[:, None]).sum() + entropy.sum() + logprobs.topk(TOP_K).values.sum()


def rollgrad_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from rollgrad import token_stats

    return token_stats(hidden, weight, targets, entropy=False, top_k=0).logprob.sum()


# Both rivals return one value per token, as a policy gradient needs: it weights each by its own advantage.
def liger_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return -LigerFusedLinearCrossEntropyLoss(reduction="none")(weight, hidden, targets).sum()


def cce_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    # By default it drops small entries of the gradient, which is less work than the others do.
    return -linear_cross_entropy(hidden, weight, targets, reduction="none", filter_eps=None).sum()


def measure(case: str, tokens: int, width: int, vocabulary: int, repeats: int) -> tuple[float, int]:
    """Median seconds for forward and backward, and peak bytes beyond the inputs, with their gradients counted."""
    head: Head = globals()[case]
    torch.manual_seed(0)
    hidden = torch.empty(tokens, width, device=DEVICE, dtype=DTYPE).normal_()
    weight = torch.empty(vocabulary, width, device=DEVICE, dtype=DTYPE).normal_(std=2 / width**0.5)
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)

    # A tiny call first, so that imports and thread pools do not count as the operation's memory.
    _seconds(head, hidden[:16], weight[:256], targets[:16] % 256)
    if CUDA:  # so that one process can measure several cases
        torch.cuda.reset_peak_memory_stats()
    before = used_bytes()
    _, *seconds = (_seconds(head, hidden, weight, targets) for _ in range(1 + repeats))
    return median(seconds), peak_bytes() - before


def _seconds(head: Head, hidden: Tensor, weight: Tensor, targets: Tensor) -> float:
    start = now()
    head(hidden.detach().requires_grad_(), weight.detach().requires_grad_(), targets).backward()
    return now() - start
