"""Keeps apart the values that the user set and those that a preset or another key supplied.

A run's config.yaml spells out both. Read as if all had been set, it would cancel any preset that an override names.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollgrad.config.objective import FIRST_ADAPTIVE_COEF, TEACHER, SimkoConfig
from rollgrad.config.presets import PRESETS
from rollgrad.config.saving import ABSENT, config_to_dict, flatten, lookup
from rollgrad.config.schema import Config, SamplingConfig
from rollgrad.config.section import Section
from rollgrad.config.yaml_text import format_yaml

# Without those of an anchor, which a config need not have.
_PRESET_KEYS = tuple({key: None for preset in PRESETS.values() for key in flatten(preset) if ".anchors." not in key})
# Only a file that rollgrad wrote has all of these.
_SIGNATURE = ("algorithm", "objective.views.kl_anchor", "rollout.vllm.nccl_host", "parallel.context", "checkpoint.keep")
_NOTE = """
# The values below were not set for this run: they came from the preset, the defaults or other keys. A key above that
# still has such a value counts as not set, so that an override such as algorithm=dapo applies to it.
# derived: """
_NOTE_LINE = re.compile(r"^# derived: (\{.*\})\s*$", re.MULTILINE)


def format_config(config: Config) -> str:
    """The text of a run's config.yaml: every key, then a comment that lists the derived values."""
    saved = config_to_dict(config)
    derived = {key: lookup(saved, key) for key in _derivable_keys(saved) if not is_set(config, key)}
    return f"{format_yaml(saved)}{_NOTE}{json.dumps(derived)}\n"


def without_derived(raw: dict[str, Any], text: str = "") -> dict[str, Any]:
    """Removes the derived values, in place, if `raw` is a saved config. `text` is that of its file."""
    for key, value in _derived_values(raw, text).items():
        parent, _, name = key.rpartition(".")
        if lookup(raw, key) == value:
            del (lookup(raw, parent) if parent else raw)[name]
    return raw


def mark_derived(config: Config, given: Mapping[str, Any]) -> None:
    """Takes the keys that are not in `given`, the user's own, out of their sections' `model_fields_set`."""
    for key in _derivable_keys({"eval": dict(config.eval), "objective": dict(config.objective)}):
        section, name = _holder(config, key)
        if lookup(given, key) is ABSENT:
            section.model_fields_set.discard(name)


def is_set(config: Config, key: str) -> bool:
    """Whether the user gave this key."""
    section, name = _holder(config, key)
    return name in section.model_fields_set


def cancelled_preset(config: Config, file: Mapping[str, Any], overrides: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Warnings for the keys that keep `algorithm` from applying, unless they were plainly given to adjust it."""
    preset = _preset_values(config.algorithm)
    if config.distills and TEACHER not in config.objective.anchors:  # which is an error of its own
        return
    actual = {key: getattr(*_holder(config, key)) for key in preset}
    cancelled = [key for key, x in preset.items() if (actual[key] is None if x == {} else actual[key] != x)]
    for key in (key for key in cancelled if key != "rollout.group_size"):  # any size distils
        from_file = file.get("algorithm") != config.algorithm and all(lookup(x, key) is ABSENT for x in overrides)
        if from_file or len(cancelled) == len(preset):
            ours, theirs = (json.dumps(x).strip('"') for x in (preset[key], actual[key]))
            yield (
                f"algorithm={config.algorithm} does not get its {key}={ours}, as the configuration sets that key to "
                f"{theirs}. Remove the key, or add {key}={ours}."
            )


def _preset_values(algorithm: Any) -> dict[str, Any]:
    return flatten(preset) if (preset := PRESETS.get(str(algorithm))) else {}


def _derivable_keys(values: Mapping[str, Any]) -> list[str]:
    sampling = SamplingConfig.model_fields if lookup(values, "eval.sampling") not in (None, ABSENT) else ()
    anchors = anchors if isinstance(anchors := lookup(values, "objective.anchors"), dict) else ()
    coefs = [f"objective.anchors.{name}.coef" for name in anchors]
    coefs += [f"objective.anchors.{TEACHER}.estimator"] * (TEACHER in anchors)
    return [*_PRESET_KEYS, *(f"eval.sampling.{name}" for name in sampling), *coefs, "steps"]


def _derived_values(raw: Mapping[str, Any], text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if note := _NOTE_LINE.search(text):
            return json.loads(note[1])
    if any(lookup(raw, key) is ABSENT for key in _SIGNATURE):
        return {}
    # Without the comment, as in release 0.1.0, a value counts as derived if leaving it out would give the same.
    defaults = config_to_dict(Config.model_validate({"model": {"name": "any"}}))
    values = {key: lookup(defaults, key) for key in _PRESET_KEYS}
    for key, value in _preset_values(raw["algorithm"]).items():
        values[key] = SimkoConfig().model_dump() if key == "objective.simko" else value
    for key in _derivable_keys(raw):
        if key.startswith("eval."):
            values[key] = lookup(raw, key.removeprefix("eval."))
        elif key.endswith(".coef") and key not in values:
            values[key] = 0 if lookup(raw, key.removesuffix("coef") + "target") is None else FIRST_ADAPTIVE_COEF
    return {key: value for key, value in values.items() if value is not ABSENT}


def _holder(config: Config, key: str) -> tuple[Section, str]:
    """The section that has a dotted key, and the key's name in it."""
    section: Any = config
    *parents, name = key.split(".")
    for parent in parents:
        section = section[parent] if isinstance(section, dict) else getattr(section, parent)
    return section, name
