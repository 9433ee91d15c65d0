"""Architectures that differ in attention, positions and head: the update is that of their own forward."""

from functools import cache

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollgrad import UserError
from rollgrad.models.probe import probe
from tests.plain import tiny
from tests.plain.replaying import SGD, check_against_reference, flat, make_lines, replay, replaying

KEYS = {
    "sampling": {"temperature": 0.8},
    "update": SGD | {"epochs": 2},
    "objective": {"anchors": {"start": {"coef": 0.3}, "whole": {"coef": 0.3, "estimator": "exact"}}},
}


@cache
def lines():
    return make_lines(tiny.model("llama"))


def plain_path_messages(caplog):
    return [record.getMessage() for record in caplog.records if "plain path" in record.getMessage()]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_update_is_that_of_the_models_own_forward(family, caplog):
    check_against_reference(tiny.model(family), lines(), KEYS)
    assert bool(plain_path_messages(caplog)) == (family in tiny.PLAIN), caplog.text


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom", "qwen3_5"])
@pytest.mark.parametrize("tokens", [1, 9, 16, 31])
def test_gradient_does_not_depend_on_micro_batch_size(family, tokens):
    check_against_reference(
        tiny.model(family), lines(), KEYS | {"update": KEYS["update"] | {"micro_batch_tokens": tokens}}
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "bloom", "qwen3_5"])
def test_activation_checkpointing_keeps_the_gradient_and_computes_each_layer_twice(family):
    keys = KEYS | {"model": {"activation_checkpointing": True}}
    check_against_reference(tiny.model(family), lines(), keys)
    with replaying(tiny.model(family), lines(), {"model": keys["model"], "update": SGD}) as trainer:
        calls = []
        first = next(m for name, m in trainer.model.named_modules() if name.endswith(("input_layernorm", "ln_1")))
        first.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        trainer.update(trainer.score(trainer.collect()))
    assert calls.count(True) == 2


def test_each_prompt_is_computed_once_and_nothing_is_padded():
    every = [line | {"reward": float(index), "action_mask": None} for index, line in enumerate(lines())]
    for line in every:
        line["group"] = 0
    with replaying(tiny.model("llama"), every, {"update": SGD}) as trainer:
        tokens = []
        trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
        trainer.update(trainer.score(trainer.collect()))
    prompts = {tuple(line["prompt_ids"]) for line in every}
    assert tokens == [sum(map(len, prompts)) + sum(len(line["completion_ids"]) - 1 for line in every)]


def after_the_head(change, **weights):
    """A Llama whose forward does something of its own to the logits."""
    model = tiny.model("llama")

    class Changed(type(model)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = change(self, output.logits)
            return output

    model.__class__ = Changed
    for name, value in weights.items():
        model.register_parameter(name, torch.nn.Parameter(value))
    return model


class Normalised(torch.nn.Linear):
    def forward(self, hidden):
        return hidden @ torch.nn.functional.normalize(self.weight).T


def with_normalised_head():
    model = tiny.model("qwen2")
    model.lm_head.__class__ = Normalised
    return model


ODD_HEADS = {
    "scale_and_cap": (lambda: after_the_head(lambda _, z: 4 * torch.tanh(z * 0.7 / 4)), False),
    "clamp_that_the_probe_text_never_reaches": (lambda: after_the_head(lambda _, z: z.clamp(max=60)), True),
    "softplus": (lambda: after_the_head(lambda _, z: torch.nn.functional.softplus(z)), True),
    "constant_offsets": (lambda: after_the_head(lambda _, z: z + torch.arange(z.shape[-1]) / 10), True),
    "learned_scale_that_starts_at_one": (lambda: after_the_head(lambda m, z: z * m.gain, gain=torch.ones(())), True),
    "normalised_weight": (with_normalised_head, True),
}


@pytest.mark.parametrize("name", ODD_HEADS)
def test_a_model_that_changes_its_logits_is_matched_or_takes_the_plain_head(name, caplog):
    make, plain = ODD_HEADS[name]
    check_against_reference(make(), lines(), KEYS)
    assert bool(plain_path_messages(caplog)) == plain


def test_mixing_outside_attention_is_found_however_weak_it_is(caplog):
    model = tiny.model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y + 1e-7 * x[0].cumsum(1))
    replay(model, lines(), {"update": SGD})
    assert "mixes tokens outside" in caplog.text


def with_adapter(family, targets, **options):
    model = get_peft_model(tiny.model(family), LoraConfig(r=2, target_modules=targets, lora_dropout=0.5, **options))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("llama", "all-linear", {}),
        ("llama", ["q_proj", "lm_head"], {}),
        ("phi", ["lm_head"], {}),
        ("gpt2", "all-linear", {}),
        ("qwen2", ["v_proj", "lm_head"], {"use_dora": True}),
        ("qwen2", ["v_proj"], {"modules_to_save": ["lm_head"]}),
    ],
)
def test_lora_has_the_gradient_of_plain_autograd_with_both_kinds_of_anchor(family, targets, options):
    anchors = {"start": {"coef": 0.3}, "base": {"model": "base", "coef": 0.3, "estimator": "exact"}}
    keys = KEYS | {"objective": {"anchors": anchors}}
    first = check_against_reference(with_adapter(family, targets, **options), lines(), keys).metrics[0]
    assert first["kl/start"] == 0
    assert first["kl/base"] > 1e-5


def test_lora_anchors_share_the_frozen_weights():
    keys = {"objective": {"anchors": {"start": {}, "base": {"model": "base"}}}}
    with replaying(with_adapter("llama", "all-linear"), lines(), keys) as trainer:
        own = {weight.data_ptr() for weight in trainer.model.parameters()}
        for anchor in trainer._learner.anchors:
            copied = [name for name, w in anchor.model.module.named_parameters() if w.data_ptr() not in own]
            assert copied
            assert all("lora_" in name for name in copied)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_model_with_dropout_has_no_kl_and_ratios_of_one(family):
    model = tiny.model(family).train()
    keys = {
        "objective": {"anchors": {"start": {}}, "clip_low": 1e-5, "clip_high": 1e-5},
        "update": {"lr": 0, "epochs": 2},
    }
    (metrics,) = replay(model, lines(), keys)[1]
    assert metrics["kl/start"] == pytest.approx(0, abs=1e-6)
    assert metrics["clip/low"] == metrics["clip/high"] == 0


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(UserError, match="looks at later tokens"):
        replaying(tiny.model("llama", is_causal=False), lines(), {})


@pytest.mark.parametrize(("layers", "error", "is_rounding"), [(30, 6e-5, True), (2, 6e-5, False), (30, 1e-3, False)])
def test_a_deep_models_logits_may_differ_by_more_rounding_between_passes(layers, error, is_rounding):
    model = tiny.model("llama", noise=0, num_hidden_layers=layers)
    # As a matmul's kernel does, the error depends on the number of tokens.
    model.model.norm.register_forward_hook(lambda _, __, x: x * (1 + error * (x.shape[1] <= 5)))
    if is_rounding:
        probed = probe(model, torch.float32, key="model")
        assert probed.layout == "packed" and probed.head
    else:
        with pytest.raises(UserError, match="looks at later tokens"):
            probe(model, torch.float32, key="model")


def test_the_model_is_an_ordinary_one_again_between_calls():
    model, _ = replay(tiny.model("gemma2"), lines(), KEYS | {"model": {"activation_checkpointing": True}})
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())
    assert model(torch.tensor([[1, 5, 6]])).logits.shape == (1, 3, tiny.VOCABULARY)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_oss", "bloom", *tiny.HYBRIDS])
def test_bfloat16_arithmetic_gives_nearly_the_same_update_in_float32_weights(family):
    model, keys = tiny.model(family), KEYS | {"update": SGD}
    exact, _ = replay(model, lines(), keys)
    rough, (metrics,) = replay(model, lines(), keys | {"model": {"dtype": "bfloat16"}})
    assert {weight.dtype for weight in rough.parameters()} == {torch.float32}
    assert 1e-4 < (flat(rough) - flat(exact)).norm() / (flat(exact) - flat(model)).norm() < 0.2
    assert metrics["kl/start"] == pytest.approx(0, abs=1e-5)
