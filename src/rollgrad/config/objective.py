"""The `objective` section, and the checks that reject invalid combinations of its keys."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollgrad.config.section import Count, Function, Model, NonNegative, Number, Positive, Section, Share, as_list

View = Literal["raw", "tempered", "sampled"]

TEACHER = "teacher"  # the anchor of `algorithm: distill`
# A guess. Under a KL target it is only where the search starts.
FIRST_ADAPTIVE_COEF = 0.05


class AdvantageConfig(Section):
    baseline: Literal["mean", "leave_one_out", "gae"] = "mean"
    """What is subtracted from the reward: the group mean, the mean of the rest of the group, or a value (PPO)."""
    scale: Literal["group", "batch", "mean", "none"] = "group"
    """Divide advantages by the group's or the batch's reward std, or by the group's mean reward (MaxRL)."""
    per_reward: bool = False
    """Normalise each reward by itself before they are summed, and then whiten the sums (GDPO)."""
    level: Literal["episode", "turn"] = "episode"
    """`turn` credits a reply only with the rewards from its own turn on. `episode` gives all replies the total."""
    function: Function | None = None
    """A custom advantage function, which replaces `baseline` and `scale`."""
    gamma: Share = 1.0
    """For `gae`: the discount factor."""
    lambda_: Share = Field(default=0.95, alias="lambda")
    """For `gae`: the lambda parameter, which trades bias against variance."""
    value_clip: Positive | None = 0.2
    """For `gae`: the clip range of the value loss, around the old value. null: no clipping."""
    value_coef: NonNegative = 0.1
    """For `gae`: the coefficient of the value loss."""
    critic: Model | None = None
    """For `gae`: a separate critic model. null: use a value head on the policy."""

    @property
    def uses_critic(self) -> bool:
        return self.baseline == "gae"

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.function is not None and (keys := self.changed("baseline", "scale", "per_reward")):
            raise ValueError(f"`function` takes the place of `{keys[0]}`. Remove one of them.")
        if not self.uses_critic and (keys := self.changed("gamma", "lambda_", "value_clip", "value_coef", "critic")):
            raise ValueError(f"`{keys[0]}` belongs to PPO. Set baseline=gae or remove it.")
        if self.per_reward and (self.uses_critic or self.level == "turn"):
            other = "baseline=gae" if self.uses_critic else "level=turn"
            raise ValueError(f"`per_reward` compares whole completions, and {other} does not. Remove one of them.")
        return self


class ViewsConfig(Section):
    loss: View = "sampled"
    """The [view](objective.md#views), or distribution, used for the policy term's log-probs."""
    kl_policy: View = "tempered"
    """The view used for the policy in each KL."""
    kl_anchor: View | None = None
    """The view used for the reference model in each KL. null: the same as `kl_policy`."""

    @property
    def anchor(self) -> View:
        return self.kl_anchor or self.kl_policy


class SimkoConfig(Section):
    alpha: Share = 0.01
    """At a fork with a positive advantage, the fraction of the gradient that goes to the top-K candidates."""
    top_k: Annotated[Count, Field(le=10**4)] = 3
    """K, the number of candidate tokens."""
    top1_penalty: Positive = 1.1
    """Multiplies a negative advantage at a fork where the top-1 token was sampled."""
    entropy_quantile: Share = 0.8
    """A token is a fork if its entropy is above this quantile of the entropies in its own completion."""


class CorrectionConfig(Section):
    level: Literal["token", "sequence", "geometric"] = "token"
    """The importance weight: each token's ratio, the product of its completion's ratios, or their geometric mean."""
    mode: Literal["truncate", "mask"] = "truncate"
    """Whether a weight outside the bounds is clamped or set to 0."""
    low: NonNegative = 0.0
    """The lower bound on the weight."""
    high: Positive = 2.0
    """The upper bound on the weight. `.inf`: no bound."""
    veto: Annotated[Positive, Field(le=1)] | None = None
    """Mask a whole completion if any of its tokens has a ratio below this."""
    normalize: bool = False
    """Divide the weights by their mean over the optimizer step."""
    function: Function | None = None
    """A custom correction function, which replaces all the other `correction` keys."""

    @field_validator("high", mode="wrap")
    @classmethod
    def _or_infinite(cls, value: Any, validate: Any) -> Any:
        return math.inf if str(value).lower() in ("inf", "infinity") else validate(value)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high}). Swap them.")
        if self.function is not None and (keys := self.changed("level", "mode", "low", "high", "veto", "normalize")):
            raise ValueError(f"`function` takes the place of `{keys[0]}`. Remove one of them.")
        return self


class AnchorConfig(Section):
    model: Model = "initial"
    """`initial` (the policy at step 0), `base` (with LoRA: adapters disabled), or a hub id or folder."""
    coef: NonNegative = 0.0
    """The KL penalty coefficient; 0 only logs the KL. With `target`, it is the initial value and defaults to 0.05."""
    estimator: Literal["k3", "k3_plain", "k2", "exact"] = "k3"
    """The KL estimator. `exact` sums over the whole vocabulary."""
    placement: Literal["loss", "reward"] = "loss"
    """Whether the KL penalty is added to the loss or subtracted from the reward."""
    target: Positive | None = None
    """Adaptive KL control: a target KL, in nats per token, towards which `coef` is adjusted after each step."""
    horizon: Positive = 10_000.0
    """With `target`: the number of completions over which `coef` can change by about 20%."""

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
    """A custom loss term. A bare string or function is shorthand for `{function: ...}`."""

    function: Function
    """The term's function: `file.py:function` or `module:function`."""
    coef: Number = 1.0
    """The term's coefficient in the loss."""

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) or callable(value) else value


class ObjectiveConfig(Section):
    advantage: AdvantageConfig = AdvantageConfig()
    surrogate: Literal["clip", "cispo", "sapo", "dppo", "sft"] = "clip"
    """The surrogate loss for the policy term. `sft` is the cross-entropy of [demonstrations](sft.md)."""
    ratio: Literal["token", "sequence"] = "token"
    """Use each token's own probability ratio, or the geometric mean over its completion (GSPO)."""
    clip_low: NonNegative = 0.2
    """For `clip`: the ratio's lower clip bound is 1 - clip_low. For `dppo`: how far a probability may fall."""
    clip_high: NonNegative = 0.2
    """For `clip` and `cispo`: the ratio's upper clip bound is 1 + clip_high. For `dppo`: how far one may rise."""
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    """For `clip`: dual-clip PPO's upper bound on the ratio where the advantage is negative. null: off."""
    aggregate: Literal["token_mean", "sequence_mean", "constant"] = "token_mean"
    """How the per-token losses are reduced to a scalar."""
    train_truncated: bool = True
    """If false, truncated completions are masked out of the loss, but still count in their group's statistics."""
    views: ViewsConfig = ViewsConfig()
    entropy_bonus: Number = 0.0
    """The coefficient of the entropy bonus, which is subtracted from the loss."""
    simko: SimkoConfig | None = None
    """SimKO: top-K smoothing at high-entropy tokens, which it calls forks. `{}` enables it with its defaults."""
    correction: CorrectionConfig | None = None
    """Importance sampling, to correct for sampler-trainer mismatch. `{}` enables it with its defaults."""
    routing_replay: bool = False
    """For a mixture of experts: the trainer uses the experts that the sampler chose, with its own gate weights."""
    router_aux_loss_coef: NonNegative | None = None
    """The coefficient of the experts' load-balancing loss. null: the model's own, if it sets `output_router_logits`."""
    anchors: dict[str, AnchorConfig] = Field(default={})
    """Reference models (anchors) for the KL, each under a name you choose. Overriding with `{}` removes all."""
    terms: Annotated[tuple[TermConfig, ...], BeforeValidator(as_list)] = ()
    """Custom loss terms."""

    @property
    def is_supervised(self) -> bool:
        return self.surrogate == "sft"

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
        in_reward = [name for name, anchor in self.anchors.items() if anchor.placement == "reward"]
        if in_reward and self.advantage.per_reward:
            raise ValueError(
                f"per_reward has no one reward to take a KL from. Set anchors.{in_reward[0]}.placement=loss."
            )
        if self.is_supervised and in_reward:
            raise ValueError(f"SFT has no reward to take a KL from. Set anchors.{in_reward[0]}.placement=loss.")
        if self.is_supervised and self.advantage.uses_critic:
            raise ValueError("SFT has no advantages, so it trains no critic. Remove advantage.baseline=gae.")
        if self.views.anchor == "sampled" and self.views.kl_policy != "sampled":
            for name, anchor in self.anchors.items():
                if anchor.estimator == "exact":
                    raise ValueError(
                        f"the exact KL to anchor {name} would be infinite: views.kl_anchor=sampled gives no mass "
                        "outside the support, where the policy has some. Set views.kl_policy=sampled too, or use k3."
                    )
        return self
