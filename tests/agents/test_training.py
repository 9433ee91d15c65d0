"""Agents that are written with the real clients, through whole runs of a tiny Qwen3 with its own chat template."""

import asyncio
import json
import os
import platform
import signal
import sys
import threading
import time
from itertools import count
from pathlib import Path

import agents
import openai
import pytest
import torch
from typer.testing import CliRunner

import rollgrad
from rollgrad import UserError
from rollgrad.cli.commands import app
from rollgrad.errors import UserCodeError
from tests.agents.test_conversations import HTTP, TOOLS, ask, say
from tests.data.real_templates import source, tokenizer_for
from tests.engines.vllm.stand_in import StandIn
from tests.plain import tiny, tiny_vision
from tests.plain.reference import Reference
from tests.plain.replaying import SGD, distance, flat

agents.set_tracing_disabled(True)

CALL = '<tool_call>{"name":"add","arguments":{"b":3,"a":2}}</tool_call>'  # not as the template spells it
WORDS = [CALL, "<think>Hm.</think>", "Five", "Six"]
FILTERS = {"temperature": 0.8, "top_k": 5, "top_p": 0.95, "max_new_tokens": 400}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """Its replies are a few of WORDS: one direction of its hidden state is constant, and the head reads that."""
    tokenizer, folder = tokenizer_for(source("qwen3"), words=WORDS), tmp_path_factory.mktemp("qwen3")
    model = tiny.model("qwen3", vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=1, pad_token_id=1)
    model.model.embed_tokens.weight.data[:, 0] = 3
    head, likely = model.lm_head.weight.data, tokenizer.convert_tokens_to_ids([*WORDS, "<|im_end|>"])
    head *= 0.2
    head[:, 0], head[likely, 0] = -2, 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def keys(qwen3, tmp_path):
    sizes = {"rollout": {"prompts": 2, "group_size": 3, "save": True}, "sampling": FILTERS, "update": SGD, "steps": 1}
    return tiny.run_keys(qwen3, tmp_path / "run") | sizes | {"rewards": []}


def client_for(base_url, api_key):
    return openai.OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)


def follow_up(message):
    results = [{"role": "tool", "tool_call_id": call.id, "content": "5"} for call in message.tool_calls or ()]
    return [message, *(results or [say("user", "Sure?")])]


def score(*messages):
    return sum((message.content or "").count("Five") + 0.3 * len(message.tool_calls or ()) for message in messages)


def two_turns(base_url, api_key, prompt):
    client = client_for(base_url, api_key)
    first = ask(client, say("user", prompt), tools=TOOLS, temperature=0, top_p=0.1)
    return score(first, ask(client, say("user", prompt), *follow_up(first), tools=TOOLS))


async def streams(base_url, api_key, prompt):
    chat, replies = [say("user", prompt)], []
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            async with client.chat.completions.stream(model="any", messages=chat, tools=tools) as stream:
                replies.append((await stream.get_final_completion()).choices[0].message)
            chat += follow_up(replies[-1])
    return score(*replies)


async def blocks_its_loop(base_url, api_key, prompt):
    return two_turns(base_url, api_key, prompt)


def branching(base_url, api_key, prompt):
    client, question = client_for(base_url, api_key), say("user", prompt)
    first, retried = ask(client, question, tools=TOOLS), ask(client, question, tools=TOOLS)
    forks = [ask(client, question, *follow_up(retried), tools=TOOLS) for _ in range(2)]
    return score(first, *forks, ask(client, say("system", "Sum up."), say("user", f"{forks[0].content}.")))


def saved_lines(result):
    return list(map(json.loads, (result.out / "rollouts.jsonl").read_text().splitlines()))


def check_update(keys, agent, **changes):
    """Trains one step, which must be the float64 reference's on the lines that it saved."""
    keys = keys | changes
    result, start = (
        rollgrad.train(keys, environment={"agent": agent}, progress=False),
        Reference(keys["model"]["name"], keys),
    )
    lines = saved_lines(result)
    for line in lines:
        line["support"] = [ids or [] for ids in line["support"]]
    assert distance(start.model, result.model, Reference(keys["model"]["name"], keys).train(lines).model) < 1e-4
    assert result.metrics[0]["mismatch/mean_abs"] < 1e-4 and result.metrics[0]["completion/count"] == 6
    return result.metrics[0], lines


@pytest.mark.parametrize("agent", [two_turns, streams, blocks_its_loop])
def test_two_turns_with_the_openai_client_are_one_exact_trajectory(keys, agent, caplog):
    metrics, lines = check_update(keys, agent)
    assert len(lines) == 6 and metrics["completion/mean_turns"] == 2 and metrics["tools/calls"] > 0
    assert any(CALL in line["completion"].partition("<tool_response>")[0] for line in lines)
    assert any("<think>" in line["completion"].partition("Sure?")[0] for line in lines)
    assert len({tuple(line["completion_ids"]) for line in lines}) > 3  # and not greedy, as a request asked
    assert ("requests set `temperature`, which has no effect" in caplog.text) == (agent is not streams)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model_class", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel])
def test_an_agent_of_openais_sdk_trains(keys, model_class, streamed):
    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        sums.append(a + b)
        return a + b

    async def agent(base_url, api_key, prompt):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            adder = agents.Agent(name="Adder", instructions="Add.", tools=[add], model=model_class("any", client))
            result = agents.Runner.run_streamed(adder, prompt) if streamed else await agents.Runner.run(adder, prompt)
            if streamed:
                _ = [event async for event in result.stream_events()]
        return len(result.new_items) + result.final_output.count("Five")

    sums = []
    metrics, lines = check_update(keys, agent)
    assert len(lines) == 6 and metrics["completion/mean_turns"] > 1 and set(sums) == {5}


def test_a_branching_episodes_update_is_the_references_with_all_five_methods(keys):
    objective = {"simko": {"alpha": 0.2}, "correction": {}, "anchors": {"start": {"coef": 0.3}}}
    changes = {"objective": objective | {"aggregate": "sequence_mean"}, "update": SGD | {"minibatches": 2, "lr": 0.02}}
    metrics, lines = check_update(keys, branching, **changes)
    assert 6 * metrics["completion/mean_branches"] == pytest.approx(len(lines)) and len(lines) > 20
    assert metrics["completion/mean_turns"] == 5 and any(not line["action_mask"][0] for line in lines)
    assert metrics["update/tokens"] == sum(sum(line["action_mask"]) for line in lines)


def test_rewards_and_evaluation_see_each_episode_once(keys):
    def summed_up(prompts, completions, **_):
        assert {chat[0]["content"] for chat in prompts} == {"Sum up."} and set(map(len, completions)) == {1}
        counts.append(len(completions))
        return [100] * len(completions)

    counts, held_out = [], {"data.eval": ["why", "how"], "eval": {"samples": 2, "threshold": 99}}
    result = rollgrad.train(keys, environment={"agent": branching}, rewards=[summed_up], **held_out, progress=False)
    assert counts == [4, 6, 4] and min(line["reward"] for line in saved_lines(result)) >= 100
    assert result.evaluations[0]["successes"] == [0, 0, 2]
    sample = json.loads((result.out / "samples.jsonl").read_text().splitlines()[0])
    assert len(sample["conversation"]) == 1 and len(sample["branches"]) == 3


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_with_lora_resumes_bit_for_bit(keys, tmp_path, staleness):
    keys |= {
        "environment": {"agent": branching},
        "model.lora": {},
        "rollout.max_staleness": staleness,
        "rollout.prompts": 1,
    }
    whole = rollgrad.train(keys, steps=2, out=tmp_path / "whole", progress=False)
    rollgrad.train(keys, progress=False)
    resumed = rollgrad.train(keys, steps=2, **{"environment.concurrency": 2}, progress=False)
    assert torch.equal(flat(resumed.model), flat(whole.model)) and saved_lines(resumed) == saved_lines(whole)


@pytest.mark.parametrize("staleness", [0, 1])
def test_an_agent_samples_from_vllm(keys, qwen3, staleness):
    with StandIn(qwen3) as server:
        vllm = {"rollout.engine": "vllm", "rollout.vllm.urls": [server.url], "rollout.max_staleness": staleness}
        check_update(keys, branching, **vllm)


def test_routing_replay_follows_each_branch(keys, qwen3):
    model = tiny.model("mixtral", vocab_size=300, max_position_embeddings=2048)
    changes = {"objective.routing_replay": True, "environment": {"agent": branching, "max_turn_tokens": 3}}
    (metrics,) = rollgrad.train(keys | {"model.name": model}, tokenizer=qwen3, **changes, progress=False).metrics
    assert metrics["mismatch/routing_missing"] == 0 and metrics["mismatch/mean_abs"] < 1e-4


def test_an_agent_needs_no_data_and_gets_its_arguments_and_its_groups_seed(keys):
    def agent(base_url, api_key, seed, word):
        ask(client_for(base_url, api_key), say("user", f"{word} {seed}"))
        return seed % 1000

    with rollgrad.Trainer(keys | {"data": None}, environment={"agent": agent, "args": {"word": "Hi"}}) as trainer:
        trajectories = trainer.collect().trajectories
    assert len({t.prompt for t in trajectories}) == len({(t.group, t.reward) for t in trajectories}) == 2
    assert all("Hi " in t.prompt for t in trajectories)


@pytest.mark.parametrize("file", ["rows.csv", "rows.jsonl"])
def test_rows_need_no_prompt_column(keys, tmp_path, file):
    (tmp_path / file).write_text("Question,n\nwhy,2\n" if file.endswith("csv") else '{"Question": "why", "n": 2}')

    def agent(base_url, api_key, question):
        return two_turns(base_url, api_key, question)

    with rollgrad.Trainer(keys, data=tmp_path / file, environment={"agent": agent}) as trainer:
        assert all("why" in t.prompt for t in trainer.collect().trajectories)


@pytest.mark.parametrize("leave", [ConnectionError, sys.exit])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_that_raises_stops_the_run_unless_it_is_left_unscored(keys, is_async, leave):
    def agent(base_url, api_key, prompt):
        reward = two_turns(base_url, api_key, prompt)
        if prompt == "why":
            raise leave("The sandbox is down.")
        return reward

    async def later(base_url, api_key, prompt):
        return await asyncio.to_thread(agent, base_url, api_key, prompt)

    keys |= {"data": ["why", "how"], "environment.agent": later if is_async else agent}
    with pytest.raises(UserCodeError, match=r"(?s)raised .*sandbox is down.* row 1:.*last reply.*on_error=unscored"):
        rollgrad.train(keys, progress=False)
    result = rollgrad.train(keys, **{"environment.on_error": "unscored"}, progress=False)
    assert [line["reward"] is None for line in saved_lines(result)] == [
        "why" in line["prompt"] for line in saved_lines(result)
    ]
    assert result.metrics[0]["environment/failures"] == 3
    assert "rollgrad-agents" not in [thread.name for thread in threading.enumerate()]


def test_an_agent_that_runs_out_of_time_is_unscored_and_loses_its_key(keys):
    def agent(base_url, api_key, prompt):
        reward = two_turns(base_url, api_key, prompt)
        while prompt == "why":
            time.sleep(0.1)
            if (
                status := HTTP.get(f"{base_url}/models", headers={"authorization": f"Bearer {api_key}"}).status_code
            ) != 200:
                return refusals.append(status) or refused.release()
        return reward

    refusals, refused = [], threading.Semaphore(0)
    with rollgrad.Trainer(keys, data=["why", "how"], environment={"agent": agent, "timeout": 3}) as trainer:
        rollout = trainer.collect()
        assert all(refused.acquire(timeout=30) for _ in range(3)) and refusals == [401] * 3
    assert [t.reward is None for t in rollout.trajectories] == ["why" in t.prompt for t in rollout.trajectories]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment.agent": lambda prompt: 0}, "It takes the keywords base_url and api_key"),
        ({"environment.agent": lambda base_url, api_key, answer: 0}, "needs the argument answer"),
        ({"environment.agent": lambda base_url, api_key: "good"}, "returned 'good'. Return a finite number"),
        ({"environment.args": {"size": 1}}, "unexpected keyword argument 'size'"),
        ({"environment.tools": [len]}, "runs its own tools and environment. Remove `tools`"),
        ({"data": None}, "needs the argument prompt, and there is no data"),
        ({"data": [{"question": "why"}]}, "data.prompt_column"),
    ],
)
def test_an_agent_that_breaks_its_contract_is_told_how(keys, changes, message):
    with pytest.raises(UserError, match=message):
        rollgrad.train(keys | {"environment.agent": two_turns} | changes, progress=False)


def test_rows_with_images_are_refused(tmp_path):
    model = tiny_vision.save(tmp_path / "model", "qwen3_5")
    with pytest.raises(UserError, match="has images, and an agent can send only text"):
        rollgrad.Trainer(model=model, data=tiny_vision.rows(), environment={"agent": two_turns})


def test_both_checks_play_the_agent(keys, tmp_path):
    config = keys | {"data": "rows.jsonl", "environment": {"agent": f"{__file__}:branching"}}
    (tmp_path / "rows.jsonl").write_text('{"prompt": "why"}')
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    for flags, expected in (([], "| Sum up."), (["--gradient"], "Passed")):
        done = CliRunner().invoke(app, ["check", str(tmp_path / "c.yaml"), *flags])
        assert done.exit_code == 0 and expected in done.output, done.output


def forgets_to_return(base_url, api_key, prompt):
    two_turns(base_url, api_key, prompt)


def test_an_agent_that_returns_no_reward_is_pointed_out_by_check_and_by_train(keys, tmp_path, caplog):
    config = keys | {"data": "rows.jsonl", "environment": {"agent": f"{__file__}:forgets_to_return"}}
    (tmp_path / "rows.jsonl").write_text('{"prompt": "why"}')
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    assert "None of them is scored" in CliRunner().invoke(app, ["check", str(tmp_path / "c.yaml")]).output
    rollgrad.train(tmp_path / "c.yaml", progress=False)
    assert "the environment or agent, return None" in caplog.text


def test_one_ctrl_c_finishes_the_step_of_a_clients_first_request(keys, monkeypatch):
    def agent(base_url, api_key, prompt):
        platform.platform()  # as the client does once in a process
        if next(calls) == 0:
            os.kill(os.getpid(), signal.SIGINT)
        return two_turns(base_url, api_key, prompt)

    calls = count()
    monkeypatch.setattr(platform, "_uname_cache", None)
    monkeypatch.setattr(platform, "_platform_cache", {})
    with pytest.raises(KeyboardInterrupt):
        rollgrad.train(keys, environment={"agent": agent}, steps=3, progress=False)
    assert len((Path(keys["out"]) / "metrics.jsonl").read_text().splitlines()) == 1


def test_the_shop_example_runs_with_only_its_model_changed(qwen3, tmp_path):
    config, changes = Path(__file__).parents[2] / "examples/shop_agent/config.yaml", {"steps": 1, "data.eval": None}
    (metrics,) = rollgrad.train(
        config, model=qwen3, out=tmp_path, **changes, **{"rollout.prompts": 1}, progress=False
    ).metrics
    assert metrics["tools/calls"] > 0 and metrics["completion/mean_turns"] > 1 and metrics["reward/mean"] == 0
