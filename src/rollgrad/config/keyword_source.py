"""Writes keywords.py from the schema: `python -m rollgrad.config.keyword_source | ruff format -`."""

import keyword
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from rollgrad.config.schema import Config
from rollgrad.config.section import Kind, Section, container_of, fields_of, section_in
from rollgrad.config.shorthand import ALIASES, SWITCHES, main_key, takes_one_for_a_list

_HEADER = '''\
# Generated from the schema by `make docs`.
"""The keywords of `train`, `evaluate` and `Trainer`, for editors and type checkers."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict


class Loaded(Protocol):
    """A model, a tokenizer, a processor or a peft config."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any: ...


class Dataset(Protocol):
    def with_format(self, *args: Any, **kwargs: Any) -> Any: ...


class TrainerCallback(Protocol):
    def on_step_end(self, *args: Any, **kwargs: Any) -> Any: ...


class Environment(Protocol):
    def reset(self, *args: Any, **kwargs: Any) -> Any: ...


Path = str | os.PathLike[str]
Function = str | Callable[..., Any]
Rows = Path | Sequence[Any] | Dataset
'''
_KINDS = {Kind.PATH: ["Path"], Kind.MODEL: ["Path", "Loaded"], Kind.DATA: ["Rows"], Kind.FUNCTION: ["Function"]}
# The objects that a key's validator takes beside its annotated type.
_OBJECTS = {
    "ModelConfig.lora": "Loaded",
    "CallbackConfig.function": "TrainerCallback",
    "EnvironmentConfig.function": "Environment",
}


def keywords_source() -> str:
    classes: dict[str, str] = {}
    _define(Config, classes)
    return "\n\n".join([_HEADER, *classes.values()])


def _define(section: type[Section], classes: dict[str, str]) -> str:
    """Adds a section's TypedDict after those of the sections in it, and returns its name."""
    name = f"{section.__name__.removesuffix('Config')}Keywords"
    types = {key: _union(_forms(section, key, classes)) for key in fields_of(section)}
    if section is Config:
        model = section_in(Config.model_fields["model"])
        assert model is not None
        types |= {alias: _union(_forms(model, key.partition(".")[2], classes)) for alias, key in ALIASES.items()}
    if any(map(keyword.iskeyword, types)):
        entries = "".join(f'"{key}": {each}, ' for key, each in types.items())
        classes[name] = f'{name} = TypedDict("{name}", {{{entries}}}, total=False)\n'
    else:
        classes[name] = f"class {name}(TypedDict, total=False):\n" + "".join(
            f"    {key}: {x}\n" for key, x in types.items()
        )
    return name


def _forms(section: type[Section], name: str, classes: dict[str, str]) -> list[str]:
    field = fields_of(section)[name]
    objects = [_OBJECTS[key]] if (key := f"{section.__name__}.{name}") in _OBJECTS else []
    if (inner := section_in(field)) is None:
        if container_of(field) is not tuple:
            return _plain(field.annotation, field.metadata) + objects
        item = _plain(get_args(field.annotation)[0], []) + ["Mapping[str, Any]"] * (name == "tools")
        return [f"Sequence[{_union(item)}]", *item * takes_one_for_a_list(field)]
    container, forms = container_of(field), [_define(inner, classes), *objects]
    if main := main_key(name, inner, is_item=container is not None):
        forms += [form for form in _forms(inner, main, classes) if not form.startswith(("Mapping", "None"))]
    if container is tuple:
        return [f"Sequence[{_union(forms)}]", *forms, "None"]
    if container is dict:
        return [f"Mapping[str, {_union([*forms, 'None'])}]", *["Rows"] * (Kind.DATA in field.metadata), "None"]
    return (
        forms + ["bool"] * (name in SWITCHES) + ["None"] * (section is Config or NoneType in get_args(field.annotation))
    )


def _plain(annotation: Any, metadata: list[Any]) -> list[str]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _plain(arguments[0], [*(each for each in arguments[1:] if not isinstance(each, FieldInfo)), *metadata])
    if kind := next((each for each in metadata if isinstance(each, Kind)), None):
        return _KINDS[kind]
    if origin in (Union, UnionType):
        return [form for argument in arguments for form in _plain(argument, [])]
    if origin is Literal:
        return [f"Literal{list(arguments)}"]
    if origin is tuple:
        return [f"Sequence[{_union(_plain(arguments[0], []))}]"]
    return ["Mapping[str, Any]" if origin is dict else "None" if annotation is NoneType else annotation.__name__]


def _union(forms: list[str]) -> str:
    return " | ".join(sorted(dict.fromkeys(forms), key=lambda form: form == "None"))


if __name__ == "__main__":
    print(keywords_source(), end="")
