"""Trains a study's arms through rollgrad, and measures the policy exactly on the held-out prompts as it goes."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

import rollgrad
from studies import models, task
from studies.enumeration import Tree, measure
from studies.lab import Lab

Keys = dict[str, Any]  # rollgrad's configuration, with dotted keys
Name = TypeVar("Name", bound=Hashable)

COMMON: Keys = {
    "algorithm": "grpo",
    "steps": 100,
    "rollout.prompts": 16,
    "rollout.group_size": 8,
    "update.lr": 1e-3,
    "sampling.max_new_tokens": task.LENGTH,
    "model.device": "cpu",
    "model.dtype": "float32",
}
BASE = "<base>"  # as a key's value, it stands for the pre-trained model

_MEASUREMENTS = 10


@dataclass(frozen=True)
class Arm:
    """One setting's runs, one for each seed."""

    runs: list[dict[str, Any]]

    def measured(self, name: str) -> np.ndarray:
        """[seeds, measurements], from before the first step to after the last."""
        return np.array([[point[name] for point in run["measured"]] for run in self.runs])

    def final(self, name: str) -> np.ndarray:
        """[seeds]."""
        return self.measured(name)[:, -1]

    def logged(self, name: str) -> np.ndarray:
        """[seeds, steps], of one of rollgrad's metrics."""
        return np.array([[step[name] for step in run["logged"]] for run in self.runs])

    @property
    def steps(self) -> np.ndarray:
        """[measurements]."""
        return self.measured("step")[0]


def train_arms(lab: Lab, study: str, arms: Mapping[Name, Keys], *, tuned: bool = False) -> dict[Name, Arm]:
    """Starts from the base or its fine-tuned copy. Arms take turns, so a machine's drift falls on all alike."""
    trained = {name: Arm([]) for name in arms}
    for seed in range(lab.seeds):
        for name, changes in arms.items():
            keys = COMMON | changes | {"seed": seed}
            keys["steps"] = lab.scaled(keys["steps"])
            run = lab.kept(study, keys, partial(_train, lab, lab.tuned if tuned else lab.base, keys))
            trained[name].runs.append(run)
            print(f"{study}, seed {seed}, {name}: pass@1 {run['measured'][-1]['pass@1']:.3f}", flush=True)
    return trained


def _train(lab: Lab, start: Callable[[], Any], keys: Keys) -> dict[str, Any]:
    model, base = start(), lab.base()
    training, held_out = task.split()
    with torch.no_grad():
        base_tree = Tree.of(base, held_out)
    observe = partial(_observe, model, base_tree, keys.get("sampling.top_p", 1.0))
    clock = {"step": 0, "seconds": 0.0, "cpu_seconds": 0.0}
    measured, logged = [clock | observe()], []
    given = {key: base if value == BASE else value for key, value in keys.items()}
    given |= {"model.name": model, "data.train": training, "rewards": [task.reward]}
    with rollgrad.Trainer(given, tokenizer=models.tokenizer()) as trainer:
        for step in range(1, keys["steps"] + 1):
            wall, cpu = time.perf_counter(), time.process_time()
            logged.append(trainer.update(trainer.score(trainer.collect())))
            clock["seconds"] += time.perf_counter() - wall
            clock["cpu_seconds"] += time.process_time() - cpu
            if step % max(keys["steps"] // _MEASUREMENTS, 1) == 0 or step == keys["steps"]:
                measured.append(clock | {"step": step} | observe())
    return {"measured": measured, "logged": logged}


@torch.no_grad()
def _observe(model: Any, base: Tree, top_p: float) -> dict[str, float]:
    held_out = task.split()[1]
    policy = Tree.of(model, held_out)
    sampled = measure(policy.filtered(top_p), held_out)
    return measure(policy, held_out) | {"kl": policy.kl(base)} | {f"sampled/{k}": v for k, v in sampled.items()}
