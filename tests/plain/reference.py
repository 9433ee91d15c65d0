"""docs/objective.md written out densely in float64, one completion at a time, through the model's own forward.

It shares only the shuffle into mini-batches with rollgrad, and is meant to be obviously right, not fast.
"""

import copy
import math
from contextlib import nullcontext

import torch
import transformers

from rollgrad.learner.micro_batches import minibatches

DEFAULTS = {
    "surrogate": "clip",
    "ratio": "token",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "dual_clip": None,
    "aggregate": "token_mean",
    "train_truncated": True,
    "entropy_bonus": 0.0,
}
ADVANTAGE = {"baseline": "mean", "scale": "group", "gamma": 1, "lambda": 0.95, "value_clip": 0.2, "value_coef": 0.1}
SIMKO = {"alpha": 0.01, "top_k": 3, "top1_penalty": 1.1, "entropy_quantile": 0.8}
CORRECTION = {"level": "token", "mode": "truncate", "low": 0.0, "high": 2.0, "veto": None, "normalize": False}
ANCHOR = {"model": "initial", "coef": 0.0, "estimator": "k3", "placement": "loss", "target": None, "horizon": 10_000}


def in_float64(model):
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    model = copy.deepcopy(model).cpu().double().eval()
    model.config._attn_implementation = model.config._experts_implementation = "eager"
    return model


def forward(model, line):
    """The logits and hidden states that predict each completion token."""
    if "branches" in line:
        return tuple(map(torch.cat, zip(*(forward(model, branch) for branch in line["branches"]), strict=True)))
    model(input_ids=torch.tensor([[1]]), use_cache=False)  # dynamic RoPE forgets earlier lengths
    ids = torch.tensor([line["prompt_ids"] + line["completion_ids"]])
    if line.get("inputs"):
        output = forward_with_images(model, ids, line["inputs"])
    else:
        output = model(input_ids=ids, use_cache=False, output_hidden_states=True)
    rows = slice(len(line["prompt_ids"]) - 1, -1)
    return output.logits[0, rows].double(), output.hidden_states[-1][0, rows]


def forward_with_images(model, ids, inputs):
    """`inputs` are the processor's for the start of `ids`. What follows is embedded as it is without images."""
    length, embedding, seen = inputs["input_ids"].shape[1], model.get_input_embeddings(), []
    with embedding.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        model(input_ids=ids, use_cache=False)
    later = ids[:, length:].masked_fill(
        ids[:, length:] == model.config.image_token_id, model.config.text_config.pad_token_id
    )
    inputs = {
        name: x.double() if x.is_floating_point() else x for name, x in inputs.items() if name != "attention_mask"
    }
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(later)], 1)
    inputs["input_ids"] = torch.cat([ids[:, :length], later], 1)
    with embedding.register_forward_pre_hook(lambda *_: seen[0]):
        return model(**inputs, use_cache=False, output_hidden_states=True)


def kept_ids(logits, sampling):
    """The ids that the filters keep for one row of logits."""
    p = (logits / sampling.get("temperature", 1.0)).softmax(-1)
    if (k := sampling.get("top_k")) is not None:
        p = p * (p >= p.topk(min(k, len(p))).values[-1])
    p = p / p.sum()
    if sampling.get("top_p", 1) < 1:
        p = p * torch.tensor([p[p > own].sum() < sampling["top_p"] for own in p])
    return ((p > 0) & (p >= sampling.get("min_p", 0) * p.max())).nonzero()[:, 0].tolist()


def episodes(lines):
    """The lines, with one in the place of each episode's branches, whose tokens it has end to end."""
    by_id = {}
    for number, line in enumerate(lines):
        by_id.setdefault((line["group"], line["episode_id"]) if "episode_id" in line else number, []).append(line)
    per_token = ("completion_ids", "action_mask", "sampler_logprobs", "support")
    return [
        first
        | {"branches": [first, *others]}
        | {key: sum((x[key] for x in others), first[key]) for key in per_token if key in first}
        if others
        else first
        for first, *others in by_id.values()
    ]


def turns(line):
    """For each token, the number of the run of action tokens that it is in or follows, from 0."""
    mask = line.get("action_mask", [1] * len(line["completion_ids"]))
    return [max(sum(mask[n] and not (n and mask[n - 1]) for n in range(end + 1)) - 1, 0) for end in range(len(mask))]


def given_before(line, turn):
    """The token rewards of the turns before this one, or before its last if it has ended."""
    numbers = turns(line)
    pairs = zip(line.get("token_rewards", [0] * len(numbers)), numbers, strict=True)
    return sum(reward for reward, number in pairs if number < min(turn, numbers[-1]))


def exp(log_ratio):
    return log_ratio.clamp(-20, 20).exp()


class Reference:
    def __init__(self, model, keys):
        objective = keys.get("objective", {})
        self.o = DEFAULTS | objective
        self.advantage = ADVANTAGE | objective.get("advantage", {})
        self.views = {"loss": "sampled", "kl_policy": "tempered"} | objective.get("views", {})
        self.views.setdefault("kl_anchor", self.views["kl_policy"])
        self.simko = None if objective.get("simko") is None else SIMKO | objective["simko"]
        self.correction = None if objective.get("correction") is None else CORRECTION | objective["correction"]
        self.anchors = {name: ANCHOR | anchor for name, anchor in objective.get("anchors", {}).items()}
        self.sampling, self.update = keys.get("sampling", {}), keys["update"]

        self.model = in_float64(model)
        self.frozen = {
            name: in_float64(model if anchor["model"] in ("initial", "base") else anchor["model"])
            for name, anchor in self.anchors.items()
        }
        self.critic = in_float64(self.advantage["critic"]) if self.advantage.get("critic") else None
        self.value_head = torch.nn.Linear(forward(self.critic or self.model, _ANY)[1].shape[1], 1).double()
        torch.nn.init.zeros_(self.value_head.weight)
        torch.nn.init.zeros_(self.value_head.bias)
        self.metrics = []

    def train(self, lines):
        for step in range(1, max(line["step"] for line in lines) + 1):
            own = [dict(line) for line in lines if line["step"] == step]
            own.sort(key=lambda line: (line["group"], line["prompt_ids"], line["completion_ids"]))
            self.step(step, episodes(own))
        return self

    def step(self, step, lines):
        with torch.no_grad():
            for line in lines:
                self.prepare(line)
            if self.advantage["baseline"] == "gae":
                self.gae(lines)
            elif self.advantage.get("per_reward"):
                self.per_reward_advantages(lines)
            else:
                self.group_advantages(lines)
        trained = [line for line in lines if line["trained"].any()]
        self.metrics.append(self.measure(trained))
        for epoch in range(self.update.get("epochs", 1)):
            for part in minibatches(len(trained), self.update.get("minibatches", 1), (0, 2, step, epoch)):
                if part:
                    self.sgd([trained[index] for index in part])
        for name, anchor in self.anchors.items():
            if anchor["target"]:
                error = min(max(self.metrics[-1][f"kl/{name}"] / anchor["target"] - 1, -0.2), 0.2)
                anchor["coef"] *= 1 + error * len(lines) / anchor["horizon"]

    def prepare(self, line):
        count = len(line["completion_ids"])
        line["trained"] = torch.tensor(line.get("action_mask", [1] * count), dtype=torch.bool)
        line["trained"] &= self.o["train_truncated"] or line["finish"] == "stop"
        line["y"] = torch.tensor(line["completion_ids"])[line["trained"]]
        logits, _ = forward(self.model, line)
        support = line.get("support") or [kept_ids(row, self.sampling) for row in logits]
        line["S"] = torch.zeros_like(logits, dtype=torch.bool)
        for place, (ids, token) in enumerate(zip(support, line["completion_ids"], strict=True)):
            line["S"][place, [*ids, token]] = True
        line["old"], line["old_value"] = self.policy(line)
        line["anchor"] = {}
        for name, anchor in self.anchors.items():
            with self.frozen[name].disable_adapter() if anchor["model"] == "base" else nullcontext():
                logits = forward(self.frozen[name], line)[0][:, : line["S"].shape[1]]  # a padded head's is cut
            line["anchor"][name] = self.all_views(logits, line)[self.views["kl_anchor"]]
        line["penalty"] = torch.zeros(len(line["y"]), dtype=torch.float64)
        for name, anchor in self.anchors.items():
            if anchor["placement"] == "reward":
                gap = pick(line["old"][self.views["kl_policy"]], line) - pick(line["anchor"][name], line)
                line["penalty"] += anchor["coef"] * gap

    def all_views(self, logits, line):
        tempered = logits / self.sampling.get("temperature", 1.0)
        views = {
            "raw": logits,
            "tempered": tempered,
            "sampled": tempered.masked_fill(~line["S"][:, : logits.shape[1]], -math.inf),
        }
        return {name: z[line["trained"]].log_softmax(-1) for name, z in views.items()}

    def policy(self, line):
        logits, hidden = forward(self.model, line)
        hidden = forward(self.critic, line)[1] if self.critic else hidden
        return self.all_views(logits, line), self.value_head(hidden)[line["trained"], 0]

    def group_advantages(self, lines):
        scored = [line for line in lines if line["reward"] is not None]
        rewards = torch.tensor([line["reward"] - float(line["penalty"].sum()) for line in scored], dtype=torch.float64)
        for line in lines:
            line["A"] = torch.zeros(len(line["y"]), dtype=torch.float64)
        for line, reward in zip(scored, rewards, strict=True):
            group = rewards[[other["group"] == line["group"] for other in scored]]
            members, by_turn = [x for x in scored if x["group"] == line["group"]], self.advantage.get("level") == "turn"
            if len(group) == 1 or (group.max() == group.min() and self.advantage["scale"] != "none"):
                continue
            leave_out = self.advantage["baseline"] == "leave_one_out"
            scales = {"group": group.std() + 1e-4, "batch": rewards.std() + 1e-4, "mean": group.mean(), "none": 1}
            if (scale := scales[self.advantage["scale"]]) <= 0:
                continue
            for place, turn in enumerate(torch.tensor(turns(line))[line["trained"]].tolist()):
                own = reward - by_turn * given_before(line, turn)
                to_go = group - by_turn * torch.tensor([given_before(x, turn) for x in members], dtype=torch.float64)
                baseline = (to_go.sum() - own) / (len(group) - 1) if leave_out else to_go.mean()
                line["A"][place] = (own - baseline) / scale if to_go.max() > to_go.min() else 0

    def per_reward_advantages(self, lines):
        scored = [line for line in lines if line["reward"] is not None]
        sums = torch.zeros(len(scored), dtype=torch.float64)
        for name in {name for line in scored for name in line["rewards"]}:
            one_token = {"completion_ids": [0], "y": [0], "trained": torch.tensor([True]), "penalty": torch.zeros(1)}
            alone = [one_token | {"group": line["group"], "reward": line["rewards"].get(name)} for line in scored]
            self.group_advantages(alone)
            weights = [line.get("reward_weights", {}).get(name, 1) for line in scored]
            sums += torch.cat([weight * line["A"] for weight, line in zip(weights, alone, strict=True)])
        for line in lines:
            line["A"] = torch.zeros(len(line["y"]), dtype=torch.float64)
        for line, advantage in zip(scored, (sums - sums.mean()) / (sums.std() + 1e-4), strict=True):
            line["A"] += advantage

    def gae(self, lines):
        gamma, decay = self.advantage["gamma"], self.advantage["lambda"]
        scored = [line for line in lines if line["reward"] is not None and len(line["y"])]
        for line in lines:
            line["A"] = torch.zeros(len(line["y"]), dtype=torch.float64)
        for line in scored:
            sizes = [sum(branch["action_mask"]) for branch in line.get("branches", ())] or [len(line["y"])]
            for advantage, value, penalty in zip(
                *(line[x].split(sizes) for x in ("A", "old_value", "penalty")), strict=True
            ):
                values, rewards = [*value.tolist(), 0.0], (-penalty).tolist()
                given = line.get("token_rewards", []) if self.advantage.get("level") == "turn" else []
                for place, reward in enumerate(given):
                    rewards[max(int(line["trained"][: place + 1].sum()) - 1, 0)] += reward
                rewards[-1] += line["reward"] - sum(given)
                deltas = [rewards[t] + gamma * values[t + 1] - values[t] for t in range(len(rewards))]
                for t in range(len(deltas)):
                    advantage[t] = sum((gamma * decay) ** k * delta for k, delta in enumerate(deltas[t:]))
            line["returns"] = line["A"] + line["old_value"]
        every = torch.cat([line["A"] for line in scored])
        for line in scored:
            line["A"] = (line["A"] - every.mean()) / (every.std() + 1e-4)

    def mismatch(self, line):
        reported = [math.nan if x is None else x for x in line.get("sampler_logprobs", [None] * len(line["trained"]))]
        sampler = torch.tensor(reported, dtype=torch.float64)[line["trained"]]
        return (pick(line["old"][self.views["loss"]], line) - sampler).nan_to_num(0)

    def weights(self, lines):
        if (c := self.correction) is None:
            return [1.0] * len(lines)
        weights = []
        for line in lines:
            d = self.mismatch(line)
            w = exp({"token": d, "sequence": d.sum(), "geometric": d.mean()}[c["level"]]).reshape(-1)
            w = w.clamp(c["low"], c["high"]) if c["mode"] == "truncate" else w * ((c["low"] <= w) & (w <= c["high"]))
            weights.append(w * 0 if c["veto"] and (d.exp() < c["veto"]).any() else w)
        mean = torch.cat(weights).mean()
        return [w / mean for w in weights] if c["normalize"] and mean > 0 else weights

    def sgd(self, lines):
        totals = [self.total(line, w) for line, w in zip(lines, self.weights(lines), strict=True)]
        loss = {
            "token_mean": torch.cat(totals).mean(),
            "sequence_mean": sum(total.mean() for total in totals) / len(lines),
            "constant": torch.cat(totals).sum() / (len(lines) * self.sampling.get("max_new_tokens", 256)),
        }[self.o["aggregate"]]
        modules = torch.nn.ModuleList(filter(None, [self.model, self.value_head, self.critic]))
        modules.zero_grad()
        loss.backward()
        weights = [weight for weight in modules.parameters() if weight.grad is not None]
        norm = float(torch.cat([weight.grad.flatten() for weight in weights]).norm())
        self.metrics[-1].setdefault("first_grad_norm", norm)
        self.metrics[-1].setdefault("first_loss", loss.item())
        limit = self.update.get("max_grad_norm", 1.0)
        with torch.no_grad():
            for weight in weights:
                weight -= self.update["lr"] * weight.grad * (limit / norm if limit and norm > limit else 1)

    def total(self, line, w):
        now, value = self.policy(line)
        total = w * self.policy_term(line, now) - self.o["entropy_bonus"] * entropy(now["tempered"])
        for name, anchor in self.anchors.items():
            if anchor["placement"] == "loss":
                total = total + anchor["coef"] * self.kl_term(line, now, name)
        if "returns" in line:
            clip, old = self.advantage["value_clip"], line["old_value"]
            clipped = old + (value - old).clamp(-clip, clip)
            error = torch.maximum((value - line["returns"]) ** 2, (clipped - line["returns"]) ** 2)
            total = total + self.advantage["value_coef"] * 0.5 * error
        return total

    def policy_term(self, line, now):
        o, view = self.o, now[self.views["loss"]]
        if o["surrogate"] == "sft":
            return -pick(now["raw"], line)
        lp, advantage = pick(view, line), line["A"].clone()
        mix = list(lp)
        if simko := self.simko:
            h = entropy(now["tempered"]).detach()
            # Where two branches part, their entropies tie, but for the float32 steps inside the model's own forward.
            for t in (h > h.quantile(simko["entropy_quantile"]) + 1e-6 * ("branches" in line)).nonzero()[:, 0]:
                top = now["raw"][t].topk(simko["top_k"]).indices
                candidates = view[t, top][view[t, top].isfinite()]
                if advantage[t] > 0 and len(candidates):
                    mix[t] = (1 - simko["alpha"]) * lp[t] + simko["alpha"] * candidates.mean()
                if advantage[t] < 0 and top[0] == line["y"][t]:
                    advantage[t] *= simko["top1_penalty"]
        mix = torch.stack(mix)
        log_ratio = lp - pick(line["old"][self.views["loss"]], line)
        rho = exp(log_ratio.mean() if o["ratio"] == "sequence" else log_ratio).detach() * (mix - mix.detach()).exp()
        if o["surrogate"] == "cispo":
            return -rho.clamp(max=1 + o["clip_high"]).detach() * advantage * mix
        if o["surrogate"] == "sapo":
            t = 1.05 - 0.05 * (advantage > 0).double()
            return -(4 / t) * torch.sigmoid(t * (rho - 1)) * advantage
        if o["surrogate"] == "dppo":
            p, p_old = lp.exp(), pick(line["old"][self.views["loss"]], line).exp()
            outside = ((advantage > 0) & (p - p_old > o["clip_high"])) | ((advantage < 0) & (p_old - p > o["clip_low"]))
            return torch.where(outside, 0, -rho * advantage)
        loss = -torch.minimum(rho * advantage, rho.clamp(1 - o["clip_low"], 1 + o["clip_high"]) * advantage)
        if o["dual_clip"]:
            loss = torch.where(advantage < 0, torch.minimum(loss, -o["dual_clip"] * advantage), loss)
        return loss

    def kl_term(self, line, now, name):
        view, anchor = now[self.views["kl_policy"]], line["anchor"][name]
        if self.anchors[name]["estimator"] == "exact":
            return entropy(shared(view, anchor), anchor) - entropy(shared(view, anchor))
        d = pick(view, line) - pick(anchor, line)
        r = exp(pick(view, line) - pick(line["old"][self.views["kl_policy"]], line))
        k3 = exp(-d) + d - 1
        return {"k3": r * k3, "k3_plain": k3, "k2": r.detach() * d**2 / 2}[self.anchors[name]["estimator"]]

    def measure(self, lines):
        def mean(of):
            return float(torch.cat([of(line) for line in lines]).mean())

        metrics = {
            "entropy": mean(lambda line: entropy(line["old"]["tempered"])),
        }
        if self.o["surrogate"] != "sft" or any("sampler_logprobs" in line for line in lines):
            metrics["mismatch/mean_abs"] = mean(lambda line: self.mismatch(line).abs())
        view = self.views["kl_policy"]
        for name, anchor in self.anchors.items():
            if anchor["estimator"] == "exact":
                old = lambda line, name=name: shared(line["old"][view], line["anchor"][name])  # noqa: E731
                own = mean(lambda line, old=old: entropy(old(line)))
                cross = mean(lambda line, name=name, old=old: entropy(old(line), line["anchor"][name]))
            else:
                own = -mean(lambda line: pick(line["old"][view], line))
                cross = -mean(lambda line, name=name: pick(line["anchor"][name], line))
            metrics |= {f"kl/{name}": cross - own, f"kl/{name}/entropy": own, f"kl/{name}/cross_entropy": cross}
        for rank in range(self.simko["top_k"] if self.simko else 0):
            ranked = lambda line, k=rank: line["old"]["tempered"].sort(descending=True).values[:, k]  # noqa: E731
            metrics[f"top_logprob/{rank + 1}"] = mean(ranked)
        return metrics


_ANY = {"prompt_ids": [1], "completion_ids": [1]}


def pick(logprobs, line):
    return logprobs.gather(1, line["y"][:, None])[:, 0]


def shared(logprobs, others):
    """Over the ids that both heads have."""
    return logprobs[:, : others.shape[1]].log_softmax(-1)


def entropy(logprobs, others=None):
    others = logprobs if others is None else others
    return -(logprobs.exp() * others.masked_fill(logprobs == -math.inf, 0)).sum(-1)
