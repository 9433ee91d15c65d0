"""The `data` and `rewards` sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollgrad.config.section import Count, Data, Function, Model, Number, Positive, Section

# `apply_chat_template` keeps these for itself, or sets them, so they would never reach the template.
_NOT_TEMPLATE_KWARGS = re.compile(
    "messages|conversations?|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs|"
    "sanitize_control_tokens|padding|truncation|max_length|return_(tensors|dict|assistant_tokens_mask)"
)


def check_template_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in kwargs:
        if not isinstance(name, str) or _NOT_TEMPLATE_KWARGS.fullmatch(name):
            raise ValueError(f"{name} is not a setting of the chat template. Remove it.")
    return kwargs


class DataConfig(Section):
    train: Data = None
    """The training prompts: .jsonl, .json, .csv, .tsv or .parquet files or globs, a hub data set or a task."""
    eval: Data = None
    """Held-out prompts, evaluated before and after training."""
    prompt_column: str = "prompt"
    """The column that holds the prompt. A string is used unchanged; messages go through the chat template."""
    prompt_template: str | None = None
    """A template that builds the prompt from columns, such as `Solve: {question}`. It replaces `prompt_column`."""
    system_prompt: str | None = None
    """A system message, added to each prompt that does not have one."""
    chat: bool | None = None
    """Whether to turn string prompts into user messages. null: only with `prompt_template` or `system_prompt`."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Passed to the chat template, such as `{enable_thinking: false}`. A row's own column of this name overrides it."""
    processor_kwargs: dict[str, Any] = Field(default={})
    """Settings of a vision model's image processor, such as `{do_image_splitting: false}` or `{max_pixels: 200704}`."""
    final_assistant_message: Literal["continue", "drop"] | None = None
    """What to do with an assistant message that ends a prompt. null: continue it, and warn if it may be the answer."""
    encoding: str | None = None
    """The encoding of text files that are neither UTF-8 nor UTF-16, such as `cp1252`."""
    options: dict[str, Any] = Field(default={})
    """The settings of a reasoning-gym task, such as `{size: 50000, max_animals: 3}`."""
    too_long: Literal["error", "drop"] = "error"
    """What to do with a prompt that leaves no room for `sampling.max_new_tokens` in the context window."""

    _are_for_the_template = field_validator("chat_template_kwargs")(check_template_kwargs)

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
    """One reward: a function or a reward model. A bare string or function is shorthand for `{function: ...}`."""

    function: Function | None = None
    """A reward function: `file.py:function`, `module:function` or the name of a built-in reward."""
    args: dict[str, Any] = Field(default={})
    """Extra keyword arguments for the function."""
    columns: dict[str, str] = Field(default={})
    """Feeds an argument from another column, or from a field inside one: `{answer: reward_model.ground_truth}`."""
    timeout: Annotated[Positive, Field(le=86_400)] | None = None
    """Seconds allowed per completion. The function then runs in worker processes, on one completion per call."""
    workers: Annotated[Count, Field(le=256)] = 4
    """With `timeout`: the number of worker processes."""
    model: Model | None = None
    """A reward model: the hub id or folder of a sequence classifier."""
    tokenizer: Model | None = None
    """The hub id or folder of the reward model's tokenizer. null: the reward model's own."""
    label: str | int | None = None
    """The class label whose probability is the reward. Omit it for a model with a single output."""
    weight: Number = 1.0
    """This reward's weight in the sum."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """This reward's name in the metrics. null: the name of the function or model."""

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
        if self.model is not None and (keys := self.changed("args", "columns", "timeout", "workers")):
            raise ValueError(f"`{keys[0]}` belongs to a reward function, not a reward model. Remove it.")
        if both := sorted(self.args.keys() & self.columns.keys()):
            raise ValueError(f"`{both[0]}` is in both `args` and `columns`. Remove it from one.")
        if self.timeout is None and self.changed("workers"):
            raise ValueError("only a function with a `timeout` runs in workers. Give one, or remove `workers`.")
        return self
