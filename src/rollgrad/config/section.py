"""The base class and field types of the config's sections, and functions that walk the schema."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator
from pydantic.fields import FieldInfo

_SMALLEST, _LARGEST = 1e-38, 3.4e38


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


def _fits_float32(value: float) -> float:
    """Training computes in float32, where any other number would be infinite or 0."""
    if abs(value) > _LARGEST:
        raise ValueError(f"{value:g} is beyond the limit of {_LARGEST:g}. Use a smaller number.")
    if 0 < abs(value) < _SMALLEST:
        raise ValueError(f"{value:g} is nearer to 0 than the limit of {_SMALLEST:g}. Use a larger number.")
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


Number = Annotated[float, BeforeValidator(_not_a_bool), AfterValidator(_fits_float32)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Whole = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=0, le=2**63 - 1)]
Count = Annotated[int, BeforeValidator(_not_a_bool), Field(ge=1, le=2**63 - 1)]
Seconds = Annotated[Positive, Field(le=10**9)]  # a socket's timeout overflows not far above
Function = Annotated[str | Callable[..., Any], PlainValidator(_function), Kind.FUNCTION]
Model = Annotated[Any, PlainValidator(_model), Kind.MODEL]
Data = Annotated[Any, Kind.DATA]
FilePath = Annotated[str, Field(min_length=1), Kind.PATH]


def fields_of(section: type[Section]) -> dict[str, FieldInfo]:
    """By the names that users write."""
    return {field.alias or name: field for name, field in section.model_fields.items()}


def section_in(field: FieldInfo) -> type[Section] | None:
    """The section that a field holds, alone or as the items of a list or mapping."""
    return next((x for x in annotation_parts(field.annotation) if isinstance(x, type) and issubclass(x, Section)), None)


def container_of(field: FieldInfo) -> type | None:
    """`tuple` or `dict` for a field with several values."""
    origin = get_origin(field.annotation)
    return origin if origin in (tuple, dict) else None


def all_keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, sections before their keys."""
    for name, field in fields_of(section).items():
        yield prefix + name, field
        if inner := section_in(field):
            suffix = "[]." if container_of(field) is tuple else ".<name>." if container_of(field) else "."
            yield from all_keys(inner, prefix + name + suffix)


def map_marked(section: type[Section], raw: Any, change: Callable[[Kind, Any], Any]) -> Any:
    """A copy of `raw` in which `change` has been applied to the value of every key that has a `Kind`."""
    if isinstance(raw, Section):
        raw = {field.alias or name: getattr(raw, name) for name, field in type(raw).model_fields.items()}
    if "source" in section.model_fields and type(raw) is not dict and raw is not None:
        raw = {"source": raw}  # spelt out, so that an override of its weight merges with it
    if not isinstance(raw, dict):
        # Shorthand for {function: ...}; anything else is left for validation to refuse.
        return change(Kind.FUNCTION, raw) if isinstance(raw, str) and "function" in section.model_fields else raw
    fields = fields_of(section)
    return {name: _map_field(fields[name], x, change) if name in fields else x for name, x in raw.items()}


def _map_field(field: FieldInfo, value: Any, change: Callable[[Kind, Any], Any]) -> Any:
    if value is None:
        return None
    if (inner := section_in(field)) and (type(value) is dict or Kind.DATA not in field.metadata):
        if container_of(field) is dict:
            return {k: map_marked(inner, x, change) for k, x in value.items()} if isinstance(value, dict) else value
        if isinstance(value, list | tuple):
            return [map_marked(inner, item, change) for item in value]
        return map_marked(inner, value, change)
    kind = next((x for x in (*field.metadata, *annotation_parts(field.annotation)) if isinstance(x, Kind)), None)
    if kind is not None and container_of(field) is tuple and isinstance(value, list | tuple):
        return [_map_value(kind, item, change) for item in value]
    return value if kind is None else _map_value(kind, value, change)


def _map_value(kind: Kind, value: Any, change: Callable[[Kind, Any], Any]) -> Any:
    if kind is Kind.FUNCTION and isinstance(value, dict) and "handler" in value:  # a tool with its schema
        return value | {"handler": change(kind, value["handler"])}
    return change(kind, value)


def annotation_parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from annotation_parts(argument)
