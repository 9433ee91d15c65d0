"""Do more updates on each rollout buy reward for each sample, and for each second?"""

import numpy as np
from matplotlib.figure import Figure

from studies import figures
from studies.lab import Lab
from studies.page import Exhibit
from studies.tables import percent, spread, table
from studies.training import COMMON, Arm, Keys, train_arms

ARMS: dict[str, Keys] = {
    "one update": {},
    "4 mini-batches": {"update.minibatches": 4},
    "4 epochs": {"update.epochs": 4},
    "4 epochs of 4 mini-batches": {"update.epochs": 4, "update.minibatches": 4},
    # More updates also move the weights further. This arm moves them as far with one.
    "one update, 4 times the rate": {"update.lr": 4 * COMMON["update.lr"]},
}
_STEPS = 60
_GOAL = 0.4


def run(lab: Lab) -> Exhibit:
    arms = train_arms(lab, "reuse", {name: keys | {"steps": _STEPS} for name, keys in ARMS.items()})
    return Exhibit(_table(arms), _figure(arms))


def cost_to_reach(goal: float, reward: np.ndarray, cost: np.ndarray) -> float | None:
    """Where the line through the [measurements] first meets the goal, or None if it never does."""
    if reward.max() < goal:
        return None
    after = int(np.argmax(reward >= goal))
    around = slice(max(after - 1, 0), after + 1)
    return float(np.interp(goal, reward[around], cost[around]))


def _samples(arm: Arm) -> np.ndarray:
    return arm.measured("step") * COMMON["rollout.prompts"] * COMMON["rollout.group_size"]


def _to_goal(arm: Arm, cost: np.ndarray, form: str) -> str:
    costs = [cost_to_reach(_GOAL, *seed) for seed in zip(arm.measured("pass@1"), cost, strict=True)]
    reached = [value for value in costs if value is not None]
    if not reached:
        return "never"
    return spread(reached, form) + ("" if len(reached) == len(costs) else f" ({len(reached)} of {len(costs)} seeds)")


def _table(arms: dict[str, Arm]) -> str:
    goal = f"to {_GOAL:.0%}"
    return table(
        ["", "final pass@1", f"samples {goal}", f"wall s {goal}", f"CPU s {goal}", "clipped, %", "time sampling, %"],
        (
            [
                name,
                percent(arm.final("pass@1")),
                _to_goal(arm, _samples(arm), ",.0f"),
                _to_goal(arm, arm.measured("seconds"), ".2f"),
                _to_goal(arm, arm.measured("cpu_seconds"), ".2f"),
                percent((arm.logged("clip/low") + arm.logged("clip/high")).mean(1)),
                spread(arm.logged("time/collect").sum(1) / arm.logged("time/step").sum(1), ".0f", 100),
            ]
            for name, arm in arms.items()
        ),
    )


def _figure(arms: dict[str, Arm]) -> Figure:
    figure, (samples, wall, cpu) = figures.panels(
        ("Against samples drawn", "completions", "held-out pass@1"),
        ("Against wall time", "seconds, mean over seeds", ""),
        ("Against CPU time", "seconds, mean over seeds", ""),
    )
    for (name, arm), colour in zip(arms.items(), figures.COLOURS, strict=False):
        costs = _samples(arm), arm.measured("seconds"), arm.measured("cpu_seconds")
        for axes, cost in zip((samples, wall, cpu), costs, strict=True):
            figures.band(axes, cost.mean(0), arm.measured("pass@1"), color=colour, label=name)
    figures.legend(figure, 5)
    return figure
