"""Does SimKO keep pass@k, and does it do so better than an entropy bonus?"""

from matplotlib.figure import Figure

from studies import figures
from studies.enumeration import DISTINCT_AMONG, KS, RANKS
from studies.lab import Lab
from studies.page import Exhibit
from studies.tables import percent, spread, table
from studies.training import Arm, Keys, train_arms

ARMS: dict[str, Keys] = {
    "GRPO": {},
    "SimKO, the paper's": {"objective.simko": {}},
    "SimKO, alpha 0.1": {"objective.simko": {"alpha": 0.1}},
    "SimKO, alpha 0.3, penalty 1.5": {"objective.simko": {"alpha": 0.3, "top1_penalty": 1.5}},
    "entropy bonus 0.03": {"objective.entropy_bonus": 0.03},
    "entropy bonus 0.1": {"objective.entropy_bonus": 0.1},
}
_STEPS = 200
_RANKS = [f"rank/{rank}" for rank in range(1, RANKS + 1)]


def run(lab: Lab) -> Exhibit:
    arms = train_arms(lab, "simko", {name: keys | {"steps": _STEPS} for name, keys in ARMS.items()})
    return Exhibit(_table(arms), _figure(arms))


def _table(arms: dict[str, Arm]) -> str:
    def row(label: str, arm: Arm, at: int, seeds: slice) -> list[str]:
        return [
            label,
            *(percent(arm.measured(f"pass@{k}")[seeds, at]) for k in (1, 8, 64)),
            spread(arm.measured("distinct")[seeds, at], ".1f"),
            *(percent(arm.measured(rank)[seeds, at]) for rank in _RANKS),
        ]

    header = ["", "pass@1", "pass@8", "pass@64", "distinct right", *(rank.replace("/", " ") for rank in _RANKS)]
    before = row("before RL", arms["GRPO"], 0, slice(1))
    return table(header, [before, *(row(name, arm, -1, slice(None)) for name, arm in arms.items())])


def _figure(arms: dict[str, Arm]) -> Figure:
    figure, (passes, distinct, ranks) = figures.panels(
        ("pass@k after training", "k", "held-out pass@k"),
        ("Accuracy against variety, step by step", "held-out pass@1", f"distinct right answers in {DISTINCT_AMONG}"),
        ("Concentration after training", "rank of the token", "mean probability"),
    )
    start = arms["GRPO"]
    passes.plot(KS, [start.measured(f"pass@{k}")[0, 0] for k in KS], label="before RL", **figures.REFERENCE)
    ranks.plot(range(1, RANKS + 1), [start.measured(rank)[0, 0] for rank in _RANKS], **figures.REFERENCE)
    for (name, arm), colour in zip(arms.items(), figures.COLOURS, strict=False):
        figures.band(
            passes, KS, list(zip(*(arm.final(f"pass@{k}") for k in KS), strict=True)), color=colour, label=name
        )
        path = arm.measured("pass@1").mean(0), arm.measured("distinct").mean(0)
        distinct.plot(*path, color=colour, marker="o", markevery=[-1])
        figures.bars(ranks, range(1, RANKS + 1), list(zip(*map(arm.final, _RANKS), strict=True)), color=colour)
    passes.set_xscale("log", base=2)
    passes.set_xticks(KS, map(str, KS))
    passes.set_ylim(0.5, 1.01)
    ranks.set(ylim=(0, None), xticks=range(1, RANKS + 1))
    figures.legend(figure, 4)
    return figure
