"""Loads a second model that reads the policy's token ids: an anchor or a critic."""

from typing import Any

from rollgrad.batching import pack
from rollgrad.errors import UserError
from rollgrad.models import LanguageModel, probe
from rollgrad.models.loading import load_model, load_tokenizer


def load_companion(
    source: Any, key: str, policy: LanguageModel, tokenizer: Any, trust_remote_code: bool, *, trainable: bool
) -> LanguageModel:
    _check_same_tokens(load_tokenizer(source, key, trust_remote_code), tokenizer, key)
    module = load_model(source, key, trust_remote_code, trainable=trainable, needs_head=not trainable)
    if trainable or policy.dtype.itemsize == 4:
        module.float()
    checkpointing = trainable and policy.checkpointing
    model = probe(module.to(policy.device), policy.dtype, pack, key=key, checkpointing=checkpointing)
    own, needed = model.footprint.vocabulary, policy.footprint.vocabulary
    if own < needed or (own > needed and not trainable):
        raise UserError(f"{key}: its vocabulary has {own:,} ids and the policy's {needed:,}. Use a model that matches.")
    return model


def _check_same_tokens(own: Any, policy: Any, key: str) -> None:
    if own is None or policy is None:
        return
    # Post-training often renames or adds control tokens, and a base model lacks them.
    added = set(own.added_tokens_decoder) | set(policy.added_tokens_decoder)
    ours, theirs = ({i: token for token, i in t.get_vocab().items() if i not in added} for t in (own, policy))
    if ours != theirs:
        first = min(index for index in ours.keys() | theirs.keys() if ours.get(index) != theirs.get(index))
        raise UserError(
            f"{key}: it has another vocabulary: id {first} is {ours.get(first)!r} there and {theirs.get(first)!r} in "
            "the policy. Use a model with the same tokenizer."
        )
