"""Time a job under rollgrad, with its default settings."""

import logging
from tempfile import TemporaryDirectory

import rollgrad
from benchmarks.device import DTYPE_NAME, peak_bytes
from benchmarks.records import PHASES, Job, Measurement, Step
from benchmarks.workloads import (
    GROUP_SIZE,
    KL_COEF,
    LEARNING_RATE,
    LORA_ALPHA,
    LORA_RANK,
    REPLY_TOKENS,
    Interviewer,
    noise,
)


def measure(job: Job, warmup: int, steps: int) -> Measurement:
    logging.getLogger("rollgrad.run.trainer").setLevel(logging.ERROR)  # completions are cut off on purpose
    workload = job.workload
    lora = {"rank": LORA_RANK, "alpha": LORA_ALPHA} if workload.lora else None
    environment = {"function": Interviewer, "max_turns": workload.turns, "max_turn_tokens": REPLY_TOKENS}
    with TemporaryDirectory() as out:
        result = rollgrad.train(
            model={"name": job.model, "dtype": DTYPE_NAME, "lora": lora},
            data=[{"prompt": prompt} for prompt in job.prompts],
            rewards=[noise],
            environment=environment if workload.turns > 1 else None,
            sampling={"max_new_tokens": workload.new_tokens, **workload.sampling},
            rollout={"prompts": len(job.prompts), "group_size": GROUP_SIZE},
            update={"lr": LEARNING_RATE},
            objective={"anchors": {"start": {"model": "initial", "coef": KL_COEF}}, **workload.objective},
            checkpoint={"every": None},
            steps=warmup + steps,
            out=out,
            progress=False,
        )
        timed = [
            Step(row["time/step"], {phase: row[f"time/{phase}"] for phase in PHASES}, row["completion/mean_length"])
            for row in result.metrics[warmup:]
        ]
    return Measurement.of(timed, peak_bytes())
