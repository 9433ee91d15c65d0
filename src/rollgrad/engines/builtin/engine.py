"""The builtin engine: shares the requests among the ranks, and holds the memory to sample with while it is awake."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field, replace
from itertools import count

import torch

from rollgrad.engines.builtin.cuda_graphs import CudaGraphs
from rollgrad.engines.builtin.fallback import cache_works, sample_group
from rollgrad.engines.builtin.kv_cache import PAGE_SIZES, KVCache
from rollgrad.engines.builtin.paged_decoder import PagedDecoder
from rollgrad.engines.builtin.scheduler import (
    MAX_BATCHED_TOKENS,
    MAX_SEQUENCES,
    CacheSize,
    Scheduler,
    SchedulerConfig,
    cache_budget,
    pages_needed,
)
from rollgrad.engines.builtin.state import SequenceGroup
from rollgrad.engines.builtin.state_cache import StateCache
from rollgrad.engines.protocol import Engine, Request
from rollgrad.engines.sampling_params import SamplingParams
from rollgrad.errors import UserError
from rollgrad.fast_paths import is_enabled
from rollgrad.hardware import free_bytes, is_out_of_memory
from rollgrad.models import LanguageModel
from rollgrad.models.patches.sampling_weights import SamplingWeights, WeightCopies
from rollgrad.models.routing import Routers
from rollgrad.models.sharding.placement import gathered
from rollgrad.records import Support, Trajectory

log = logging.getLogger(__name__)

Finished = dict[int, list[Trajectory]]  # by request id
_SLOTS_PER_ROW = 8  # of the batch, so that episodes which wait for their turn keep their states. A guess


@dataclass
class _Awake:
    """What the engine has between its first step and its sleep. All of it belongs to one version of the weights."""

    model: LanguageModel  # whole, if FSDP shards the policy
    weights: SamplingWeights
    cache_budget: int  # bytes
    scheduler: Scheduler | None = None
    fallback: deque[SequenceGroup] = field(default_factory=deque)  # requests that cannot be packed


class BuiltinEngine(Engine):
    remote = False

    @torch.inference_mode(False)  # `step` resizes the cache in place, outside that mode
    def __init__(
        self,
        model: LanguageModel,
        precision: str | None = None,
        cache_bytes: int | None = None,
        *,
        records_routing: bool = False,
    ) -> None:
        self.model, self.precision, self.cache_bytes = model, precision, cache_bytes
        device, limit = model.device, model.packable_length
        on_gpu, sizes = device.type == "cuda", (MAX_SEQUENCES[device.type], MAX_BATCHED_TOKENS[device.type])
        sequences, tokens = (min(size, limit or size) for size in sizes)
        self.config = SchedulerConfig(sequences, tokens, steps_per_sync=16 if on_gpu else 1)
        # A capture that failed on one tensor-parallel rank would leave the others waiting.
        can_capture = on_gpu and limit is None and model.sharding.mesh.tensor.size == 1 and is_enabled("cuda_graphs")
        self.graphs = CudaGraphs() if can_capture else None
        self.cache = KVCache(model.profile.kv_elements, PAGE_SIZES[device.type], model.dtype, device)
        self.states = StateCache(model.profile.state_elements, device) if model.profile.state_elements else None
        self._copies, self._records_routing = WeightCopies(device), records_routing
        # A recurrent state serves only at the token where it was saved.
        self.caches_prefixes = model.layout == "packed" and self.states is None
        # A GPU's backward pass does not repeat bit for bit in any case.
        self.needs_fixed_batches = not on_gpu and not (self.caches_prefixes and not precision and _is_llama_like(model))
        self._last_size = CacheSize()  # at the same size, a cache tends to come back where the graphs have it
        self._max_size: CacheSize | None = None  # once it has run out of memory
        self._cache_works: bool | None = None  # transformers' own; checked when the fallback first needs it
        self._warned_of_length = False

        self._ids = count()
        self._unfinished: dict[int, SequenceGroup] = {}  # this rank's
        self._new: list[SequenceGroup] = []
        self._load: Counter[int] = Counter()  # tokens asked of each rank
        self._rank_of_group: dict[int, int] = {}  # which has its conversations in the cache
        self._awake: _Awake | None = None
        self._resources = ExitStack()

    def update_weights(self, version: int) -> None:
        """It runs the trainer's own modules, so it only has to forget what it computed with them."""
        self.sleep()

    def add_request(self, request: Request, params: SamplingParams, version: int) -> int:
        ranks, group = self.model.sharding.mesh.fsdp, SequenceGroup(next(self._ids), request, params, version)
        rank = min(range(ranks.size), key=self._load.__getitem__)
        if request.continues:
            rank = self._rank_of_group.setdefault(request.group, rank)
        self._load[rank] += len(request.prompt_ids) + request.n * request.max_tokens
        if rank == ranks.rank:
            self._unfinished[group.id] = group
            self._new.append(group)
        return group.id

    @torch.inference_mode(False)  # its buffers outlive the caller's mode
    @torch.no_grad()
    def step(self, *, drain: bool = False) -> Finished:
        try:
            result: Finished | UserError
            try:
                result = self._trajectories(self._work(drain))
            except UserError as error:  # raised on every rank, so that they can still save a checkpoint together
                result = error
            finished: Finished = {}
            for part in self.model.sharding.mesh.fsdp.all_gather_object(result):
                if isinstance(part, UserError):
                    raise part
                finished |= part
            return finished
        except BaseException:
            self.sleep()
            raise

    def abort(self) -> None:
        self.sleep()

    def sleep(self) -> None:
        is_first = self.cache.pages and not self._last_size.pages
        if self.cache.pages:
            self._last_size = CacheSize(self.cache.pages, self.states.slots if self.states else 0)
        self._awake, self._unfinished, self._new, self._load, self._rank_of_group = None, {}, [], Counter(), {}
        self._free_caches()
        self._copies.release()
        self._resources.close()
        if self.graphs:
            self.graphs.sleep(free_bytes(self.model.device))
        if is_first and self.model.device.type == "cuda":
            torch.cuda.empty_cache()  # or the optimizer's state would settle in the cache's block, and split it

    def close(self) -> None:
        self.sleep()
        self.graphs = None

    def _free_caches(self) -> None:
        self.cache.resize(0)
        if self.states:
            self.states.resize(0)

    def _wake(self) -> _Awake:
        model = self._resources.enter_context(gathered(self.model))
        weights = SamplingWeights(model, self.precision, self.config.max_sequences, self._copies)
        free = min(model.sharding.mesh.tensor.all_gather_object(free_bytes(model.device)))
        return _Awake(model, weights, cache_budget(self.cache_bytes, free))

    def _work(self, drain: bool) -> list[SequenceGroup]:
        self._awake = awake = self._awake or self._wake()
        finished: list[SequenceGroup] = []
        while self._unfinished:
            try:
                self._run(awake, finished, drain)
                break
            except Exception as error:
                # Tensor-parallel ranks are by then waiting for this one, in the middle of a layer.
                if not is_out_of_memory(error) or awake.model.sharding.mesh.tensor.size > 1:
                    raise
            self._start_over_smaller(awake)  # outside the handler, whose traceback holds on to the activations
        return finished

    def _run(self, awake: _Awake, finished: list[SequenceGroup], drain: bool) -> None:
        for group in self._new:
            self._queue(awake, group)
        self._new = []
        if awake.fallback and self._cache_works is None:
            self._cache_works = cache_works(awake.model)
        with awake.weights.applied():
            while self._unfinished:
                if awake.scheduler and awake.scheduler.has_unfinished:
                    done = awake.scheduler.step()
                else:
                    done = [awake.fallback.popleft()]
                    size = self.config.max_sequences if awake.model.layout != "single" else 1
                    sample_group(awake.model, awake.weights.head, done[0], size, bool(self._cache_works))
                finished += [self._unfinished.pop(group.id) for group in done]
                if not drain:
                    return

    def _queue(self, awake: _Awake, group: SequenceGroup) -> None:
        request, cache = group.request, self.cache
        tokens = len(request.prompt_ids) + request.max_tokens
        if not awake.model.can_pack(tokens):
            self._warn_of_length(tokens)
            awake.fallback.append(group)
            return
        needed = pages_needed(len(request.prompt_ids), 1, request.max_tokens, cache.page_size)
        slot_bytes = self.states.slot_bytes if self.states else 0
        if needed > -(-(awake.cache_budget - slot_bytes) // cache.page_bytes):
            is_capped = awake.cache_budget < (self.cache_bytes or 0)
            raise UserError(
                f"One sequence of {len(request.prompt_ids):,} prompt and {request.max_tokens:,} new tokens needs "
                f"{(needed * cache.page_bytes + slot_bytes) / 2**30:.3g} GB of cache, and "
                f"{awake.cache_budget / 2**30:.3g} GB is {'free for it' if is_capped else 'allowed'}. "
                "Lower sampling.max_new_tokens"
                f"{'' if is_capped else ' or raise rollout.cache_gb'}."
            )
        if awake.scheduler is None:
            routers = Routers(awake.model) if self._records_routing else None
            decoder = PagedDecoder(awake.model, awake.weights, cache, self.states, self.graphs, routers)
            limit = self._limit(awake.cache_budget, slot_bytes)
            awake.scheduler = Scheduler(decoder, self.config, limit, self._last_size)
        awake.scheduler.add(group, needed)

    def _limit(self, budget: int, slot_bytes: int) -> CacheSize:
        """Splits the budget between pages and the recurrent states of a hybrid model. The states get at most half."""
        slots = min(max(budget // 2 // slot_bytes, 1), _SLOTS_PER_ROW * self.config.max_sequences) if slot_bytes else 0
        pages = -(-(budget - slots * slot_bytes) // self.cache.page_bytes)
        most = self._max_size or CacheSize(pages, slots)
        return CacheSize(min(pages, most.pages), min(slots, most.slots))

    def _warn_of_length(self, tokens: int) -> None:
        limit = self.model.packable_length
        if limit and tokens > limit and not self._warned_of_length:
            self._warned_of_length = True
            log.warning(
                f"A prompt and its new tokens may come to {tokens:,}, and past {limit:,} this model's position "
                "encoding depends on the input's length. Such prompts are sampled one group at a time, and sampler and "
                "trainer can disagree on a sample that gets that long. Lower sampling.max_new_tokens, or set "
                "objective.correction={}."
            )

    def _start_over_smaller(self, awake: _Awake) -> None:
        """Halves the batch and the cache. The samples depend on neither."""
        self._unfinished = {key: replace(group) for key, group in self._unfinished.items()}
        self._new = list(self._unfinished.values())
        rows = min(sum(group.request.n for group in self._new), self.config.max_sequences)
        if rows <= 1 and self.config.max_batched_tokens <= 1:
            raise UserError(
                "Sampling ran out of memory with one sequence at a time. Use a lower sampling.max_new_tokens or "
                "more ranks. Or, with another out, use shorter prompts or model.lora={}."
            )
        rows, tokens = (rows // 2, max(self.config.max_batched_tokens // 4, 1)) if rows > 1 else (1, 1)
        self.config = replace(self.config, max_sequences=rows, max_batched_tokens=tokens)
        if awake.scheduler:
            self._max_size = CacheSize(*(max(size // 2, 1) for size in astuple(awake.scheduler.reserved)))
        awake.scheduler, awake.fallback, self._last_size = None, deque(), CacheSize()
        self._free_caches()
        log.warning("Sampling ran out of memory, and starts over with %d sequence(s) at a time.", rows)

    def _trajectories(self, groups: Sequence[SequenceGroup]) -> Finished:
        finished, shard = {}, self.model.sharding.tp_plan.vocab_shard
        for group in groups:
            supports: Sequence[Support | None] = [None] * group.request.n
            if group.params.sampler.filters:
                own = [sequence.support.build() for sequence in group.sequences]
                parts = shard.group.all_gather_object(own) if shard else [own]
                supports = [Support.union(each) for each in zip(*parts, strict=True)]
            pairs = zip(group.sequences, supports, strict=True)
            finished[group.id] = [
                each.trajectory(support, group.version, each.routed_experts) for each, support in pairs
            ]
        return finished


def _is_llama_like(model: LanguageModel) -> bool:
    """Whether the CPU kernels give each row the same bits in any batch. Experts and torch's GELU do not."""
    return model.dtype == torch.float32 and model.fusion.has_native_mlp and not Routers(model)
