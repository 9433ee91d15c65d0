"""Loads a second model that reads the policy's token ids: an anchor or a critic."""

from dataclasses import dataclass
from typing import Any

from rollgrad.errors import UserError
from rollgrad.models import LanguageModel
from rollgrad.models.loading import load_model, load_tokenizer
from rollgrad.models.sharding.placement import Placement


@dataclass(frozen=True)
class Companions:
    policy: LanguageModel
    placement: Placement
    tokenizer: Any
    trust_remote_code: bool

    def load(self, source: Any, key: str, *, trainable: bool) -> LanguageModel:
        trust, mapped = self.trust_remote_code, self.placement.spread
        _check_same_tokens(load_tokenizer(source, key, trust), self.tokenizer, key)
        module = load_model(source, key, trust, trainable=trainable, mapped=mapped, needs_head=not trainable)
        if not mapped and (trainable or self.policy.dtype.itemsize == 4):
            module.float()
        model = self.placement.place(module, key, checkpointing=trainable and self.policy.checkpointing)
        own, needed = model.profile.vocab_size, self.policy.profile.vocab_size
        if own < needed or (own > needed and not trainable):
            raise UserError(f"{key}: its vocabulary has {own:,} ids and the policy's {needed:,}. Use one that matches.")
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
