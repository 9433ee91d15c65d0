"""rollgrad's expected gradient under top-p, against the true gradient of the sampled policy's reward.

Every completion that the sampler can draw is replayed once, with its advantage weighted by its probability. One SGD
step at a rate of 1 then moves the weights by the expected gradient, with no sampling noise.
"""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import rollgrad
from rollgrad.objective import Outcomes
from studies.enumerated import task
from studies.enumerated.tree import Tree, prefix_index


def true_gradient(model: Any, prompts: list[str], top_p: float) -> Tensor:
    """Of the expected reward under top-p sampling, by autograd. It does not touch rollgrad."""
    reward = (Tree.of(model, prompts).filtered(top_p).completions() * task.right_answers(prompts)).sum(1).mean()
    return torch.cat([part.flatten() for part in torch.autograd.grad(reward, list(model.parameters()))])


def expected_update(model: Any, prompts: list[str], top_p: float, view: str) -> Tensor:
    """The mean of what `rloo` would add to the weights, scaled to be an estimate of `true_gradient`."""
    lines = list(_every_completion(model, prompts, top_p))
    trained = copy.deepcopy(model)
    with TemporaryDirectory() as folder:
        path = Path(folder) / "rollouts.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        # The loss is a mean over completions and tokens. A rate that undoes that also keeps the step above rounding.
        update = {"optimizer": "sgd", "lr": len(lines) * task.LENGTH / len(prompts), "max_grad_norm": None}
        with rollgrad.Trainer(
            model={"name": trained, "device": "cpu", "dtype": "float32"},
            sampling={"max_new_tokens": task.LENGTH, "top_p": top_p},
            rollout={"engine": "replay", "path": str(path)},
            update=update,
            objective={"aggregate": "constant", "advantage": {"function": _as_given}, "views": {"loss": view}},
        ) as trainer:
            trainer.update(trainer.score(trainer.collect()))
    pairs = zip(trained.parameters(), model.parameters(), strict=True)
    return torch.cat([(after - before).detach().flatten() for after, before in pairs])


def compare(estimate: Tensor, truth: Tensor) -> dict[str, float]:
    estimate, truth = estimate.double(), truth.double()
    return {
        "error": float((estimate - truth).norm() / truth.norm()),
        "cosine": float(torch.cosine_similarity(estimate, truth, dim=0)),
    }


def _as_given(outcomes: Outcomes) -> Tensor:
    return outcomes.reward


@torch.no_grad()
def _every_completion(model: Any, prompts: list[str], top_p: float) -> Iterator[dict[str, Any]]:
    policy, right = Tree.of(model, prompts).filtered(top_p), task.right_answers(prompts).double()
    probability = policy.completions()
    # On average the leave-one-out baseline is the prompt's expected reward.
    weighted = probability * (right - (probability * right).sum(1, keepdim=True))
    supports = [[row.nonzero()[:, 0].tolist() for row in tree] for tree in policy.next_token]
    prompt_ids, completion_ids = task.ids(prompts).tolist(), task.ids(task.TRIPLES).tolist()
    for group, triple in probability.nonzero().tolist():
        completion = completion_ids[triple]
        yield {
            "step": 1,
            "group": group,
            "prompt_ids": prompt_ids[group],
            "completion_ids": completion,
            "reward": float(weighted[group, triple]),
            "finish": "length",
            "support": [supports[group][prefix_index(completion[:place])] for place in range(task.LENGTH)],
        }
