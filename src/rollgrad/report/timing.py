"""Where a step's time went."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from rollgrad.report.curves import rounded
from rollgrad.report.experiments import Experiment

PARTS = {
    "time/sample": "sampling",
    "time/reward": "rewards",
    "time/score": "anchors and old policy",
    "time/forward": "forward",
    "time/backward": "backward",
    "time/optimizer": "optimizer",
}
_REST = "other"


def seconds_by_part(experiments: Sequence[Experiment]) -> dict[str, list[float]]:
    """Each part's mean seconds a step, for each experiment. They add up to time/step."""
    steps = [
        [_parts(row) for run in experiment.runs for row in run.metrics if "time/step" in row]
        for experiment in experiments
    ]
    means = {
        part: [rounded(fmean(step[part] for step in each)) if each else 0.0 for each in steps]
        for part in (*PARTS.values(), _REST)
    }
    return {part: seconds for part, seconds in means.items() if any(seconds)}


def _parts(row: Mapping[str, float]) -> dict[str, float]:
    parts = {part: row.get(key, 0.0) for key, part in PARTS.items()}
    return parts | {_REST: max(row["time/step"] - sum(parts.values()), 0.0)}
