"""What a run reads before it loads any weights, so that a mistake in it shows within seconds."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.data import Rows, encode_prompts, read_rows
from rollgrad.engines.replay import Replay
from rollgrad.errors import UserError
from rollgrad.records import Prompt
from rollgrad.rewards import Rewards
from rollgrad.rollouts.episodes import Dialogues

TRAIN, EVAL = "data.train", "data.eval"
_SUMMED = (
    "pass@k counts a sample as a success when the sum of all its rewards is above 0, which a bonus for format or a "
    "penalty for length can decide. Name the reward for a right answer in eval.rewards, or set eval.threshold."
)

log = logging.getLogger(__name__)


class Inputs:
    """`rows` and `rewards` have an entry for each of TRAIN and EVAL that is in use."""

    def __init__(self, config: Config, *, training: bool, is_rank_zero: bool) -> None:
        self.config, self.samplings = config, {TRAIN: config.sampling, EVAL: config.eval_sampling}
        replays = training and config.rollout.engine == "replay"
        with ExitStack() as stack:
            self.replay = stack.enter_context(closing(Replay(Path(config.rollout.path or "")))) if replays else None
            self.rows: dict[str, Rows] = {}
            if training and not replays:
                self.rows[TRAIN] = read_rows(config.data.train, config.data, TRAIN)
            if config.evaluates:
                self.rows[EVAL] = read_rows(config.data.eval, config.data, EVAL)

            self.dialogues = None
            if self.rows and config.environment.enabled:
                self.dialogues = stack.enter_context(closing(Dialogues(config.environment)))
            self.rewards: dict[str, Rewards] = {}
            loaded: dict[str, Rewards] = {}
            for key, rows in self.rows.items():
                own = key == EVAL and config.eval.rewards
                name, specs = ("eval.rewards", config.eval.rewards) if own else ("rewards", config.rewards)
                if name not in loaded:  # only the first rank calls them
                    made = Rewards(
                        specs if is_rank_zero else (), key=name, trust_remote_code=config.model.trust_remote_code
                    )
                    loaded[name] = stack.enter_context(closing(made))
                if key == EVAL and is_rank_zero and len(specs) > 1 and config.eval.threshold == 0:
                    log.warning(_SUMMED)
                self.rewards[key] = loaded[name]
                self.rewards[key].check_columns(rows.columns)
                if self.dialogues:
                    self.dialogues.check_columns(rows.columns)
            self._resources = stack.pop_all()

    def prompts(self, tokenizer: Any, context: int | None) -> dict[str, Sequence[Prompt]]:
        if self.rows and tokenizer is None:
            raise UserError("model.name comes with no tokenizer. Set model.tokenizer, or from Python tokenizer=.")
        if self.dialogues:
            self.dialogues.use(tokenizer)
        return {key: self._encode(key, tokenizer, context) for key in self.rows}

    def _encode(self, key: str, tokenizer: Any, context: int | None) -> Sequence[Prompt]:
        new_tokens = self.samplings[key].max_new_tokens
        if context is not None and new_tokens >= context:
            raise UserError(
                f"sampling.max_new_tokens is {new_tokens:,}, and the model takes {context:,} tokens with the prompt. "
                "Lower it."
            )
        room = None if context is None else context - new_tokens
        tools = self.dialogues.tool_format.present if self.dialogues and self.dialogues.tool_format else None
        return encode_prompts(self.rows[key], tokenizer, self.config.data, key, max_prompt_tokens=room, tools=tools)

    def close(self) -> None:
        self._resources.close()
