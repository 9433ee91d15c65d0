"""Loads all that a run reads before the policy's weights, so that a mistake in it shows within seconds."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rollgrad.config import Config
from rollgrad.config.schema import MAX_STEPS, ModelConfig
from rollgrad.config.sources import EVAL, TRAIN, Source
from rollgrad.data import Mixture, Rows, encode_prompts, read_rows
from rollgrad.data.chat_template import ChatTemplate
from rollgrad.data.tokenization import Prompts
from rollgrad.engines.replay import Replay
from rollgrad.environments.agents.agent import Agent
from rollgrad.environments.environment import Environment
from rollgrad.environments.setup import EpisodeSetup
from rollgrad.environments.tools import Tools
from rollgrad.errors import UserError
from rollgrad.models.loading import load_tokenizer
from rollgrad.preflight.processor import is_processor, load_processor, takes_images, with_processor_template
from rollgrad.rewards import Rewards
from rollgrad.rewards.arguments import ENVIRONMENTS
from rollgrad.rollouts.episodes import EpisodeRunner

_SUMMED = (
    "pass@k counts a sample as a success when the sum of all its rewards is above 0, which a bonus for format or a "
    "penalty for length can decide. Name the reward for a right answer in eval.rewards, or set eval.threshold."
)

log = logging.getLogger(__name__)


class Inputs:
    """The data, the user's code and the tokenizer.

    `sources` and `rows` are by each source's key, which is TRAIN or EVAL for data without names. So are `rewards`, of
    the sources that are sampled from.
    """

    def __init__(self, config: Config, *, training: bool, is_rank_zero: bool, started: datetime | None = None) -> None:
        """`started` is the time that the chat template reads, for the whole run. None: now."""
        self.config, self.sampling = config, {TRAIN: config.sampling, EVAL: config.eval_sampling}
        self.replay: Replay | None = None
        self.episodes: EpisodeRunner | None = None
        sources: list[Source] = []
        settings, samples = config.environment, (training and config.rollout.engine != "replay") or config.evaluates
        environment = Environment(settings) if samples and settings.function is not None else None
        agent = Agent(settings) if samples and settings.agent is not None else None
        read = partial(self._read, needs_prompts=player.needs_prompt if (player := environment or agent) else True)
        with ExitStack() as stack:
            if training and config.rollout.engine == "replay":
                self.replay = stack.enter_context(closing(Replay(Path(config.rollout.path or ""), keep=is_rank_zero)))
                self.config = _with_replayed_steps(config, self.replay)
            elif training:
                sources += config.training_sources
            if config.evaluates:
                sources += config.held_out_sources
            self.sources = {source.key: source for source in sources}
            self.rows: dict[str, Rows] = {source.key: read(source) for source in sources}

            tools = Tools(settings.tools if self.rows else ())
            self.rewards = self._load_rewards(stack, is_rank_zero)
            for key, rewards in self.rewards.items():
                rewards.check_rows(rows := self.rows[key], key, has_environments=environment is not None)
                if agent:
                    agent.check_rows(rows, key)
                if environment:
                    environment.check_columns(rows.columns)
                    if not (self.sources[key].rewards or config.distills):
                        environment.check_has_reward()

            self.tokenizer: Any = _load_tokenizer(config.model)
            if self.rows and self.tokenizer is None:
                raise UserError("model.name comes with no tokenizer. Set model.tokenizer, or from Python tokenizer=.")
            self.processor: Any | None = self._load_processor()  # None if the run has no images
            renderer = with_processor_template(self.tokenizer, self.processor, config.model) if self.rows else None
            self._template = ChatTemplate(renderer, config.data.chat_template_kwargs, started)
            if agent and not self._template.source:
                raise UserError(
                    "environment.agent needs a chat template, and the tokenizer has none. Use an instruct model."
                )
            if self.rows and settings.enabled:
                sizes = {digest: size for rows in self.rows.values() for digest, size in rows.image_sizes.items()}
                setup = EpisodeSetup(settings, environment, tools, self._template, config.data, self.processor, sizes)
                self.episodes = stack.enter_context(closing(EpisodeRunner(setup, agent, self._wish_for_environments())))
            self._resources = stack.pop_all()

    def prompts(self, context_length: int | None) -> dict[str, Mixture]:
        """The encoded prompts of each of TRAIN and EVAL that is in use, checked against the model's context length."""
        parts: dict[str, list[Prompts]] = {}
        for source in self.sources.values():
            parts.setdefault(source.split, []).append(self._encode(source, context_length))
        return {split: Mixture(each, shares_batches=split == TRAIN) for split, each in parts.items()}

    def rewards_by_source(self, split: str) -> dict[str | None, Rewards]:
        """It is empty if nothing of this split is sampled."""
        return {self.sources[key].name: each for key, each in self.rewards.items() if self.sources[key].split == split}

    def count_steps(self, prompts: Mapping[str, Mixture]) -> None:
        """Gives `config` the number of steps that its `passes` take."""
        config = self.config
        if config.passes is None or TRAIN not in prompts:
            return
        rows = sum(len(prompts[TRAIN].parts[source.name]) for source in config.training_sources if source.weight)
        steps = max(math.ceil(round(config.passes * rows / config.rollout.prompts, 6)), 1)
        if "steps" in config.model_fields_set:
            if steps != config.steps:
                log.warning(f"passes has no effect beside steps={config.steps}. Remove `steps` to train for {steps:,}.")
            return
        if steps > MAX_STEPS:
            raise UserError(
                f"passes={config.passes:g} takes {steps:,} steps, and the limit is {MAX_STEPS:,}. Lower it."
            )
        self.config = config.model_copy(update={"steps": steps})
        for rewards in self.rewards.values():
            rewards.max_steps = steps

    def close(self) -> None:
        self._resources.close()

    def _is_sampled(self, source: Source) -> bool:
        return not self.config.objective.is_supervised or (source.split == EVAL and bool(source.rewards))

    def _read(self, source: Source, *, needs_prompts: bool) -> Rows:
        """With no data, empty rows stand for the problems that the environment or agent makes."""
        config, key = self.config, source.key
        if source.rows is not None:
            sees = partial(takes_images, config.model.name)
            shown: Literal["required", "optional"] | None = None
            if config.objective.is_supervised:
                shown = "optional" if self._is_sampled(source) else "required"
            return read_rows(source.rows, source.data, key, sees, needs_prompts=needs_prompts, demonstrations=shown)
        if keys := config.data.changed("prompt_column", "prompt_template"):
            raise UserError(f"data.{keys[0]} needs rows to read. Set {key}, or remove it.")
        problems = (source.split == EVAL and config.eval.problems) or 1
        return read_rows([{}] * problems, config.data, key, needs_prompts=False)

    def _wish_for_environments(self) -> Literal["named", "offered"] | None:
        """Whether rewards get the instances. They cannot with staleness, as a checkpoint would have to hold them."""
        keys = [key for key in self.rewards if ENVIRONMENTS not in self.rows[key].columns]
        wishes = {self.rewards[key].wish_for_environments for key in keys if self.config.environment.function}
        if "named" in wishes and self.config.rollout.max_staleness:
            raise UserError(
                "A reward takes `environments`, which are gone after a resume with rollouts in flight. Set "
                "rollout.max_staleness=0, or return the reward from the environment's `get_reward`."
            )
        if "named" in wishes:
            return "named"
        return "offered" if "offered" in wishes and not self.config.rollout.max_staleness else None

    def _load_processor(self) -> Any | None:
        kwargs = self.config.data.processor_kwargs
        firsts = [f"{key} {x.where(at)}" for key, x in self.rows.items() if (at := x.first_with_images) is not None]
        if self.replay and self.replay.first_with_images:
            firsts.insert(0, self.replay.first_with_images)
        if firsts:
            processor = load_processor(self.config.model, self.tokenizer, kwargs, firsts[0])
            if self.replay:
                self.replay.check_images(processor)
            return processor
        if kwargs:
            log.warning("data.processor_kwargs has no effect, as no row has an image. Images go in the column images.")
        return None

    def _load_rewards(self, resources: ExitStack, is_rank_zero: bool) -> dict[str, Rewards]:
        config, loaded = self.config, dict[str, Rewards]()
        sampled = list(filter(self._is_sampled, self.sources.values()))
        for source in sampled:
            if source.rewards_key not in loaded:
                rewards = Rewards(
                    source.rewards if is_rank_zero else (),  # no other rank calls them
                    key=source.rewards_key,
                    trust_remote_code=config.model.trust_remote_code,
                    max_steps=config.steps,
                    max_new_tokens=config.sampling.max_new_tokens,
                )
                loaded[source.rewards_key] = resources.enter_context(closing(rewards))
        if config.eval.threshold == 0 and any(each.split == EVAL and len(each.rewards) > 1 for each in sampled):
            log.warning(_SUMMED)
        return {source.key: loaded[source.rewards_key] for source in sampled}

    def _encode(self, source: Source, context: int | None) -> Prompts:
        new_tokens = self.sampling[source.split].max_new_tokens if self._is_sampled(source) else None
        if context is not None and new_tokens is not None and new_tokens >= context:
            raise UserError(
                f"sampling.max_new_tokens is {new_tokens:,}, and the model takes {context:,} tokens with the prompt. "
                "Lower it."
            )
        template, kwargs = self._template, source.data.chat_template_kwargs
        if kwargs != template.kwargs:
            template = ChatTemplate(template.tokenizer, kwargs, template.started)
        return encode_prompts(
            self.rows[source.key],
            self.tokenizer,
            source.data,
            source.key,
            max_prompt_tokens=None if context is None or new_tokens is None else context - new_tokens,
            template=template,
            tools=self.episodes.setup.shown_tools if self.episodes else None,
            may_become_chats=self.config.environment.plays,
            processor=self.processor,
            source=source.name,
            context_length=context,
        )


def _load_tokenizer(settings: ModelConfig) -> Any | None:
    if settings.tokenizer is None:
        return load_tokenizer(settings.name, "model.name", settings.trust_remote_code)
    if is_processor(settings.tokenizer):
        return settings.tokenizer.tokenizer
    tokenizer = load_tokenizer(settings.tokenizer, "model.tokenizer", settings.trust_remote_code)
    if tokenizer is None:
        raise UserError(f"model.tokenizer: {settings.tokenizer} holds no tokenizer. Name a model that has one.")
    return tokenizer


def _with_replayed_steps(config: Config, replay: Replay) -> Config:
    """Unless `steps` is given, a replay runs to the end of its file."""
    last = replay.last_step
    if "steps" not in config.model_fields_set:
        return config.model_copy(update={"steps": last})
    if config.steps > last:
        raise UserError(f"steps is {config.steps}, and {replay.path} ends at step {last}. Set steps={last}.")
    return config
