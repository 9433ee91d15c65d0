"""The JSON schema of a configuration file. pydantic's own would refuse the shorthand that files are written in."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from rollgrad.config.schema import Config
from rollgrad.config.section import Kind, Section, container_of, fields_of, section_in
from rollgrad.config.shorthand import SWITCHES, main_key, takes_one_for_a_list

Schema = dict[str, Any]

_NULL, _TEXT = {"type": "null"}, {"type": "string"}
_ROWS = {"type": ["string", "array", "null"]}
_TYPES = {bool: "boolean", int: "integer", str: "string", NoneType: "null", dict: "object"}
# A YAML 1.1 parser reads 1e-5 as a string.
_NUMBER = {"type": ["number", "string"], "pattern": r"^[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|inf)$"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def json_schema() -> Schema:
    definitions: Schema = {}
    top = _section(Config, definitions)
    top["properties"] = {name: each | {"anyOf": [*each["anyOf"], _NULL]} for name, each in top["properties"].items()}
    dotted: Schema = {rf"^({'|'.join(top['properties'])})\.": {}}  # such as `update.lr: 1e-5`
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "rollgrad configuration"}
    return header | top | {"patternProperties": dotted, "definitions": definitions}


def _section(section: type[Section], definitions: Schema) -> Schema:
    """No key is required, as an override may give it."""
    properties: Schema = {}
    for name, field in fields_of(section).items():
        properties[name] = {"anyOf": _forms(name, field, definitions)}
        if field.description:
            default = {} if field.is_required() else {"default": to_jsonable_python(field.default)}
            properties[name] |= {"description": field.description, **default}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _forms(name: str, field: FieldInfo, definitions: Schema) -> list[Schema]:
    if (inner := section_in(field)) is None:
        forms = _plain(field.annotation, field.metadata)
        if name == "tools":  # each may come with its schema
            forms[0]["items"]["anyOf"].append({"type": "object"})
        return [*forms, *forms[0]["items"]["anyOf"], _NULL] if takes_one_for_a_list(field) else forms
    if inner.__name__ not in definitions:
        definitions[inner.__name__] = _section(inner, definitions)
    container, forms = container_of(field), [{"$ref": f"#/definitions/{inner.__name__}"}]
    if key := main_key(name, inner, is_item=container is not None):
        forms += [form for form in _forms(key, inner.model_fields[key], definitions) if form.get("type") != "object"]
    if container is tuple:
        return [{"type": "array", "items": {"anyOf": forms}}, *forms, _NULL]
    if container is dict:
        named = {"type": "object", "additionalProperties": {"anyOf": [*forms, _NULL]}}
        return [named, _ROWS if Kind.DATA in field.metadata else _NULL]
    return forms + [{"type": "boolean"}] * (name in SWITCHES) + [_NULL] * (NoneType in get_args(field.annotation))


def _plain(annotation: Any, metadata: list[Any]) -> list[Schema]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        own = [x for each in arguments[1:] for x in (each.metadata if isinstance(each, FieldInfo) else [each])]
        return _plain(arguments[0], [*own, *metadata])
    if Kind.DATA in metadata:
        return [_ROWS]
    if Kind.MODEL in metadata or Kind.FUNCTION in metadata:
        return [_TEXT]
    if origin in (Union, UnionType):
        return [form for argument in arguments for form in _plain(argument, metadata)]
    if origin is Literal:
        return [{"enum": list(arguments)}]
    if origin is tuple:
        length = {} if Ellipsis in arguments else dict.fromkeys(("minItems", "maxItems"), len(arguments))
        return [{"type": "array", "items": {"anyOf": _plain(arguments[0], [])}, **length}]
    bounds = {key: getattr(each, name) for each in metadata for name, key in _BOUNDS.items() if hasattr(each, name)}
    return [(_NUMBER if annotation is float else {"type": _TYPES[origin or annotation]}) | bounds]
