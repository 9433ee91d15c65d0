"""Ranks a run's evaluations by a held-out metric, for the best checkpoint and for early stopping."""

import re
from collections.abc import Sequence

from rollgrad.config import Config
from rollgrad.errors import UserError, brief, did_you_mean
from rollgrad.metric_names import split_source
from rollgrad.storage.logs import Row, as_number

_TRL_NAMES = {"reward": "reward/mean", "eval_reward": "reward/mean", "eval_loss": "loss"}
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


def check_metric_early(config: Config, metric: str, key: str) -> None:
    """Refuses those names of which the config alone shows that no evaluation will have them."""
    source, name = split_source(metric_name(metric))
    if source is not None and source not in (sets := [each.name for each in config.held_out_sources if each.name]):
        hint = did_you_mean(source, sets) if sets else "Name the sets in data.eval."
        raise UserError(f"{key}: there is no held-out set called {brief(source)}. {hint}")
    if (k := re.fullmatch(r"pass@(\d{1,9})", name)) and int(k[1]) not in config.eval.k:
        raise UserError(f"{key}: evaluations do not report {name}. Add {k[1]} to eval.k.")
    if name in _TRL_NAMES:
        raise UserError(f"{key}: evaluations have no metric {brief(name)}. Did you mean {_TRL_NAMES[name]}?")


def check_metric(evaluation: Row, metric: str, key: str) -> None:
    """`key` is where the user named it."""
    known = [name for name, value in evaluation.items() if name != "step" and not isinstance(value, list)]
    if metric_name(metric) not in known:
        shown = [name for name in known if "ci_low/" not in name and "ci_high/" not in name]
        hint = did_you_mean(re.sub("^eval[_/]", "", metric_name(metric)), shown)
        raise UserError(f"{key}: evaluations have no metric {brief(metric_name(metric))}. {hint}")
