"""Under top-p sampling, does it matter whether the loss uses the distribution that was sampled?"""

import random
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from studies import figures, gradient_bias, task
from studies.lab import Lab
from studies.page import Exhibit
from studies.tables import percent, spread, table
from studies.training import Arm, train_arms

VIEWS = ("sampled", "tempered")
TRAINED_AT = (0.9, 0.7)
ENUMERATED_AT = (0.99, 0.95, 0.9, 0.7, 0.5)
_PROMPTS = 8  # of one expected gradient

Bias = dict[tuple[str, str], np.ndarray]  # for a view and a measure, [seeds, ENUMERATED_AT]


def run(lab: Lab) -> Exhibit:
    filtered = {
        f"top-p {top_p}, {view}": {"sampling.top_p": top_p, "objective.views.loss": view}
        for top_p in TRAINED_AT
        for view in VIEWS
    }
    arms, bias = train_arms(lab, "top-p", {"no filter": {}} | filtered), _bias(lab)
    return Exhibit(f"{_bias_table(bias)}\n\n{_training_table(arms)}", _figure(arms, bias))


def _bias(lab: Lab) -> Bias:
    def at(seed: int, top_p: float) -> dict[str, Any]:
        prompts = random.Random(seed).sample(task.split()[0], lab.scaled(_PROMPTS))
        return lab.kept("top-p", {"prompts": prompts, "top_p": top_p}, partial(_compare_views, lab, prompts, top_p))

    found = [[at(seed, top_p) for top_p in ENUMERATED_AT] for seed in range(lab.seeds)]
    return {
        (view, name): np.array([[point[view][name] for point in seed] for seed in found])
        for view in VIEWS
        for name in ("error", "cosine")
    }


def _compare_views(lab: Lab, prompts: list[str], top_p: float) -> dict[str, Any]:
    model = lab.base()
    truth = gradient_bias.true_gradient(model, prompts, top_p)
    return {v: gradient_bias.compare(gradient_bias.expected_update(model, prompts, top_p, v), truth) for v in VIEWS}


def _bias_table(bias: Bias) -> str:
    return table(
        ["top-p", "`sampled`: largest error", "`tempered`: error, %", "`tempered`: cosine"],
        (
            [
                str(top_p),
                f"{bias['sampled', 'error'][:, at].max():.0e}",
                percent(bias["tempered", "error"][:, at]),
                spread(bias["tempered", "cosine"][:, at], ".4f"),
            ]
            for at, top_p in enumerate(ENUMERATED_AT)
        ),
    )


def _training_table(arms: dict[str, Arm]) -> str:
    return table(
        ["", "pass@1 as sampled", "pass@1", "pass@64", "distinct right", "entropy"],
        (
            [
                name,
                *(percent(arm.final(measure)) for measure in ("sampled/pass@1", "pass@1", "pass@64")),
                spread(arm.final("distinct"), ".1f"),
                spread(arm.final("entropy"), ".2f"),
            ]
            for name, arm in arms.items()
        ),
    )


def _figure(arms: dict[str, Arm], bias: Bias) -> Figure:
    figure, (error, reward, entropy) = figures.panels(
        ("Bias of the expected gradient", "top-p", "error, % of the true gradient's norm"),
        ("Reward of the sampled policy", "step", "held-out pass@1, with the filter"),
        ("Entropy", "step", "nats per token, without the filter"),
    )
    for view, line in zip(VIEWS, ("-", "--"), strict=True):
        by_seed = 100 * bias[view, "error"]
        figures.bars(error, ENUMERATED_AT, by_seed, color="black", linestyle=line)
        end = ENUMERATED_AT[-1], by_seed[:, -1].mean()
        error.annotate(view, end, xytext=(-8, 6), textcoords="offset points", ha="right")
    error.invert_xaxis()
    colours = {"no filter": figures.REFERENCE} | {
        f"top-p {top_p}, {view}": {"color": colour, "linestyle": line}
        for top_p, colour in zip(TRAINED_AT, figures.COLOURS, strict=False)
        for view, line in zip(VIEWS, ("-", "--"), strict=True)
    }
    for name, arm in arms.items():
        figures.band(reward, arm.steps, arm.measured("sampled/pass@1"), label=name, **colours[name])
        figures.band(entropy, arm.steps, arm.measured("entropy"), **colours[name])
    figures.legend(figure, 5)
    return figure
