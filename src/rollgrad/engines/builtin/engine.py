"""Shares the requests among the ranks, sizes the batch to the memory, and picks the scheduler or the fallback."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import torch

from rollgrad.engines.builtin.cuda_graphs import CudaGraphs
from rollgrad.engines.builtin.fallback import FallbackDecoder, cache_works, sample_group
from rollgrad.engines.builtin.kv_cache import CacheShape
from rollgrad.engines.builtin.scheduler import MAX_SEQUENCES, Scheduler, SchedulerConfig
from rollgrad.engines.builtin.state import GenerationState, SequenceGroup
from rollgrad.engines.protocol import Engine, Request, SamplingParams
from rollgrad.errors import UserError
from rollgrad.fast_paths import is_enabled
from rollgrad.hardware import free_bytes, is_out_of_memory
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import sampling_weights
from rollgrad.models.sharding.placement import gathered
from rollgrad.records import Trajectory

log = logging.getLogger(__name__)

# Prompt entries for each group that fits the batch: a group's last sequence keeps its entry while new groups start.
_SPARE_PROMPTS = 4


class BuiltinEngine(Engine):
    remote = False

    def __init__(self, model: LanguageModel, precision: str | None = None, cache_bytes: int | None = None) -> None:
        self.model, self.precision, self.cache_bytes = model, precision, cache_bytes
        self.config = _scheduler_config(model)
        self._cache_works: bool | None = None  # transformers' own; checked when the fallback first needs it

    def update_weights(self, version: int) -> None:
        """There is nothing to send: it runs the trainer's own modules."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams, version: int) -> list[Trajectory]:
        ranks = self.model.sharding.mesh.fsdp
        # Round-robin by length, so that the ranks get similar work.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt_ids))
        local = order[ranks.rank :: ranks.size]
        result: dict[int, list[Trajectory]] | UserError
        with gathered(self.model) as model:
            try:
                state = self._retry_on_oom(model, [requests[index] for index in local], params)
                result = dict(zip(local, state.trajectories(version), strict=True))
            except UserError as error:  # raised on every rank, so that they can still save a checkpoint together
                result = error
        groups: dict[int, list[Trajectory]] = {}
        for part in ranks.all_gather_object(result):
            if isinstance(part, UserError):
                raise part
            groups |= part
        return [trajectory for index in range(len(requests)) for trajectory in groups[index]]

    def close(self) -> None:
        """It holds nothing between two calls."""

    def _retry_on_oom(self, model: LanguageModel, requests: list[Request], params: SamplingParams) -> GenerationState:
        """Starts over with a smaller batch until it fits. The samples do not depend on the batch."""
        while True:
            try:
                return self._generate(model, requests, params)
            except Exception as error:
                # Tensor-parallel ranks are by then waiting for this one, in the middle of a layer.
                if not is_out_of_memory(error) or model.sharding.mesh.tensor.size > 1:
                    raise
            rows, prefill = self._batch_size(requests), self.config.max_prefill_tokens
            if rows <= 1 and prefill <= 1:
                raise UserError(
                    "Sampling ran out of memory with one sequence at a time. Use a lower sampling.max_new_tokens or "
                    "more ranks. Or, with another out, use shorter prompts or model.lora={}."
                )
            rows, prefill = (rows // 2, prefill // 4) if rows > 1 else (1, 1)
            self.config = replace(self.config, max_sequences=rows, max_prefill_tokens=prefill)
            log.warning("Sampling ran out of memory, and starts over with %d sequence(s) at a time.", rows)

    def _generate(self, model: LanguageModel, requests: list[Request], params: SamplingParams) -> GenerationState:
        state = GenerationState(requests, params, model.sharding.tp_plan.vocab_shard)
        packed: list[SequenceGroup] = []
        fallback: list[SequenceGroup] = []
        for request, group in zip(requests, state.groups, strict=True):
            (packed if model.can_pack(len(request.prompt_ids) + request.max_tokens) else fallback).append(group)
        if fallback and self._cache_works is None:
            self._cache_works = cache_works(model)
        with sampling_weights(model, self.precision, max(self._batch_size(requests), 1)) as head:
            if packed:
                try:
                    capacity = self._cache_shape([group[0].request for group in packed])
                    Scheduler(model, head, state, capacity, self.config).run(packed)
                finally:
                    if self.config.graphs:
                        self.config.graphs.clear()
            size = self.config.max_sequences if model.layout != "single" else 1
            for group in fallback:
                for start in range(0, len(group), size):
                    decoder = FallbackDecoder(model, head, group[0].request.prompt_ids, bool(self._cache_works))
                    sample_group(decoder, group[start : start + size], state)
        return state

    def _batch_size(self, requests: Sequence[Request]) -> int:
        return min(sum(request.n for request in requests), self.config.max_sequences)

    def _cache_shape(self, requests: Sequence[Request]) -> CacheShape:
        """The cache with the most rows that fits the memory budget."""
        model = self.model
        budget = self.cache_bytes or min(model.sharding.mesh.tensor.all_gather_object(free_bytes(model.device))) // 2
        token_bytes = model.profile.kv_elements * model.dtype.itemsize
        prompt_length, group_size = max(len(r.prompt_ids) for r in requests), max(r.n for r in requests)
        length = max(request.max_tokens for request in requests) - 1  # the last token is never fed back
        for rows in range(self._batch_size(requests), 0, -1):
            needed = ceil(rows / group_size)
            affordable = (budget // token_bytes - rows * length) // prompt_length
            if affordable >= needed:
                prompts = min(len(requests), _SPARE_PROMPTS * needed, rows, affordable)
                return CacheShape(rows, length, prompts, prompt_length, min(group_size, rows))
        tokens = prompt_length + length
        raise UserError(
            f"One sequence of {tokens:,} tokens needs {tokens * token_bytes / 2**30:.3g} GB of cache, and "
            f"{budget / 2**30:.3g} GB is allowed. Lower sampling.max_new_tokens or raise rollout.cache_gb."
        )


def _scheduler_config(model: LanguageModel) -> SchedulerConfig:
    on_gpu, limit = model.device.type != "cpu", model.packable_length
    # The figures for a GPU are guesses.
    rows, prefill, steps_per_sync = (MAX_SEQUENCES["cuda"], 8192, 16) if on_gpu else (MAX_SEQUENCES["cpu"], 1024, 1)
    if limit is not None:
        return SchedulerConfig(min(rows, limit), min(prefill, limit), steps_per_sync)
    # A capture that failed on one tensor-parallel rank would leave the others waiting.
    graphs = CudaGraphs() if on_gpu and model.sharding.mesh.tensor.size == 1 and is_enabled("cuda_graphs") else None
    return SchedulerConfig(rows, prefill, steps_per_sync, graphs)
