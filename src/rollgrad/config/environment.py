"""The `environment` section."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, field_validator, model_validator

from rollgrad.config.section import Count, Function, Positive, Section, Whole, as_list

AGENTS_AT_ONCE = 128  # by default. Each may hold a thread and a few of the usual 1,024 file descriptors


def _or_with_schema(value: Any, validate: Any) -> Any:
    if not isinstance(value, Mapping):
        return validate(value)
    # The handler may also stand among the schema's own keys.
    schema = value.get("schema", {name: item for name, item in value.items() if name != "handler"})
    function = schema.get("function", schema) if isinstance(schema, Mapping) else None
    if "handler" not in value or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("expected a function, or {schema: {name: ..., parameters: ...}, handler: file.py:function}.")
    try:
        return {"schema": json.loads(json.dumps(schema)), "handler": validate(value["handler"])}
    except TypeError as error:
        raise ValueError(f"the schema is not JSON: {error}.") from None


class EnvironmentConfig(Section):
    function: Function | None = None
    """`file.py:Class` or a factory function, for an object with `reset`, and `step` or methods that are tools."""
    agent: Function | None = None
    """An [agent](agents.md): a function that plays one episode through an OpenAI-compatible endpoint."""
    args: dict[str, Any] = Field(default={})
    """Keyword arguments for that class, function or agent."""
    tools: Annotated[tuple[Annotated[Function, WrapValidator(_or_with_schema)], ...], BeforeValidator(as_list)] = ()
    """Tools that the model may call, each as `file.py:function`, or as `{schema: ..., handler: file.py:function}`."""
    max_turns: Count = 8
    """The maximum number of replies per episode. `sampling.max_new_tokens` limits all replies plus observations."""
    max_turn_tokens: Count | None = None
    """The maximum length of one reply, in tokens. A reply truncated here ends the episode, but not an agent's."""
    timeout: Annotated[Positive, Field(le=86_400)] | None = None
    """Seconds allowed for each call to a method of the environment, a tool or the agent."""
    concurrency: Annotated[Count, Field(le=2**20)] | None = None
    """How many episodes may be under way at once. Above 1, sync code runs in threads. null: all; with an agent, 128."""
    retries: Annotated[Whole, Field(le=100)] = 0
    """How many more times to call a method of the environment, or the agent, after it has raised."""
    on_error: Literal["stop", "unscored"] = "stop"
    """What follows when such a call has raised every time: the run stops, or only that episode is left unscored."""

    @property
    def plays(self) -> bool:
        """Whether the user's code leads the episodes, and so may make their prompts and give their rewards."""
        return self.function is not None or self.agent is not None

    @property
    def enabled(self) -> bool:
        return self.plays or bool(self.tools)

    @property
    def uses_threads(self) -> bool:
        return (self.concurrency or 1) > 1

    @field_validator("function", mode="wrap")
    @classmethod
    def _or_instance(cls, value: Any, validate: Any) -> Any:
        return value if hasattr(value, "step") or hasattr(value, "reset") else validate(value)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.agent is not None and (keys := self.changed("function", "tools")):
            raise ValueError(f"an `agent` runs its own tools and environment. Remove `{keys[0]}`, or the agent.")
        if not self.plays and self.args:
            raise ValueError("`args` are for the environment's class. Name it in `function`, or remove them.")
        limits = "max_turns", "max_turn_tokens", "timeout", "concurrency", "retries", "on_error"
        if not self.enabled and (keys := self.changed(*limits)):
            raise ValueError(
                f"`{keys[0]}` needs an environment. Set `function` or `tools`, or an `agent`, or remove it."
            )
        if not self.plays and (keys := self.changed("retries", "on_error")):
            raise ValueError(f"`{keys[0]}` does not apply to tools, whose errors go to the model. Remove it.")
        return self
