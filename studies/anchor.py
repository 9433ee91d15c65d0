"""What does a KL penalty to the pre-trained base cost in reward, and does `target` reach its budget?"""

import numpy as np
from matplotlib.figure import Figure

from studies import figures
from studies.lab import Lab
from studies.page import Exhibit
from studies.tables import percent, spread, table
from studies.training import BASE, Arm, Keys, train_arms

COEFFICIENTS = (0.0, 0.1, 0.3, 1.0, 3.0)
TARGETS = (0.2, 0.4)
_TO_THE_START = "coef 1, to the start instead"
_STEPS = 300
_HORIZON = 1024  # eight steps' completions: the default would need thousands of steps this small
_SETTLED = 0.25  # the last share of the steps, over which a logged KL is averaged


def run(lab: Lab) -> Exhibit:
    settings = {f"coef {coef:g}": _anchored(coef=coef) for coef in COEFFICIENTS}
    settings |= {f"target {target:g}": _anchored(target=target, horizon=_HORIZON) for target in TARGETS}
    usual = {"objective.anchors.start": {"model": "initial", "estimator": "exact", "coef": 1.0}}
    settings[_TO_THE_START] = _anchored(coef=0.0) | usual
    arms = train_arms(lab, "anchor", settings, tuned=True)
    return Exhibit(_table(arms), _figure(arms))


def _anchored(**anchor: float) -> Keys:
    keys = {"model": BASE, "estimator": "exact"} | anchor
    return {"steps": _STEPS} | {f"objective.anchors.pretrained.{key}": value for key, value in keys.items()}


def _settled(by_step: np.ndarray) -> np.ndarray:
    return by_step[:, -max(round(_SETTLED * by_step.shape[1]), 1) :].mean(1)


def _table(arms: dict[str, Arm]) -> str:
    def held_out(arm: Arm, at: int, seeds: slice) -> list[str]:
        pass_1, pass_64, distinct, kl = (arm.measured(m)[seeds, at] for m in ("pass@1", "pass@64", "distinct", "kl"))
        return [percent(pass_1), percent(pass_64), spread(distinct, ".1f"), spread(kl)]

    rows = [["before RL", *held_out(arms["coef 0"], 0, slice(1)), "", ""]]
    for name, arm in arms.items():
        coef = spread(_settled(arm.logged("kl/pretrained/coef")), ".2f") if name.startswith("target") else ""
        rows.append([name, *held_out(arm, -1, slice(None)), spread(_settled(arm.logged("kl/pretrained"))), coef])
    return table(["", "pass@1", "pass@64", "distinct right", "KL", "KL in training", "coef found"], rows)


def _figure(arms: dict[str, Arm]) -> Figure:
    figure, (frontier, kl, coef) = figures.panels(
        ("Reward against KL after training", "held-out KL to the base, nats per token", "held-out pass@1"),
        ("KL under a target", "step", "logged KL to the base, nats per token"),
        ("The coefficient under a target", "step", "coef"),
    )
    swept = [arms[f"coef {value:g}"] for value in COEFFICIENTS]
    means = [[arm.final(measure).mean() for arm in swept] for measure in ("kl", "pass@1")]
    frontier.plot(*means, color=figures.COLOURS[0], linewidth=1)
    for value, arm, *point in zip(COEFFICIENTS, swept, *means, strict=True):
        frontier.scatter(arm.final("kl"), arm.final("pass@1"), 10, figures.COLOURS[0], label="fixed coef")
        frontier.annotate(f"{value:g}", point, xytext=(6, -12), textcoords="offset points")
    start = swept[0].measured("kl")[0, 0], swept[0].measured("pass@1")[0, 0]
    frontier.scatter(*start, color="black", marker="x", label="before RL")
    usual = arms[_TO_THE_START]
    frontier.scatter(usual.final("kl"), usual.final("pass@1"), 14, figures.COLOURS[3], marker="s", label=_TO_THE_START)
    frontier.margins(0.1)

    steps = np.arange(swept[0].steps[-1]) + 1
    figures.band(kl, steps, swept[0].logged("kl/pretrained"), color="#777777", linewidth=1, label="no penalty")
    for target, colour in zip(TARGETS, figures.COLOURS[1:], strict=False):
        arm = arms[name := f"target {target:g}"]
        frontier.scatter(arm.final("kl"), arm.final("pass@1"), 10, colour)
        figures.band(kl, steps, arm.logged("kl/pretrained"), color=colour, linewidth=1, label=name)
        kl.axhline(target, color="black", linestyle=":", linewidth=1)
        figures.band(coef, steps, arm.logged("kl/pretrained/coef"), color=colour)
    figures.legend(figure, 6)
    return figure
