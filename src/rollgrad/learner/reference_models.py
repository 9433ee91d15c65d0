"""The frozen models that KL is measured against."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollgrad.config.objective import AnchorConfig
from rollgrad.errors import UserError
from rollgrad.learner.companions import Companions
from rollgrad.models import LanguageModel
from rollgrad.models.lora import has_adapters, narrow_frozen_layers
from rollgrad.models.sharding.placement import frozen_twin


@dataclass
class Anchor:
    name: str
    settings: AnchorConfig
    model: LanguageModel
    coef: float  # changes from step to step under a KL target

    @property
    def exact(self) -> bool:
        return self.settings.estimator == "exact"


def load_anchors(settings: Mapping[str, AnchorConfig], companions: Companions) -> list[Anchor]:
    """Anchors that name the same model share one copy of it."""
    policy, models = companions.policy, dict[Any, LanguageModel]()
    for name, anchor in settings.items():
        key, source = f"objective.anchors.{name}.model", anchor.model
        if source in models:
            continue
        if source == "base" and not has_adapters(policy.module):
            raise UserError(f"{key}: `base` is the model with its adapters off, and this run has none. Use `initial`.")
        if source in ("initial", "base") or source is policy.module:
            model = frozen_twin(policy, adapters=source != "base")
            owned = not has_adapters(policy.module) and all(w.requires_grad for w in policy.module.parameters())
        else:
            model = companions.load(source, key, trainable=False)
            owned = isinstance(source, str)
        if owned and model.sharding.skeleton is None:  # not the user's own, nor shared with the policy or FSDP
            narrow_frozen_layers(model.module, policy.dtype)
        models[source] = model
    return [Anchor(name, anchor, models[anchor.model], anchor.coef) for name, anchor in settings.items()]
