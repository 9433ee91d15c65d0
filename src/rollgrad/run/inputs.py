"""What a run reads before it loads any weights, so that a mistake in it shows within seconds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.config.schema import SamplingConfig
from rollgrad.engines.replay import Replay
from rollgrad.errors import UserError
from rollgrad.records import Prompt
from rollgrad.rewards import Rewards
from rollgrad.tasks import Rows, encode_prompts, read_rows


class Inputs:
    def __init__(self, config: Config, *, training: bool, leads: bool) -> None:
        self.config = config
        replays = training and config.rollout.engine == "replay"
        self.replay = Replay(Path(config.rollout.path or "")) if replays else None
        self.rows: dict[str, Rows] = {}
        if training and not replays:
            self.rows["data.train"] = read_rows(config.data.train, config.data, "data.train")
        if config.data.eval is not None and config.rewards:
            self.rows["data.eval"] = read_rows(config.data.eval, config.data, "data.eval")
        # Only the first rank calls the rewards.
        self.rewards = Rewards(
            config.rewards if self.rows and leads else (), trust_remote_code=config.model.trust_remote_code
        )
        try:
            for rows in self.rows.values():
                self.rewards.check_columns(rows.columns)
        except BaseException:
            self.close()
            raise

    def prompts(self, tokenizer: Any, context: int | None) -> dict[str, Sequence[Prompt]]:
        """For each of `data.train` and `data.eval` that is in use."""
        samplings = {"data.train": self.config.sampling, "data.eval": self.config.eval_sampling}
        return {key: self._encode(key, tokenizer, samplings[key], context) for key in self.rows}

    def _encode(self, key: str, tokenizer: Any, sampling: SamplingConfig, context: int | None) -> Sequence[Prompt]:
        if tokenizer is None:
            raise UserError("model.name comes with no tokenizer. Set model.tokenizer, or from Python tokenizer=.")
        if context is not None and sampling.max_new_tokens >= context:
            raise UserError(
                f"sampling.max_new_tokens is {sampling.max_new_tokens:,}, and the model takes {context:,} tokens with "
                "the prompt. Lower it."
            )
        room = None if context is None else context - sampling.max_new_tokens
        return encode_prompts(self.rows[key], tokenizer, self.config.data, key, max_prompt_tokens=room)

    def close(self) -> None:
        self.rewards.close()
        if self.replay:
            self.replay.close()
