"""Run folders with made-up logs, and the data that a page embeds."""

import json
import math
import random
import re

import yaml

WORDS = ["So", " the", " largest", " of", " them", " is", " 42", ",", " because", " 17", " <", " 42", ".", "\n"]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def folder(path, metrics=({"step": 1, "reward/mean": 0.5},), config=None, **logs):
    """Each further keyword is a log's rows, such as `eval`."""
    path.mkdir(parents=True)
    for name, rows in {"metrics": metrics, **logs}.items():
        write_lines(path / f"{name}.jsonl", rows)
    if config is not None:
        (path / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    return path


def full_run(path, steps, seed=0, lr=1e-5, reaches=0.95):
    """One with every kind of log, whose reward goes from 0.2 to `reaches` as its entropy falls."""
    rng = random.Random(f"{seed} {lr}")
    pace = rng.uniform(4, 7)

    def done(step):
        return 1 - math.exp(-pace * step / steps)

    def solved(step):
        return 0.2 + (reaches - 0.2) * done(step)

    metrics = [_metrics(step, done(step), solved(step), rng) for step in range(1, steps + 1)]
    evaluations = [_evaluation(step, solved(step), rng) for step in sorted({steps * n // 4 for n in range(5)})]
    samples = [_sample(row["step"], row["entropy"], rng) for row in metrics for _ in range(2)]
    config = {"model": {"name": "a/model"}, "data": {"train": "largest_number"}, "update": {"lr": lr}}
    config |= {"steps": steps, "seed": seed, "out": str(path)}
    return folder(path, metrics, config, eval=evaluations, samples=samples)


def _metrics(step, done, solved, rng):
    reward = min(max(rng.gauss(solved, 0.05), 0), 1)
    entropy = (2 - 1.95 * done) * rng.uniform(0.9, 1.1)
    times = {"sample": 1.2, "reward": 0.1, "score": 0.3, "forward": 0.5, "backward": 0.9, "optimizer": 0.2, "step": 3.3}
    return {
        "step": step,
        "reward/mean": reward,
        "reward/std": math.sqrt(reward * (1 - reward)),
        "reward/flat_groups": done * rng.uniform(0.8, 1),
        "completion/mean_length": rng.gauss(40 + 30 * done, 3),
        "completion/truncated": rng.uniform(0, 0.1),
        "entropy": entropy,
        "kl/start": 1.5 * done,
        "kl/start/cross_entropy": entropy + 1.5 * done,
        "kl/start/entropy": entropy,
        **{f"top_logprob/{k}": -0.5 * entropy - (k - 1) * (1 + 3 * done) for k in (1, 2, 3)},
        "mismatch/mean_abs": rng.uniform(3e-6, 5e-6),
        "clip/low": rng.uniform(0, 0.01),
        "clip/high": rng.uniform(0, 0.02),
        "grad_norm": rng.lognormvariate(0, 0.4),
        "loss": rng.gauss(0, 0.1),
        **{f"time/{part}": seconds for part, seconds in times.items()},
    }


def _evaluation(step, solved, rng):
    chances = [rng.betavariate(2 * solved, 2 * (1 - solved)) for _ in range(100)]
    counts = [sum(rng.random() < chance for _ in range(8)) for chance in chances]
    row = {"step": step, "reward/mean": sum(counts) / 800, "successes": [counts.count(c) for c in range(9)]}
    for k, value in {1: sum(counts) / 800, 8: sum(map(bool, counts)) / 100}.items():
        row |= {f"pass@{k}": value, f"ci_low/pass@{k}": value - 0.05, f"ci_high/pass@{k}": min(value + 0.05, 1)}
    return row


def _sample(step, entropy, rng):
    entropies = [round(rng.expovariate(1 / entropy), 3) for _ in WORDS]
    forks = [index for index, value in enumerate(entropies) if value > sorted(entropies)[-3]]
    facts = {"step": step, "prompt": "Which is the largest: 3, 42, 17, 8?", "reward": 1.0, "finish": "stop"}
    return facts | {"tokens": WORDS, "entropy": entropies, "forks": forks}


def scripted_run(path, steps=30, held_out=None, config=None, **rewards):
    """Each reward is a function from the share of the run that is done to its mean, or that and its weight.

    `held_out` has the pass@1 of evenly spaced evaluations, or pairs of that and the mean reward.
    """
    terms = {name: each if isinstance(each, tuple) else (each, 1) for name, each in rewards.items()}
    metrics = []
    for step in range(1, steps + 1):
        means = {name: mean(step / steps) for name, (mean, _) in terms.items()}
        scored = [(mean, terms[name][1]) for name, mean in means.items() if mean is not None]
        row = {"step": step, "reward/mean": sum(mean * weight for mean, weight in scored), "reward/flat_groups": 0.5}
        row["reward/std"] = math.sqrt(sum(weight**2 * (mean % 1) * (1 - mean % 1) for mean, weight in scored))
        keys = {name: "environment/reward/mean" if name == "environment" else f"reward/{name}/mean" for name in means}
        metrics.append(row | {keys[name]: mean for name, mean in means.items()} | {"time/step": 1})
    evaluations = []
    for n, each in enumerate(held_out or []):
        passed, reward = each if isinstance(each, tuple) else (each, each)
        row = {"step": steps * n // max(len(held_out) - 1, 1), "pass@1": passed, "reward/mean": reward}
        evaluations.append(row | {"ci_low/pass@1": max(passed - 0.05, 0), "ci_high/pass@1": min(passed + 0.05, 1)})
    specs = [{"function": f"r.py:{name}", "weight": each[1]} for name, each in terms.items() if name != "environment"]
    data = {"train": "train.jsonl", "eval": "test.jsonl" if held_out else None}
    base = {"model": {"name": "a/model"}, "data": data, "rewards": specs, "steps": steps}
    return folder(path, metrics, base | (config or {}), eval=evaluations)


def rising(done):
    return min(0.1 + 2.5 * done, 1.0)


def always(value):
    return lambda _: value


def embedded(page):
    return json.loads(re.search(r'id="data" type="application/json">(.*?)</script>', page.read_text("utf-8"))[1])


def charts(page):
    return {chart["title"]: chart for section in embedded(page)["charts"] for chart in section}


def markup(page):
    """What stands between the styles and the scripts, on one line."""
    return " ".join(page.read_text("utf-8").partition("<main>")[2].partition("</main>")[0].split())
