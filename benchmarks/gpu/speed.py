"""The stages that measure: the head, training with its peak memory, and decoding."""

import json
import random
from pathlib import Path

import torch

import rollgrad.api
from benchmarks import head_cases
from benchmarks.device import CUDA, now, peak_bytes
from benchmarks.gpu.command import run_command
from benchmarks.gpu.models import SHAPES, matmul_weights, random_ids, write_run
from benchmarks.gpu.runner import Session
from benchmarks.memory import GB, parse_estimate
from benchmarks.workloads import GROUP_SIZE
from rollgrad.engines import Request, SamplingParams
from rollgrad.head.sampling import Sampler
from rollgrad.recipes import configure
from rollgrad.records import Metrics, Rollout, Trajectory
from rollgrad.run.assembly import build_engine, build_frozen_policy, build_placement

HEAD_CASES = ((8_192, "1.7b"), (8_192, "8b"), (32_768, "8b"))  # tokens, shape
RUNS = {  # by stage: the shape, and the keys
    "1.7b": ("1.7b", {}),
    "1.7b-8bit-offload": ("1.7b", {"update": {"optimizer": "adamw_8bit", "offload": True}}),
    "8b-lora": ("8b", {"model": {"lora": {}}}),
    "8b-nf4": ("8b", {"model": {"lora": {}, "quantize": "nf4"}}),
}
# Prompts, the tokens of each, and the tokens of each completion. The first is sampled, and the second is made up.
STEPS, TINY_STEPS = ((16, 256, 128), (1, 512, 4_096)), ((2, 8, 4), (1, 8, 16))
# Sequences and new tokens, the quickest first.
DECODING, TINY_DECODING = ((8, 128), (64, 128), (512, 128), (8, 1_024), (64, 1_024), (64, 2_048)), ((8, 4), (16, 8))
DECODING_PROMPT_TOKENS = 128
ESTIMATE_TOLERANCE = 0.2
MAX_MISMATCH = 0.2  # a guess: rounding gives a few hundredths, and unrelated logits about 1


def head(session: Session) -> None:
    """Forward and backward. Liger gives log-probs alone, and `rollgrad_stats` adds entropy and top-3."""
    cases = ["rollgrad_logprobs", "rollgrad_stats"]
    if not CUDA:
        session.record("liger_logprobs", "skipped", reason="needs a CUDA device")
    elif session.has("liger_kernel", "liger_logprobs"):
        cases.append("liger_logprobs")
    for tokens, shape in [(64, "tiny")] if session.tiny else HEAD_CASES:
        (vocabulary, width, *_), seconds = SHAPES[shape], {}
        for case in cases:
            with session.attempt(name := f"{case}, {tokens:,} tokens at {shape}"):
                seconds[case], extra_bytes = head_cases.measure(case, tokens, width, vocabulary, repeats=3)
                ratio = {"time_over_rollgrad": seconds[case] / seconds[cases[0]]} if cases[0] in seconds else {}
                session.record(name, ms=1e3 * seconds[case], mb=extra_bytes / 2**20, **ratio)


def train(session: Session) -> None:
    """Two whole steps for the peak, as the second samples beside the optimizer's state. Then long sequences."""
    (shape, keys), (sampled, long) = RUNS[session.stage], TINY_STEPS if session.tiny else STEPS
    config = write_run(session, shape, *sampled, **keys)
    estimate = parse_estimate(run_command("check", str(config))[1])
    start = now()
    with rollgrad.Trainer(config) as trainer:
        session.record("start-up", seconds=now() - start, peak_gb=peak_bytes() / GB)
        for step in (1, 2):
            metrics = trainer.update(trainer.score(trainer.collect()))
            is_sound = metrics["mismatch/mean_abs"] < MAX_MISMATCH and metrics["grad_norm"] > 0
            session.record(
                f"step {step}",
                "ok" if is_sound else "failed",
                seconds=metrics["time/step"],
                sampling_seconds=metrics["time/sample"],
                mismatch=metrics["mismatch/mean_abs"],
                grad_norm=metrics["grad_norm"],
            )
        _record_memory(session, estimate)
        _record_throughput(session, trainer, metrics, sampled)
        for _ in range(2):  # the first may compile for the new shapes
            metrics = trainer.update(trainer.score(_made_up_rollout(*long)))
        _record_throughput(session, trainer, metrics, long)


def _record_memory(session: Session, estimate: float) -> None:
    """On a GPU, `check` must be near torch's allocated or reserved peak, or between them."""
    figures, is_near = {"check_gb": estimate / GB, "peak_gb": peak_bytes() / GB}, True
    if CUDA and not session.tiny:
        reserved = torch.cuda.max_memory_reserved()
        figures["reserved_gb"] = reserved / GB
        is_near = (1 - ESTIMATE_TOLERANCE) * peak_bytes() <= estimate <= (1 + ESTIMATE_TOLERANCE) * reserved
    session.record("memory", "ok" if is_near else "failed", **figures, check_over_peak=estimate / peak_bytes())


def _record_throughput(session: Session, trainer: rollgrad.Trainer, metrics: Metrics, sizes: tuple[int, ...]) -> None:
    """The rate of forward, backward and the optimizer together, with each prompt counted once.

    The useful work is three forward passes' worth of matmuls, or two under LoRA. Attention, adapters and
    recomputation are not counted.
    """
    prompts, prompt_tokens, new_tokens = sizes
    phases = {name: metrics[f"time/{name}"] for name in ("score", "forward", "backward", "optimizer")}
    seconds = sum(phases.values()) - phases["score"]
    completion_tokens = prompts * GROUP_SIZE * new_tokens
    tokens = prompts * prompt_tokens + completion_tokens
    body, head = matmul_weights(trainer.model.config)
    flops = (2 if trainer.config.model.lora else 3) * 2 * (body * tokens + head * completion_tokens)
    rate = json.loads(Path(session.scratch, "machine.json").read_text())["matmul_rate"]
    session.record(
        f"training on {prompts} x {GROUP_SIZE}, {prompt_tokens} + {new_tokens:,} tokens",
        tokens_per_second=tokens / seconds,
        share_of_matmul_rate=flops / seconds / rate,
        **phases,
    )


def _made_up_rollout(prompts: int, prompt_tokens: int, new_tokens: int) -> Rollout:
    rewards = random.Random(0)
    trajectories = [
        Trajectory(group, random_ids(prompt_tokens, group), random_ids(new_tokens, prompts + index), rewards.random())
        for group in range(prompts)
        for index in range(GROUP_SIZE)
    ]
    return Rollout(1, tuple(trajectories))


def decode(session: Session) -> None:
    """Times whole calls of the builtin engine on the 1.7B shape, with their prefill and graph capture."""
    prompt_tokens = 8 if session.tiny else DECODING_PROMPT_TOKENS
    config = configure(str(write_run(session, "1.7b", 1, prompt_tokens, 1)), [])
    engine = build_engine(config, build_frozen_policy(config.model, build_placement(config)), {}, "data.train")

    def seconds_for(sequences: int, new_tokens: int) -> float:
        groups = range(sequences // GROUP_SIZE)
        requests = [Request(random_ids(prompt_tokens, n), GROUP_SIZE, new_tokens, (0, n), n) for n in groups]
        start = now()
        trajectories = engine.generate(requests, SamplingParams(Sampler(1.0, None, 1.0, 0.0)), 0)
        engine.sleep()  # as after a rollout. The next case must not find these prompts in the cache
        assert sum(len(each.completion_ids) for each in trajectories) == sequences * new_tokens
        return now() - start

    seconds_for(2 * GROUP_SIZE, 4)  # loads and compiles the kernels
    for sequences, new_tokens in TINY_DECODING if session.tiny else DECODING:
        with session.attempt(case := f"{sequences} sequences of {prompt_tokens} + {new_tokens:,} tokens"):
            seconds = seconds_for(sequences, new_tokens)
            session.record(
                case, tokens_per_second=sequences * new_tokens / seconds, ms_per_step=1e3 * seconds / new_tokens
            )
