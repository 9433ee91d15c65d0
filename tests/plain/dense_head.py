"""The plain twin of `token_stats`: the whole logits matrix, in float64, through autograd."""

import random
from dataclasses import dataclass

import torch

from rollgrad.head import ExactKL, Logits, Support, token_stats

VIEWS = ("raw", "tempered", "sampled")


@dataclass
class Case:
    tokens: int
    vocabulary: int
    seed: int
    temperature: float = 0.7
    top_k: int = 3
    bias: bool = True
    scale: float = 1.0
    softcap: float | None = None
    support: bool = True
    kl_views: tuple[str, str] = ("tempered", "tempered")
    cache_bytes: int = 0

    def __post_init__(self):
        generator, chance = torch.Generator().manual_seed(self.seed), random.Random(self.seed)
        shapes = [(self.tokens, 6), (self.vocabulary, 6), (self.vocabulary,), (self.tokens, 4), (self.vocabulary, 4)]
        self.tensors = [torch.randn(shape, generator=generator) for shape in shapes]
        self.targets = torch.randint(self.vocabulary, (self.tokens,), generator=generator)
        sizes = [chance.choice([1, 2, self.vocabulary // 2, self.vocabulary]) for _ in range(self.tokens)]
        self.sets = [chance.sample(range(self.vocabulary), min(max(size, 1), self.vocabulary)) for size in sizes]

    def dense(self):
        hidden, weight, bias, anchor_hidden, anchor_weight = (x.double().requires_grad_() for x in self.tensors)
        logits = self.scale * (hidden @ weight.T + bias * self.bias)
        logits = logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)
        kept = torch.full(logits.shape, not self.support)
        for row, ids in enumerate(self.sets):
            kept[row, [*ids, self.targets[row]]] = True

        def view(z, name):
            z = z if name == "raw" else z / self.temperature
            return (z.masked_fill(~kept, -torch.inf) if name == "sampled" else z).log_softmax(1)

        def cross_entropy(p, q):
            return -(p.exp() * q.masked_fill(p.isinf(), 0)).sum(1)

        top = logits.topk(min(self.top_k, self.vocabulary)).indices
        policy = view(logits, self.kl_views[0])
        anchor = view((anchor_hidden @ anchor_weight.T).detach(), self.kl_views[1])
        outputs = [view(logits, name).gather(1, self.targets[:, None])[:, 0] for name in VIEWS]
        outputs += [view(logits, name).gather(1, top) for name in VIEWS]
        outputs += [
            cross_entropy(*[view(logits, "tempered")] * 2),
            cross_entropy(policy, anchor),
            cross_entropy(policy, policy),
        ]
        return self._with_gradients(outputs, top, [hidden, weight, bias][: 2 + self.bias])

    def tiled(self, device="cpu", ids=slice(None), shard=None):
        hidden, weight, bias, anchor_hidden, anchor_weight = (x.to(device, copy=True) for x in self.tensors)
        inputs = [x.requires_grad_() for x in (hidden, weight[ids], bias[ids])]
        stats = token_stats(
            *inputs[:2],
            self.targets.to(device),
            self.temperature,
            top_k=self.top_k,
            bias=inputs[2] if self.bias else None,
            scale=self.scale,
            softcap=self.softcap,
            support=Support.from_ids(self.sets) if self.support else None,
            views=VIEWS,
            exact={"a": ExactKL(Logits(anchor_hidden, anchor_weight[ids]), *self.kl_views)},
            shard=shard,
            cache_bytes=self.cache_bytes,
        )
        outputs = [stats.logprob_in[name] for name in VIEWS] + [stats.top_logprobs_in[name] for name in VIEWS]
        outputs += [stats.entropy, stats.exact["a"].cross_entropy, stats.exact["a"].entropy]
        return self._with_gradients(outputs, stats.top_ids, inputs[: 2 + self.bias])

    def _with_gradients(self, outputs, ids, inputs):
        generator = torch.Generator().manual_seed(1)
        loss = sum((x.where(x.isfinite(), 0) * torch.randn(x.shape, generator=generator).to(x)).sum() for x in outputs)
        return [x.detach().double().cpu() for x in (*outputs, ids, *torch.autograd.grad(loss, inputs))]

    def check(self, device="cpu"):
        torch.testing.assert_close(self.tiled(device), self.dense(), rtol=1e-4, atol=1e-4)
