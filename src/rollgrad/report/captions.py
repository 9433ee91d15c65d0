"""Says what the runs' rewards and pass rates are made of, for the captions."""

from collections.abc import Iterable, Sequence

from rollgrad.config.sources import Source
from rollgrad.monitoring.diagnostics.held_out import has_own_rewards
from rollgrad.monitoring.diagnostics.reward_terms import ENVIRONMENT, reward_name
from rollgrad.report.runs import Run

_MAX_NAMED = 3  # different sums in one caption


def training_reward(runs: Sequence[Run]) -> str:
    """Such as "correct + 0.5 * format"."""
    return _one_of(map(_training_reward, runs), "the reward")


def held_out_reward(runs: Sequence[Run]) -> str:
    return _one_of((_held_out_reward(run) for run in runs if run.evaluations), "the reward")


def passing(runs: Sequence[Run]) -> str:
    """When a held-out completion counts as a success."""
    thresholds = (f"{run.config.eval.threshold:g}" for run in runs if run.evaluations and run.settings)
    return f"{held_out_reward(runs)} is above {_one_of(thresholds, 'eval.threshold')}"


def _training_reward(run: Run) -> str:
    if run.config.rollout.engine == "replay":
        return "the replayed reward"
    if type(run.config.data.train) is dict:
        return _by_source(run, run.config.training_sources)
    logged = [(term.name, term.weight) for term in run.rewards if term.key != ENVIRONMENT]
    return _sum(run, logged or [(reward_name(spec), spec.weight) for spec in run.config.rewards])


def _held_out_reward(run: Run) -> str:
    is_mixture = dict in (type(run.config.data.train), type(run.config.data.eval))
    if not (is_mixture or has_own_rewards(run.config)) and run.config.rollout.engine != "replay":
        return _training_reward(run)
    return _by_source(run, run.config.held_out_sources)


def _by_source(run: Run, sources: Sequence[Source]) -> str:
    sums = {_sum(run, [(reward_name(spec), spec.weight) for spec in source.rewards]) for source in sources}
    return sums.pop() if len(sums) == 1 else "each source's own reward"


def _sum(run: Run, terms: Sequence[tuple[str, float]]) -> str:
    texts = [name if weight == 1 else f"{weight:g} \N{MULTIPLICATION SIGN} {name}" for name, weight in terms]
    texts += ["the environment's reward"] * bool(run.train_series(ENVIRONMENT))
    return " + ".join(texts).replace("+ -", "\N{MINUS SIGN} ")


def _one_of(texts: Iterable[str], unknown: str) -> str:
    distinct = [*dict.fromkeys(text or unknown for text in texts)] or [unknown]
    if len(distinct) == 1:
        return distinct[0]
    return f"{' or '.join(distinct) if len(distinct) <= _MAX_NAMED else unknown} (it differs between the runs)"
