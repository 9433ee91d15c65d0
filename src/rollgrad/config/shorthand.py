"""The shorter forms in which a key may be written. The JSON schema and the typed keywords must allow them too."""

from pydantic.fields import FieldInfo

from rollgrad.config.section import Section, as_list

MAIN_KEYS = {"model": "name", "data": "train", "environment": "function"}  # `model: NAME` is `model.name`
SWITCHES = ("lora", "simko", "correction")  # true is `{}`, and false is null
ALIASES = {"tokenizer": "model.tokenizer", "peft_config": "model.lora"}  # keywords of the Python functions


def main_key(name: str, section: type[Section], *, is_item: bool) -> str | None:
    """The key that a bare value stands for, in the section under `name`, or in an item of that list or mapping."""
    if not is_item:
        return MAIN_KEYS.get(name)
    return next((key for key in ("source", "function") if key in section.model_fields), None)


def takes_one_for_a_list(field: FieldInfo) -> bool:
    return any(getattr(each, "func", None) is as_list for each in field.metadata)
