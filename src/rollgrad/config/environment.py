"""The `environment` section."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollgrad.config.section import Count, Function, Positive, Section, as_list


class EnvironmentConfig(Section):
    function: Function | None = None
    """`file.py:Class`, or a function: it makes an object with `reset` and `step` for each completion."""
    args: dict[str, Any] = Field(default={})
    """Keyword arguments for it."""
    tools: Annotated[tuple[Function, ...], BeforeValidator(as_list)] = ()
    """Functions that the model may call, each as `file.py:function` or `module:function`."""
    max_turns: Count = 8
    """The most replies in a completion. `sampling.max_new_tokens` bounds all of them, with their observations."""
    max_turn_tokens: Count | None = None
    """The longest single reply. One that is cut off there is the last of its completion."""
    timeout: Annotated[Positive, Field(le=86_400)] | None = None
    """Seconds for each call of `reset`, `step` or a tool."""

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
