"""Prompts with images, and the sampler's choice of experts, against the stand-in."""

import json
import shlex
import sys

import numpy as np
import peft
import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.config.vllm import VllmConfig
from rollgrad.engines.vllm.launch import command
from rollgrad.engines.vllm.routing import RouterLayers
from tests.engines.vllm.policy import server_spec
from tests.engines.vllm.stand_in import parse_flags
from tests.plain import tiny, tiny_vision

SETTINGS = {"do_normalize": False}


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """Its first layer has none."""
    sizes = {"moe_intermediate_size": 16, "n_routed_experts": 6, "num_experts_per_tok": 2}
    model = tiny.model("deepseek_v3", first_k_dense_replace=1, n_group=1, topk_group=1, **sizes)
    return tiny.save(tmp_path_factory.mktemp("experts"), model)


def served(folder, server, out):
    engine = {"rollout.engine": "vllm", "rollout.vllm": {"urls": [server.url], "retries": 0}}
    return tiny.run_keys(folder, out) | engine


def with_images(folder, server, out):
    rows = tiny_vision.rows()
    rows[1]["images"] = [rows[1]["images"][0].convert("RGBA")]
    rows[1]["images"][0].putalpha(100)  # the server would drop it
    return served(folder, server, out) | {"data": {"train": rows, "processor_kwargs": SETTINGS}, "rollout.prompts": 4}


class Echo:
    def reset(self, prompt):
        pass

    def step(self, reply):
        return "go on", float(len(reply) % 2), False


TURNS = {"environment": {"function": Echo, "max_turns": 2, "max_turn_tokens": 3}, "sampling.max_new_tokens": 30}


@pytest.mark.parametrize("changes", [{"sampling.top_k": 9}, {"model.lora": {"rank": 2}}, TURNS])
def test_the_server_samples_from_the_trainers_weights_and_pixels(llava, stand_in, tmp_path, changes):
    server = stand_in(llava, mm_processor_kwargs=SETTINGS)
    result = rollgrad.train(with_images(llava, server, tmp_path), **changes, steps=2)
    assert max(row["mismatch/mean_abs"] for row in result.metrics) < 1e-4
    assert {len(body["content_parts"]) for body in server.bodies("/inference/v1/generate") if body} == {1, 2}


def test_the_server_forgets_what_the_old_tower_made_of_an_image(llava, stand_in, tmp_path):
    server = stand_in(llava, mm_processor_kwargs=SETTINGS)
    with rollgrad.Trainer(with_images(llava, server, tmp_path)) as trainer:
        trainer.update(trainer.score(trainer.collect()))
        stale = server.encoded = {url: features + 1 for url, features in server.encoded.items()}
        assert stale and trainer.update(trainer.score(trainer.collect()))["mismatch/mean_abs"] < 1e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mm_processor_kwargs": SETTINGS, "scale_out": False}, "Start it with --enable-scale-out"),
        ({}, f"Start it with --mm-processor-kwargs '{json.dumps(SETTINGS)}'"),
    ],
)
def test_a_server_that_is_not_set_up_for_images_is_refused_at_the_start(llava, stand_in, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        rollgrad.Trainer(with_images(llava, stand_in(llava, lazy=True, **flags), tmp_path))


def test_a_server_that_expands_an_image_to_other_ids_stops_the_run(llava, stand_in, tmp_path, monkeypatch):
    server = stand_in(llava, mm_processor_kwargs=SETTINGS)
    generate = server._on_generate
    monkeypatch.setattr(server, "_on_generate", lambda **body: generate(**body) | {"prompt_token_ids": [1]})
    with pytest.raises(UserError, match="made other ids of a prompt with images"):
        rollgrad.train(with_images(llava, server, tmp_path))


def test_a_started_server_gets_the_flags_for_images_and_experts(base):
    spec = server_spec(base, has_towers=True, images=True, processor_kwargs=SETTINGS, routers=RouterLayers((0,), 2))
    words = command(VllmConfig(command="true"), spec, 1)
    flags = parse_flags(words[1:], {})[1]
    assert (flags["scale_out"], flags["routed_experts"], flags["mm_processor_kwargs"]) == (True, True, SETTINGS)
    assert '"image": 0' not in shlex.join(words)
    assert '"image": 0' in shlex.join(command(VllmConfig(command="true"), server_spec(base, has_towers=True), 1))


@pytest.mark.parametrize("changes", [{"sampling.stop": ["a", "e", "i"]}, TURNS | {"data.chat": True}])
def test_trajectories_have_the_servers_experts_for_each_token_but_the_last(experts, stand_in, tmp_path, changes):
    # The server stops early at its own ids, and goes on past our strings.
    server = stand_in(experts, routed_experts=True, defaults={"stop_token_ids": range(20, 30)})
    keys = served(experts, server, tmp_path) | {"objective.routing_replay": True}
    with rollgrad.Trainer(keys, **changes) as trainer:
        rollout, chosen = trainer.collect(), []
        for t in rollout.trajectories:
            gate = server.model.model.layers[1].mlp.gate
            with gate.register_forward_hook(lambda *call: chosen.append(call[2][2])):
                server.model(torch.tensor([t.prompt_ids + t.completion_ids[:-1]]))
            assert np.array_equal(t.routed_experts.ids, chosen[-1][:, None])
        assert trainer.update(trainer.score(rollout))["mismatch/mean_abs"] < 1e-4


def test_a_server_that_reports_no_experts_is_refused_under_replay(experts, stand_in, tmp_path):
    keys = served(experts, stand_in(experts, lazy=True), tmp_path) | {"objective.routing_replay": True}
    with pytest.raises(UserError, match="Start it with --enable-return-routed-experts"):
        rollgrad.Trainer(keys)
    unable = [sys.executable, "-c", "exit('AuxOutput Connector requires Model Runner V2')"]
    with pytest.raises(UserError, match=r"(?s)cannot report its choice of experts.*routing_replay=false"):
        rollgrad.Trainer(keys | {"rollout.vllm": {"command": unable}})


def test_an_adapter_on_the_tower_is_refused(llava, stand_in, tmp_path):
    model = peft.get_peft_model(tiny_vision.model("llava"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    keys = with_images(llava, stand_in(llava, lazy=True), tmp_path) | {"model": model}
    with pytest.raises(UserError, match="is on the vision tower too"):
        rollgrad.Trainer(keys, tokenizer=tiny_vision.processor("llava"))
