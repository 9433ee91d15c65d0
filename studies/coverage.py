"""How often the intervals of a comparison hold the true difference, on simulated runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollgrad.comparison import paired_difference
from rollgrad.pass_at_k import pass_at_k
from studies.page import Exhibit
from studies.tables import table

_SAMPLES = 16
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(100)


@dataclass(frozen=True)
class World:
    """A sample passes with the logistic of a sum of normal effects. All but the first two are standard deviations."""

    level: float = 0.0
    gain: float = 0.4  # of the arm over the baseline
    prompt: float = 1.5  # its difficulty, for both arms
    seed: float = 0.2  # for both arms
    run: float = 0.2  # for one arm and seed
    arm_and_prompt: float = 0.3
    run_and_prompt: float = 0.3

    def true_difference(self, k: int) -> float:
        """In pass@k, over all seeds and prompts, by quadrature."""
        spread = np.linalg.norm([self.prompt, self.seed, self.run, self.arm_and_prompt, self.run_and_prompt])
        arm, baseline = (1 - (1 - _logistic(self.level + gain + spread * _NODES)) ** k for gain in (self.gain, 0))
        return float((arm - baseline) @ _WEIGHTS / _WEIGHTS.sum())

    def successes(self, seeds: int, prompts: int, random: np.random.Generator) -> np.ndarray:
        """[the arm and the baseline, seeds, prompts], out of `_SAMPLES`."""
        effects = (
            (self.prompt, (1, 1, prompts)),
            (self.seed, (1, seeds, 1)),
            (self.run, (2, seeds, 1)),
            (self.arm_and_prompt, (2, 1, prompts)),
            (self.run_and_prompt, (2, seeds, prompts)),
        )
        logits = self.level + np.reshape([self.gain, 0], (2, 1, 1)) + sum(random.normal(0, *each) for each in effects)
        return random.binomial(_SAMPLES, _logistic(logits))


WORLDS = {
    "seeds and prompts both matter": World(),
    "no true difference": World(gain=0),
    "runs vary most": World(run=0.8, arm_and_prompt=0),
    "the arm helps some prompts and hurts others": World(run=0, arm_and_prompt=1.5),
    "only sampling noise": World(run=0, arm_and_prompt=0, run_and_prompt=0),
    "nearly all prompts are solved": World(level=3),
}


def coverage(world: World, seeds: int, prompts: int, k: int, trials: int) -> float:
    random, truth, covered = np.random.default_rng(0), world.true_difference(k), 0
    by_count = np.array([pass_at_k(_SAMPLES, count, k) for count in range(_SAMPLES + 1)])
    for _ in range(trials):
        low, high = paired_difference(*by_count[world.successes(seeds, prompts, random)]).interval
        covered += low <= truth <= high
    return covered / trials


def measure(trials: int = 4000) -> Iterator[dict[str, Any]]:
    sizes = [(2, 36, 1), (3, 36, 1), (5, 36, 1), (3, 500, 1), (3, 36, 16), (3, 500, 16)]
    for name, world in WORLDS.items():
        shares = {f"pass@{k}, {seeds} x {n}": coverage(world, seeds, n, k, trials) for seeds, n, k in sizes}
        yield {"world": name, "covered": shares}


def exhibit(lines: Sequence[dict[str, Any]]) -> Exhibit:
    rows = ([line["world"], *(f"{100 * share:.1f}" for share in line["covered"].values())] for line in lines)
    return Exhibit(table(["covered, %, by seeds x prompts", *lines[0]["covered"]], rows))


def _logistic(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))
