"""Walks raw configuration data alongside the schema."""

from collections.abc import Callable, Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from rollgrad.config.section import Kind, Section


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
    if not isinstance(raw, dict):
        # Shorthand for {function: ...}; anything else is left for validation to refuse.
        return change(Kind.FUNCTION, raw) if isinstance(raw, str) and "function" in section.model_fields else raw
    fields = fields_of(section)
    return {name: _map_field(fields[name], x, change) if name in fields else x for name, x in raw.items()}


def _map_field(field: FieldInfo, value: Any, change: Callable[[Kind, Any], Any]) -> Any:
    if value is None:
        return None
    if inner := section_in(field):
        if container_of(field) is dict:
            return {k: map_marked(inner, x, change) for k, x in value.items()} if isinstance(value, dict) else value
        if isinstance(value, list | tuple):
            return [map_marked(inner, item, change) for item in value]
        return map_marked(inner, value, change)
    kind = next((x for x in (*field.metadata, *annotation_parts(field.annotation)) if isinstance(x, Kind)), None)
    if kind is not None and container_of(field) is tuple and isinstance(value, list | tuple):
        return [change(kind, item) for item in value]
    return value if kind is None else change(kind, value)


def annotation_parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from annotation_parts(argument)
