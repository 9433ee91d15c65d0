"""Tells rollgrad's own metrics from those that a reward logs, and names those of one source."""

import re
from collections.abc import Mapping
from typing import Any

DISTINCT = "completion/distinct_right"  # in an evaluation: how many different right answers a prompt got

_OWN_NAMES = ("step", "entropy", "loss", "grad_norm", "lr", "tokens_per_second", "prompts", "successes")
_OWN_PREFIXES = (
    *("reward/", "completion/", "environment/", "tools/", "rollout/", "time/", "update/", "loss/", "clip/", "kl/"),
    *("mismatch/", "support/", "top_logprob/", "value/", "pass@", "ci_low/", "ci_high/", "eval/", "source/"),
)


def is_logged_by_reward(name: str) -> bool:
    return name not in _OWN_NAMES and not name.startswith(_OWN_PREFIXES)


def logged_name(name: str) -> str:
    """The key for a metric that a reward logs: its own name, as in TRL, unless that could be one of rollgrad's."""
    return name if is_logged_by_reward(name) else f"logged/{name}"


def k_of(name: str) -> int | None:
    """The k of a metric that is named pass@k."""
    match = re.fullmatch("pass@([1-9][0-9]{0,8})", name)
    return int(match[1]) if match else None


def of_source(source: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {f"source/{source}/{name}": value for name, value in metrics.items()}


def split_source(key: str) -> tuple[str | None, str]:
    """The source that a metric's key names, if any, and the rest of the key."""
    match = re.fullmatch("source/([^/]+)/(.+)", key)
    return (match[1], match[2]) if match else (None, key)
