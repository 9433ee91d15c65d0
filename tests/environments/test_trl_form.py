"""Classes in TRL's form, tools with their own schemas, and environments that make their own problems."""

import json
import random
import threading
from functools import partial

import pytest
import torch
from transformers.utils import get_json_schema

import rollgrad
from rollgrad import UserError
from tests.agents.test_training import qwen3
from tests.data.real_templates import source, tokenizer_for
from tests.environments.scripted import Stage
from tests.plain import tiny
from tests.plain.replaying import flat
from tests.rollouts.test_episodes import TURNS, Count

__all__ = ["qwen3"]
TOKENIZER = tokenizer_for(source("qwen3"))
QUESTION = {"role": "user", "content": "Sum?"}
DONE = "Done.<|im_end|>"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call><|im_end|>"


class Adder:
    def reset(self, **kwargs) -> str | None:
        assert kwargs.keys() == {"prompt"}  # the row, as in TRL
        self.total = 0
        return f" Reach {random.randint(100, 999)}."

    def add(self, a: int, b: int) -> int:
        """Adds to the total.

        Args:
            a: One number.
            b: Another.
        """
        self.total += a + b
        return self.total

    async def is_done(self) -> bool:
        """Whether there is a total."""
        return bool(self.total)

    @property
    def broken(self):
        raise AssertionError

    def _hidden(self):
        pass

    def get_reward(self) -> float:
        return self.total


@pytest.mark.parametrize("function", [Adder, Adder.__new__(Adder), lambda: Adder(), partial(Adder)])
def test_public_methods_are_tools_reset_adds_to_the_prompt_and_get_reward_scores(function):
    played = Stage(TOKENIZER, [QUESTION], function=function).play(
        call("add", a=2, b=3), call("is_done"), call("_hidden"), DONE
    )
    (asked,), tools = played.episode.prompt, [get_json_schema(method) for method in (Adder().add, Adder().is_done)]
    assert asked["content"].startswith("Sum? Reach ")
    assert TOKENIZER.decode(played.prompt_ids) == TOKENIZER.apply_chat_template(
        [asked], tools=tools, tokenize=False, add_generation_prompt=True
    )
    results = [message["content"] for message in played.episode.messages[1::2]]
    assert results == ["5", "True", "Error: there is no tool _hidden. Use add, is_done."]
    assert (played.episode.reward, played.finish, played.token_rewards) == (5, "stop", None)


def test_an_episode_that_a_limit_cuts_off_still_gets_its_reward():
    played = Stage(TOKENIZER, [QUESTION], function=Adder, max_turns=2).play(*[call("add", a=1, b=1)] * 2)
    assert (played.episode.reward, played.finish) == (2, "length")


def test_step_and_close_are_tools_where_trl_would_take_them_for_tools():
    class Door(Adder):
        def step(self, where: str) -> dict[str, str]:
            """Walks.

            Args:
                where: The way.
            """
            return {"at": where}

        def close(self) -> list:
            """Closes the door."""
            return [{"type": "text", "text": "Shut."}]

    played = Stage(TOKENIZER, [QUESTION], function=Door).play(call("step", where="up"), call("close"), DONE)
    assert [message["content"] for message in played.episode.messages[1::2]] == ["{'at': 'up'}", "Shut."]


@pytest.fixture
def chat_keys(qwen3, tmp_path):
    sizes = {"rollout": {"prompts": 2, "group_size": 3}, "sampling": {"max_new_tokens": 300, "top_k": 5}}
    return tiny.run_keys(qwen3, tmp_path / "run") | sizes | {"rewards": [], "data": None}


@pytest.mark.parametrize("function", [Adder, Count])
@pytest.mark.parametrize("data", [["Sum?"], None])
def test_beside_other_tools_a_string_prompt_is_a_user_message(chat_keys, function, data):
    class Asks(function):
        def reset(self):
            self.total = self.turns = 0
            return None if data else "Sum?"

    def search(query: str) -> str:
        """Searches."""

    def prompts(**changes):
        environment = {"function": Asks, "tools": [search], "max_turns": 1}
        with rollgrad.Trainer(chat_keys | {"environment": environment} | changes) as trainer:
            return {t.prompt for t in trainer.collect().trajectories}

    (prompt,) = prompts(data=data)
    assert '"name": "search"' in prompt and "<|im_start|>user\nSum?<|im_end|>" in prompt
    assert prompts(data={"train": data, "chat": True}) == {prompt}


def test_a_public_method_without_a_docstring_is_pointed_out(caplog):
    class Careless(Adder):
        def helper(self):
            pass

    Stage(TOKENIZER, [QUESTION], function=Careless).branches(DONE, DONE, size=2)
    assert caplog.text.count("as a tool, with no description") == 1 and "`helper`" in caplog.text


def test_a_class_trains_with_no_data_and_is_evaluated_on_the_same_new_problems_each_time(chat_keys, tmp_path):
    chat_keys |= {"environment": Adder, "eval": {"problems": 3, "samples": 2}, "rollout.save": True}
    whole = rollgrad.train(chat_keys, out=tmp_path / "whole", progress=False)
    lines = list(map(json.loads, (whole.out / "rollouts.jsonl").read_text().splitlines()))
    assert len({line["prompt"] for line in lines}) == len({(x["step"], x["group"], x["prompt"]) for x in lines}) == 4
    assert all(row["mismatch/mean_abs"] < 1e-4 and row["reward/mean"] > 0 for row in whole.metrics)
    before, after = (
        {json.loads(line)["prompt"] for line in file.read_text().splitlines()}
        for file in (whole.out / "eval_samples").iterdir()
    )
    assert before == after and len(before) == 3 and not before & {line["prompt"] for line in lines}
    rollgrad.train(chat_keys, steps=1, progress=False)
    assert torch.equal(flat(rollgrad.train(chat_keys, progress=False).model), flat(whole.model))


@pytest.mark.parametrize(("concurrency", "closes", "instances"), [(None, False, 6), (2, False, 2), (2, True, 12)])
def test_an_instance_that_cannot_be_closed_is_reset_again_in_its_own_thread(chat_keys, concurrency, closes, instances):
    class Connects(Adder):
        def __init__(self):
            made.append(self)
            self.thread = threading.current_thread()

        def reset(self, seed):
            assert threading.current_thread() is self.thread
            self.total = 0
            return "Go."

    class Closes(Connects):
        def close(self):
            closed.append(self)

    made, closed = [], []
    rollgrad.train(
        chat_keys, environment={"function": Closes if closes else Connects, "concurrency": concurrency}, progress=False
    )
    assert (len(made), len(closed)) == (instances, instances * closes)


@pytest.mark.parametrize("concurrency", [None, 2])
@pytest.mark.parametrize(
    "reward",
    [lambda environments, **_: [-e.total for e in environments], lambda **kw: [-e.total for e in kw["environments"]]],
)
def test_rewards_get_each_episodes_own_environment(chat_keys, reward, concurrency):
    environment = {"function": Adder, "concurrency": concurrency}
    with rollgrad.Trainer(chat_keys, environment=environment, rewards=[reward], **{"eval.problems": 2}) as trainer:
        for _ in range(2):
            trajectories = trainer.collect().trajectories
            assert {t.reward for t in trajectories} == {0} and len({t.episode.reward for t in trajectories}) > 1
        assert trainer.evaluate()["reward/mean"] == 0


class Unrewarded:
    reset, add = Adder.reset, Adder.add


def reads(environments, **_):
    return [1] * len(environments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment": Unrewarded}, "has no method `get_reward`, and rewards is empty"),
        (
            {"environment": type("Silent", (Adder,), {"reset": lambda self: None})},
            "the data has no prompt, and `reset` gave",
        ),
        ({"environment": type("Odd", (Adder,), {"get_reward": lambda self: [1]})}, r"`get_reward` returned \[1\]"),
        (
            {"environment": type("Steps", (Adder,), {"reset": lambda self: "Go.", "step": lambda self, x: x})},
            "annotate it with `-> str`",
        ),
        ({"rewards": [reads], "rollout.max_staleness": 1}, "Set rollout.max_staleness=0"),
        ({"rewards": [{"function": reads, "timeout": 9}]}, "cannot go to a worker. Remove `timeout`"),
        ({"eval.problems": 2, "data.eval": ["why"]}, "takes the place of data.eval"),
        (
            {"environment": None, "data": ["why"], "rewards": ["length"], "eval.problems": 2},
            "needs an environment or agent",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(chat_keys, changes, message):
    with pytest.raises(UserError, match=message):
        rollgrad.train(chat_keys | {"environment": Adder} | changes, progress=False)


@pytest.mark.parametrize(
    ("data", "expected"), [({}, "<s>why"), ({"chat": True}, "<s>why."), ({"system_prompt": "be"}, "<s>be.why.")]
)
def test_an_environment_with_step_needs_no_data_either(keys, data, expected):
    class Asks(Count):
        def reset(self):
            super().reset()
            return "why"

    with rollgrad.Trainer(keys | TURNS | {"data": data}, environment=Asks) as trainer:
        assert {trainer.tokenizer.decode(t.prompt_ids) for t in trainer.collect().trajectories} == {expected}


SCHEMA = {
    "name": "get-total",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer", "minimum": 0}}, "required": ["a"]},
}


@pytest.mark.parametrize(
    "tool",
    [
        {"schema": SCHEMA, "handler": lambda a: a + 1},
        {"schema": {"type": "function", "function": SCHEMA}, "handler": lambda **arguments: arguments["a"] + 1},
        {
            "type": "function",
            "function": SCHEMA,
            "handler": lambda name, arguments: arguments["a"] + (name == "get-total"),
        },
        {"name": "get-total", "description": "Adds.", "inputSchema": SCHEMA["parameters"], "handler": lambda a: a + 1},
    ],
)
def test_a_tool_with_a_schema_is_shown_as_given_and_its_arguments_are_checked(tool):
    played = Stage(TOKENIZER, [QUESTION], tools=[tool]).play(
        call("get-total", a=2), call("get-total", a=-1), call("get-total"), DONE
    )
    assert json.dumps({"type": "function", "function": SCHEMA}) in TOKENIZER.decode(played.prompt_ids)
    assert [message["content"] for message in played.episode.messages[1::2]] == [
        "3",
        "Error: argument a: -1 is less than the minimum of 0.",
        "Error: 'a' is a required property.",
    ]


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        ({"schema": SCHEMA}, "handler: file.py:function"),
        ({"schema": SCHEMA, "handler": lambda b: b}, "does not fit its schema"),
        ({"schema": SCHEMA | {"parameters": {"type": "record"}}, "handler": len}, "are no JSON schema"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(keys, tool, message):
    with pytest.raises(UserError, match=message):
        rollgrad.Trainer(keys, environment={"tools": [tool]})


def test_a_handler_in_a_yaml_file_is_found_beside_it_and_the_saved_config_resumes(chat_keys, tmp_path, caplog):
    (tmp_path / "tools.py").write_text("def ping(): return 1\ndef add(a, b): return a + b\n")
    schema = {"name": "add", "parameters": {"properties": {"a": {}, "b": {}}}}
    tools = ["tools.py:ping", {"schema": schema, "handler": "tools.py:add"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": [QUESTION]}))
    config = chat_keys | {"data": "rows.jsonl", "rewards": ["length"], "environment": {"tools": tools}, "steps": 1}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    first = rollgrad.train(tmp_path / "c.yaml", progress=False)
    assert first.metrics[0]["tools/calls"] > first.metrics[0]["tools/errors"] == 0
    (tmp_path / "tools.py").write_text("def ping(): return 1\ndef add(a, b): return a - b\n")
    assert len(rollgrad.train(first.out / "config.yaml", steps=2, progress=False).metrics) == 2
    assert "the code of environment.tools[1].handler has changed" in caplog.text
