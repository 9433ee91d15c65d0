"""The `data` and `rewards` sections."""

from typing import Any, Literal, Self

from pydantic import model_validator

from rollgrad.config.section import Data, Function, Model, Number, Section


class DataConfig(Section):
    train: Data = None
    """The prompts to train on: a file or a built-in task."""
    eval: Data = None
    """Held-out prompts, scored before and after training."""
    prompt_column: str = "prompt"
    """A string in it is used as it is; a list of messages goes through the chat template."""
    too_long: Literal["error", "drop"] = "error"
    """What to do with a prompt that leaves no room for `sampling.max_new_tokens` in the model's context."""


class RewardConfig(Section):
    """One reward: a function or a reward model. A bare string or function stands for `{function: ...}`."""

    function: Function | None = None
    """`file.py:function`, `module:function` or a built-in name."""
    model: Model | None = None
    """A sequence classifier, as a hub id or folder."""
    label: str | int | None = None
    """The classifier's label whose probability is the reward. Leave it out for a model with one output."""
    weight: Number = 1.0
    """Its factor in the sum of the rewards."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) or callable(value) else value

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.function is None) == (self.model is None):
            raise ValueError("a reward has either `function` or `model`. Give exactly one.")
        if self.function is not None and self.label is not None:
            raise ValueError("`label` belongs to a reward model. Remove it, or give `model` in place of `function`.")
        return self
