"""Reference models, which the configuration calls anchors: the frozen models that KL is measured against."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from rollgrad.config.objective import AnchorConfig, ViewsConfig
from rollgrad.errors import UserError
from rollgrad.models import LanguageModel
from rollgrad.models.adapters import adapter_layers, has_adapters, unwrapped
from rollgrad.models.loading import load_model, load_tokenizer
from rollgrad.models.policy import alias, widen
from rollgrad.models.sharding.placement import Placement, frozen_copy
from rollgrad.models.sources import quiet
from rollgrad.models.text_model import text_modules, tower_weights
from rollgrad.models.vision.cache import ImageCache
from rollgrad.models.vision.probe import with_images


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

    def is_policy(self, source: Any) -> bool:
        """Whether it is the policy object, with or without peft's wrapper."""
        return unwrapped(source) is self.policy.hf_model

    def load(
        self, source: Any, key: str, *, trainable: bool, revision: str | None = None, may_resize: bool = False
    ) -> LanguageModel:
        """With `may_resize`, a head that differs from the policy's only in its padding is given the policy's size."""
        trust = self.trust_remote_code
        _check_same_tokens(load_tokenizer(source, key, trust, revision=revision), self.tokenizer, key)
        module = load_model(source, key, trust, trainable=trainable, needs_head=not trainable, revision=revision)
        if module is source and not trainable:
            module = alias(source).requires_grad_(False)
        if module is source and trainable and not self.placement.is_distributed and not has_adapters(module):
            widen(module.parameters())  # any frozen weights too, so that it still runs by itself
        head, needed = module.get_output_embeddings(), self.policy.profile.vocab_size
        own = len(head.weight) if hasattr(head, "weight") else needed
        is_padding = self.tokenizer is None or min(own, needed) > max(self.tokenizer.get_vocab().values())
        if may_resize and is_padding and own != needed:
            _resize(module, own, needed)
        model = self.placement.place(
            module, key, owned=isinstance(source, str), checkpointing=trainable and self.policy.checkpointing
        )
        model = with_images(model, self.policy.processor, key)
        if (size := model.profile.vocab_size) < needed or (size > needed and not trainable):
            other = ", or estimator=exact with placement=loss" * (is_padding and not trainable and not may_resize)
            raise UserError(
                f"{key}: its vocabulary has {size:,} ids and the policy's {needed:,}. Use one that matches{other}."
            )
        if own < needed and own <= self.placement.mesh.tensor.share(needed, self.placement.mesh.tensor.size - 1).start:
            raise UserError(f"{key}: one rank would hold only ids that its head lacks. Lower parallel.tensor.")
        return replace(model, own_vocab_size=own) if own < needed else model


def load_anchors(
    settings: Mapping[str, AnchorConfig], views: ViewsConfig, loader: AuxiliaryLoader, critic: LanguageModel | None
) -> list[Anchor]:
    """Loads the anchors. Those that name the same model share one copy of it."""
    anchors, models = [], dict[Any, LanguageModel]()
    for name, anchor in settings.items():
        key = f"objective.anchors.{name}.model"
        if loader.is_policy(anchor.model):
            anchor = anchor.model_copy(update={"model": "initial"})
        if not isinstance(anchor.model, str) and shares_trained_weights(anchor.model, loader.policy, critic):
            raise UserError(f"{key} shares weights that are trained, so it would move. Pass a copy.deepcopy of it.")
        if anchor.model not in models:
            # A sampled estimator would need its log-prob of an id that it may not have.
            users = [each for each in settings.values() if each.model == anchor.model]
            may_resize = all((each.estimator, each.placement) == ("exact", "loss") for each in users)
            models[anchor.model] = _load_anchor(anchor.model, key, loader, may_resize)
        if models[anchor.model].own_vocab_size and views.kl_policy == "sampled":
            raise UserError(
                f"{key}: a support may hold ids that its head lacks. Set objective.views.kl_policy=tempered."
            )
        anchors.append(Anchor(name, anchor, models[anchor.model], anchor.coef))
    return anchors


def shares_trained_weights(module: Any, *others: LanguageModel | None) -> bool:
    trained = {weight for other in others if other for weight in other.module.parameters() if weight.requires_grad}
    return not trained.isdisjoint(module.parameters())


def _load_anchor(source: Any, key: str, loader: AuxiliaryLoader, may_resize: bool) -> LanguageModel:
    policy, revision = loader.policy, None
    if source == "base" and not has_adapters(policy.module):
        raise UserError(f"{key}: `base` is the model with its adapters off, and this run has none. Use `initial`.")
    if source == "base" and policy.origin.base_is_altered:
        source, revision = policy.origin.base, policy.origin.revision
        if not source:
            raise UserError(f"{key}: this adapter has changed its base's weights. Name the original, or use `initial`.")
    if source in ("initial", "base"):
        frozen = frozen_copy(policy, adapters=source != "base")
        return frozen if _has_same_tower(policy, source) else replace(frozen, image_cache=ImageCache())
    return loader.load(source, key, trainable=False, revision=revision, may_resize=may_resize)


@torch.no_grad()
def _resize(module: Any, own: int, needed: int) -> None:
    """Cuts ids off, or adds some that embed as 0. The logits of those are never read."""
    with quiet(), torch.random.fork_rng(devices=[]):
        module.resize_token_embeddings(needed, mean_resizing=False)
    for layer in module.requires_grad_(False).modules():
        if isinstance(layer, torch.nn.Embedding) and layer.num_embeddings == needed:
            layer.weight[own:] = 0


def _has_same_tower(policy: LanguageModel, source: str) -> bool:
    """Whether the anchor `initial` or `base` makes of an image what the policy always will."""
    if source == "base" and not text_modules(policy.module).issuperset(adapter_layers(policy.module)):
        return False
    return not any(weight.requires_grad for weight in tower_weights(policy.module))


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
