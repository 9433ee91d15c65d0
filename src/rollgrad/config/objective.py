"""The `objective` section, and the combinations of its keys that make no sense."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollgrad.config.section import Count, Function, Model, NonNegative, Number, Positive, Section, Share, as_list

View = Literal["raw", "tempered", "sampled"]

# A guess. Under a KL target it is only where the search starts.
FIRST_ADAPTIVE_COEF = 0.05


class AdvantageConfig(Section):
    baseline: Literal["mean", "leave_one_out", "gae"] = "mean"
    """What is taken from a reward: its group's mean, the mean of the others, or a learned value (PPO)."""
    scale: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides it. `gae` always whitens over the rollout's tokens."""
    function: Function | None = None
    """Your own rule, in the place of `baseline` and `scale`."""
    gamma: Share = 1.0
    """`gae`: the discount."""
    lambda_: Share = Field(default=0.95, alias="lambda")
    """`gae`: the decay of the trace."""
    value_clip: Positive | None = 0.2
    """`gae`: how far a value may move from the old one before its loss is clipped. null: no clip."""
    value_coef: NonNegative = 0.1
    """`gae`: the weight of the value loss."""
    critic: Model | None = None
    """`gae`: a separate model for the values. null: a value head on the policy."""

    @property
    def uses_critic(self) -> bool:
        return self.baseline == "gae"

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.function is not None and (keys := self.changed("baseline", "scale")):
            raise ValueError(f"`function` takes the place of `{keys[0]}`. Remove one of them.")
        if not self.uses_critic and (keys := self.changed("gamma", "lambda_", "value_clip", "value_coef", "critic")):
            raise ValueError(f"`{keys[0]}` belongs to PPO. Set baseline=gae or remove it.")
        return self


class ViewsConfig(Section):
    loss: View = "sampled"
    """The distribution of the policy term's log-probs."""
    kl_policy: View = "tempered"
    """The policy's side of each KL."""
    kl_anchor: View | None = None
    """The anchor's side of each KL. null: the same as `kl_policy`."""

    @property
    def anchor(self) -> View:
        return self.kl_anchor or self.kl_policy


class SimkoConfig(Section):
    alpha: Share = 0.01
    """The share of a rewarded fork's gradient that goes to its top-K candidates."""
    top_k: Count = 3
    """How many candidates."""
    top1_penalty: Positive = 1.1
    """The factor on a negative advantage at a fork where the likeliest token was sampled."""
    entropy_quantile: Share = 0.8
    """A token is a fork when its entropy is above this quantile of its own completion."""


class CorrectionConfig(Section):
    level: Literal["token", "sequence", "geometric"] = "token"
    """Whether a weight comes from one token's ratio, the product over its completion, or their geometric mean."""
    mode: Literal["truncate", "mask"] = "truncate"
    """A weight outside the bounds is clamped, or made 0."""
    low: NonNegative = 0.0
    """The lower bound."""
    high: Annotated[float, Field(gt=0, allow_inf_nan=True)] = 2.0
    """The upper bound. `.inf`: none."""
    veto: Annotated[Positive, Field(le=1)] | None = None
    """Reject a whole completion when any of its tokens has a ratio below this."""
    normalize: bool = False
    """Divide the weights by their mean over the optimizer step."""
    function: Function | None = None
    """Your own rule, in the place of all the keys above."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high}). Swap them.")
        if self.function is not None and (keys := self.changed("level", "mode", "low", "high", "veto", "normalize")):
            raise ValueError(f"`function` takes the place of `{keys[0]}`. Remove one of them.")
        return self


class AnchorConfig(Section):
    model: Model = "initial"
    """`initial` (the policy at step 0), `base` (LoRA: adapters off), or a hub id or folder."""
    coef: NonNegative = 0.0
    """The weight of the KL penalty. 0 only logs it. With a `target` it is the first value, 0.05 if not given."""
    estimator: Literal["k3", "k3_plain", "k2", "exact"] = "k3"
    """How the KL is estimated. `exact` sums over the vocabulary."""
    placement: Literal["loss", "reward"] = "loss"
    """Whether the penalty is a loss term or is taken from the reward."""
    target: Positive | None = None
    """A KL per token, in nats, towards which `coef` is adapted after each step."""
    horizon: Positive = 10_000.0
    """With a `target`: the number of completions over which `coef` can change by about 20%."""

    @model_validator(mode="before")
    @classmethod
    def _start_adapting(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("target") is not None:
            return {"coef": FIRST_ADAPTIVE_COEF, **value}
        return value

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.target is not None and self.coef == 0:
            raise ValueError("`target` adapts `coef` by a factor, so a coef of 0 would stay 0. Remove it or raise it.")
        return self


class TermConfig(Section):
    """A loss term of your own. A bare string or function stands for `{function: ...}`."""

    function: Function
    """`file.py:function` or `module:function`."""
    coef: Number = 1.0
    """Its factor in the loss."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) or callable(value) else value


class ObjectiveConfig(Section):
    advantage: AdvantageConfig = AdvantageConfig()
    surrogate: Literal["clip", "cispo", "sapo"] = "clip"
    """The policy term."""
    ratio: Literal["token", "sequence"] = "token"
    """Each token's own probability ratio, or its completion's geometric mean (GSPO)."""
    clip_low: NonNegative = 0.2
    """`clip`: the ratio is clipped below 1 - clip_low."""
    clip_high: NonNegative = 0.2
    """`clip` and `cispo`: the ratio is clipped above 1 + clip_high."""
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    """`clip`: the largest ratio that counts where the advantage is negative."""
    aggregate: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """How the per-token terms become one loss."""
    train_truncated: bool = True
    """false: a cut-off completion counts in its group's statistics but has no trained token."""
    views: ViewsConfig = ViewsConfig()
    entropy_bonus: Number = 0.0
    """The weight of the entropy that is taken from the loss."""
    simko: SimkoConfig | None = None
    """Top-K smoothing at high-entropy tokens. `{}` turns it on."""
    correction: CorrectionConfig | None = None
    """Importance weights for a sampler that disagrees with the trainer. `{}` turns them on."""
    anchors: dict[str, AnchorConfig] = Field(default={})
    """Models to measure KL against, by a name of your choice."""
    terms: Annotated[tuple[TermConfig, ...], BeforeValidator(as_list)] = ()
    """Loss terms of your own."""

    @field_validator("simko", "correction", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("anchors", mode="before")
    @classmethod
    def _without_removed(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {} if value is None else value
        for name, anchor in value.items():
            if not re.fullmatch(r"[\w-]+", str(name)):
                raise ValueError(f"the name {name!r} goes into metric keys. Use letters, digits, _ and -.")
            if name in AnchorConfig.model_fields and not isinstance(anchor, dict | AnchorConfig | None):
                raise ValueError(f"each anchor needs a name of its own, as in anchors: {{start: {{{name}: ...}}}}.")
        return {name: anchor for name, anchor in value.items() if anchor is not None}

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.dual_clip is not None and self.surrogate != "clip":
            raise ValueError(f"dual_clip bounds the `clip` surrogate, not `{self.surrogate}`. Remove one of them.")
        if self.views.anchor == "sampled" and self.views.kl_policy != "sampled":
            for name, anchor in self.anchors.items():
                if anchor.estimator == "exact":
                    raise ValueError(
                        f"the exact KL to anchor {name} would be infinite: views.kl_anchor=sampled gives no mass "
                        "outside the support, where the policy has some. Set views.kl_policy=sampled too, or use k3."
                    )
        return self
