"""Describes the public interface as names with facts about them, and says what a change to it would break."""

import dataclasses
import inspect
import json
import re
from functools import cached_property
from importlib import import_module
from importlib.resources import files
from typing import Literal, get_args, get_origin
from unittest import mock

import typer
from pydantic import BaseModel

import rollgrad
from tests.compatibility import task
from tests.plain import tiny

MODULES = ("rollgrad", "rollgrad.head", "rollgrad.objective", "rollgrad.rewards")
REQUIRED = "is required"

_PROTOCOLS = ("__enter__", "__exit__", "__len__")


def breaking_changes(pinned, current):
    """A name may gain facts and may stop being required. A new name may be required only by something new."""
    for name, facts in pinned.items():
        if name not in current:
            if _owner(name) in current or _owner(name) not in pinned:
                yield f"{name} is gone"
        elif lost := [fact for fact in facts if fact not in (*current[name], REQUIRED)]:
            yield f"{name} no longer {' or '.join(lost)}"
    for name, facts in current.items():
        if REQUIRED in facts and REQUIRED not in pinned.get(name, ()) and _owner(name) in pinned:
            yield f"{name} is now required"


def _owner(name):
    return re.sub(r"(\(.*\)|[. ][^. (]+)$", "", name)


def describe(scratch):
    """Of the rollgrad that is imported. Types that it does not export are taken from a small run in `scratch`."""
    keys = tiny.run_keys(tiny.save(scratch / "model", tiny.model("llama")), scratch / "run")
    found = {f"rollgrad.{name}": [] for name in ("__version__", "rewards") if hasattr(rollgrad, name)}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found |= exported(f"{module.__name__}.{name}", getattr(module, name))

    with rollgrad.Trainer(keys, environment=task.Echo) as trainer:
        rollout, config = trainer.collect(), trainer.config
        documented = [name for name in ("model", "tokenizer", "config", "step") if hasattr(trainer, name)]
        found |= {f"rollgrad.Trainer.{name}": ["is an attribute"] for name in documented}
    trajectory, result = rollout.trajectories[0], rollgrad.train(keys, steps=1, progress=False)
    records = {"result": result, "rollout": rollout, "trajectory": trajectory, "episode": trajectory.episode}
    found |= {f"{name}.{field.name}": [] for name, record in records.items() for field in dataclasses.fields(record)}

    found |= config_keys("config", type(config))
    for preset in _literals(type(config).model_fields["algorithm"].annotation):
        found[f"preset {preset}"] = [f"sets {json.dumps(_preset_keys(keys, preset), sort_keys=True)}"]
    recipes = sorted(file.name for file in files("rollgrad").joinpath("recipes").iterdir())
    found |= {f"recipe {name.removesuffix('.yaml')}": [] for name in recipes if name.endswith(".yaml")}
    return found | command("rollgrad", _command_line())


def exported(name, value):
    if inspect.isclass(value):
        return _class(name, value)
    if get_origin(value):
        return {name: _choices(value)}
    return {name: ["is callable"]} | _parameters(name, value)


def _class(name, cls):
    found = {name: [f"subclasses {base.__name__}" for base in cls.__mro__[:-1] if base.__module__ == "builtins"]}
    if not issubclass(cls, BaseException):
        found |= _parameters(name, cls)
    if dataclasses.is_dataclass(cls):
        found |= {f"{name}.{field.name}": ["is an attribute"] for field in dataclasses.fields(cls)}
    for member in dir(cls):
        if member.startswith("_") and member not in _PROTOCOLS:
            continue
        unbound, full_name = inspect.getattr_static(cls, member), f"{name}.{member}"
        if isinstance(unbound, property | cached_property):
            found[full_name] = ["is an attribute"]
        elif isinstance(unbound, classmethod | staticmethod):
            found |= {full_name: ["is a class method"]} | _parameters(full_name, getattr(cls, member))
        elif inspect.isfunction(unbound):
            found |= {full_name: ["is a method"]} | _parameters(full_name, unbound.__get__(object()))
    return found


def _parameters(name, function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found[f"{name}({'*args' if parameter.kind is parameter.VAR_POSITIONAL else '**keywords'})"] = []
            continue
        found[f"{name}({parameter.name})"] = [
            *[f"has position {position}"] * (parameter.kind is not parameter.KEYWORD_ONLY),
            *["goes by keyword"] * (parameter.kind is not parameter.POSITIONAL_ONLY),
            REQUIRED if parameter.default is parameter.empty else f"defaults to {parameter.default!r}",
        ]
    return found


def config_keys(name, section):
    found = {name: []}
    for attribute, field in section.model_fields.items():
        key = f"{name}.{field.alias or attribute}"
        for part in _parts(field.annotation):
            if inspect.isclass(part) and issubclass(part, BaseModel):
                found |= config_keys(key, part)
        if field.is_required():
            found[key] = [REQUIRED, *_choices(field.annotation)]
        elif not isinstance(default := field.get_default(call_default_factory=True), BaseModel):
            found[key] = [f"defaults to {json.dumps(default)}", *_choices(field.annotation)]
    return found


def _preset_keys(keys, preset):
    """Those that it changes from their defaults. Of a section that it turns on, only that it is on."""

    def changed(before, after, name):
        if isinstance(before, dict):
            return {k: x for key in before for k, x in changed(before[key], after[key], f"{name}{key}.").items()}
        return {} if before == after else {name[:-1]: {} if isinstance(after, dict) else after}

    if preset == "sft":
        keys = keys | {"data": [row | {"completion": "a"} for row in keys["data"]]}
    if preset == "distill":
        keys = keys | {"objective.anchors.teacher.model": keys["model"]["name"]}
    with rollgrad.Trainer(keys) as plain, rollgrad.Trainer(keys, algorithm=preset) as trainer:
        return changed(*(each.config.model_dump(exclude={"algorithm"}) for each in (plain, trainer)), "")


def _parts(annotation):
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _literals(annotation):
    return [choice for part in _parts(annotation) if get_origin(part) is Literal for choice in get_args(part)]


def _choices(annotation):
    return [f"accepts {choice}" for choice in _literals(annotation)]


def _command_line():
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        import_module("rollgrad.cli").main()
    return typer.main.get_command(call.call_args.args[0])


def command(name, parser):
    found = {name: []}
    arguments = [parameter for parameter in parser.params if parameter.param_type_name == "argument"]
    for parameter in parser.params:
        facts = [REQUIRED] * parameter.required
        if parameter in arguments:
            found[f"{name} <argument-{arguments.index(parameter)}>"] = facts + ["repeats"] * (parameter.nargs == -1)
        else:
            facts.append("is a switch" if parameter.is_flag else "takes a value")
            found |= {f"{name} {flag}": facts for flag in (*parameter.opts, *parameter.secondary_opts)}
    for word, inner in getattr(parser, "commands", {}).items():
        found |= command(f"{name} {word}", inner)
    return found
