"""How much routing replay lowers the mismatch: the same samples of a bfloat16 sampler, scored with and without it."""

import logging
from argparse import ArgumentParser
from dataclasses import replace
from typing import Any

import rollgrad
from studies.tables import spread, table

PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse.",
    "What is 17 times 23? Show your work.",
    "Write a Python function that merges two sorted lists.",
]
METRICS = {"mean_abs": ".4f", "max_abs": ".3f", "k3": ".1e", "routing": ".4f", "routing_tokens": ".3f"}

Rows = dict[str, list[dict[str, Any]]]  # each rollout's metrics, by how it was scored


def measure(model: Any, rollouts: int = 3, **keys: Any) -> Rows:
    """No reward differs, so there is no gradient and every rollout is of the same weights."""
    settings = {
        "model": {"name": model, "dtype": "float32"},
        "data": [{"prompt": [{"role": "user", "content": text}]} for text in PROMPTS],
        "rewards": [lambda completions, **_: [0.0] * len(completions)],
        "sampling": {"max_new_tokens": 64},
        "rollout": {"prompts": len(PROMPTS), "group_size": 4, "precision": "bfloat16"},
        "objective": {"routing_replay": True},
        "update": {"optimizer": "sgd", "lr": 0.0},
        "steps": 2 * rollouts,
    }
    rows: Rows = {"without replay": [], "with replay": []}
    with rollgrad.Trainer(settings, **keys) as trainer:
        for _ in range(rollouts):
            recorded = trainer.collect()
            bare = tuple(trajectory.with_fields(routed_experts=None) for trajectory in recorded.trajectories)
            for name, rollout in zip(rows, (replace(recorded, trajectories=bare), recorded), strict=True):
                rows[name].append(trainer.update(trainer.score(rollout)))
    return rows


def main() -> None:
    parser = ArgumentParser(prog="python -m studies.routing", description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    logging.getLogger("rollgrad").setLevel(logging.ERROR)  # the flat reward and the mismatch are on purpose

    def cell(steps: list[dict[str, Any]], name: str) -> str:
        if name.startswith("routing") and steps[0]["mismatch/routing_missing"] == 1:
            return ""
        return spread([step[f"mismatch/{name}"] for step in steps], METRICS[name])

    rows = measure(parser.parse_args().model)
    cells = ([arm, *(cell(steps, name) for name in METRICS)] for arm, steps in rows.items())
    print(table(["`mismatch/`", *(f"`{name}`" for name in METRICS)], cells))


if __name__ == "__main__":
    main()
