"""A custom training loop that adds a length penalty. Run it as: python examples/custom_loop.py [CONFIG]"""

import sys
from dataclasses import replace

import rollgrad

with rollgrad.Trainer(sys.argv[1] if len(sys.argv) > 1 else "quickstart") as trainer:
    for _ in range(trainer.config.steps):
        rollout = trainer.collect()  # plain data that you can filter, modify or store
        shaped = tuple(
            t if t.reward is None else replace(t, reward=t.reward - 0.01 * len(t.completion_ids))
            for t in rollout.trajectories
        )
        scored = trainer.score(replace(rollout, trajectories=shaped))  # reference log-probs and advantages
        metrics = trainer.update(scored)  # runs all epochs and mini-batches
        print(f"step {metrics['step']}: reward {metrics['reward/mean']:.2f}, entropy {metrics['entropy']:.2f}")
    trainer.save("runs/custom_loop")
