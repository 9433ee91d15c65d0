"""What all sections of the configuration share."""

from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, serialize_by_alias=True
    )

    def changed(self, *names: str) -> list[str]:
        """Those of the named keys that differ from their defaults."""
        fields = type(self).model_fields
        return [fields[name].alias or name for name in names if getattr(self, name) != fields[name].default]


class Kind(Enum):
    """Marks a key that may hold a path, or from Python a live object."""

    PATH = "path"
    MODEL = "model"
    DATA = "data"
    FUNCTION = "function"


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, got {str(value).lower()}.")
    return value


def _function(value: Any) -> Any:
    if not (callable(value) or isinstance(value, str)):
        raise ValueError(f"expected file.py:function or module:function, got {value!r}.")
    return value


def _model(value: Any) -> Any:
    if not (hasattr(value, "state_dict") or (isinstance(value, str) and value.strip())):
        raise ValueError(f"expected a hub id or a folder, got {value!r}.")
    return value


def as_list(value: Any) -> Any:
    """Lets one item stand for a list of one, and null for an empty one."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


Number = Annotated[float, BeforeValidator(_not_a_bool)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=0)]
Count = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=1)]
Function = Annotated[str | Callable[..., Any], PlainValidator(_function), Kind.FUNCTION]
Model = Annotated[Any, PlainValidator(_model), Kind.MODEL]
Data = Annotated[Any, Kind.DATA]
FilePath = Annotated[str, Field(min_length=1), Kind.PATH]
