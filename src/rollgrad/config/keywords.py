# Generated from the schema by `make docs`.
"""The keywords of `train`, `evaluate` and `Trainer`, for editors and type checkers."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict


class Loaded(Protocol):
    """A model, a tokenizer, a processor or a peft config."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any: ...


class Dataset(Protocol):
    def with_format(self, *args: Any, **kwargs: Any) -> Any: ...


class TrainerCallback(Protocol):
    def on_step_end(self, *args: Any, **kwargs: Any) -> Any: ...


class Environment(Protocol):
    def reset(self, *args: Any, **kwargs: Any) -> Any: ...


Path = str | os.PathLike[str]
Function = str | Callable[..., Any]
Rows = Path | Sequence[Any] | Dataset


class LoraKeywords(TypedDict, total=False):
    rank: int
    alpha: float
    targets: str | Sequence[str] | None
    experts: bool
    options: Mapping[str, Any]


class ModelKeywords(TypedDict, total=False):
    name: Path | Loaded
    tokenizer: Path | Loaded | None
    dtype: Literal["auto", "float32", "bfloat16"]
    device: Literal["auto", "cpu", "cuda"]
    lora: LoraKeywords | Loaded | bool | None
    quantize: Literal["nf4"] | None
    train_vision: bool
    activation_checkpointing: bool | Literal["auto"]
    trust_remote_code: bool


class RewardKeywords(TypedDict, total=False):
    function: Function | None
    args: Mapping[str, Any]
    columns: Mapping[str, Any]
    timeout: float | None
    workers: int
    model: Path | Loaded | None
    tokenizer: Path | Loaded | None
    label: str | int | None
    weight: float
    name: str | None


class SourceKeywords(TypedDict, total=False):
    source: Rows
    weight: float
    rewards: Sequence[RewardKeywords | Function] | RewardKeywords | Function | None
    prompt_column: str | None
    prompt_template: str | None
    completion_column: str | None
    system_prompt: str | None
    chat: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    final_assistant_message: Literal["continue", "drop"] | None
    encoding: str | None
    options: Mapping[str, Any] | None


class DataKeywords(TypedDict, total=False):
    train: Mapping[str, SourceKeywords | Rows | None] | Rows | None
    eval: Mapping[str, SourceKeywords | Rows | None] | Rows | None
    prompt_column: str
    prompt_template: str | None
    completion_column: str
    system_prompt: str | None
    chat: bool | None
    chat_template_kwargs: Mapping[str, Any]
    processor_kwargs: Mapping[str, Any]
    final_assistant_message: Literal["continue", "drop"] | None
    encoding: str | None
    options: Mapping[str, Any]
    too_long: Literal["error", "drop"]


class EnvironmentKeywords(TypedDict, total=False):
    function: Function | Environment | None
    agent: Function | None
    args: Mapping[str, Any]
    tools: Sequence[Function | Mapping[str, Any]] | Function | Mapping[str, Any]
    max_turns: int
    max_turn_tokens: int | None
    timeout: float | None
    concurrency: int | None
    retries: int
    on_error: Literal["stop", "unscored"]


class SamplingKeywords(TypedDict, total=False):
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    max_new_tokens: int
    stop: Sequence[str | int] | str | int


class VllmKeywords(TypedDict, total=False):
    urls: Sequence[str]
    start: bool | None
    transfer: Literal["files", "nccl"]
    folder: Path | None
    tolerance: float | None
    concurrency: int
    timeout: float
    start_timeout: float
    retries: int
    servers: int | None
    sleep: bool | None
    python: Path | None
    command: Sequence[str]
    args: Sequence[str]
    env: Mapping[str, Any]
    host: str
    port: int | None
    nccl_host: str


class RolloutKeywords(TypedDict, total=False):
    prompts: int
    group_size: int
    engine: Literal["builtin", "vllm", "replay"]
    path: Path | None
    save: bool
    max_staleness: int
    precision: Literal["bfloat16", "int8"] | None
    resample: int
    curriculum: bool
    cache_gb: float | None
    vllm: VllmKeywords


class UpdateKeywords(TypedDict, total=False):
    optimizer: Literal["adamw", "adamw_8bit", "sgd"]
    betas: Sequence[float]
    offload: bool
    lr: float
    value_lr: float | None
    weight_decay: float
    schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: int
    max_grad_norm: float | None
    minibatches: int
    epochs: int
    micro_batch_tokens: int | Literal["auto"]


AdvantageKeywords = TypedDict(
    "AdvantageKeywords",
    {
        "baseline": Literal["mean", "leave_one_out", "gae"],
        "scale": Literal["group", "batch", "mean", "none"],
        "per_reward": bool,
        "level": Literal["episode", "turn"],
        "function": Function | None,
        "gamma": float,
        "lambda": float,
        "value_clip": float | None,
        "value_coef": float,
        "critic": Path | Loaded | None,
    },
    total=False,
)


class ViewsKeywords(TypedDict, total=False):
    loss: Literal["raw", "tempered", "sampled"]
    kl_policy: Literal["raw", "tempered", "sampled"]
    kl_anchor: Literal["raw", "tempered", "sampled"] | None


class SimkoKeywords(TypedDict, total=False):
    alpha: float
    top_k: int
    top1_penalty: float
    entropy_quantile: float


class CorrectionKeywords(TypedDict, total=False):
    level: Literal["token", "sequence", "geometric"]
    mode: Literal["truncate", "mask"]
    low: float
    high: float
    veto: float | None
    normalize: bool
    function: Function | None


class AnchorKeywords(TypedDict, total=False):
    model: Path | Loaded
    coef: float
    estimator: Literal["k3", "k3_plain", "k2", "exact"]
    placement: Literal["loss", "reward"]
    target: float | None
    horizon: float


class TermKeywords(TypedDict, total=False):
    function: Function
    coef: float


class ObjectiveKeywords(TypedDict, total=False):
    advantage: AdvantageKeywords
    surrogate: Literal["clip", "cispo", "sapo", "dppo", "sft"]
    ratio: Literal["token", "sequence"]
    clip_low: float
    clip_high: float
    dual_clip: float | None
    aggregate: Literal["token_mean", "sequence_mean", "constant"]
    train_truncated: bool
    views: ViewsKeywords
    entropy_bonus: float
    simko: SimkoKeywords | bool | None
    correction: CorrectionKeywords | bool | None
    routing_replay: bool
    router_aux_loss_coef: float | None
    anchors: Mapping[str, AnchorKeywords | None] | None
    terms: Sequence[TermKeywords | Function] | TermKeywords | Function | None


class EvalKeywords(TypedDict, total=False):
    every: int | None
    on_start: bool
    problems: int | None
    samples: int
    k: Sequence[int] | int
    threshold: float
    sampling: SamplingKeywords | None
    rewards: Sequence[RewardKeywords | Function] | RewardKeywords | Function | None
    save: bool


class LogKeywords(TypedDict, total=False):
    samples: int
    top_k: int
    wandb: bool | str
    tensorboard: bool


class ParallelKeywords(TypedDict, total=False):
    tensor: int
    context: int


class CheckpointKeywords(TypedDict, total=False):
    every: int | None
    keep: int
    best: str | None


class CallbackKeywords(TypedDict, total=False):
    function: Function | TrainerCallback
    args: Mapping[str, Any]


class Keywords(TypedDict, total=False):
    model: ModelKeywords | Path | Loaded | None
    data: DataKeywords | Rows | None
    rewards: Sequence[RewardKeywords | Function] | RewardKeywords | Function | None
    environment: EnvironmentKeywords | Function | Environment | None
    sampling: SamplingKeywords | None
    rollout: RolloutKeywords | None
    update: UpdateKeywords | None
    algorithm: (
        Literal[
            "grpo",
            "dr_grpo",
            "dapo",
            "gspo",
            "cispo",
            "sapo",
            "rloo",
            "simko",
            "ppo",
            "dppo",
            "maxrl",
            "gdpo",
            "sft",
            "distill",
        ]
        | None
    )
    objective: ObjectiveKeywords | None
    eval: EvalKeywords | None
    log: LogKeywords | None
    parallel: ParallelKeywords | None
    checkpoint: CheckpointKeywords | None
    callbacks: (
        Sequence[CallbackKeywords | Function | TrainerCallback] | CallbackKeywords | Function | TrainerCallback | None
    )
    steps: int
    passes: float | None
    seed: int
    out: Path
    branch_from: Path | None
    tokenizer: Path | Loaded | None
    peft_config: LoraKeywords | Loaded | bool | None
