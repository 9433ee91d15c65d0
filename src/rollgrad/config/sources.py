"""Resolves `data.train` and `data.eval` into sources, each with the keys and rewards that apply to it."""

from dataclasses import dataclass
from typing import Any

from rollgrad.config.data import OWN_DATA_KEYS, DataConfig, RewardConfig, SourceConfig

TRAIN, EVAL = "data.train", "data.eval"


@dataclass(frozen=True)
class Source:
    """One data set of a mixture, one held-out set, or all of the data if it has no names."""

    split: str  # TRAIN or EVAL
    name: str | None
    rows: Any  # what the user gave: files, a data set, a task or a list. None if an environment makes the prompts
    data: DataConfig
    rewards: tuple[RewardConfig, ...]
    rewards_key: str  # where the config has those
    weight: float = 1.0

    @property
    def key(self) -> str:
        return self.split if self.name is None else f"{self.split}.{self.name}"


def resolve_sources(
    data: DataConfig, split: str, rewards: tuple[RewardConfig, ...], eval_rewards: tuple[RewardConfig, ...] = ()
) -> list[Source]:
    """A held-out set falls back on `eval_rewards`, and then on the training source of its name, if there is one."""
    given, sources = data.train if split == TRAIN else data.eval, []
    twins = data.train if split == EVAL and type(data.train) is dict else {}
    for name, own in given.items() if type(given) is dict else [(None, SourceConfig.model_construct(source=given))]:
        twin = twins.get(name)
        choices = [
            (f"{split}.{name}.rewards", own.rewards),
            ("eval.rewards", eval_rewards),
            (f"{TRAIN}.{name}.rewards", twin.rewards if twin else ()),
        ]
        key, chosen = next(((key, each) for key, each in choices if each), ("rewards", rewards))
        settings = _overridden(_overridden(data, twin) if twin else data, own)
        sources.append(Source(split, name, own.source, settings, chosen, key, own.weight))
    return sources


def _overridden(data: DataConfig, source: SourceConfig) -> DataConfig:
    own = {key: value for key in OWN_DATA_KEYS if (value := getattr(source, key)) is not None}
    if "prompt_column" in own:
        own.setdefault("prompt_template", None)
    if own.get("system_prompt") == "" or own.get("chat") is False:
        own["system_prompt"] = None
    elif "system_prompt" in own and data.chat is False:
        own.setdefault("chat", True)
    for key in own.keys() & {"chat_template_kwargs", "options"}:
        own[key] = getattr(data, key) | own[key]
    return data.model_copy(update=own)
