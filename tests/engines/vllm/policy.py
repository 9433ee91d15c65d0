"""The trainer's side of the tests: a tiny model that takes updates and makes snapshots."""

import dataclasses
import itertools

import torch
import transformers

from rollgrad.engines.vllm.launch import ServerSpec
from rollgrad.engines.vllm.request_queue import RequestQueue
from rollgrad.engines.vllm.weight_sync import Snapshot

VOCABULARY = 96
PROMPT = tuple(range(5, 45))


def server_spec(folder, **changes):
    return dataclasses.replace(ServerSpec(str(folder), "float32", None, 64, VOCABULARY, None, False, None), **changes)


def sampled(pool, requests, params):
    """The trajectories of the requests, in order, from the weights that the pool has."""
    queue = RequestQueue(pool)
    ids = [queue.add_request(request, params, 0) for request in requests]
    finished = queue.step(drain=True)
    return [trajectory for each in ids for trajectory in finished[each]]


def tiny_model(tied=True):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


class Policy:
    def __init__(self, folder, model=None):
        self.folder, self.model, self.versions = folder, model or tiny_model(), itertools.count()

    def update(self, lr=1e-2):
        """Adam's first step: each weight moves by `lr`."""
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        ids = torch.tensor([PROMPT])
        for weight, gradient in zip(
            weights, torch.autograd.grad(self.model(ids, labels=ids).loss, weights), strict=True
        ):
            weight.data -= lr * gradient.sign()

    @torch.no_grad()
    def logits(self, prompt, completion):
        return self.model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].float()

    def logprobs(self, prompt, completion):
        return self.logits(prompt, completion).log_softmax(1)[range(len(completion)), completion].tolist()

    def snapshot(self, pool, nccl=False, **saving):
        version, ids = next(self.versions), pool.probe_ids
        probe = ids, tuple(self.logprobs(ids[:1], ids[1:]))
        if nccl:
            weights = dict(self.model.named_parameters())
            shapes = {name: (weight.shape, weight.dtype) for name, weight in weights.items()}
            return Snapshot(version, None, iter(weights.items()), shapes, *probe)
        self.model.save_pretrained(self.folder / str(version), **saving)
        return Snapshot(version, self.folder / str(version), None, None, *probe)
