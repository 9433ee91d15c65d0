"""One server's samples: from `Decoding` to vLLM's parameters, and from its reply to completions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollgrad.engines.requests import Decoding
from rollgrad.engines.vllm.abilities import Abilities
from rollgrad.engines.vllm.calls import together
from rollgrad.engines.vllm.command import support_entries
from rollgrad.engines.vllm.server import RESUME, Server
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler
from rollgrad.records import Completion, Finish, Request, Support

_EXCLUDED = -9999.0  # how vLLM writes minus infinity
_STOP_STRINGS = 4  # the most that vLLM takes. The others cut the completion here


@dataclass(frozen=True)
class Target:
    """A server, and how to address the weights of one sync on it."""

    server: Server
    abilities: Abilities
    model: str
    salt: str  # keeps the prefix cache of other weights out of reach, even if a reset fails

    async def complete(self, prompt: Sequence[int], parameters: dict[str, Any]) -> list[dict[str, Any]]:
        body = {"model": self.model, "cache_salt": self.salt, "prompt": list(prompt)} | parameters
        match await self.server.call("/v1/completions", body):
            case {"choices": list(choices)} if len(choices) == body.get("n", 1) and all(map(_is_whole, choices)):
                return sorted(choices, key=lambda choice: choice["index"])
        raise self.server.failure("answered without token ids or their log-probs.", RESUME)


def check_sampler(sampler: Sampler) -> None:
    if 0 < sampler.temperature < 0.01:
        raise UserError("sampling.temperature: vLLM raises any value below 0.01 to 0.01. Use at least that.")
    if sampler.temperature > 0 and sampler.top_p < 1 and sampler.min_p > 0:
        raise UserError(
            "sampling: vLLM applies min_p before top_p and rollgrad after, which keeps other tokens. Set only one of "
            "the two, or use rollout.engine=builtin."
        )


def parameters(sampler: Sampler, max_tokens: int, logprobs: int) -> dict[str, Any]:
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


async def sample(target: Target, request: Request, members: range, decoding: Decoding) -> list[Completion]:
    """These members of a request's group."""
    decoding = decoding.of(request)
    if decoding.sampler.temperature == 0 and len(members) > 1:  # all alike, and vLLM refuses to repeat itself
        return await sample(target, request, members[:1], decoding) * len(members)
    entries = min(support_entries(decoding.sampler.top_k), target.abilities.max_logprobs)
    if not decoding.sampler.filters or entries < (decoding.sampler.top_k or 0):
        entries = 0
    shared = parameters(decoding.sampler, decoding.max_new_tokens, entries) | {
        "stop_token_ids": sorted(decoding.stop_ids),
        "stop": decoding.stop_strings[:_STOP_STRINGS],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }

    async def completion(member: int, choice: dict[str, Any]) -> Completion:
        draft = _Draft()
        # The server may stop where `decoding` does not: it has its own tokenizer, and stop ids for some models.
        while (finish := draft.extend(choice, decoding, supports=entries > 0)) is None:
            done = len(draft.ids)
            rest = {"max_tokens": decoding.max_new_tokens - done, "seed": _seed((*request.seed, member, done))}
            (choice,) = await target.complete([*request.prompt, *draft.ids], shared | rest)
        logprobs = draft.logprobs if decoding.sampler.temperature > 0 else [0.0] * len(draft.ids)
        return Completion(tuple(draft.ids), tuple(logprobs), finish, Support.from_ids(draft.sets) if entries else None)

    # vLLM seeds sample i with seed + i, so a member draws the same however its group is divided.
    group = {"n": len(members), "seed": _seed(request.seed) + members.start}
    return await together(map(completion, members, await target.complete(request.prompt, shared | group)))


@dataclass
class _Draft:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    sets: list[list[int]] = field(default_factory=list)

    def extend(self, choice: dict[str, Any], decoding: Decoding, *, supports: bool) -> Finish | None:
        """Adds a reply's tokens up to the one that ends the completion, if one does."""
        for place, token in enumerate(choice["token_ids"]):
            self.ids.append(token)
            self.logprobs.append(choice["logprobs"]["token_logprobs"][place])
            if supports:
                self.sets.append(_support(choice["logprobs"]["top_logprobs"][place]))
            if finish := decoding.finish(self.ids):
                return finish
        return None


def _support(top: dict[str, float]) -> list[int]:
    """The kept ids. None at all where ties may go on past the list: the learner then derives this token's set."""
    kept = {name: logprob for name, logprob in top.items() if logprob > _EXCLUDED}
    whole = len(kept) < len(top) or sum(map(math.exp, kept.values())) > 1 - 1e-6
    return [int(name.removeprefix("token_id:")) for name in kept] if whole else []


def _is_whole(choice: Any) -> bool:
    match choice:
        case {"token_ids": [_, *_] as ids, "logprobs": {"token_logprobs": list(logprobs)}}:
            return len(ids) <= len(logprobs)
    return False


def _seed(seed: tuple[int, ...]) -> int:
    return int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) >> 2
