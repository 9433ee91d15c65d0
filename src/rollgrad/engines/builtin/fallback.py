"""Sampling for models that cannot be packed: one group at a time, so that no padding is ever needed."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from rollgrad.engines.requests import Sample, Transcript
from rollgrad.errors import first_line
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import Head
from rollgrad.models.probe import agree

log = logging.getLogger(__name__)


class PlainDecoder:
    """The rows that grow from one prompt, with the model's own cache or, failing that, with none."""

    def __init__(self, model: LanguageModel, head: Head, prompt: Sequence[int], cached: bool) -> None:
        self.model, self.head, self.cached = model, head, cached
        self.ids = torch.tensor([prompt], device=model.device)  # [rows, length]
        self.cache: dict[str, Any] = {}
        model.forget_long_sequences()

    def logits(self) -> Tensor:
        """[rows, vocabulary] for the next token."""
        fresh = self.ids[:, -1:] if self.cache else self.ids
        last = slice(fresh.shape[1] - 1, None, fresh.shape[1])
        prediction, output = self.model.run(fresh, last, use_cache=self.cached, **self.cache)
        if self.cached:
            # Models differ in what they call it, but take it back under the name that they return it by.
            self.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return self.head(prediction)

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """The new rows are the `parents`, which may repeat or leave some out, each with one more token."""
        if len(parents) != len(self.ids):
            for cache in self.cache.values():
                cache.reorder_cache(parents)
        self.ids = torch.cat([self.ids[parents], tokens[:, None]], dim=1)


def sample_group(decoder: PlainDecoder, samples: list[Sample], transcript: Transcript) -> None:
    parents = torch.zeros(len(samples), dtype=torch.int64, device=decoder.model.device)
    while samples:
        uniforms = torch.stack([sample.uniforms[len(sample.ids)] for sample in samples]).to(parents.device)
        ids, logprobs, bitmap = transcript.draw(decoder.logits()[parents], uniforms)
        transcript.record(samples, ids, logprobs, bitmap)
        going = [index for index, sample in enumerate(samples) if sample.finish is None]
        if samples := [samples[index] for index in going]:
            decoder.extend(parents[going], ids[going])
            parents = torch.arange(len(samples), device=parents.device)


def cache_works(model: LanguageModel) -> bool:
    """Whether decoding with the model's own cache matches its forward while rows are added and removed."""

    def trial(cached: bool) -> Tensor:
        first = model.profile.vocab_size // 2
        decoder = PlainDecoder(model, lambda p: model.logits(p).tile(slice(None), slice(None)), [first] * 2, cached)
        logits = [decoder.logits()]
        for parents, tokens in (([0, 0, 0], [first, first - 1, 0]), ([1, 2], [0, first])):
            decoder.extend(*torch.tensor([parents, tokens], device=model.device))
            logits.append(decoder.logits())
        return torch.cat(logits)

    try:
        if not all(
            model.sharding.mesh.tensor.all_gather_object(agree(trial(cached=True), trial(cached=False), model.dtype))
        ):
            raise ArithmeticError("it gives other logits")
    except Exception as error:
        log.warning("The model's own cache failed its check (%s). Each token takes a whole pass.", first_line(error))
        return False
    return True
