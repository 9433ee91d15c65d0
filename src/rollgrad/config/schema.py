"""The whole configuration. docs/configuration.md is generated from the docstrings here."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, field_validator, model_validator

from rollgrad.config.data import DataConfig, RewardConfig
from rollgrad.config.environment import EnvironmentConfig
from rollgrad.config.objective import ObjectiveConfig
from rollgrad.config.section import (
    Count,
    FilePath,
    Function,
    Model,
    NonNegative,
    Number,
    Positive,
    Section,
    Share,
    Whole,
    as_list,
)
from rollgrad.config.sources import EVAL, TRAIN, Source, resolve_sources
from rollgrad.config.vllm import VllmConfig

# The limits here are guesses, far above real runs. They turn a slip of the finger into an error, and not a hang.
MAX_STEPS = 10**9
PRODUCT_LIMITS = {
    "update.epochs x update.minibatches": 10**6,
    "rollout.prompts x rollout.group_size": 2**20,
    "rollout.prompts x rollout.group_size x rollout.max_staleness": 2**24,
}
_MIN_TEMPERATURE = 1e-20  # logits that are divided by it must stay finite

Algorithm = Literal[
    "grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "simko", "ppo", "dppo", "maxrl", "gdpo",
    "sft", "distill",
]  # fmt: skip
Beta = Annotated[Number, Field(ge=0, lt=1)]
Stops = Annotated[
    tuple[Annotated[str, Field(min_length=1)] | Annotated[StrictInt, Field(ge=0, lt=2**31)], ...],
    BeforeValidator(as_list),
]
_NOT_OPTIONS = ("r", "lora_alpha", "target_modules", "task_type", "inference_mode", "base_model_name_or_path")


class LoraConfig(Section):
    rank: Annotated[Count, Field(le=65_536)] = 16
    """The LoRA rank."""
    alpha: Positive = 32.0
    """The adapter's output is scaled by alpha / rank."""
    targets: str | tuple[str, ...] | None = "all-linear"
    """`all-linear` (the text model's linear layers and experts, not its LM head), names or a regex. null: peft's."""
    experts: bool = True
    """Let `targets` match the fused weights of routed experts. With vLLM they never do."""
    options: dict[str, Any] = Field(default={})
    """Further arguments of peft's `LoraConfig`, such as `{use_rslora: true}`."""

    @model_validator(mode="before")
    @classmethod
    def _from_peft(cls, value: Any) -> Any:
        if not hasattr(value, "peft_type"):
            return value
        if type(value).__name__ != "LoraConfig":
            raise ValueError(f"a {type(value).__name__} is no LoraConfig. Apply it with peft, and pass that model.")
        usual = type(value)()
        given = {each.name: getattr(value, each.name) for each in fields(value) if each.name not in _NOT_OPTIONS}
        changed = {name: x for name, x in given.items() if x != getattr(usual, name)}
        options = {name: sorted(x) if isinstance(x, set) else x for name, x in changed.items()}
        targets = sorted(names) if isinstance(names := value.target_modules, set | list) else names
        return {"rank": value.r, "alpha": value.lora_alpha, "targets": targets, "options": options}

    @field_validator("options")
    @classmethod
    def _has_no_key_of_ours(cls, value: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(value.keys() & _NOT_OPTIONS):
            raise ValueError(f"rollgrad sets {taken[0]} itself. Remove it; the keys are `rank`, `alpha` and `targets`.")
        return value


class ModelConfig(Section):
    name: Model
    """The hub id or folder of a causal or image-text-to-text language model, or of a peft adapter to train further."""
    tokenizer: Model | None = None
    """The tokenizer's hub id or folder. null: the model's own tokenizer."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute dtype; trainable parameters stay in float32. `auto`: bfloat16 only with native hardware support."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device to train on. `auto` selects `cuda` if it is available."""
    lora: LoraConfig | None = None
    """Train LoRA adapters, not all parameters. `{}` gives the defaults. From Python, also a `LoraConfig`."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen base of a LoRA run in 4 bits (QLoRA). It needs the extra `quantize`."""
    train_vision: bool = False
    """Also train a multimodal model's towers and projectors. With `lora`, its targets then match in those too."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute each layer's activations in the backward pass. `auto`: where that is needed to fit in memory."""
    trust_remote_code: bool = False
    """Allow running custom Python code that ships with a model."""

    @field_validator("lora", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("tokenizer", mode="wrap")
    @classmethod
    def _or_loaded(cls, value: Any, validate: Any) -> Any:
        is_loaded = hasattr(getattr(value, "tokenizer", value), "convert_ids_to_tokens")  # or a processor
        return value if is_loaded or hasattr(value, "convert_ids_to_tokens") else validate(value)


class SamplingConfig(Section):
    temperature: NonNegative = 1.0
    """The sampling temperature. 0 (greedy decoding) is allowed only for evaluation."""
    top_k: Count | None = None
    """Keep the k most likely tokens, plus any ties. null: off."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Nucleus sampling: keep a token if the total probability of the tokens ranked above it is less than p."""
    min_p: Share = 0.0
    """Keep tokens whose probability is at least this fraction of the top token's."""
    max_new_tokens: Annotated[Count, Field(le=10**7)] = 256
    """The maximum completion length, in tokens."""
    stop: Stops = ()
    """Stop strings and stop token ids, in addition to the model's EOS tokens."""

    @field_validator("temperature")
    @classmethod
    def _can_divide(cls, value: float) -> float:
        if 0 < value < _MIN_TEMPERATURE:
            raise ValueError(f"{value:g} is below the limit of {_MIN_TEMPERATURE:g}. Use a larger number.")
        return value


class RolloutConfig(Section):
    prompts: Annotated[Count, Field(le=10**6)] = 8
    """Prompts per step, over all ranks."""
    group_size: Annotated[Count, Field(le=10**5)] = 8
    """Completions per prompt."""
    engine: Literal["builtin", "vllm", "replay"] = "builtin"
    """The rollout engine: sample in the trainer process, sample from vLLM servers, or replay a rollouts file."""
    path: FilePath | None = None
    """For `replay`: the rollouts file to train on."""
    save: bool = False
    """Write every completion to rollouts.jsonl in the run folder."""
    max_staleness: Annotated[Whole, Field(le=1000)] = 0
    """How many steps the sampler's weights may lag the trainer's. With `vllm`, sampling then overlaps training."""
    precision: Literal["bfloat16", "int8"] | None = None
    """For `builtin`: round the sampler's weights to this precision, regardless of `model.dtype`."""
    resample: Annotated[Whole, Field(le=10**4)] = 0
    """Dynamic sampling: extra rounds that replace groups whose rewards are all equal. No effect with `replay`."""
    curriculum: bool = False
    """Draw [less often](mixtures.md#curriculum) the prompts that were always solved, or never, when last drawn."""
    cache_gb: Positive | None = None
    """For `builtin`: the KV cache budget, in GB, up to 90% of the free memory. null: half of the free memory."""
    vllm: VllmConfig = VllmConfig()

    @property
    def cache_bytes(self) -> int | None:
        return None if self.cache_gb is None else int(self.cache_gb * 2**30)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.engine == "replay" and self.path is None:
            raise ValueError("engine=replay needs rollout.path, the rollouts file to train on.")
        if self.engine == "vllm" and (keys := self.changed("precision", "cache_gb")):
            raise ValueError(f"`{keys[0]}` is for the builtin engine. Give vLLM its own flag in rollout.vllm.args.")
        if self.engine == "builtin" and self.changed("vllm"):
            raise ValueError("`vllm` has no effect on the builtin engine. Set rollout.engine=vllm, or remove it.")
        if self.vllm.sleep and self.max_staleness:
            raise ValueError("with `max_staleness` vLLM samples during updates, so it cannot `sleep`. Remove one.")
        if self.engine != "replay" and self.path is not None:
            raise ValueError(
                "`path` is the file to replay. Set rollout.engine=replay, or to write one, remove it and set "
                "rollout.save=true."
            )
        return self


class UpdateConfig(Section):
    optimizer: Literal["adamw", "adamw_8bit", "sgd"] = "adamw"
    """`adamw_8bit` needs the extra `quantize`. `sgd` has no momentum."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Adam's decay rates, for the mean of the gradient and of its square."""
    offload: bool = False
    """On a GPU, keep the optimizer's state and the reference models in host memory between their uses."""
    lr: NonNegative = 1e-6
    """The learning rate. The default suits RL on billions of weights: try 1e-5 for a small model, and 1e-4 for LoRA."""
    value_lr: NonNegative | None = None
    """For PPO: the learning rate of the value head and the critic. null: the same as `lr`."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule. `linear` and `cosine` decay to 0 over all optimizer steps."""
    warmup_steps: Annotated[Whole, Field(le=MAX_STEPS)] = 0
    """The length of the linear learning rate warm-up, in optimizer steps."""
    max_grad_norm: Positive | None = 1.0
    """Gradient clipping: the maximum global norm. null: no clipping."""
    minibatches: Annotated[Count, Field(le=10**6)] = 1
    """Mini-batches (optimizer steps) per epoch. A seeded shuffle assigns completions, and may split groups."""
    epochs: Annotated[Count, Field(le=10**4)] = 1
    """Training passes over each rollout. For passes over the data, see `passes`."""
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """Tokens per micro-batch. It never changes the gradient. A longer sequence gets a micro-batch to itself."""


class EvalConfig(Section):
    every: Count | None = None
    """Evaluate every this many steps, as well as before and after training."""
    on_start: bool = True
    """Evaluate before training. Turn it off where that result is known, as in a sweep whose runs all start alike."""
    problems: Annotated[Count, Field(le=10**6)] | None = None
    """With no `data.eval`: evaluate on this many problems that the environment or agent makes, the same each time."""
    samples: Annotated[Count, Field(le=10**5)] = 8
    """Completions per prompt."""
    k: Annotated[tuple[Count, ...], BeforeValidator(as_list), Field(min_length=1, max_length=10**4)] = (1,)
    """The values of k for which to report pass@k."""
    threshold: Number = 0.0
    """A sample counts as a success if its reward is above this."""
    sampling: SamplingConfig | None = None
    """Overrides of the `sampling` keys for evaluation. The other keys keep their training values."""
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(as_list)] = ()
    """Rewards for evaluation, in the same format as `rewards`. Empty: use the training rewards."""
    save: bool = True
    """Write each evaluation's samples to eval_samples/ in the run folder."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if max(self.k) > self.samples:
            raise ValueError(f"pass@{max(self.k)} needs at least that many samples. Raise eval.samples.")
        return self


class LogConfig(Section):
    samples: Whole = 2
    """How many completions per step to log to samples.jsonl, with per-token entropy, for the report."""
    top_k: Annotated[Whole, Field(le=64)] = 0
    """Log `top_logprob/1` to `top_logprob/K` even without SimKO. SimKO always logs them up to its own `top_k`."""
    wandb: bool | Annotated[str, Field(min_length=1)] = False
    """Also log to Weights & Biases: `true`, or a project name."""
    tensorboard: bool = False
    """Also write TensorBoard logs to the run folder."""


class ParallelConfig(Section):
    tensor: Annotated[Count, Field(le=65_536)] = 1
    """The tensor-parallel size. It splits each layer's weight matrices and the vocabulary."""
    context: Annotated[Count, Field(le=65_536)] = 1
    """The context-parallel size; it splits the sequence. Data-parallel size = world size / (tensor x context)."""


class CheckpointConfig(Section):
    every: Count | None = 50
    """Save a checkpoint every this many steps, and at the last step. null: never, so the run cannot be resumed."""
    keep: Count = 2
    """How many of the most recent checkpoints to keep."""
    best: Annotated[str, Field(min_length=1)] | None = None
    """Also keep [the best checkpoint](export.md#the-best-checkpoint) by this held-out metric, such as `pass@1`."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.best is not None and self.every is None:
            raise ValueError("`best` is a checkpoint, and every=null saves none. Give `every` a number, however large.")
        return self


class CallbackConfig(Section):
    """One callback. A bare string or function is shorthand for `{function: ...}`."""

    function: Function
    """`file.py:function`, `module:function` or `early_stopping`. From Python, also a `TrainerCallback`."""
    args: dict[str, Any] = Field(default={})
    """Extra keyword arguments for the function."""

    @field_validator("function", mode="wrap")
    @classmethod
    def _or_trainer_callback(cls, value: Any, validate: Any) -> Any:
        return value if hasattr(value, "on_step_end") else validate(value)

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"function": value}


class Config(Section):
    model: ModelConfig
    data: DataConfig = DataConfig()
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(as_list)] = ()
    """Reward functions and reward models. A completion's reward is their weighted sum."""
    environment: EnvironmentConfig = EnvironmentConfig()
    sampling: SamplingConfig = SamplingConfig()
    rollout: RolloutConfig = RolloutConfig()
    update: UpdateConfig = UpdateConfig()
    algorithm: Algorithm | None = None
    """A [preset](#presets) that sets defaults for other keys. Keys that you set explicitly take precedence."""
    objective: ObjectiveConfig = ObjectiveConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    callbacks: Annotated[tuple[CallbackConfig, ...], BeforeValidator(as_list)] = ()
    """[Functions that are called](callbacks.md) after each step. One that returns True ends the run."""
    steps: Annotated[Count, Field(le=MAX_STEPS)] = 100
    """The number of training steps. A step is one rollout and all the updates on it."""
    passes: Annotated[Positive, Field(le=10**6)] | None = None
    """The run's length in passes over the training data, instead of `steps`. Of the two, the later override wins."""
    seed: Whole = 0
    """Seeds the data order, sampling, the mini-batch shuffle and LoRA initialisation."""
    out: FilePath = "runs/run"
    """The run folder. The default is `runs/` followed by the name of the config file or recipe."""
    branch_from: FilePath | None = None
    """A checkpoint of another run, which this one [goes on from](export.md#branching)."""

    @property
    def eval_sampling(self) -> SamplingConfig:
        return self.eval.sampling or self.sampling

    @property
    def has_held_out(self) -> bool:
        return self.data.eval is not None or self.eval.problems is not None

    @property
    def distills(self) -> bool:
        return self.algorithm == "distill"

    @property
    def learns_from_rewards(self) -> bool:
        """SFT does not, nor does distillation with no rewards or no groups to compare them in."""
        has_rewards = self.environment.plays or any(source.rewards for source in self.training_sources)
        compares = self.rollout.group_size > 1 or self.objective.advantage.uses_critic
        return not self.objective.is_supervised and (not self.distills or (has_rewards and compares))

    @property
    def evaluates(self) -> bool:
        """Whether there are held-out prompts, and something to score them with."""
        is_scored = self.environment.plays or any(source.rewards for source in self.held_out_sources)
        return self.has_held_out and (is_scored or self.distills or self.objective.is_supervised)

    @property
    def training_sources(self) -> list[Source]:
        return resolve_sources(self.data, TRAIN, self.rewards)

    @property
    def training_rewards(self) -> list[RewardConfig]:
        """Those of all the sources."""
        return [spec for specs in {x.rewards_key: x.rewards for x in self.training_sources}.values() for spec in specs]

    @property
    def held_out_sources(self) -> list[Source]:
        return resolve_sources(self.data, EVAL, self.rewards, self.eval.rewards)
