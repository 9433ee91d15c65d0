"""The census's check on the model families that people train today, and on faults that it has to find."""

import os
import signal
from dataclasses import replace

import pytest

import census.__main__ as command
from census.check import Result, check
from census.page import page
from census.shrink import tiny_config
from rollgrad import UserError
from rollgrad.models.attention.packed import PackedAttention
from rollgrad.run.trainer import Trainer

ATTENTION = ["llama", "qwen3", "gemma3_text", "gemma4_text"]
EXPERTS = ["qwen3_moe", "gpt_oss", "deepseek_v3", "glm4_moe"]
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"]
MULTIMODAL = ["qwen3_5", "gemma4"]


@pytest.mark.parametrize("model_type", ATTENTION + EXPERTS + HYBRIDS + MULTIMODAL)
def test_a_current_family_is_exact_on_the_fast_path(model_type):
    result = check(model_type)
    assert (result.status, result.reason) == ("fast path", ""), result.traceback


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_tiny_hybrid_keeps_both_kinds_of_layer(model_type):
    kinds = set(tiny_config(model_type).layer_types)
    assert "full_attention" in kinds
    assert kinds & {"linear_attention", "conv"}


def test_a_fallback_is_reported_with_its_reason():
    result = check("bloom")
    assert result.status == "plain path"
    assert result.reason


def test_keys_that_pass_no_gradient_are_found_wrong(monkeypatch):
    attend = PackedAttention.__call__
    monkeypatch.setattr(PackedAttention, "__call__", lambda self, q, k, *rest: attend(self, q, k.detach(), *rest))
    result = check("llama")
    assert result.status == "wrong"
    assert "gradient" in result.reason


def test_sampler_logprobs_that_are_slightly_off_are_found_wrong(monkeypatch):
    collect = Trainer.collect

    def shifted(self):
        rollout = collect(self)
        *others, last = rollout.trajectories
        last = replace(last, sampler_logprobs=tuple(logprob - 1e-3 for logprob in last.sampler_logprobs))
        return replace(rollout, trajectories=(*others, last))

    monkeypatch.setattr(Trainer, "collect", shifted)
    result = check("llama")
    assert result.status == "wrong"
    assert "log-prob" in result.reason


@pytest.mark.parametrize(("error", "status"), [(UserError, "refused"), (KeyError, "crashed")])
def test_only_a_user_error_counts_as_a_refusal(monkeypatch, error, status):
    def fail(self):
        raise error("no")

    monkeypatch.setattr(Trainer, "collect", fail)
    assert check("llama").status == status


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("status", "code"), [("plain path", 0), ("refused", 0), ("wrong", 1), ("crashed", 1)])
def test_the_command_fails_on_a_wrong_or_crashed_type(monkeypatch, tmp_path, capsys, status, code):
    monkeypatch.setattr(command, "check", lambda _: Result(status, "because"))
    assert command.main(["llama", "--page", str(tmp_path / "page.md")]) == code
    assert "because" in capsys.readouterr().out
    assert not (tmp_path / "page.md").exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_type_that_hangs_or_dies_has_crashed_and_stops_no_other(monkeypatch):
    checks = {"dies": lambda: os._exit(3), "works": lambda: Result("fast path"), "hangs": signal.pause}
    monkeypatch.setattr(command, "check", lambda name: checks[name]())
    assert list(command.check_isolated(["dies", "works"], jobs=2, timeout=60)) == [
        ("dies", Result("crashed", "its process ended with code 3")),
        ("works", Result("fast path")),
    ]
    assert list(command.check_isolated(["hangs"], 1, timeout=0.1)) == [
        ("hangs", Result("crashed", "no result in 0.1 s"))
    ]


def test_the_page_has_one_row_for_types_with_the_same_result():
    causal = {"a": Result("plain path", "slow"), "b": Result("fast path"), "c": Result("fast path")}
    text = page(causal, {"d": Result("refused", "model.name: DForCausalLM looks ahead")})
    assert "| fast path | 2 | 0 |" in text
    assert "| fast path | `b`, `c` |  |\n| plain path | `a` | slow |" in text
    assert "| refused | `d` | it looks ahead |" in text
