"""Makes rollouts files, trains on them through `replay`, and measures the update against the reference's."""

import copy
import json
import random
import tempfile
from itertools import product
from pathlib import Path

import torch

import rollgrad
from tests.plain.reference import Reference, forward, in_float64, kept_ids

SGD = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": None}


def make_lines(model, *, steps=1, sampling=None, supports=True, seed=0, noise=0.4):
    """Uneven groups, two with the same prompt, in no order, from a sampler that disagrees with the model."""
    model, chance, sampling = in_float64(model), random.Random(seed), sampling or {}
    filtered = set(sampling) & {"top_k", "top_p", "min_p"}
    lines = []
    for step in range(1, steps + 1):
        prompts = [[chance.randrange(1, 36) for _ in range(length)] for length in (6, 1, 4)]
        for group, prompt, size in zip((7, 0, 3, 12), [*prompts, prompts[0]], (4, 3, 1, 2), strict=True):
            for _ in range(size):
                line = {"step": step, "group": group, "prompt_ids": prompt, "completion_ids": []}
                logprobs, support = [], []
                for _ in range(chance.choice([1, 2, 5, 7, 8, 9])):
                    with torch.no_grad():
                        logits = forward(model, line | {"completion_ids": [*line["completion_ids"], 0]})[0][-1]
                    kept = kept_ids(logits, sampling)
                    p = (logits[kept] / sampling.get("temperature", 1.0)).softmax(0)
                    # Often the likeliest, which SimKO treats in its own way.
                    place = int(p.argmax()) if chance.random() < 0.3 else chance.choices(range(len(p)), p.tolist())[0]
                    line["completion_ids"].append(kept[place])
                    logprobs.append(None if chance.random() < 0.05 else float(p[place].log()) + chance.gauss(0, noise))
                    support.append(kept)
                line |= {"reward": round(chance.random(), 2), "finish": "stop", "sampler_logprobs": logprobs}
                lines.append(line | {"support": support} if filtered and supports else line)
        own = lines[-10:]
        own[1]["finish"] = own[5]["finish"] = "length"
        own[2]["reward"] = None
        longest = max(own, key=lambda line: len(line["completion_ids"]))
        longest["action_mask"] = [int(place not in (1, 2)) for place in range(len(longest["completion_ids"]))]
    chance.shuffle(lines)
    return lines


def with_two_rewards(lines, seed=0):
    """The lines with a second reward, of another scale and weight, which some of them lack."""
    chance, changed = random.Random(seed), []
    for line in lines:
        rewards = {"first": line["reward"], "second": None if chance.random() < 0.2 else chance.choice([0, 5, 20])}
        total = None if line["reward"] is None else line["reward"] + 0.3 * (rewards["second"] or 0)
        changed.append(line | {"reward": total, "rewards": rewards, "reward_weights": {"second": 0.3}})
    return changed


def make_episodes(seed=0, steps=1):
    """Episodes that branch at their prompt, in a reply, after one, and twice over, beside some that do not."""
    chance, lines = random.Random(seed), []

    def tokens(count):
        return [chance.randrange(3, 36) for _ in range(count)]

    for step, group in product(range(1, steps + 1), range(2)):
        prompt = tokens(5)
        for episode, count in enumerate((4, 1, 3, 2)):
            paths = [(prompt, tokens(9), [1, 1, 1, 0, 0, 1, 0, 1, 1])]
            for _ in range(count - 1):
                own, ids, _ = chance.choice(paths)
                shared = chance.choice([0, 1, 3, 5, len(ids) - 1])
                own, ids = (own, ids[:shared]) if chance.random() < 0.75 else (own[:3] + tokens(3), [])
                paths.append((own, ids + tokens(new := chance.choice([1, 2, 4])), [0] * len(ids) + [1] * new))
            reward, named = round(chance.random(), 2), {"episode_id": episode} if count > 1 else {}
            for own, ids, mask in paths:
                logprobs = [chance.gauss(-3.7, 0.3) if is_action else None for is_action in mask]
                fields = {"step": step, "group": group, "prompt_ids": own, "action_mask": mask}
                lines.append(line(ids, reward, **fields, sampler_logprobs=logprobs, **named))
    chance.shuffle(lines)
    return lines


def line(completion_ids, reward, **more):
    return (
        {"step": 1, "group": 0, "prompt_ids": [5, 9], "finish": "stop"}
        | more
        | {
            "completion_ids": completion_ids,
            "reward": reward,
        }
    )


def write_lines(path, lines):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def replaying(model, lines, keys):
    """A trainer on a copy of the model."""
    with tempfile.TemporaryDirectory() as folder:
        rollout = {"engine": "replay", "path": write_lines(Path(folder) / "rollouts.jsonl", lines)}
        model = model if isinstance(model, str) else copy.deepcopy(model)
        settings = {"name": model, "dtype": "float32", "device": "cpu"} | keys.get("model", {})
        return rollgrad.Trainer(**(keys | {"model": settings, "rollout": rollout}))


def replay(model, lines, keys):
    """The trained model and each step's metrics."""
    with replaying(model, lines, keys) as trainer:
        metrics = [trainer.update(trainer.score(trainer.collect())) for _ in range(trainer.config.steps)]
    return trainer.model, metrics


def flat(model):
    return torch.cat([weight.detach().cpu().double().flatten() for _, weight in sorted(model.named_parameters())])


def distance(start, trained, expected):
    """Between two updates, relative to the expected one."""
    update = flat(expected) - flat(start)
    assert update.norm() > 1e-3
    return float((flat(trained) - flat(start) - update).norm() / update.norm())


def check_against_reference(model, lines, keys):
    """Asserts that the update and the logged numbers are the reference's, which it returns."""
    reference = Reference(model, keys).train(lines)
    trained, metrics = replay(model, lines, keys)
    assert distance(model, trained, reference.model) < 1e-4
    for got, expected in zip(metrics, reference.metrics, strict=True):
        if keys["update"].get("epochs", 1) == keys["update"].get("minibatches", 1) == 1:
            got = got | {"first_grad_norm": got["grad_norm"], "first_loss": got["loss"]}
        shared = [name for name in expected if name in got or not name.startswith("first_")]
        torch.testing.assert_close({n: got[n] for n in shared}, {n: expected[n] for n in shared}, rtol=1e-4, atol=2e-5)
    return reference
