"""Checks that a server has the weights it was sent, by its log-probs of one fixed sequence, the probe."""

from dataclasses import dataclass

import numpy as np

from rollgrad.engines.vllm.completions import Endpoint, request_body
from rollgrad.engines.vllm.launch import ServerSpec
from rollgrad.engines.vllm.server import RESUME
from rollgrad.engines.vllm.weight_sync import Snapshot
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler

_LENGTH = 288  # spans whole blocks of the prefix cache, which hold 128 tokens on a CPU
# The most that rounding explains, as a mean difference of log-probs. Guesses that leave room for larger models.
_FLOAT32_LIMIT, _HALF_LIMIT = 5e-3, 0.3
# Rounding changes as the weights do, by far less than this share of the change in the log-probs. A stale head of
# SmolLM2-135M makes up 7%.
_DRIFT = 0.01


def probe_ids(spec: ServerSpec) -> tuple[int, ...]:
    """Random ids from the middle of the vocabulary: special tokens are at its ends."""
    length = max(2, min(_LENGTH, spec.max_length - 1))
    low, high = spec.vocabulary // 8, spec.vocabulary - spec.vocabulary // 8
    return tuple(np.random.default_rng(0).integers(low, high, length).tolist())


@dataclass(frozen=True)
class _Comparison:
    server: np.ndarray  # the server's log-probs
    trainer: np.ndarray

    @property
    def difference(self) -> float:
        return _distance(self.server, self.trainer)


class WeightCheck:
    """Checks one server. The difference at the first sync is its rounding noise, and later ones are held to that."""

    def __init__(self, float32: bool, tolerance: float | None) -> None:
        self._float32, self._tolerance = float32, tolerance
        self._passed: tuple[_Comparison, _Comparison] | None = None  # the first, and the latest that changed

    async def verify(self, endpoint: Endpoint, snapshot: Snapshot) -> float:
        """The mean difference from the trainer, if it is small enough."""
        trainer = np.array(snapshot.probe_logprobs)
        if not np.isfinite(trainer).all():
            raise FloatingPointError("The model's logits are not finite. Lower update.lr, or check the weights.")
        greedy = request_body(Sampler(temperature=0), 1, min(5, endpoint.capabilities.max_logprobs))
        # The first request reads the prefix cache, as sampling will. One for the prompt's log-probs never does.
        (cached,) = await endpoint.complete(snapshot.probe_ids, greedy)
        (fresh,) = await endpoint.complete(snapshot.probe_ids, greedy | {"prompt_logprobs": 0})
        pairs = zip(snapshot.probe_ids[1:], fresh["prompt_logprobs"][1:], strict=True)
        server = np.array([entry[str(token)]["logprob"] for token, entry in pairs])

        difference, limit = _distance(server, trainer), self._limit(trainer)
        if self._is_unchanged(server, trainer):
            raise self._stale(endpoint, snapshot, "its log-probs have not changed at all, and the trainer's have")
        if not difference <= limit:
            evidence = f"its log-probs are {difference:.2g} from the trainer's, where rounding explains {limit:.2g}"
            raise self._stale(endpoint, snapshot, evidence)
        tops = [np.sort(list(reply["logprobs"]["top_logprobs"][0].values())) for reply in (cached, fresh)]
        count = min(map(len, tops))
        if _distance(tops[0][-count:], tops[1][-count:]) > max(2 * limit, 1e-4):  # few numbers, so more room
            raise endpoint.server.failure(
                "still samples from the prefix cache of older weights.",
                f"Start it with --no-enable-prefix-caching. {RESUME}",
                with_log=False,
            )
        comparison = _Comparison(server, trainer)
        if self._passed is None:
            self._passed = comparison, comparison
        elif not np.array_equal(server, self._passed[1].server):  # or else skipped updates would never add up
            self._passed = self._passed[0], comparison
        return difference

    def _limit(self, trainer: np.ndarray) -> float:
        if self._tolerance is not None:
            return self._tolerance
        if not self._float32:
            return _HALF_LIMIT
        if self._passed is None:
            return _FLOAT32_LIMIT
        scatter = 1.5 + 8 / len(trainer) ** 0.5  # of a mean over so many tokens
        # The latest comparison shows a sudden error, and the first one an error that creeps in.
        return 5e-6 + min(
            scatter * max(earlier.difference, self._passed[0].difference) + _DRIFT * _distance(trainer, earlier.trainer)
            for earlier in self._passed
        )

    def _is_unchanged(self, server: np.ndarray, trainer: np.ndarray) -> bool:
        """In bfloat16 a small update drowns in the noise, but it still changes some bits of the result."""
        if self._passed is None or self._tolerance is not None:
            return False
        latest = self._passed[1]
        return np.array_equal(server, latest.server) and _distance(trainer, latest.trainer) > max(
            latest.difference / 2, 1e-5
        )

    def _stale(self, endpoint: Endpoint, snapshot: Snapshot, evidence: str) -> UserError:
        cause = (
            "Check that it serves model.name, with no weights left from another run"
            if self._passed is None
            else "It may have skipped some of them, such as a tied head: see its log"
        )
        return endpoint.server.failure(
            f"does not have the weights of version {snapshot.version}: {evidence}.",
            f"{cause}. If it only computes less exactly, set rollout.vllm.tolerance. {RESUME}",
            with_log=False,
        )


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())
