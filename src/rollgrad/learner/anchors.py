"""The frozen models that KL is measured against."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from rollgrad.config.objective import AnchorConfig
from rollgrad.errors import UserError
from rollgrad.learner.companions import load_companion
from rollgrad.models import LanguageModel
from rollgrad.models.adapters import frozen_copy, has_adapters, narrow_frozen_layers


@dataclass
class Anchor:
    name: str
    settings: AnchorConfig
    model: LanguageModel
    coef: float  # changes from step to step under a KL target

    @property
    def exact(self) -> bool:
        return self.settings.estimator == "exact"


def load_anchors(
    settings: Mapping[str, AnchorConfig], policy: LanguageModel, tokenizer: Any, trust_remote_code: bool
) -> list[Anchor]:
    """Anchors that name the same model share one copy of it."""
    models: dict[Any, LanguageModel] = {}
    for name, anchor in settings.items():
        key, source = f"objective.anchors.{name}.model", anchor.model
        if source in models:
            continue
        if source == "base" and not has_adapters(policy.module):
            raise UserError(f"{key}: `base` is the model with its adapters off, and this run has none. Use `initial`.")
        if source in ("initial", "base") or source is policy.module:
            model = replace(policy, module=frozen_copy(policy.module, adapters=source != "base"), checkpointing=False)
            owned = not has_adapters(policy.module) and all(w.requires_grad for w in policy.module.parameters())
        else:
            model = load_companion(source, key, policy, tokenizer, trust_remote_code, trainable=False)
            owned = isinstance(source, str)
        if owned:  # and not shared with the policy, or the user's own
            narrow_frozen_layers(model.module, policy.dtype)
        models[source] = model
    return [Anchor(name, anchor, models[anchor.model], anchor.coef) for name, anchor in settings.items()]
