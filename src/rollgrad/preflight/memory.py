"""Estimates a run's peak memory on each rank, from the sizes of its models and its sequences."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rollgrad.config import Config
from rollgrad.config.schema import RolloutConfig, SamplingConfig
from rollgrad.config.vllm import SHARED_GPU_FRACTION, SLEEPING_FREE_FRACTION
from rollgrad.data import Mixture
from rollgrad.data.tokenization import Prompts
from rollgrad.engines.builtin.kv_cache import PAGE_SIZES
from rollgrad.engines.builtin.scheduler import MAX_BATCHED_TOKENS, MAX_SEQUENCES, cache_budget, cache_size, pages_needed
from rollgrad.errors import UserError, first_line
from rollgrad.hardware import free_bytes
from rollgrad.learner.budget import ActivationMemory, checkpointed_bytes, largest_micro_batch, token_budget
from rollgrad.models.language_model import LOGITS_CACHE_BYTES
from rollgrad.models.spec import ModelSpec, model_spec
from rollgrad.models.vision.cache import MAX_BYTES as IMAGE_CACHE_BYTES
from rollgrad.preflight.model_memory import frozen_bytes, fsdp_bytes, layer_bytes, widened_bytes
from rollgrad.records import Prompt
from rollgrad.records.support import WORD

log = logging.getLogger(__name__)

Parts = dict[str, int]  # bytes, by purpose

# Python with torch and transformers, as measured under Linux; the CUDA context with its workspaces, which is a guess.
RUNTIME_BYTES = {"cpu": 600 * 2**20, "cuda": 750 * 2**20}
USABLE_SHARE = 0.9  # of a GPU's nominal size, as a guess: the driver takes some, and the allocator fragments the rest
_HEAD_BYTES = {"cpu": 100 * 2**20, "cuda": 300 * 2**20}  # `token_stats` needs about this much at any size
_MOMENT_BYTES = {"adamw": 8, "adamw_8bit": 2 + 8 / 256, "sgd": 0}
_TOKEN_BYTES = 150  # a sampled token's id, log-prob and text, and its numbers in the batch
_SUPPORT_COPIES = 1.5  # with the slack of the buffers that they grow in, and a micro-batch's copy
# A support has about this / (1 - top_p) words. SmolLM2-135M-Instruct on GSM8K, with top_p from 0.9 to 0.99: 0.4 to 0.7.
_WORDS_AT_TOP_P = 1
# The holes that temporaries leave between the activations, as a share of those: measured with glibc 2.36. A rank of
# several has few, as it keeps only small blocks in its heap.
_HEAP_HOLES = 0.8
_SLEEPING_VLLM_BYTES = 2 * 2**30  # its CUDA context, graphs and workspaces: a guess
_SAMPLER = "the sampler's weights"
_SAMPLED = 256  # evenly spaced prompts whose lengths stand for all
_SAMPLED_WITH_IMAGES = 16  # each costs a call of the processor


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that a run has yet to allocate. No two of its phases hold theirs at once."""

    persistent: Parts
    starting: Parts
    sampling: Parts
    scoring: Parts
    learning: Parts
    host: Parts  # beside a GPU
    runtime: int
    minimum: int  # with one sequence at a time, to which the batches shrink by themselves; without `runtime`
    micro_batch_tokens: int
    checkpointing: bool
    flat_supports: int  # what the supports would take if every distribution were flat

    @property
    def parts(self) -> Parts:
        """What makes up the peak."""
        largest = max(self.starting, self.sampling, self.scoring, self.learning, key=lambda parts: sum(parts.values()))
        return {name: size for name, size in (self.persistent | largest | {"runtime": self.runtime}).items() if size}

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def check_memory(
    config: Config,
    policy: ModelSpec,
    prompts: Mixture | None,
    device: torch.device,
    dtype: torch.dtype,
    ranks: int,
    free: int | None = None,
) -> MemoryEstimate | None:
    """The estimate for these prompts, if one can be made. It warns if even one sequence at a time will not fit.

    `free` is the device's free memory, if not that of the device here.
    """
    some = [prompt for part in prompts.parts.values() for prompt in spaced_prompts(part)] if prompts else []
    longest, free = max((len(prompt.ids) for prompt in some), default=0), free_bytes(device) if free is None else free
    if prompts and config.objective.is_supervised:
        config = _as_if_sampled(config, some, longest)
    try:
        with_images = sum(len(part) for part in prompts.parts.values() if part.images_digest) if prompts else 0
        memory = estimate(config, policy, longest, device, dtype, ranks, free, with_images)
    except UserError:  # a reference, critic or reward model that will not load either
        raise
    except Exception as error:  # it reads the configs of any models, and the run does not depend on it
        log.info("The memory cannot be estimated: %s", first_line(error))
        return None
    if not policy.weights:
        return None
    cache = sum(memory.sampling.get(part, 0) for part in ("KV cache", "recurrent states"))
    allowed = config.rollout.cache_gb
    if allowed and cache > allowed * 2**30:  # the estimate passes the budget only to hold one sequence
        log.warning(
            f"One sequence of {longest:,} prompt and {config.sampling.max_new_tokens:,} new tokens needs "
            f"{cache / 2**30:.3g} GB of cache, and rollout.cache_gb is {allowed:g}. Raise it, or lower "
            "sampling.max_new_tokens."
        )
    if memory.minimum > free:
        savings = _savings(config, policy, device)
        # Data parallelism does not shard the weights that the builtin engine gathers, nor a 4-bit base.
        if ranks > config.parallel.tensor and memory.sampling.get(_SAMPLER, 0) > memory.minimum // 2:
            savings += ["a larger parallel.tensor", "rollout.engine=vllm on other GPUs"]
        elif not (config.model.quantize or policy.is_4bit):
            savings.append("more ranks")
        log.warning(
            f"Beside the runtime's {gigabytes(memory.runtime)}, this run needs at least {gigabytes(memory.minimum)}"
            f"{' on each rank' * (ranks > 1)}, and {gigabytes(free)} is free. Use {', or '.join(savings)}."
        )
    return memory


def estimate(
    config: Config,
    policy: ModelSpec,
    longest_prompt: int,
    device: torch.device,
    dtype: torch.dtype,
    ranks: int,
    free: int | None = None,
    prompts_with_images: int = 0,
) -> MemoryEstimate:
    free = free_bytes(device) if free is None else free
    run = _Run(config, policy, longest_prompt, device, dtype, ranks)
    persistent, scoring, host = run.state(), run.scoring(), run.rollout()
    if prompts_with_images and not config.model.train_vision:
        seen = min(prompts_with_images, config.steps * config.rollout.prompts)
        host["encoded images"] = min(seen * longest_prompt * policy.hidden * 4, IMAGE_CACHE_BYTES)
    starting = {"start-up": 4 * policy.vocabulary * policy.hidden * (not policy.is_full)}  # the probe's
    if device.type == "cpu":
        persistent, host = persistent | host, {}
    elif config.update.offload:
        host |= {"optimizer": persistent.pop("optimizer"), "anchors": persistent.pop("anchors")}
        starting["anchors, until they are offloaded"] = host["anchors"]
        scoring["the anchor in use"] = max(run.anchors.values(), default=0)
    vllm = config.rollout.vllm
    colocated = config.rollout.engine == "vllm" and vllm.is_colocated(device.type)
    sleeps = colocated and vllm.sleeps(device.type, config.rollout.max_staleness)
    if sleeps:
        persistent["vLLM's runtime"] = _SLEEPING_VLLM_BYTES
        if not policy.is_full:
            host["vLLM's weights, while it sleeps"] = run.vllm_weights()
    elif colocated:
        persistent["vLLM"] = int(SHARED_GPU_FRACTION * free)
    left = free - sum(persistent.values())
    sampling, to_sample = run.waking_vllm(left) if sleeps else run.sampling(left)
    learning, to_learn, tokens, checkpointing = run.learning(left)
    least = max(to_learn, to_sample, sum(starting.values()), sum(scoring.values()))
    return MemoryEstimate(
        *(persistent, starting, sampling, scoring, learning, host, RUNTIME_BYTES[device.type]),
        minimum=sum(persistent.values()) + least,
        micro_batch_tokens=tokens,
        checkpointing=checkpointing,
        flat_supports=run.support_bytes(flat=True),
    )


def spaced_prompts(prompts: Prompts) -> list[Prompt]:
    """Those whose lengths stand for all."""
    return prompts[:: -(-len(prompts) // (_SAMPLED_WITH_IMAGES if prompts.images_digest else _SAMPLED))]


def _as_if_sampled(config: Config, prompts: Sequence[Prompt], longest_prompt: int) -> Config:
    """SFT takes the memory of groups of one, as long as its longest demonstration."""
    longest = max((branch.length for prompt in prompts for branch in prompt.demonstration), default=0)
    sampling = SamplingConfig(max_new_tokens=max(longest - longest_prompt, 1))
    return config.model_copy(
        update={"sampling": sampling, "rollout": RolloutConfig(prompts=config.rollout.prompts, group_size=1)}
    )


def gigabytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GB" if size >= 2**30 else f"{size / 2**20:,.{int(size < 10 * 2**20)}f} MB"


def _savings(config: Config, policy: ModelSpec, device: torch.device) -> list[str]:
    """The settings that would take less memory."""
    is_full, update = policy.is_full, config.update
    applies = {
        "model.lora={}": is_full,
        "model.quantize=nf4": not (is_full or config.model.quantize or policy.is_4bit or policy.loaded),
        "update.optimizer=adamw_8bit": is_full and update.optimizer == "adamw",
        "update.offload=true": is_full and device.type == "cuda" and not update.offload,
        "model.activation_checkpointing=true": config.model.activation_checkpointing is False,
        "a lower sampling.max_new_tokens": True,
        "fewer anchors": bool(config.objective.anchors),
    }
    return [advice for advice, helps in applies.items() if helps]


class _Run:
    """The memory of each part of a run, on one rank."""

    def __init__(
        self, config: Config, policy: ModelSpec, prompt: int, device: torch.device, dtype: torch.dtype, ranks: int
    ) -> None:
        self.config, self.policy, self.prompt, self.device, self.dtype = config, policy, prompt, device, dtype
        self.ranks, self.tensor = ranks, config.parallel.tensor
        self.quantized = bool(config.model.quantize) or policy.is_4bit
        self.shards = 1 if self.quantized else ranks  # of the policy
        self.has_fsdp = self.shards > self.tensor
        source, trust = config.objective.advantage.critic, config.model.trust_remote_code
        self.critic = None if source is None else model_spec(source, "objective.advantage.critic", trust)
        self.trained = policy.trained // self.shards + (
            (self.critic.weights - self.critic.towers) // ranks if self.critic else 0
        )
        self.anchors: dict[object, int] = {}  # the bytes that each adds, by its model
        for name, anchor in config.objective.anchors.items():
            is_policy = not isinstance(anchor.model, str) and anchor.model is config.model.name
            if is_policy or anchor.model in ("initial", "base"):
                copied = policy.is_full or self.has_fsdp
                self.anchors[anchor.model] = (self._base_bytes() * copied + 4 * policy.adapters) // self.shards
            else:
                other = model_spec(anchor.model, f"objective.anchors.{name}.model", trust)
                is_in_place = other.loaded and device.type == "cpu"
                self.anchors[anchor.model] = 0 if is_in_place else frozen_bytes(other, dtype) // ranks

    def state(self) -> Parts:
        config, policy, trust = self.config, self.policy, self.config.model.trust_remote_code
        frozen = policy.stored_bytes * policy.frozen_towers if policy.is_full else self._base_bytes()
        weights = frozen + 4 * policy.trained
        if policy.loaded and policy.device == self.device.type:  # only those that train may have to be widened
            weights = (4 - policy.stored_bytes) * policy.trained * policy.is_full
        lists = {source.rewards_key: source.rewards for source in (*config.training_sources, *config.held_out_sources)}
        rewards = [reward.model for each in lists.values() for reward in each if isinstance(reward.model, str)]
        classifiers = [model_spec(name, "rewards", trust, classifier=True) for name in rewards]
        return {
            "weights": weights // self.shards + (4 * self.critic.weights // self.ranks if self.critic else 0),
            "optimizer": int(_MOMENT_BYTES[config.update.optimizer] * self.trained),
            "anchors": sum(self.anchors.values()),
            "reward models": sum(m.weights * (4 if self.device.type == "cpu" else m.stored_bytes) for m in classifiers),
        }

    def rollout(self) -> Parts:
        """In host memory. Every rank maps all of it."""
        exact = sum(anchor.estimator == "exact" for anchor in self.config.objective.anchors.values())
        return {
            "rollouts": _TOKEN_BYTES * self._sampled_tokens * (1 + self.config.rollout.max_staleness),
            "supports": self.support_bytes(flat=False),
            "hidden states for exact KL": exact * self._sampled_tokens * self.policy.hidden * self.dtype.itemsize,
        }

    def support_bytes(self, *, flat: bool) -> int:
        words = _support_words(self.config.sampling, -(-self.policy.vocabulary // WORD), flat)
        copies = _SUPPORT_COPIES + self.config.rollout.max_staleness
        return int((12 * words + 8 * bool(words)) * self._sampled_tokens * copies)

    def scoring(self) -> Parts:
        gathered = fsdp_bytes(self.policy, self.dtype, trains=False) // self.tensor * self.has_fsdp
        return {"gathered weights": gathered, "temporaries": _HEAD_BYTES[self.device.type]}

    def sampling(self, free: int) -> tuple[Parts, int]:
        """Also the least that it can do with."""
        config, policy, rollout, itemsize = self.config, self.policy, self.config.rollout, self.dtype.itemsize
        is_unused = config.objective.is_supervised and not config.evaluates
        if is_unused or (rollout.engine != "builtin" and not (rollout.engine == "replay" and config.evaluates)):
            return {}, 0
        is_full = policy.is_full
        if self.has_fsdp:
            copy = itemsize * policy.weights if is_full else self._base_bytes() + itemsize * policy.trained
        else:
            copy = 2 * policy.trained * (itemsize == 2)
        if rollout.precision:
            copy = copy * self.has_fsdp + (itemsize if rollout.precision == "int8" else 2) * policy.base
        copy //= self.tensor

        kind, new_tokens = self.device.type, config.sampling.max_new_tokens
        page_bytes = PAGE_SIZES[kind] * policy.kv_layers * policy.kv_elements * itemsize // self.tensor
        rows = min(-(-rollout.prompts * self.tensor // self.ranks) * rollout.group_size, MAX_SEQUENCES[kind])
        whole, rest = divmod(rows, rollout.group_size)
        one, group, last = (
            page_bytes * pages_needed(self.prompt, count, new_tokens, PAGE_SIZES[kind])
            for count in (1, rollout.group_size, rest)
        )
        budget = cache_budget(rollout.cache_bytes, free - copy)
        # One for each running sequence, and a snapshot for each group.
        slot = 4 * policy.state_elements
        states = max(min(slot * (rows + whole + bool(rest)), budget // 2, budget - one), slot)
        cache = max(cache_size(whole * group + last * bool(rest), budget - states, self.device), one)
        # Logits, which top-p sorts, or else one layer's activations in a prefill.
        logits = rows * policy.vocabulary * 4 * (6 if config.sampling.top_p < 1 else 2)
        prefill = min((whole + bool(rest)) * self.prompt, MAX_BATCHED_TOKENS[kind])
        temporaries = max(logits, prefill * layer_bytes(policy, self.dtype)) // self.tensor
        parts = {_SAMPLER: copy, "KV cache": cache, "recurrent states": states, "temporaries": temporaries}
        return parts, copy + one + slot

    def vllm_weights(self) -> int:
        return self.policy.weights * self.dtype.itemsize // self.config.rollout.vllm.gpus_per_server()

    def waking_vllm(self, free: int) -> tuple[Parts, int]:
        """What a server that sleeps takes on waking, and the least `free` with which it holds one sequence."""
        tokens = self.prompt + self.config.sampling.max_new_tokens
        needed = self.vllm_weights() + tokens * self.policy.kv_layers * self.policy.kv_elements * self.dtype.itemsize
        return {"vLLM": max(int(SLEEPING_FREE_FRACTION * free), needed)}, int(needed / SLEEPING_FREE_FRACTION)

    def learning(self, free: int) -> tuple[Parts, int, int, bool]:
        """Also the least that it can do with, a micro-batch's tokens, and whether it checkpoints."""
        config, policy, rollout, dtype = self.config, self.policy, self.config.rollout, self.dtype
        models, setting = [model for model in (policy, self.critic) if model], config.model.activation_checkpointing
        layers = {model: max(layer_bytes(model, dtype) // self.tensor, 1) for model in models}
        plain = sum(layers[model] * model.layers for model in models) or 1
        checkpointed = sum(checkpointed_bytes(layers[m] * m.layers, m.hidden, m.layers) for m in models) or 1
        head = 2 * policy.vocabulary * policy.hidden * (dtype.itemsize == 2 and policy.is_full)
        parts = {
            "gradients": 4 * self.trained,
            "gathered weights": fsdp_bytes(policy, dtype, trains=True) // self.tensor * self.has_fsdp,
            "temporaries": _HEAD_BYTES[self.device.type]
            + (head * (not self.has_fsdp) + widened_bytes(policy, dtype, quantized=self.quantized)) // self.tensor,
        }
        context, new_tokens = config.parallel.context, config.sampling.max_new_tokens
        memory = ActivationMemory(free - parts["gradients"], plain, checkpointed)
        budget = token_budget(config.update.micro_batch_tokens, setting, memory, self.device, context)
        # The plan repeats itself after as many prompts and completions as one micro-batch can hold.
        group_size = min(rollout.group_size, 2 * budget.limit // new_tokens + 2)
        prompts = -(-rollout.prompts * self.tensor * context // self.ranks)
        prompts = min(prompts, budget.limit // (self.prompt + group_size * new_tokens) + 1, _SAMPLED)
        switched_on, tokens = largest_micro_batch(budget, max(self.prompt, 1), new_tokens, group_size, prompts)
        checkpointing = switched_on or setting is True

        backward = max(layers.values())  # the gradients of one layer's activations
        least = (self.prompt + new_tokens) * ((plain if setting is False else checkpointed) + backward) // context
        least += sum(parts.values())
        parts["activations"] = tokens * (checkpointed if checkpointing else plain) // context
        logits = min(4 * tokens * policy.vocabulary // context, LOGITS_CACHE_BYTES.get(self.device.type, 0))
        parts["temporaries"] += max(tokens * backward // context, logits)  # the logits are freed first
        if self.device.type == "cpu" and self.ranks == 1:
            parts["heap fragmentation"] = int(_HEAP_HOLES * parts["activations"])
        return parts, least, tokens, checkpointing

    @property
    def _sampled_tokens(self) -> int:
        return self.config.rollout.prompts * self.config.rollout.group_size * self.config.sampling.max_new_tokens

    def _base_bytes(self) -> int:
        return frozen_bytes(self.policy, self.dtype, quantized=self.quantized)


def _support_words(sampling: SamplingConfig, words: int, flat: bool) -> float:
    """How many of the bitmap's `words` one token's support has."""
    limits: list[float] = [words, sampling.top_k or words]
    if sampling.top_k is None and sampling.top_p == 1 and not sampling.min_p:
        return 0
    if not flat and sampling.top_p < 1:
        limits.append(_WORDS_AT_TOP_P / (1 - sampling.top_p))
    if not flat and sampling.min_p:
        limits.append(1 / sampling.min_p)
    return min(limits)
