"""Time a job under TRL's GRPOTrainer, with its best settings. The trainer is watched, never changed."""

from collections.abc import Callable
from functools import partial
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.device import CUDA, DTYPE_NAME, now, peak_bytes
from benchmarks.records import PHASES, Job, Measurement, Step
from benchmarks.workloads import (
    GROUP_SIZE,
    KL_COEF,
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    OBSERVATION,
    REPLY_TOKENS,
    Workload,
    noise,
)

# Eight completions of `base`, which beat two and four on 2 cores. For the other workloads it is a guess.
CPU_MICRO_BATCH_TOKENS = 1536
USUAL_TURN_TOKENS = 40  # the longest of a batch, where completions end early
# transformers renamed it in 5.23, and warns of the old name.
CHECKPOINTING = next(key for key in ("activation_checkpointing", "gradient_checkpointing") if hasattr(GRPOConfig, key))


class Stopwatch(TrainerCallback):
    """Records each optimizer step, with the time in the methods that make up its phases."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def watch(self, trainer: GRPOTrainer) -> None:
        trainer.add_callback(self)
        self._time(trainer, "_generate", "sample")
        # The loss calls this too, with gradients on; that is the forward pass.
        self._time(trainer, "_get_per_token_logps_and_entropies", "score", when=lambda: not torch.is_grad_enabled())
        self._time(trainer, "compute_loss", "forward")
        self._time(trainer.accelerator, "backward", "backward")
        self._time(trainer.accelerator, "clip_grad_norm_", "optimizer")

    def _time(self, owner: Any, name: str, phase: str, when: Callable[[], bool] = lambda: True) -> None:
        method = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = method(*args, **kwargs)
            if when():
                self.phases[phase] += now() - start
            return result

        setattr(owner, name, timed)

    def reward(self, completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self.rollouts.append([len(ids) for ids in completion_ids])
        return noise(completions)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.phases = dict.fromkeys(PHASES, 0.0)
        self.rollouts: list[list[int]] = []
        self.start = now()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.optimizer_start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        end = now()
        self.phases["optimizer"] += end - self.optimizer_start
        if len(self.rollouts) != 1 or not all(self.phases.values()):
            raise RuntimeError(f"TRL's step was not one rollout, its anchor and one update: {self.phases}")
        self.steps.append(Step(end - self.start, self.phases, mean(self.rollouts[0])))


def measure(job: Job, warmup: int, steps: int, micro_batch: int | None) -> Measurement:
    stopwatch = Stopwatch()
    lora = LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    with TemporaryDirectory() as out:
        trainer = GRPOTrainer(
            model=job.model,
            reward_funcs=stopwatch.reward,
            args=_settings(job.workload, warmup + steps, micro_batch or _fastest_micro_batch(job.workload), out),
            train_dataset=Dataset.from_dict({"prompt": list(job.prompts)}),
            peft_config=lora if job.workload.lora else None,
            rollout_func=partial(_episodes, job.workload.turns) if job.workload.turns > 1 else None,
        )
        trainer.remove_callback(PrinterCallback)
        stopwatch.watch(trainer)
        trainer.train()
    return Measurement.of(stopwatch.steps[warmup:], peak_bytes())


def _episodes(turns: int, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
    """Samples each turn by the method that TRL's own tool loop uses. That loop needs a model that calls tools."""
    prompt_ids = trainer.processing_class(prompts).input_ids
    observation = trainer.processing_class.encode(OBSERVATION, add_special_tokens=False)
    ids, mask, running = [[] for _ in prompts], [[] for _ in prompts], range(len(prompts))
    for turn in range(1, turns + 1):
        replies, *_ = trainer._generate_single_turn([prompt_ids[i] + ids[i] for i in running], None, {}, 1)
        for i, reply in zip(running, replies, strict=True):
            ids[i] += reply
            mask[i] += [1] * len(reply)
        running = [i for i in running if ids[i][-1] in trainer.eos_token_ids and turn < turns]
        if not running:
            break
        for i in running:
            ids[i] += observation
            mask[i] += [0] * len(observation)
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None, "env_mask": mask}


def _fastest_micro_batch(workload: Workload) -> int:
    if CUDA:
        return workload.completions  # A guess: the largest batch keeps a GPU busiest.
    new_tokens = min(workload.new_tokens, workload.turns * USUAL_TURN_TOKENS) if workload.ends else workload.new_tokens
    fitting = max(1, CPU_MICRO_BATCH_TOKENS // (max(workload.prompts) + new_tokens))
    return max(size for size in range(1, fitting + 1) if workload.completions % size == 0)


def _settings(workload: Workload, steps: int, micro_batch: int, out: str) -> GRPOConfig:
    return GRPOConfig(
        # As in rollgrad, trained weights are float32 whatever the arithmetic is.
        model_init_kwargs={"dtype": DTYPE_NAME if workload.lora else "float32"},
        bf16=CUDA,
        use_cpu=not CUDA,
        **{CHECKPOINTING: False},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.completions // micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=REPLY_TOKENS if workload.turns > 1 else workload.new_tokens,
        temperature=1.0,
        top_k=0,
        beta=KL_COEF,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=steps,
        output_dir=out,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
