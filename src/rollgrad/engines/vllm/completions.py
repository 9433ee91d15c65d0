"""Sampling from a server: from a request to vLLM's parameters, and from its reply to trajectories."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rollgrad.engines.protocol import Request, SamplingParams, SequenceState
from rollgrad.engines.vllm.images import as_completion
from rollgrad.engines.vllm.launch import ServerSpec, support_entries
from rollgrad.engines.vllm.server import COMPLETIONS, GENERATE, RESUME, WITHOUT_REPLAY, Capabilities, Server
from rollgrad.event_loop import gather_or_cancel, to_daemon_thread
from rollgrad.head.sampling import Sampler
from rollgrad.records import PromptImages, RoutedExperts, Support, Trajectory

_EXCLUDED = -9999.0  # how vLLM writes minus infinity
_STOP_STRINGS = 4  # the most that vLLM takes. `SequenceState` applies the others


@dataclass(frozen=True)
class Endpoint:
    """A server, and how to address the weights of one sync on it."""

    server: Server
    capabilities: Capabilities
    version: int
    model: str
    cache_salt: str  # keeps the prefix cache of other weights out of reach, even if a reset fails
    spec: ServerSpec

    async def complete(
        self, prompt: Sequence[int], parameters: dict[str, Any], images: PromptImages | None = None
    ) -> list[dict[str, Any]]:
        address, wanted = {"model": self.model, "cache_salt": self.cache_salt}, parameters.get("n", 1)
        if images:
            reply = await self._generate(list(prompt), images, parameters, address)
        else:
            reply = await self.server.call(COMPLETIONS, address | {"prompt": list(prompt)} | parameters)
        match reply:
            case {"choices": list(choices)} if len(choices) == wanted and all(map(_is_complete, choices)):
                return sorted(choices, key=lambda choice: choice["index"])
        raise self.server.failure("answered without token ids or their log-probs.", RESUME)

    def routed_experts(self, choice: dict[str, Any], tokens: int) -> np.ndarray:
        """The [tokens, routers, top_k] experts of the first tokens of a choice and its prompt."""
        assert self.spec.routers is not None
        if (ids := self.spec.routers.read(choice, tokens)) is None:
            raise self.server.failure("answered without the experts that it chose for each token.", WITHOUT_REPLAY)
        return ids

    async def _generate(
        self, prompt: list[int], images: PromptImages, parameters: dict[str, Any], address: dict[str, str]
    ) -> Any:
        assert self.spec.images is not None
        body = await to_daemon_thread(partial(self.spec.images.body, prompt, images, parameters))
        match await self.server.call(GENERATE, address | body):
            case {"prompt_token_ids": list(ids), "choices": list(choices)}:
                if ids == prompt:
                    return {"choices": list(map(as_completion, choices))}
                raise self.server.failure(
                    f"made other ids of a prompt with images than the trainer ({len(ids):,}, for {len(prompt):,}).",
                    "Give it the trainer's processor, with any settings in data.processor_kwargs, or sample with the "
                    "builtin engine.",
                    with_log=False,
                )
        return None


def request_body(sampler: Sampler, max_tokens: int, logprobs: int) -> dict[str, Any]:
    """Every setting is spelled out, since the server fills in the others from the checkpoint's generation config."""
    return {
        "max_tokens": max_tokens,
        "temperature": sampler.temperature,
        "top_k": sampler.top_k or 0,
        "top_p": sampler.top_p,
        "min_p": sampler.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "ignore_eos": True,
        "logprobs": logprobs,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


async def sample(endpoint: Endpoint, request: Request, members: range, params: SamplingParams) -> list[Trajectory]:
    """These members of a request's group."""
    sampler = params.sampler
    if sampler.temperature == 0 and len(members) > 1:  # greedy samples are identical, and vLLM rejects n > 1
        return await sample(endpoint, request, members[:1], params) * len(members)
    top_logprobs = min(support_entries(sampler.top_k), endpoint.capabilities.max_logprobs)
    if not sampler.filters or top_logprobs < (sampler.top_k or 0):
        top_logprobs = 0
    body = request_body(sampler, request.max_tokens, top_logprobs) | {
        "stop_token_ids": sorted(params.stop_ids),
        "stop": params.stop_strings[:_STOP_STRINGS],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }

    async def trajectory(member: int, choice: dict[str, Any]) -> Trajectory:
        sequence, supports, routed = SequenceState(request, params), [], list[np.ndarray]()
        while True:
            for index, token in enumerate(choice["token_ids"]):
                sequence.append(token, choice["logprobs"]["token_logprobs"][index] if sampler.temperature else 0.0)
                if top_logprobs:
                    supports.append(_support(choice["logprobs"]["top_logprobs"][index]))
                if sequence.finish:
                    break
            if endpoint.spec.routers:  # the last token has not been through the model
                ids = endpoint.routed_experts(choice, len(request.prompt_ids) + len(sequence.ids) - 1)
                routed.append(ids[sum(map(len, routed)) :])
            if sequence.finish:
                support = Support.from_ids(supports) if top_logprobs else None
                experts = RoutedExperts(np.concatenate(routed)) if routed else None
                return sequence.trajectory(support, endpoint.version, experts)
            # The server has stopped where we do not: it has its own tokenizer, and stop ids for some models.
            rest = {"max_tokens": sequence.tokens_left, "seed": _seed((*request.seed, member, len(sequence.ids)))}
            (choice,) = await endpoint.complete([*request.prompt_ids, *sequence.ids], body | rest, request.images)

    # vLLM seeds sample i with seed + i, so a member draws the same however its group is divided.
    group = {"n": len(members), "seed": _seed(request.seed) + members.start}
    choices = await endpoint.complete(request.prompt_ids, body | group, request.images)
    return await gather_or_cancel(map(trajectory, members, choices))


def _support(top: dict[str, float]) -> list[int]:
    """The kept ids, from the top log-probs. Empty where ties may go on past the list: the learner then derives them."""
    kept = {name: logprob for name, logprob in top.items() if logprob > _EXCLUDED}
    whole = len(kept) < len(top) or sum(map(math.exp, kept.values())) > 1 - 1e-6
    return [int(name.removeprefix("token_id:")) for name in kept] if whole else []


def _is_complete(choice: Any) -> bool:
    match choice:
        case {"token_ids": [_, *_] as ids, "logprobs": {"token_logprobs": list(logprobs)}}:
            return len(ids) <= len(logprobs)
    return False


def _seed(seed: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) >> 2
