"""What a model's configuration says about lengths."""

from typing import Any


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, or None when it states no limit."""
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not length or length < 0:
        return None
    stretched = [
        int(rope.get("factor", 1) * (rope.get("original_max_position_embeddings") or length))
        for rope in _ropes(text)
        if rope.get("rope_type") in ("dynamic", "linear", "yarn") and rope.get("factor")
    ]
    return max([length, *stretched])


def packable_length(config: Any) -> int | None:
    """The length past which the model treats positions by the size of its whole input, or None.

    The probe's sequences are too short to show this. Longer sequences run alone, and no pack is made longer.
    """
    text = config.get_text_config()
    limits = []
    for rope in _ropes(text):
        if "dynamic" in rope.get("rope_type", ""):
            limits.append(text.max_position_embeddings - 1)
        elif rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
    if getattr(text, "attn_temperature_tuning", False):
        limits.append(text.floor_scale - 1)
    return min(limits, default=None)


def _ropes(config: Any) -> list[dict[str, Any]]:
    """One set of parameters, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]
