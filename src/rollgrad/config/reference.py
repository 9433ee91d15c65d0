"""Writes docs/configuration.md from the schema: `python -m rollgrad.config.reference`."""

import json
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rollgrad.config.presets import PRESETS
from rollgrad.config.saving import flatten
from rollgrad.config.schema import PRODUCT_LIMITS, Config
from rollgrad.config.section import all_keys, annotation_parts

_INTRODUCTION = """\
<!-- Generated from the schema by `make docs`. -->
# Configuration

This page lists every key. Pass a YAML file or a recipe, then any overrides: `rollgrad train mine.yaml update.lr=1e-5`.

- An override is a dotted key with a YAML value. A mapping is merged into the current value; anything else replaces it.
- Paths in a file are relative to that file. Paths in an override are relative to the working directory.
- `model: NAME` is shorthand for `model.name`, `data: FILE` for `data.train`, and `environment: CLASS` for
  `environment.function`.
- Files and overrides are parsed as YAML 1.2: `1e-6` is a number, and `no` is a string. A duplicate key is an error.
- A run's `config.yaml` spells out every key, and its last comment lists the values that came from the preset, the
  defaults or other keys. Those count as not set, so an override such as `algorithm=dapo` does to it what it would do to
  the original file. In a saved config without that comment, a value counts as not set if omitting it gives the same.
- `rollgrad schema > rollgrad.schema.json` writes a JSON schema. With the first line
  `# yaml-language-server: $schema=rollgrad.schema.json` in a file, an editor completes and checks its keys.
- There is a warning for a key that has no effect, and for a key in the file that cancels an override's preset.
"""
_LIMITS = """
## Limits

These are far above real runs, and catch typing mistakes. Any other integer must fit in 64 bits. A real number is 0, or
between 1e-38 and 3.4e38 in size, as in float32. A temperature is 0, or at least 1e-20.

| value | at most |
| --- | --- |
"""
_TABLE = "\n| key | default | meaning |\n| --- | --- | --- |\n"


def reference_page() -> str:
    tables: dict[str, str] = {"General": ""}
    for key, field in all_keys(Config):
        if field.description and _is_listed(key):
            section = key.partition(".")[0].removesuffix("[]")
            title = f"`{section}`" if "." in key or key in ("rewards", "callbacks") else "General"
            meaning = " ".join([field.description.replace("\n", " "), *_choices(field)])
            tables[title] = tables.get(title, "") + f"| `{key}` | {_default(key, field)} | {meaning} |\n"
    presets = "".join(
        f"| `{name}` | {', '.join(f'`{key}={_yaml(value)}`' for key, value in flatten(keys).items())} |\n"
        for name, keys in PRESETS.items()
    )
    sections = "".join(f"\n## {title}\n{_TABLE}{rows}" for title, rows in tables.items())
    presets = f"\n## Presets\n\n| `algorithm` | sets |\n| --- | --- |\n{presets}"
    limits = {f"`{key}`": limit for key, field in all_keys(Config) if (limit := _limit(field)) and _is_listed(key)}
    limits |= {" x ".join(f"`{factor}`" for factor in name.split(" x ")): x for name, x in PRODUCT_LIMITS.items()}
    rows = "".join(f"| {name} | {limit:,} |\n" for name, limit in limits.items())
    return f"{_INTRODUCTION}{sections}{presets}{_LIMITS}{rows}"


def _is_listed(key: str) -> bool:
    return not key.startswith(("eval.sampling.", "eval.rewards[", "data.eval.", "data.train.<name>.rewards["))


def _limit(field: FieldInfo) -> int | None:
    """A key's upper bound, unless it is that of any integer or fraction."""
    nested = [x for part in annotation_parts(field.annotation) if isinstance(part, FieldInfo) for x in part.metadata]
    return min((x.le for x in (*field.metadata, *nested) if 1 < getattr(x, "le", 0) < 2**62), default=None)


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "`runs/<name>`" if key == "out" else f"`{_yaml(field.default)}`"


def _choices(field: FieldInfo) -> list[str]:
    literals = [part for part in annotation_parts(field.annotation) if get_origin(part) is Literal]
    names = [f"`{name}`" for literal in literals for name in get_args(literal)]
    return [f"One of {', '.join(names)}."] if len(names) > 1 else []


def _yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    print(reference_page(), end="")
