"""The `environment` section."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollgrad.config.section import Count, Function, Positive, Section, as_list


class EnvironmentConfig(Section):
    function: Function | None = None
    """`file.py:Class` or a factory function. It creates an object with `reset` and `step` for each episode."""
    args: dict[str, Any] = Field(default={})
    """Keyword arguments for that class or function."""
    tools: Annotated[tuple[Function, ...], BeforeValidator(as_list)] = ()
    """Tools that the model may call, each as `file.py:function` or `module:function`."""
    max_turns: Count = 8
    """The maximum number of replies per episode. `sampling.max_new_tokens` limits all replies plus observations."""
    max_turn_tokens: Count | None = None
    """The maximum length of one reply, in tokens. A reply truncated at this limit ends the episode."""
    timeout: Annotated[Positive, Field(le=86_400)] | None = None
    """Seconds allowed for each call to `reset`, `step` or a tool."""

    @property
    def enabled(self) -> bool:
        return self.function is not None or bool(self.tools)

    @field_validator("function", mode="wrap")
    @classmethod
    def _or_instance(cls, value: Any, validate: Any) -> Any:
        return value if hasattr(value, "step") else validate(value)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.function is None and self.args:
            raise ValueError("`args` are for the environment's class. Name it in `function`, or remove them.")
        if not self.enabled and (keys := self.changed("max_turns", "max_turn_tokens", "timeout")):
            raise ValueError(f"`{keys[0]}` needs an environment. Set `function` or `tools`, or remove it.")
        return self
