"""Checks that a server has the weights it was sent, by its log-probs of one fixed text."""

from dataclasses import dataclass

import numpy as np

from rollgrad.engines.vllm.completions import Target, parameters
from rollgrad.engines.vllm.policy import Served, Snapshot
from rollgrad.engines.vllm.server import RESUME
from rollgrad.errors import UserError
from rollgrad.head.sampling import Sampler

_LENGTH = 288  # spans whole blocks of the prefix cache, which hold 128 tokens on a CPU
# The most that rounding explains, as a mean difference of log-probs. Guesses that leave room for larger models.
_FLOAT32_LIMIT, _HALF_LIMIT = 5e-3, 0.3
# Rounding changes as the weights do, by far less than this share of the change in the log-probs. A stale head of
# SmolLM2-135M makes up 7%.
_DRIFT = 0.01


def probe_ids(served: Served) -> tuple[int, ...]:
    """Random ids from the middle of the vocabulary: special tokens are at its ends."""
    length = max(2, min(_LENGTH, served.max_length - 1))
    low, high = served.vocabulary // 8, served.vocabulary - served.vocabulary // 8
    return tuple(np.random.default_rng(0).integers(low, high, length).tolist())


@dataclass(frozen=True)
class _Reading:
    theirs: np.ndarray  # the server's log-probs
    ours: np.ndarray

    @property
    def difference(self) -> float:
        return _distance(self.theirs, self.ours)


class Probe:
    """For one server. The difference at the first sync is its rounding noise, and later ones are held to that."""

    def __init__(self, float32: bool, tolerance: float | None) -> None:
        self._float32, self._tolerance = float32, tolerance
        self._passed: tuple[_Reading, _Reading] | None = None  # the first, and the latest that changed

    async def verify(self, target: Target, snapshot: Snapshot) -> float:
        """The mean difference from the trainer, if it is small enough."""
        ours = np.array(snapshot.probe_logprobs)
        if not np.isfinite(ours).all():
            raise FloatingPointError("The model's logits are not finite. Lower update.lr, or check the weights.")
        greedy = parameters(Sampler(temperature=0), 1, min(5, target.abilities.max_logprobs))
        # The first request reads the prefix cache, as sampling will. One for the prompt's log-probs never does.
        (cached,) = await target.complete(snapshot.probe_ids, greedy)
        (fresh,) = await target.complete(snapshot.probe_ids, greedy | {"prompt_logprobs": 0})
        pairs = zip(snapshot.probe_ids[1:], fresh["prompt_logprobs"][1:], strict=True)
        theirs = np.array([entry[str(token)]["logprob"] for token, entry in pairs])

        difference, limit = _distance(theirs, ours), self._limit(ours)
        if self._stood_still(theirs, ours):
            raise self._stale(target, snapshot, "its log-probs have not changed at all, and the trainer's have")
        if not difference <= limit:
            evidence = f"its log-probs are {difference:.2g} from the trainer's, where rounding explains {limit:.2g}"
            raise self._stale(target, snapshot, evidence)
        tops = [np.sort(list(reply["logprobs"]["top_logprobs"][0].values())) for reply in (cached, fresh)]
        count = min(map(len, tops))
        if _distance(tops[0][-count:], tops[1][-count:]) > max(2 * limit, 1e-4):  # few numbers, so more room
            raise target.server.failure(
                "still samples from the prefix cache of older weights.",
                f"Start it with --no-enable-prefix-caching. {RESUME}",
                with_log=False,
            )
        reading = _Reading(theirs, ours)
        if self._passed is None:
            self._passed = reading, reading
        elif not np.array_equal(theirs, self._passed[1].theirs):  # or else skipped updates would never add up
            self._passed = self._passed[0], reading
        return difference

    def _limit(self, ours: np.ndarray) -> float:
        if self._tolerance is not None:
            return self._tolerance
        if not self._float32:
            return _HALF_LIMIT
        if self._passed is None:
            return _FLOAT32_LIMIT
        scatter = 1.5 + 8 / len(ours) ** 0.5  # of a mean over so many tokens
        # The latest reading shows a sudden error, and the first one an error that creeps in.
        return 5e-6 + min(
            scatter * max(earlier.difference, self._passed[0].difference) + _DRIFT * _distance(ours, earlier.ours)
            for earlier in self._passed
        )

    def _stood_still(self, theirs: np.ndarray, ours: np.ndarray) -> bool:
        """In bfloat16 a small update drowns in the noise, but it still changes some bits of the result."""
        if self._passed is None or self._tolerance is not None:
            return False
        latest = self._passed[1]
        return np.array_equal(theirs, latest.theirs) and _distance(ours, latest.ours) > max(latest.difference / 2, 1e-5)

    def _stale(self, target: Target, snapshot: Snapshot, evidence: str) -> UserError:
        cause = (
            "Check that it serves model.name, with no weights left from another run"
            if self._passed is None
            else "It may have skipped some of them, such as a tied head: see its log"
        )
        return target.server.failure(
            f"does not have the weights of version {snapshot.version}: {evidence}.",
            f"{cause}. If it only computes less exactly, set rollout.vllm.tolerance. {RESUME}",
            with_log=False,
        )


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())
