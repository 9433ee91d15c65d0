"""Compares a run's stored settings with new ones, and says which may change when it resumes.

The rule: a key may change if it applies one step at a time, as a rate, a size, a limit or a penalty does. The other
keys say what is trained, on what, for what and by which estimator, or describe steps that are already done.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from rollgrad.config import Config
from rollgrad.config.saving import flatten
from rollgrad.config.section import Section, container_of, fields_of, section_in
from rollgrad.errors import brief

# They set a run's length, its logging or its use of the machine, not what it learns.
_OPERATIONAL = (
    "steps",
    "passes",
    "out",
    "callbacks",
    "callbacks[]",
    "checkpoint",
    "eval",
    "log",
    "parallel",
    "data.eval",
    "model.device",
    "model.activation_checkpointing",
    "model.trust_remote_code",
    "rewards[].name",
    "rewards[].workers",
    "environment.concurrency",
    "rollout.save",
    "rollout.cache_gb",
    "rollout.vllm",
    "update.micro_batch_tokens",
    "update.offload",
)
TIMEOUTS = ("rewards[].timeout", "environment.timeout")
# They change what the later steps learn. Every key that a message advises in the middle of a run belongs here.
_TUNABLE = (
    *TIMEOUTS,
    "algorithm",  # only a name: the keys that it sets are judged one by one
    "sampling",
    "model.dtype",
    "data.too_long",
    "data.train.*.weight",
    "rewards[].weight",
    *(f"rewards[].args.{key}" for key in ("base_url", "api_key_env", "concurrency", "retries", "timeout")),  # a judge's
    *(f"environment.{key}" for key in ("max_turns", "max_turn_tokens", "retries", "on_error")),
    *(f"rollout.{key}" for key in ("prompts", "group_size", "resample", "curriculum", "max_staleness", "precision")),
    *(f"update.{key}" for key in ("lr", "value_lr", "betas", "weight_decay", "max_grad_norm", "minibatches", "epochs")),
    *(f"objective.{key}" for key in ("anchors", "correction", "entropy_bonus", "simko", "train_truncated", "views")),
    "objective.routing_replay",
    "objective.router_aux_loss_coef",
    "objective.advantage.value_coef",
    "objective.terms[].coef",
)
CODE = "the code of "  # with a function's key after it, the key of its digest
_IN_SOURCE = re.compile(r"^data\.train\.[^.]+\.(rewards)?")  # a source's rewards are judged as `rewards` are
# After a change to one of these keys, or to the code that it names, earlier values measure something else.
REWARD_KEY = re.compile(
    r"(the code of )?((data\.train\.[^.]+\.)?rewards(\[\d+\])?($|\.(function|name|weight))"
    r"|environment\.(function|agent))"
)
HELD_OUT_KEY = re.compile(r"(the code of )?(eval\.(rewards|threshold|sampling|problems)|data\.eval)")


@dataclass(frozen=True)
class Change:
    """A setting, or the user's code, that has another value in the steps after `step`."""

    step: int
    key: str
    before: Any
    after: Any

    def is_under(self, *keys: str) -> bool:
        key = re.sub(r"\[\d+\]", "[]", _IN_SOURCE.sub(lambda found: found[1] or "data.train.*.", self.key)) + "."
        return key.startswith(tuple(f"{each}." for each in keys))

    @property
    def is_code(self) -> bool:
        return self.key.startswith(CODE)

    @property
    def affects_training(self) -> bool:
        return not self.is_under(*_OPERATIONAL)

    @property
    def is_another_experiment(self) -> bool:
        return not (self.is_code or self.is_under(*_OPERATIONAL, *_TUNABLE))

    def __str__(self) -> str:
        if self.is_code:
            return f"{self.key} has changed"
        return f"{self.key} has changed from {brief(self.before)} to {brief(self.after)}"


def settings_of(stored: Any) -> dict[str, Any]:
    """A stored config by dotted key. A key that is newer than the run counts as having had its default."""
    return flatten(_with_defaults(Config, stored))


def compare(before: Mapping[str, Any], after: Mapping[str, Any], step: int) -> list[Change]:
    changes = (Change(step, key, before.get(key), after.get(key)) for key in {**after, **before})
    return [change for change in changes if _differs(change)]


def _differs(change: Change) -> bool:
    before, after = change.before, change.after
    if change.is_code:  # digests are comparable only if both exist, and one version of Python made them
        return bool(before and after) and before != after and before.split()[0] == after.split()[0]
    # An empty list or mapping has a key of its own, which one with entries lacks.
    return before != after and not all(value in (None, [], {}) for value in (before, after))


def _with_defaults(section: type[Section], stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    filled = dict(stored)
    for name, field in fields_of(section).items():
        value, inner = stored.get(name), section_in(field)
        if name not in stored and not field.is_required():
            filled[name] = to_jsonable_python(field.get_default(call_default_factory=True), by_alias=True)
        elif inner and isinstance(value, list):
            filled[name] = [_with_defaults(inner, item) for item in value]
        elif inner and isinstance(value, dict) and container_of(field) is dict:
            filled[name] = {key: _with_defaults(inner, item) for key, item in value.items()}
        elif inner:
            filled[name] = _with_defaults(inner, value)
    return filled
