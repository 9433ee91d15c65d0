"""Turns pydantic's validation errors into a few lines that name the key and the fix."""

import difflib
from types import NoneType
from typing import Any, get_args

from pydantic import ValidationError

from rollgrad.config.schema import Config
from rollgrad.config.section import Section, all_keys, container_of, fields_of, section_in
from rollgrad.errors import brief

_MAX_SHOWN = 4


def describe(error: ValidationError) -> str:
    by_key: dict[str, list[Any]] = {}
    # Unknown keys first: a misspelt one is often why another is missing.
    for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
        by_key.setdefault(_locate(problem)[0], []).append(problem)
    lines = [_line(key, problems) for key, problems in list(by_key.items())[:_MAX_SHOWN]]
    more = [f"And {len(by_key) - _MAX_SHOWN:,} more."] if len(by_key) > _MAX_SHOWN else []
    return "\n".join(lines + more)


def _locate(problem: Any) -> tuple[str, type[Section]]:
    """The dotted key, without the names that pydantic gives to a union's members, and the section that it is in."""
    key, section, parts = "", Config, list(problem["loc"])
    holder: type[Section] = section
    inner: type[Section] | None = section
    while parts and inner is not None:
        holder, name = inner, parts.pop(0)
        key += f".{name}"
        field = fields_of(holder).get(name)
        inner = section_in(field) if field else None
        if field and container_of(field) and parts:
            item = parts.pop(0)
            key += f"[{item}]" if container_of(field) is tuple else f".{item}"
    return key.lstrip("."), holder


def _line(key: str, problems: list[Any]) -> str:
    kind, value = problems[0]["type"], problems[0]["input"]
    if kind == "extra_forbidden":
        return f"Unknown key {key}. {_nearest(key, _locate(problems[0])[1], value)}"
    if kind == "missing":
        return f"{key} is missing. Set it in the file, or add {key}=... to the command."
    if kind == "value_error":
        return f"{key}: {problems[0]['ctx']['error']}"
    if kind == "less_than_equal" and (limit := problems[0]["ctx"]["le"]) > 1:
        return f"{key} is {brief(value)}, and the limit is {int(limit):,}. Lower it."
    if kind in ("model_type", "dict_type"):
        return f"{key} holds keys of its own, and got {brief(value)}. Write {key}.<key>=<value>."
    each = ("true or false" if p["type"].startswith("bool_") else p["msg"] for p in problems)
    wanted = " or ".join(dict.fromkeys(message.removeprefix("Input should be ") for message in each))
    prefix = "expected " if problems[0]["msg"].startswith("Input should be ") else ""
    field = fields_of(_locate(problems[0])[1]).get(key.rpartition(".")[2])
    off = ""
    if isinstance(value, int) and value <= 0 and field is not None and NoneType in get_args(field.annotation):
        meaning = (field.description or "").partition("null: ")[2]
        off = " null turns it off." if meaning in ("", "off.") else f" null means {meaning}"
    if isinstance(value, str) and "," in value:
        off = " Write a list as [a, b]." if kind == "tuple_type" else " For several values, use rollgrad sweep."
    return f"{key}: {prefix}{wanted[0].lower()}{wanted[1:]}; got {brief(value)}.{off}"


_OTHER_TRAINERS_KEYS = {
    "learning_rate": "update.lr",
    "num_generations": "rollout.group_size",
    "max_completion_length": "sampling.max_new_tokens",
    "max_tokens": "sampling.max_new_tokens",
    "max_steps": "steps",
    "num_train_epochs": "passes",
    "adam_beta1": "update.betas",
    "adam_beta2": "update.betas",
    "train_dataset": "data.train",
    "eval_dataset": "data.eval",
    "eval_steps": "eval.every",
    "save_steps": "checkpoint.every",
    "metric_for_best_model": "checkpoint.best",
    "load_best_model_at_end": "checkpoint.best",
    "resume_from_checkpoint": "branch_from",
    "peft_config": "model.lora",
    "output_dir": "out",
    "beta": "objective.anchors.<name>.coef",
    "kl_coef": "objective.anchors.<name>.coef",
    "reward_funcs": "rewards",
    "environment_factory": "environment.function",
    "processing_class": "model.tokenizer",
    "output_router_logits": "objective.router_aux_loss_coef",
    "r": "model.lora.rank",
    "lora_alpha": "model.lora.alpha",
    "target_modules": "model.lora.targets",
    "gradient_checkpointing": "model.activation_checkpointing",
}


def _nearest(key: str, section: type[Section], value: Any) -> str:
    prefix, _, name = key.rpartition(".")
    if name.isdigit():
        return "An override cannot reach into a list. Give the whole list."
    if prefix == "data" and isinstance(value, list):
        return "For data in memory, pass a list of rows or a datasets.Dataset."
    if prefix == "data" and isinstance(value, dict) and "source" in value:
        return f"The sources of a mixture go under data.train, as in data.train.{name}."
    if key in ("epochs", "num_epochs"):
        return "Did you mean passes, over the data, or update.epochs, over each rollout?"
    siblings = list(fields_of(section))
    everywhere = [known for known, _ in all_keys(Config) if not known.startswith(("data.train.", "data.eval."))]
    elsewhere = [known for known in everywhere if known.rpartition(".")[2] == name.lower()]
    candidates = [
        *([_OTHER_TRAINERS_KEYS[name]] if name in _OTHER_TRAINERS_KEYS else []),
        *(f"{prefix}.{near}".lstrip(".") for near in difflib.get_close_matches(name.lower(), siblings, 1, 0.7)),
        *elsewhere,
        *(f"{prefix}.{near}".lstrip(".") for near in difflib.get_close_matches(name.lower(), siblings, 1, 0.5)),
        *difflib.get_close_matches(key, everywhere, 1, 0.75),
    ]
    if not candidates:
        return f"The keys {f'under {prefix}' if prefix else 'at the top'} are: {', '.join(siblings)}."
    # For a misspelt section, the key that was being set inside it.
    inside = f"{candidates[0]}.{next(iter(value))}" if isinstance(value, dict) and len(value) == 1 else None
    return f"Did you mean {inside if inside in everywhere else candidates[0]}?"
