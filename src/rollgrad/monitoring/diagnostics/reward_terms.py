"""The terms of the total reward, and the rules that find one which the total hides, as in reward hacking."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollgrad.config import Config
from rollgrad.config.data import RewardConfig
from rollgrad.config.saving import NOT_STORED
from rollgrad.errors import printable
from rollgrad.monitoring.diagnostics.kinds import Diagnostic
from rollgrad.monitoring.diagnostics.trend import WINDOW, Trend, format_number
from rollgrad.usercode.loading import function_name

ENVIRONMENT = "environment/reward/mean"

# Guesses. A reward's range is not known, so its top is taken to be its best step's mean, or 0 if that is higher.
_AT_TOP = 0.9  # share of the top, for a reward that has not risen
_RISEN_TO_TOP = 0.75
_SMALL_PENALTY = 0.25  # share of the total's rise, or of its spread if that is more
_WORSENED = 1.5  # times the noise, as this is asked at every step
_PATIENCE = 5 * WINDOW  # steps, as an easy reward is often learned before a hard one
_LENGTH_NAME = re.compile("length|long|short|(?<![a-z])len(?![a-z])", re.IGNORECASE)  # better answers are often longer
_PENALTY_NAME = re.compile("penal|punish", re.IGNORECASE)  # its best value is 0, whatever the sign of its weight


@dataclass(frozen=True)
class RewardTerm:
    name: str
    key: str  # of its mean in the metrics
    weight: float


def reward_name(spec: RewardConfig) -> str:
    """The name in the metrics, as far as it can be told without loading anything."""
    if spec.name:
        return spec.name
    if callable(spec.function):
        return function_name(spec.function)
    source = spec.function or (spec.model if isinstance(spec.model, str) else getattr(spec.model, "name_or_path", ""))
    name = source.removesuffix(NOT_STORED).lstrip("<")
    return printable(re.split("[:.]", name)[-1] if spec.function else Path(name).name or "model")


def reward_terms(config: Config, keys: Iterable[str]) -> list[RewardTerm]:
    """The rewards whose means are among these metric keys. One that the config does not explain has weight 1."""
    keys, weights = list(keys), {reward_name(spec): spec.weight for spec in config.training_rewards}
    names = [match[1] for key in keys if (match := re.fullmatch("reward/([^/]+)/mean", key))]
    names = [name for name in names if name != "logged" or name in weights]  # log_metric("mean", ...) is no reward
    is_mixture = type(config.data.train) is dict
    if (
        not is_mixture and len(names) == len(config.rewards) and {*names} != {*weights}
    ):  # they are in the config's order
        weights = {name: spec.weight for name, spec in zip(names, config.rewards, strict=True)}
    terms = [RewardTerm(printable(name), f"reward/{name}/mean", weights.get(name, 1.0)) for name in names]
    return terms + [RewardTerm("environment", ENVIRONMENT, 1.0)] * (ENVIRONMENT in keys)


def check_terms(terms: Sequence[RewardTerm], trend: Trend) -> Iterator[Diagnostic]:
    """Call it only once the total has varied, which a constant term then cannot explain."""
    if trend.scored_steps < WINDOW:
        return
    for term in terms:
        subject = "the environment's reward" if term.key == ENVIRONMENT else f"the reward {term.name}"
        if not trend.has(term.key) and term.key != ENVIRONMENT:  # an environment may leave the scoring to others
            yield Diagnostic(
                "silent",
                f"{subject} has given no score in {trend.scored_steps} steps, so only the other rewards are trained.",
                "It returns None for every completion. Check it, and the columns that it reads, with `rollgrad check`.",
                term.name,
            )
        elif not trend.has_window(term.key) or is_at_top(term, trend):
            continue
        elif _is_constant(term, trend):
            value = trend.last(term.key)
            yield Diagnostic(
                "stuck",
                f"{subject} never moved: it was {format_number(value)} at every step. The model is learning only what "
                "the other rewards pay for, which may be reward hacking.",
                "Check it on a few completions in samples.jsonl. If it is right, use easier prompts or a stronger "
                "model, so that some completions do better."
                + " If 0 is its best value, this is no fault."
                * (value == 0),
                term.name,
            )
        elif trend.from_start and _is_left_behind(term, terms, trend):
            yield Diagnostic(
                "lagging",
                f"other rewards have risen, but {subject} has not improved: it went {trend.describe(term.key)}. The "
                "model is learning what they pay for, which may be reward hacking.",
                "Read a few completions in samples.jsonl. Lower the `weight` of the other rewards, or use easier "
                "prompts.",
                term.name,
            )


def is_at_top(term: RewardTerm, trend: Trend) -> bool:
    """Whether a term leaves little to gain. One that has always paid the same is taken to pay all that it can."""
    sign = -1 if term.weight < 0 else 1
    now, top = sign * trend.last(term.key), max(sign * value for value in trend.extremes(term.key))
    if _is_constant(term, trend):
        return now > 0 or (now == 0 and _is_penalty(term))
    if top <= 0:
        return abs(term.weight * now) <= _SMALL_PENALTY * max(trend.change("reward/mean"), trend.spread())
    return now >= top * (_RISEN_TO_TOP if _has_improved(term, trend) else _AT_TOP)


def _is_left_behind(term: RewardTerm, terms: Sequence[RewardTerm], trend: Trend) -> bool:
    if not term.weight or _has_improved(term, trend) or _LENGTH_NAME.search(term.name):
        return False
    has_worsened = -math.copysign(1, term.weight) * trend.change(term.key) > _WORSENED * trend.noise(term.key)
    if _is_penalty(term) and not has_worsened:  # a steady cost is not the task
        return False
    if trend.has_risen():
        return True
    # The total stays far from its best if this term is noisy, or is traded away for another.
    others = (each for each in terms if each.weight and trend.has_window(each.key))
    is_overtaken = any(_has_improved(each, trend) and is_at_top(each, trend) for each in others)
    return is_overtaken and (has_worsened or trend.scored_steps >= _PATIENCE)


def _is_penalty(term: RewardTerm) -> bool:
    return term.weight < 0 or bool(_PENALTY_NAME.search(term.name))


def _is_constant(term: RewardTerm, trend: Trend) -> bool:
    return math.isclose(*trend.extremes(term.key))


def _has_improved(term: RewardTerm, trend: Trend) -> bool:
    return math.copysign(1, term.weight) * trend.change(term.key) > trend.noise(term.key)
