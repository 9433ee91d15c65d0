"""The `data` and `rewards` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollgrad.config.section import Count, Data, Function, Model, Number, Positive, Section


class DataConfig(Section):
    train: Data = None
    """The prompts to train on: a .jsonl, .json, .csv, .tsv or .parquet file, a hub data set or a task's name."""
    eval: Data = None
    """Held-out prompts, scored before and after training."""
    prompt_column: str = "prompt"
    """A string in it is used as it is; a list of messages goes through the chat template."""
    prompt_template: str | None = None
    """Builds the prompt from columns, as in `Solve: {question}`, in the place of `prompt_column`."""
    system_prompt: str | None = None
    """The system message of each prompt that has none."""
    chat: bool | None = None
    """Whether a string prompt becomes a user's message. null: only with `prompt_template` or `system_prompt`."""
    encoding: str | None = None
    """Of text files that are neither UTF-8 nor UTF-16, such as `cp1252`."""
    options: dict[str, Any] = Field(default={})
    """The settings of a reasoning-gym task, such as `{size: 50000, max_animals: 3}`."""
    too_long: Literal["error", "drop"] = "error"
    """What to do with a prompt that leaves no room for `sampling.max_new_tokens` in the model's context."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError(f"there is no encoding {value!r}. Try cp1252, latin-1 or shift_jis.") from None
        return value

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.system_prompt is not None and self.chat is False:
            raise ValueError("a system prompt needs a chat. Remove `system_prompt` or `chat: false`.")
        return self


class RewardConfig(Section):
    """One reward: a function or a reward model. A bare string or function stands for `{function: ...}`."""

    function: Function | None = None
    """`file.py:function`, `module:function` or a built-in name."""
    args: dict[str, Any] = Field(default={})
    """Further keyword arguments for the function."""
    timeout: Annotated[Positive, Field(le=86_400)] | None = None
    """Seconds for each completion. The function then runs in worker processes, on one completion at a time."""
    workers: Annotated[Count, Field(le=256)] = 4
    """With `timeout`: how many completions are scored at once."""
    model: Model | None = None
    """A sequence classifier, as a hub id or folder."""
    tokenizer: Model | None = None
    """The classifier's tokenizer, as a hub id or folder. null: its own."""
    label: str | int | None = None
    """The classifier's label whose probability is the reward. Leave it out for a model with one output."""
    weight: Number = 1.0
    """Its factor in the sum of the rewards."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """Its name in the metrics. null: the function's or the model's."""

    @field_validator("tokenizer", mode="wrap")
    @classmethod
    def _or_loaded(cls, value: Any, validate: Any) -> Any:
        return value if hasattr(value, "convert_ids_to_tokens") else validate(value)

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if hasattr(value, "state_dict") and hasattr(value, "config"):  # a loaded model is callable too
            return {"model": value}
        return {"function": value} if isinstance(value, str) or callable(value) else value

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.function is None) == (self.model is None):
            raise ValueError("a reward has either `function` or `model`. Give exactly one.")
        if self.function is not None and (keys := self.changed("label", "tokenizer")):
            raise ValueError(f"`{keys[0]}` belongs to a reward model. Remove it, or give `model` for `function`.")
        if self.model is not None and (keys := self.changed("args", "timeout", "workers")):
            raise ValueError(f"`{keys[0]}` belongs to a reward function, not a reward model. Remove it.")
        if self.timeout is None and self.changed("workers"):
            raise ValueError("only a function with a `timeout` runs in workers. Give one, or remove `workers`.")
        return self
