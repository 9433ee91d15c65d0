"""The builtin engine: samples from the policy's own modules, in the trainer's process."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import torch

from rollgrad.engines.builtin.cuda_graphs import Graphs
from rollgrad.engines.builtin.fallback import PlainDecoder, cache_works, sample_group
from rollgrad.engines.builtin.kv_cache import Extent
from rollgrad.engines.builtin.scheduler import Batch, Group, Pace
from rollgrad.engines.requests import Decoding, Transcript
from rollgrad.errors import UserError
from rollgrad.hardware import free_bytes, is_out_of_memory
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import sampling_weights
from rollgrad.models.sharding.placement import gathered
from rollgrad.records import Completion, Request

log = logging.getLogger(__name__)

# Prompt slots for each group that fits the batch: a group's last sample keeps its slot while new groups start.
_SPARE_PROMPTS = 4


class BuiltinEngine:
    def __init__(self, model: LanguageModel, precision: str | None = None, cache_bytes: int | None = None) -> None:
        self.model, self.precision, self.cache_bytes = model, precision, cache_bytes
        self._cache_works: bool | None = None  # the model's own; checked when it is first needed
        # On a CPU more rows gain nothing. The figures for a GPU are guesses.
        self.max_rows, self.pace = (128, Pace(1024)) if model.device.type == "cpu" else (512, Pace(8192, 16, Graphs()))
        if model.sharding.mesh.tensor.size > 1:
            self.pace = replace(
                self.pace, graphs=None
            )  # a capture that failed on one rank would leave the others waiting
        if model.packable_length is not None:
            self.max_rows = min(self.max_rows, model.packable_length)
            self.pace = Pace(min(self.pace.prefill_tokens, model.packable_length), self.pace.steps_per_sync)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """For each request, its completions, on every rank. The weights are the model's at this moment."""
        ranks = self.model.sharding.mesh.fsdp
        # Dealt in turn by length, so that the ranks get similar work.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        own = order[ranks.rank :: ranks.size]
        result: dict[int, list[Completion]] | UserError
        with gathered(self.model) as model:
            try:
                groups = self._within_memory(model, [requests[index] for index in own], decoding)
                result = dict(zip(own, groups, strict=True))
            except UserError as error:  # on every rank, so that they can still save a checkpoint together
                result = error
        done: dict[int, list[Completion]] = {}
        for part in ranks.all_gather_object(result):
            if isinstance(part, UserError):
                raise part
            done |= part
        return [done[index] for index in range(len(requests))]

    def _within_memory(
        self, model: LanguageModel, requests: list[Request], decoding: Decoding
    ) -> list[list[Completion]]:
        """The samples do not depend on the batch, so a smaller one can start over."""
        while True:
            try:
                return self._generate(model, requests, decoding)
            except Exception as error:
                # Tensor ranks are by then waiting for this one, in the middle of a layer.
                if not is_out_of_memory(error) or model.sharding.mesh.tensor.size > 1:
                    raise
            rows = min(sum(request.samples for request in requests), self.max_rows)
            if rows <= 1 and self.pace.prefill_tokens <= 1:
                raise UserError(
                    "Sampling ran out of memory with one sequence at a time. Use shorter prompts, a lower "
                    "sampling.max_new_tokens, model.lora={} or more ranks."
                )
            self.max_rows = max(rows // 2, 1)
            self.pace = replace(self.pace, prefill_tokens=self.pace.prefill_tokens // 4 if rows > 1 else 1)
            log.warning("Sampling ran out of memory, and starts over with %d sequence(s) at a time.", self.max_rows)

    def _generate(self, model: LanguageModel, requests: list[Request], decoding: Decoding) -> list[list[Completion]]:
        transcript = Transcript(requests, decoding, model.sharding.tp_plan.vocab_shard)
        packed: list[Group] = []
        plain: list[Group] = []
        for request, samples in zip(requests, transcript.samples, strict=True):
            fits = model.packs(len(request.prompt) + decoding.of(request).max_new_tokens)
            (packed if fits else plain).append((request.prompt, samples))
        if plain and self._cache_works is None:
            self._cache_works = cache_works(model)
        rows = min(sum(request.samples for request in requests), self.max_rows)
        with sampling_weights(model, self.precision, max(rows, 1)) as head:
            if packed:
                try:
                    Batch(model, head, transcript, self._capacity(packed), self.pace).run(packed)
                finally:
                    if self.pace.graphs:
                        self.pace.graphs.clear()
            for prompt, samples in plain:
                size = self.max_rows if model.layout != "single" else 1
                for start in range(0, len(samples), size):
                    decoder = PlainDecoder(model, head, prompt, bool(self._cache_works))
                    sample_group(decoder, samples[start : start + size], transcript)
        return transcript.completions()

    def _capacity(self, groups: Sequence[Group]) -> Extent:
        """The most rows whose cache fits the budget."""
        budget = (
            self.cache_bytes
            or min(self.model.sharding.mesh.tensor.all_gather_object(free_bytes(self.model.device))) // 2
        )
        token_bytes = self.model.profile.kv_elements * self.model.dtype.itemsize
        longest, largest = max(len(prompt) for prompt, _ in groups), max(len(samples) for _, samples in groups)
        length = max(len(samples[0].uniforms) for _, samples in groups) - 1  # the last token is never fed back
        for rows in range(min(sum(len(samples) for _, samples in groups), self.max_rows), 0, -1):
            needed = ceil(rows / largest)
            affordable = (budget // token_bytes - rows * length) // longest
            if affordable >= needed:
                prompts = min(len(groups), _SPARE_PROMPTS * needed, rows, affordable)
                return Extent(rows, length, prompts, longest, min(largest, rows))
        raise UserError(
            f"One sequence of {longest + length:,} tokens needs {(longest + length) * token_bytes / 2**30:.3g} GB of "
            f"cache, and {budget / 2**30:.3g} GB is allowed. Lower sampling.max_new_tokens or raise rollout.cache_gb."
        )
