"""As the sampler drifts from the trainer, when do truncated and masked importance weights begin to help?"""

import numpy as np
from matplotlib.figure import Figure

from studies import figures
from studies.lab import Lab
from studies.page import Exhibit
from studies.tables import percent, table
from studies.training import Arm, Keys, train_arms

_STALENESS = (4, 16, 32)
SAMPLERS: dict[str, Keys] = {
    "bfloat16": {"rollout.precision": "bfloat16"},
    "int8": {"rollout.precision": "int8"},
    **{f"stale {steps}": {"rollout.max_staleness": steps} for steps in _STALENESS},
}
CORRECTIONS: dict[str, Keys] = {
    "no correction": {},
    "truncate": {"objective.correction": {"mode": "truncate", "high": 2.0}},
    "mask": {"objective.correction": {"mode": "mask", "low": 0.5, "high": 2.0}},
}

Arms = dict[tuple[str, str], Arm]


def run(lab: Lab) -> Exhibit:
    settings = {("exact", "no correction"): {}} | {
        (sampler, correction): SAMPLERS[sampler] | CORRECTIONS[correction]
        for sampler in SAMPLERS
        for correction in CORRECTIONS
    }
    arms = train_arms(lab, "mismatch", settings)
    return Exhibit(_table(arms), _figure(arms))


def _table(arms: Arms) -> str:
    def disagreement(sampler: str) -> str:
        return f"{arms[sampler, 'no correction'].logged('mismatch/mean_abs').mean():.2g}"

    rows = [["exact", disagreement("exact"), percent(arms["exact", "no correction"].final("pass@1")), "", "", "", ""]]
    for sampler in SAMPLERS:
        passes = [percent(arms[sampler, correction].final("pass@1")) for correction in CORRECTIONS]
        bounded = (
            arms[sampler, "truncate"].logged("mismatch/truncated"),
            arms[sampler, "mask"].logged("mismatch/masked"),
        )
        rows.append([sampler, disagreement(sampler), *passes, *(f"{100 * share.mean():.1f}" for share in bounded)])
    return table(["sampler", "`mismatch/mean_abs`", *CORRECTIONS, "truncated, %", "masked, %"], rows)


def _figure(arms: Arms) -> Figure:
    stalest = list(SAMPLERS)[-1]
    figure, (final, reward, drift) = figures.panels(
        ("After training", "sampler", "held-out pass@1"),
        (f"Learning, {_STALENESS[-1]} steps stale", "step", "held-out pass@1"),
        (f"Mismatch, {_STALENESS[-1]} steps stale", "step", "mismatch/mean_abs"),
    )
    exact, places = arms["exact", "no correction"], np.arange(len(SAMPLERS))
    across = exact.final("pass@1")[:, None].repeat(2, 1)
    figures.band(final, [-0.4, len(SAMPLERS) - 0.6], across, label="exact sampler", **figures.REFERENCE)
    figures.band(reward, exact.steps, exact.measured("pass@1"), **figures.REFERENCE)
    for offset, correction, colour in zip((-0.2, 0, 0.2), CORRECTIONS, figures.COLOURS, strict=False):
        finals = np.stack([arms[sampler, correction].final("pass@1") for sampler in SAMPLERS], 1)
        figures.bars(final, places + offset, finals, color=colour, linestyle="")
        arm = arms[stalest, correction]
        figures.band(reward, arm.steps, arm.measured("pass@1"), color=colour, label=correction)
        figures.band(drift, np.arange(arm.steps[-1]) + 1, arm.logged("mismatch/mean_abs"), color=colour, linewidth=1)
    final.set_xticks(places, [sampler.replace(" ", "\n") for sampler in SAMPLERS])
    figures.legend(figure, 4)
    return figure
