"""Sampling for models that cannot be packed: one group at a time, so that no padding is ever needed."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from rollgrad.engines.builtin.state import SeededSequence, SequenceGroup, draw, record
from rollgrad.errors import first_line
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import LogitsFn
from rollgrad.models.probe import agree
from rollgrad.models.vision.spans import row_spans
from rollgrad.records.images import PromptImages
from rollgrad.records.tensors import to_device

log = logging.getLogger(__name__)


class FallbackDecoder:
    """Decodes the sequences of one prompt with transformers' own cache or, failing that, with none."""

    def __init__(
        self,
        model: LanguageModel,
        head: LogitsFn,
        prompt: Sequence[int],
        cached: bool,
        images: PromptImages | None = None,
    ) -> None:
        self.model, self.head, self.cached, self.images = model, head, cached, images
        self.ids = to_device([prompt], model.device)  # [rows, length]
        self.cache: dict[str, Any] = {}
        model.reset_dynamic_rope()

    def logits(self) -> Tensor:
        """[rows, vocabulary] for the next token."""
        new_ids = self.ids[:, -1:] if self.cache else self.ids
        last = slice(new_ids.shape[1] - 1, None, new_ids.shape[1])
        images, length = [self.images] * len(self.ids), self.ids.shape[1]
        spans = [] if self.cache else row_spans(images, length)
        inputs = self.cache | self.model.row_positions(images, length - new_ids.shape[1], length)
        prediction, output = self.model.run(new_ids, last, (), spans, use_cache=self.cached, **inputs)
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


def sample_group(model: LanguageModel, head: LogitsFn, group: SequenceGroup, batch_size: int, cached: bool) -> None:
    for start in range(0, group.request.n, batch_size):
        decoder = FallbackDecoder(model, head, group.request.prompt_ids, cached, group.request.images)
        _sample(decoder, group.sequences[start : start + batch_size])


def _sample(decoder: FallbackDecoder, sequences: list[SeededSequence]) -> None:
    device, shard = decoder.model.device, decoder.model.sharding.tp_plan.vocab_shard
    parents = torch.zeros(len(sequences), dtype=torch.int64, device=device)
    while sequences:
        uniforms = to_device(np.concatenate([sequence.uniforms(1) for sequence in sequences]), device)
        sampled = draw(sequences[0].params.sampler, decoder.logits(), uniforms, shard, parents)
        record(sequences, [sampled])
        unfinished = [index for index, sequence in enumerate(sequences) if sequence.finish is None]
        if sequences := [sequences[index] for index in unfinished]:
            rows = to_device(unfinished, device)
            decoder.extend(parents[rows], sampled.ids[rows])
            parents = torch.arange(len(sequences), device=device)


def cache_works(model: LanguageModel) -> bool:
    """Whether decoding with the model's own cache matches its forward while rows are added and removed."""

    def decode(cached: bool) -> Tensor:
        first = model.profile.vocab_size // 2
        decoder = FallbackDecoder(model, lambda p: model.logits(p).tile(slice(None), slice(None)), [first] * 2, cached)
        logits = [decoder.logits()]
        for parents, tokens in (([0, 0, 0], [first, first - 1, 0]), ([1, 2], [0, first])):
            decoder.extend(*torch.tensor([parents, tokens], device=model.device))
            logits.append(decoder.logits())
        return torch.cat(logits)

    try:
        if not all(
            model.sharding.mesh.tensor.all_gather_object(agree(decode(cached=True), decode(cached=False), model))
        ):
            raise ArithmeticError("it gives other logits")
    except Exception as error:
        log.warning("The model's own cache failed its check (%s). Each token takes a whole pass.", first_line(error))
        return False
    return True
