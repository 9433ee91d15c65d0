"""The `data` and `rewards` sections."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    WrapValidator,
    field_validator,
    model_validator,
)

from rollgrad.config.data_names import FileList
from rollgrad.config.section import Count, Data, Function, Kind, Model, NonNegative, Number, Positive, Section, as_list

# `apply_chat_template` keeps these for itself, or sets them, so they would never reach the template.
_NOT_TEMPLATE_KWARGS = re.compile(
    "messages|conversations?|chat_template|add_generation_prompt|continue_final_message|tokenize|tokenizer_kwargs|"
    "sanitize_control_tokens|padding|truncation|max_length|return_(tensors|dict|assistant_tokens_mask)"
)
_NEEDS_A_CHAT = "a system prompt needs a chat. Remove `system_prompt` or `chat: false`."


def check_template_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in kwargs:
        if not isinstance(name, str) or _NOT_TEMPLATE_KWARGS.fullmatch(name):
            raise ValueError(f"{name} is not a setting of the chat template. Remove it.")
    return kwargs


def _is_an_encoding(value: str) -> str:
    try:
        "a".encode(value or "utf-8")
    except LookupError:
        raise ValueError(f"there is no encoding {value!r}. Try cp1252, latin-1 or shift_jis.") from None
    return value


Encoding = Annotated[str, AfterValidator(_is_an_encoding)]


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


class SourceConfig(Section):
    """One named data set. Anything but a mapping is shorthand for `{source: ...}`."""

    source: Data = None
    """The rows of one source of a [mixture](mixtures.md), in any form that `data.train` takes."""
    weight: NonNegative = 1.0
    """The source's share of the prompts is its weight over the sum of the weights, whatever its size."""
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(as_list)] = ()
    """The source's own rewards, in the same format as `rewards`, which they replace."""
    prompt_column: str | None = None
    """For this source, in the place of the key under `data`. So are the keys below."""
    prompt_template: str | None = None
    """See `data.prompt_template`."""
    completion_column: str | None = None
    """See `data.completion_column`."""
    system_prompt: str | None = None
    """See `data.system_prompt`. An empty string means none."""
    chat: bool | None = None
    """See `data.chat`."""
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(check_template_kwargs)] | None = None
    """Merged into `data.chat_template_kwargs`."""
    final_assistant_message: Literal["continue", "drop"] | None = None
    """See `data.final_assistant_message`."""
    encoding: Encoding | None = None
    """See `data.encoding`."""
    options: dict[str, Any] | None = None
    """Merged into `data.options`."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return value if type(value) is dict or isinstance(value, cls) else {"source": value}

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.source is None or type(self.source) is dict:
            raise ValueError("`source` must name its rows, as in {source: rows.jsonl, weight: 2}.")
        if self.system_prompt and self.chat is False:
            raise ValueError(_NEEDS_A_CHAT)
        return self


OWN_DATA_KEYS = tuple(key for key in SourceConfig.model_fields if key not in ("source", "weight", "rewards"))


def unnamed(sources: Any) -> list[Any]:
    """The rows of each source in a value of `data.train` or `data.eval`."""
    return [each.source for each in sources.values()] if type(sources) is dict else [sources]


def _named_or_any(value: Any, validate: Any) -> Any:
    """Only a plain dict is names. A `DatasetDict` is splits, of which the user must choose one."""
    if type(value) is not dict:
        return value
    named = {name: source for name, source in value.items() if source is not None}
    for name in named:
        if name in ("source", "weight", "rewards"):
            raise ValueError(f"each source needs a name of its own, as in {{math: {{{name}: ...}}}}.")
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
            raise ValueError(f"the name {name!r} goes into metric keys. Use letters, digits, _ and -, as a string.")
    return validate(named) if named else None


if TYPE_CHECKING:
    Sources = Any
else:
    Sources = Annotated[dict[str, SourceConfig], WrapValidator(_named_or_any), PlainSerializer(lambda x: x), Kind.DATA]


class DataConfig(Section):
    train: Sources = None
    """The training prompts: .jsonl, .json, .csv, .tsv or .parquet files, a hub data set, a task, or those by name."""
    eval: Sources = None
    """Held-out prompts, evaluated before and after training. Named sets take the keys of `data.train.<name>`."""
    prompt_column: str = "prompt"
    """The column that holds the prompt. A string is used unchanged; messages go through the chat template."""
    prompt_template: str | None = None
    """A template that builds the prompt from columns, such as `Solve: {question}`. It replaces `prompt_column`."""
    completion_column: str = "completion"
    """For [SFT](sft.md): the column that holds the demonstration. Without it, a chat's assistant turns are trained."""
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
    encoding: Encoding | None = None
    """The encoding of text files that are neither UTF-8 nor UTF-16, such as `cp1252`."""
    options: dict[str, Any] = Field(default={})
    """The settings of a reasoning-gym task, such as `{size: 50000, max_animals: 3}`."""
    too_long: Literal["error", "drop"] = "error"
    """What to do with a prompt that leaves no room for `sampling.max_new_tokens` in the context window."""

    _are_for_the_template = field_validator("chat_template_kwargs")(check_template_kwargs)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.system_prompt is not None and self.chat is False:
            raise ValueError(_NEEDS_A_CHAT)
        for key, named in (("train", self.train), ("eval", self.eval)):
            for name, source in named.items() if type(named) is dict else ():
                is_column = name in (self.prompt_column, "messages") or f"{{{name}}}" in (self.prompt_template or "")
                if is_column and isinstance(source.source, list | tuple) and not isinstance(source.source, FileList):
                    raise ValueError(f"`{key}` holds columns. Pass a list of rows, or a datasets.Dataset.")
        if type(self.train) is dict and not any(source.weight for source in self.train.values()):
            raise ValueError("every source of `train` has the weight 0. Raise one.")
        return self
