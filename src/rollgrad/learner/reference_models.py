"""Reference models, which the configuration calls anchors: the frozen models that KL is measured against."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollgrad.config.objective import AnchorConfig
from rollgrad.errors import UserError
from rollgrad.models import LanguageModel
from rollgrad.models.loading import load_model, load_tokenizer
from rollgrad.models.lora import downcast_frozen_layers, has_adapters
from rollgrad.models.sharding.placement import Placement, frozen_copy


@dataclass
class Anchor:
    """A reference model and its KL penalty."""

    name: str
    settings: AnchorConfig
    model: LanguageModel
    coef: float  # changes from step to step under a KL target

    @property
    def exact(self) -> bool:
        return self.settings.estimator == "exact"


@dataclass(frozen=True)
class AuxiliaryLoader:
    """Loads a reference or critic model, which must read the policy's token ids, and places it like the policy."""

    policy: LanguageModel
    placement: Placement
    tokenizer: Any
    trust_remote_code: bool

    def load(self, source: Any, key: str, *, trainable: bool) -> LanguageModel:
        trust, mapped = self.trust_remote_code, self.placement.is_distributed
        _check_same_tokens(load_tokenizer(source, key, trust), self.tokenizer, key)
        module = load_model(source, key, trust, trainable=trainable, mapped=mapped, needs_head=not trainable)
        if not mapped and (trainable or self.policy.dtype.itemsize == 4):
            module.float()
        model = self.placement.place(module, key, checkpointing=trainable and self.policy.checkpointing)
        size, needed = model.profile.vocab_size, self.policy.profile.vocab_size
        if size < needed or (size > needed and not trainable):
            raise UserError(
                f"{key}: its vocabulary has {size:,} ids and the policy's {needed:,}. Use one that matches."
            )
        return model


def load_anchors(settings: Mapping[str, AnchorConfig], loader: AuxiliaryLoader) -> list[Anchor]:
    """Loads the anchors. Those that name the same model share one copy of it."""
    policy, models = loader.policy, dict[Any, LanguageModel]()
    for name, anchor in settings.items():
        key, source = f"objective.anchors.{name}.model", anchor.model
        if source in models:
            continue
        if source == "base" and not has_adapters(policy.module):
            raise UserError(f"{key}: `base` is the model with its adapters off, and this run has none. Use `initial`.")
        if source in ("initial", "base") or source is policy.module:
            model = frozen_copy(policy, adapters=source != "base")
            owned = not has_adapters(policy.module) and all(w.requires_grad for w in policy.module.parameters())
        else:
            model = loader.load(source, key, trainable=False)
            owned = isinstance(source, str)
        if owned and model.sharding.fsdp_template is None:  # not the user's own, nor shared with the policy or FSDP
            downcast_frozen_layers(model.module, policy.dtype)
        models[source] = model
    return [Anchor(name, anchor, models[anchor.model], anchor.coef) for name, anchor in settings.items()]


def _check_same_tokens(other: Any, policy: Any, key: str) -> None:
    if other is None or policy is None:
        return
    # Post-training often renames or adds control tokens, and a base model lacks them.
    added = set(other.added_tokens_decoder) | set(policy.added_tokens_decoder)
    its_ids, policy_ids = ({i: token for token, i in t.get_vocab().items() if i not in added} for t in (other, policy))
    if its_ids != policy_ids:
        first = min(i for i in its_ids.keys() | policy_ids.keys() if its_ids.get(i) != policy_ids.get(i))
        raise UserError(
            f"{key}: it has another vocabulary: id {first} is {its_ids.get(first)!r} there and "
            f"{policy_ids.get(first)!r} in the policy. Use a model with the same tokenizer."
        )
