"""Context parallelism: each rank runs a share of a pack's rows, and trades them for a share of the heads to attend."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rollgrad.models.attention.params import Attend, AttentionParams
from rollgrad.parallel import RankGroup


def own_rows(tensor: Tensor, ranks: RankGroup) -> Tensor:
    """This rank's share of a pack's ids or positions, padded so that every rank has the same number."""
    return F.pad(tensor, (0, -len(tensor) % ranks.size)).view(ranks.size, -1)[ranks.rank]


def across(attend: Attend, rows: int, ranks: RankGroup) -> Attend:
    """`attend` is for all the `rows` of a pack. The result takes this rank's."""

    def attend_to_all(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        own, repeats = len(query), query.shape[1] // key.shape[1]
        if key.shape[1] % ranks.size:
            # Key heads cannot be shared out evenly, so each query head gets a copy of its own.
            key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
        heads, all_heads = ranks.share(query.shape[1]), ranks.sizes(query.shape[1])

        def to_heads(x: Tensor) -> Tensor:
            sizes = ranks.sizes(x.shape[1])
            arrived = ranks.all_to_all(x.transpose(0, 1), sizes, [sizes[ranks.rank]] * ranks.size)
            return arrived.unflatten(0, (ranks.size, -1)).transpose(1, 2).flatten(0, 1)[:rows]

        if params.sinks is not None:
            params = replace(params, sinks=params.sinks[heads.start : heads.stop])
        output = attend(to_heads(query), to_heads(key), to_heads(value), params)
        output = torch.cat([output, output.new_zeros(own * ranks.size - rows, *output.shape[1:])])
        leaving = output.unflatten(0, (ranks.size, own)).transpose(1, 2).flatten(0, 1)
        return ranks.all_to_all(leaving, [len(heads)] * ranks.size, all_heads).transpose(0, 1)

    return attend_to_all
