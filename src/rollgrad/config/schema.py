"""The whole configuration. docs/configuration.md is generated from the docstrings here."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, field_validator, model_validator

from rollgrad.config.data import DataConfig, RewardConfig
from rollgrad.config.environment import EnvironmentConfig
from rollgrad.config.objective import ObjectiveConfig
from rollgrad.config.section import (
    Count,
    FilePath,
    Model,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    Whole,
    as_list,
)
from rollgrad.config.vllm import VllmConfig

Algorithm = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "simko", "ppo"]
Stops = Annotated[
    tuple[Annotated[str, Field(min_length=1)] | Annotated[StrictInt, Field(ge=0)], ...], BeforeValidator(as_list)
]


class LoraConfig(Section):
    rank: Count = 16
    """The rank of each adapter."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by alpha / rank."""
    targets: str | tuple[str, ...] = "all-linear"
    """`all-linear` (all but the head), a list of module names, or a regular expression for their full names."""


class ModelConfig(Section):
    name: Model
    """A hub id or folder, of a causal language model or of a peft adapter to go on training."""
    tokenizer: Model | None = None
    """A hub id or folder. null: the model's own."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the arithmetic; trained weights stay in float32. `auto` is bfloat16 only where the hardware has it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` where there is one."""
    lora: LoraConfig | None = None
    """Train adapters in place of all the weights. `{}` turns it on."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, so that longer sequences fit."""
    trust_remote_code: bool = False
    """Run Python code that comes with a model."""

    @field_validator("lora", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("tokenizer", mode="wrap")
    @classmethod
    def _or_loaded(cls, value: Any, validate: Any) -> Any:
        return value if hasattr(value, "convert_ids_to_tokens") else validate(value)


class SamplingConfig(Section):
    temperature: NonNegative = 1.0
    """Divides the logits. 0 (greedy) is for evaluation only."""
    top_k: Count | None = None
    """Keep the k likeliest tokens, and their ties."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Keep a token while the mass above it is below p."""
    min_p: Share = 0.0
    """Keep the tokens with at least this share of the largest probability."""
    max_new_tokens: Count = 256
    """The longest completion."""
    stop: Stops = ()
    """Strings and token ids that end a completion, beside the model's own end-of-sequence ids."""


class RolloutConfig(Section):
    prompts: Count = 8
    """Prompts per step."""
    group_size: Count = 8
    """Completions per prompt."""
    engine: Literal["builtin", "vllm", "replay"] = "builtin"
    """Sample in the trainer, sample from vLLM servers, or read a rollouts file."""
    path: FilePath | None = None
    """`replay`: the rollouts file."""
    save: bool = False
    """Write rollouts.jsonl in the run's folder."""
    max_staleness: Whole = 0
    """How many steps generation may run behind training. With `vllm` the two then overlap."""
    precision: Literal["bfloat16", "int8"] | None = None
    """`builtin`: sample with weights of this precision, whatever `model.dtype` is."""
    resample: Whole = 0
    """Further rounds that replace groups whose rewards are all equal. It has no effect under `replay`."""
    cache_gb: Positive | None = None
    """`builtin`: the memory for the KV cache. null: half of what is free."""
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.engine == "replay" and self.path is None:
            raise ValueError("engine=replay needs rollout.path, the rollouts file to train on.")
        if self.engine == "vllm" and (keys := self.changed("precision", "cache_gb")):
            raise ValueError(f"`{keys[0]}` is for the builtin engine. Give vLLM its own flag in rollout.vllm.args.")
        if self.engine == "builtin" and self.changed("vllm"):
            raise ValueError("`vllm` has no effect on the builtin engine. Set rollout.engine=vllm, or remove it.")
        if self.engine != "replay" and self.path is not None:
            raise ValueError("`path` is the file to replay. Set rollout.engine=replay, or rollout.save=true to write.")
        return self


class UpdateConfig(Section):
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """`adamw` has betas 0.9 and 0.999; `sgd` has no momentum."""
    lr: NonNegative = 1e-6
    """The learning rate."""
    value_lr: NonNegative | None = None
    """PPO: the learning rate of the value head and the critic. null: `lr`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall to 0 over all optimizer steps."""
    warmup_steps: Whole = 0
    """Optimizer steps over which the rate first rises."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this norm. null: off."""
    minibatches: Count = 1
    """Optimizer steps per pass: a seeded shuffle of the completions, which may split groups."""
    epochs: Count = 1
    """Passes over a rollout."""
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """Tokens per forward pass. Any value gives the same gradient; a longer completion goes alone."""


class EvalConfig(Section):
    every: Count | None = None
    """Also evaluate every so many steps."""
    samples: Count = 8
    """Completions per prompt."""
    k: Annotated[tuple[Count, ...], BeforeValidator(as_list), Field(min_length=1)] = (1,)
    """The k of each pass@k."""
    threshold: Number = 0.0
    """A sample succeeds when its reward is above this."""
    sampling: SamplingConfig | None = None
    """Keys of `sampling` that differ for evaluation. The others are as in training."""
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(as_list)] = ()
    """In the place of `rewards`, with the same keys. Empty: as in training."""
    save: bool = True
    """Write each evaluation's samples to eval_samples/ in the run's folder."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if max(self.k) > self.samples:
            raise ValueError(f"pass@{max(self.k)} needs at least that many samples. Raise eval.samples.")
        return self


class LogConfig(Section):
    samples: Whole = 2
    """Completions of each step that are kept in samples.jsonl, with their tokens' entropies, for the report."""
    top_k: Annotated[Whole, Field(le=64)] = 0
    """Log `top_logprob/1` to `top_logprob/K` even without SimKO, which logs its own `top_k`."""
    wandb: bool | Annotated[str, Field(min_length=1)] = False
    """Also log to Weights & Biases: `true`, or the project's name."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run's folder."""


class ParallelConfig(Section):
    tensor: Count = 1
    """Ranks that share each layer's columns and the vocabulary."""
    context: Count = 1
    """Ranks that share each micro-batch's tokens. The remaining ranks share the data."""


class CheckpointConfig(Section):
    every: Count | None = 50
    """Save every so many steps, and at the last. null: never, so the run cannot be resumed."""
    keep: Count = 2
    """How many of the newest to keep."""


class Config(Section):
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(as_list)] = ()
    """A completion's reward is the weighted sum of these."""
    environment: EnvironmentConfig = EnvironmentConfig()
    sampling: SamplingConfig = SamplingConfig()
    rollout: RolloutConfig = RolloutConfig()
    update: UpdateConfig = UpdateConfig()
    algorithm: Algorithm | None = None
    """A preset: defaults for other keys. Keys that you give win."""
    objective: ObjectiveConfig = ObjectiveConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    steps: Count = 100
    """Rollouts to train on."""
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    """Fixes the data order, the samples, the mini-batches and the adapters' first weights."""
    out: FilePath = "runs/run"
    """The run's folder. The default is `runs/` and the name of the file or recipe."""

    @property
    def eval_sampling(self) -> SamplingConfig:
        return self.eval.sampling or self.sampling

    @property
    def evaluates(self) -> bool:
        """Whether there are held-out prompts, and something to score them with."""
        scores = self.rewards or self.eval.rewards or self.environment.function is not None
        return self.data.eval is not None and bool(scores)
