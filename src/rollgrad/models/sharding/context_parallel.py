"""Context parallelism (Ulysses): each rank runs a part of the tokens, and attention uses an all-to-all over heads."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.models.attention.eager import Attend, AttentionParams
from rollgrad.parallel import RankGroup
from rollgrad.records.tensors import map_tensors


def local_tokens(tensor: Tensor, ranks: RankGroup) -> Tensor:
    """This rank's part of a packed batch's ids or positions, padded so that all ranks have as many."""
    return F.pad(tensor, (0, -len(tensor) % ranks.size)).view(ranks.size, -1)[ranks.rank]


def ulysses_attention(attend: Attend, tokens: int, ranks: RankGroup) -> Attend:
    """Wraps `attend`, which takes all the `tokens` of a packed batch, to take this rank's part of them."""

    def attend_local(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        local, repeats = len(query), query.shape[1] // key.shape[1]
        if key.shape[1] % ranks.size:
            # The KV heads do not divide evenly, so they are repeated for each query head.
            key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
        heads, all_heads = ranks.share(query.shape[1]), ranks.sizes(query.shape[1])

        def to_heads(x: Tensor) -> Tensor:
            sizes = ranks.sizes(x.shape[1])
            received = ranks.all_to_all(x.transpose(0, 1), sizes, [sizes[ranks.rank]] * ranks.size)
            return received.unflatten(0, (ranks.size, -1)).transpose(1, 2).flatten(0, 1)[:tokens]

        if params.sinks is not None:
            params = replace(params, sinks=params.sinks[heads.start : heads.stop])
        output = attend(to_heads(query), to_heads(key), to_heads(value), params)
        output = torch.cat([output, output.new_zeros(local * ranks.size - tokens, *output.shape[1:])])
        sent = output.unflatten(0, (ranks.size, local)).transpose(1, 2).flatten(0, 1)
        return ranks.all_to_all(sent, [len(heads)] * ranks.size, all_heads).transpose(0, 1)

    return attend_local


def gather_tokens(local: Any, ranks: RankGroup, total: int) -> Any:
    """All-gathers, with gradients, every per-token tensor inside dataclasses and mappings."""
    return map_tensors(
        lambda x: ranks.all_gather_rows(x, total) if x.shape[1:].numel() else x.new_empty(total, 0), local
    )
