"""Tiny mixtures of experts, and the float64 reference with routing replay and the router loss added to it.

The reference replaces a router's output by a formula that is written out here for each family.
"""

import re
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from rollgrad.records import RoutedExperts
from tests.plain import reference, tiny
from tests.plain.replaying import distance, replaying

EXPERTS, TOP_K = 8, 2
_MOE = {"intermediate_size": 16, "moe_intermediate_size": 16, "num_key_value_heads": 2, "num_experts_per_tok": TOP_K}
_LOCAL, _PLAIN = _MOE | {"num_local_experts": EXPERTS}, _MOE | {"num_experts": EXPERTS}
_GROUPED = _MOE | {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.0}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4}
_LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 6, "first_k_dense_replace": 1, "num_hidden_layers": 3}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 4}


def _renormalised(router, logits, ids):
    return logits.gather(1, ids).softmax(1)


def _softmax(router, logits, ids):
    return logits.softmax(1).gather(1, ids) * getattr(router, "routed_scaling_factor", 1)


def _sigmoid(router, logits, ids):
    scores = logits.sigmoid().gather(1, ids)
    return scores / scores.sum(1, keepdim=True) * router.routed_scaling_factor


def _gemma(router, probabilities, ids):
    return _renormalised(router, probabilities.log(), ids) * router.per_expert_scale[ids]


# By model type: its settings, and the gate weights of the chosen experts.
FAMILIES = {
    "mixtral": (_LOCAL, _renormalised),
    "qwen3_moe": (_PLAIN, _softmax),
    "gpt_oss": (_LOCAL | {"head_dim": 8, "sliding_window": 4}, _renormalised),
    "granitemoe": (_LOCAL, _renormalised),
    "deepseek_v2": (_GROUPED | _LATENT | {"topk_method": "group_limited_greedy"}, _softmax),
    "deepseek_v3": (_GROUPED | _LATENT, _sigmoid),
    "glm4_moe": (_GROUPED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "head_dim": 8}, _sigmoid),
    "llama4_text": (_LOCAL | {"head_dim": 8, "intermediate_size_mlp": 16, "attention_chunk_size": 4}, None),
    "gemma4_text": (
        tiny.FAMILIES["gemma4"][1]
        | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": TOP_K, "moe_intermediate_size": 16},
        _gemma,
    ),
    "qwen3_5_moe_text": (
        _PLAIN
        | _DELTA
        | {"head_dim": 8, "shared_expert_intermediate_size": 16, "layer_types": ["linear_attention", "full_attention"]},
        _renormalised,
    ),
    "lfm2_moe": (_PLAIN | {"num_dense_layers": 0, "layer_types": ["conv", "full_attention"]}, _sigmoid),
    "nemotron_h": (
        _GROUPED
        | _MAMBA
        | {"head_dim": 8, "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 4}
        | {"layers_block_type": ["mamba", "moe", "attention", "moe"]},
        _sigmoid,
    ),
}


def model(kind, settings=None, **changes):
    with mock.patch.dict(tiny.FAMILIES, {kind: (kind, settings or FAMILIES[kind][0])}):
        made = tiny.model(kind, **changes)
    for name, buffer in made.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer += 0.2 * torch.randn_like(buffer)
    return made


def routers(made):
    return [module for module in made.modules() if re.search("Router$", type(module).__name__)]


def with_records(lines, made, seed=0):
    """Random experts. A group shares its prompt's, but for one sample, and one sample in five has none."""
    chance, count, prompts = np.random.default_rng(seed), len(routers(made)), {}

    def draw(tokens):
        return chance.random((tokens, count, EXPERTS)).argsort()[..., :TOP_K].astype(np.int16)

    records = {}
    for index, line in enumerate(lines):
        own = draw(len(line["prompt_ids"]))
        prompt = prompts.setdefault(tuple(line["prompt_ids"]), own) if index != 3 else own
        ids = np.concatenate([prompt, draw(len(line["completion_ids"]) - 1)])
        records.setdefault(key(line), None if index % 5 == 4 else ids)
    return records


def key(line):
    return tuple(line["prompt_ids"]), tuple(line["completion_ids"])


def train(made, lines, keys, records):
    """The trained model and the step's metrics."""

    def recorded(t):
        ids = records.get((t.prompt_ids, t.completion_ids))
        return t.with_fields(routed_experts=None if ids is None else RoutedExperts(ids))

    with replaying(made, lines, keys) as trainer:
        rollout = trainer.collect()
        metrics = trainer.update(
            trainer.score(replace(rollout, trajectories=tuple(map(recorded, rollout.trajectories))))
        )
    return trainer.model, metrics


class Reference(reference.Reference):
    def __init__(self, made, keys, records):
        super().__init__(made, keys)
        self.records, self.router_losses, self.disagreement = records, [], {}
        self.coef = made.config.router_aux_loss_coef if getattr(made.config, "output_router_logits", False) else 0
        self._forward, self._logits, self._router_loss = reference.forward, [], 0

    def train(self, lines):
        with mock.patch.object(reference, "forward", self.forward):
            return super().train(lines)

    def forward(self, made, line, *rest):
        if made is not self.model:
            return self._forward(made, line, *rest)
        record, weights_of = self.records.get(key(line)), FAMILIES.get(made.config.model_type, (None, None))[1]
        self._logits, differs = [], []

        def replayed(router, _, output):
            logits = output[1] if len(output) == 2 else output[0]
            if len(logits) == 1:  # the pass that resets dynamic RoPE
                return output
            self._logits.append(logits)
            if record is None:
                return output
            own = output[2] if weights_of else logits.topk(TOP_K).indices
            ids = torch.cat([torch.from_numpy(record[:, len(differs)]).long(), own[-1:]])
            differs.append([set(x) != set(y) for x, y in zip(own.tolist(), ids.tolist(), strict=True)])
            if weights_of is None:  # Llama 4 gives every expert a weight
                return torch.zeros_like(logits).scatter(1, ids, logits.sigmoid().gather(1, ids)), logits
            return logits, weights_of(router, logits, ids).to(output[1].dtype), ids

        with ExitStack() as hooks:
            for router in routers(made):
                hooks.enter_context(router.register_forward_hook(replayed))
            outputs = self._forward(made, line, *rest)
        if differs:
            rows = torch.tensor(differs).T[len(line["prompt_ids"]) - 1 : -1][line["trained"]]
            self.disagreement.setdefault((line["group"], line["reward"], key(line)), rows)
        return outputs

    def sgd(self, lines):
        if self.coef:
            by_line = [self.forward(self.model, line) and self._logits for line in lines]
            by_layer = tuple(torch.cat(each) for each in zip(*by_line, strict=True))
            self._router_loss = self.coef * load_balancing_loss_func(by_layer, EXPERTS, TOP_K)
            self.router_losses.append(self._router_loss.item())
        super().sgd(lines)

    def total(self, line, w):
        return super().total(line, w) + self._router_loss  # which a mean over tokens then holds once

    def expected_metrics(self):
        metrics = {name: value for name, value in self.metrics[0].items() if not name.startswith("first_")}
        if self.router_losses:
            metrics["loss/router"] = float(np.mean(self.router_losses))
        if self.disagreement:
            differs = torch.cat(list(self.disagreement.values())).double()
            metrics |= {"mismatch/routing": differs.mean(), "mismatch/routing_tokens": differs.amax(1).mean()}
        return {name: float(value) for name, value in metrics.items()}


def check(made, lines, keys, records, expected=None):
    """Asserts that the update and the logged numbers are the reference's, and returns the latter."""
    expected = expected or Reference(made, keys, records).train(lines)
    trained, metrics = train(made, lines, keys, records)
    assert distance(made, trained, expected.model) < 1e-4
    wanted = expected.expected_metrics()
    torch.testing.assert_close({name: metrics[name] for name in wanted}, wanted, rtol=1e-4, atol=2e-5)
    return metrics
