"""Ranks a run's evaluations by a held-out metric, for the best checkpoint and for early stopping."""

import re
from collections.abc import Sequence

from rollgrad.errors import UserError, brief, did_you_mean
from rollgrad.storage.logs import Row, as_number

_LOWER_IS_BETTER = re.compile(r"(source/[^/]+/)?(loss|kl/[^/]+)")


def metric_name(metric: str) -> str:
    """A leading minus sign asks for the lowest value."""
    return metric.removeprefix("-")


def is_minimised(metric: str) -> bool:
    return metric.startswith("-") or _LOWER_IS_BETTER.fullmatch(metric) is not None


def merits(evaluations: Sequence[Row], metric: str) -> dict[int, float]:
    """By step, the metric with the sign that makes higher better."""
    values = {row["step"]: as_number(row.get(metric_name(metric))) for row in evaluations}
    return {step: -value if is_minimised(metric) else value for step, value in values.items() if value is not None}


def check_metric(evaluation: Row, metric: str, key: str) -> None:
    """`key` is where the user named it."""
    known = [name for name, value in evaluation.items() if name != "step" and not isinstance(value, list)]
    if metric_name(metric) not in known:
        shown = [name for name in known if "ci_low/" not in name and "ci_high/" not in name]
        hint = did_you_mean(re.sub("^eval[_/]", "", metric_name(metric)), shown)
        raise UserError(f"{key}: evaluations have no metric {brief(metric_name(metric))}. {hint}")
