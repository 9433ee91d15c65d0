"""Environments, through whole runs of a tiny model."""

import asyncio
import json
import random
import time
from pathlib import Path

import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.errors import UserCodeError
from tests.engines.vllm.stand_in import StandIn
from tests.plain import tiny
from tests.plain.reference import in_float64
from tests.plain.replaying import flat

# The tiny model ends about a quarter of its tokens' turns, so that most episodes have several.
TURNS = {"sampling": {"max_new_tokens": 40, "stop": list("stuvwxyz")}, "rewards": []}
TOKENIZER = tiny.tokenizer()


class Count:
    """Three turns, each rewarded for its vowels."""

    def reset(self):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return "b, no?", sum(map(reply.count, "aeiou")), self.turns == 3


class AsyncCount(Count):
    async def reset(self):
        await asyncio.sleep(0)
        super().reset()

    async def step(self, reply):
        await asyncio.sleep(0)
        return super().step(reply)


class Chance(Count):
    def step(self, reply):
        _, reward, done = super().step(reply)
        return random.choice("cdefg"), reward + random.random(), done


def collected(keys, environment, **changes):
    with rollgrad.Trainer(keys | TURNS, environment=environment, **changes) as trainer:
        return trainer.collect()


def runs_of(trajectory, chosen):
    """The stretches of ids that the policy chose, or that it did not."""
    stretches, before = [], None
    for token, mask in zip(trajectory.completion_ids, trajectory.action_mask, strict=True):
        if mask == chosen:
            stretches += [[]] * (before != chosen)
            stretches[-1].append(token)
        before = mask
    return stretches


@pytest.fixture
def server(llama):
    with StandIn(llama) as running:
        yield {"rollout.engine": "vllm", "rollout.vllm": {"urls": [running.url], "retries": 0}}


def test_sampled_ids_are_kept_where_tokenizing_their_text_again_would_merge_them(keys):
    a, b, ab = TOKENIZER.convert_tokens_to_ids(["a", "b", "ab"])
    model = tiny.model("phi")
    model.lm_head.bias.data[[a, b, TOKENIZER.convert_tokens_to_ids("z")]] += 20
    rollout = collected(keys, Count, model=model, tokenizer=TOKENIZER, **{"rollout.group_size": 16})
    replies = [reply for t in rollout.trajectories if t.episode.turns > 1 for reply in runs_of(t, True)[:-1]]
    assert any([a, b] == reply[n : n + 2] for reply in replies for n in range(len(reply)))
    assert not any(ab in t.completion_ids for t in rollout.trajectories)
    observed = {TOKENIZER.decode(ids) for t in rollout.trajectories for ids in runs_of(t, False)}
    assert observed == {"b, no?"}


@pytest.mark.parametrize("engine", ["builtin", "vllm", "vllm, overlapped"])
@pytest.mark.parametrize("environment", [Count, AsyncCount])
def test_each_turn_is_sampled_from_all_that_came_before(keys, server, engine, environment):
    changes = {} if engine == "builtin" else server | {"rollout.max_staleness": int("overlapped" in engine)}
    rollout, model = collected(keys, environment, **changes), in_float64(tiny.model("llama"))
    assert max(t.episode.turns for t in rollout.trajectories) == 3
    for t in rollout.trajectories:
        ids = torch.tensor([t.prompt_ids + t.completion_ids])
        logprobs = model(ids).logits[0, len(t.prompt_ids) - 1 : -1].log_softmax(1)
        expected = [logprobs[place, t.completion_ids[place]].item() for place in t.actions]
        assert [t.sampler_logprobs[place] for place in t.actions] == pytest.approx(expected, abs=1e-4)
        assert t.reward == sum(map("".join(m["content"] for m in t.episode.messages[::2]).count, "aeiou"))


def test_observations_are_read_and_not_trained_on(keys):
    update = {"optimizer": "sgd", "lr": 1.0, "max_grad_norm": None}
    with rollgrad.Trainer(
        keys | TURNS, environment=Count, update=update, **{"objective.advantage.scale": "none"}
    ) as run:
        rollout = run.collect()
        metrics = run.update(run.score(rollout))
    model, loss = in_float64(tiny.model("llama")), 0
    for t in rollout.trajectories:
        group = [other.reward for other in rollout.trajectories if other.group == t.group]
        logprobs = model(torch.tensor([t.prompt_ids + t.completion_ids])).logits[0, len(t.prompt_ids) - 1 : -1]
        chosen = logprobs.log_softmax(1)[t.actions, [t.completion_ids[place] for place in t.actions]]
        loss = loss - (t.reward - sum(group) / len(group)) * chosen.sum()
    tokens = sum(len(t.actions) for t in rollout.trajectories)
    assert metrics["update/tokens"] == tokens < sum(len(t.completion_ids) for t in rollout.trajectories)
    weights = [weight for _, weight in sorted(model.named_parameters())]
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(loss / tokens, weights)])
    assert (flat(model) - flat(run.model) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "objective",
    [
        *({"algorithm": name} for name in ("dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "ppo")),
        {"algorithm": "simko", "sampling.top_p": 0.9, "update.epochs": 2, "objective.correction.mode": "mask"}
        | {"objective.anchors.start": {"estimator": "exact", "coef": 0.01}},
    ],
    ids=lambda objective: objective["algorithm"],
)
def test_every_objective_trains_on_turns_as_it_does_on_their_saved_lines(keys, objective, tmp_path):
    live = rollgrad.train(keys | TURNS, environment=Count, **objective, **{"rollout.save": True})
    rollout = {"engine": "replay", "path": live.out / "rollouts.jsonl"}
    again = rollgrad.train(keys | TURNS, **objective, rollout=rollout, out=tmp_path / "again")
    assert all(row["mismatch/mean_abs"] < 1e-5 and row["completion/mean_turns"] > 2 for row in live.metrics)
    assert not torch.equal(flat(live.model), flat(tiny.model("llama")))
    torch.testing.assert_close(flat(again.model), flat(live.model))


def test_a_tiny_model_learns_to_repeat_what_only_the_observation_says(keys):
    class Secret:
        def reset(self, seed):
            self.secret, self.told = random.Random(seed).choice("st"), False

        def step(self, reply):
            told, self.told = self.told, True
            return self.secret, float(told and reply == self.secret), told

    # Each reply is one token.
    sampling = {"max_new_tokens": 8, "stop": [*tiny.LETTERS, 0, 1, *range(35, tiny.VOCABULARY)]}
    changes = {"rollout": {"prompts": 8, "group_size": 16}, "update.lr": 5e-3, "steps": 30, "checkpoint.every": None}
    result = rollgrad.train(keys, environment=Secret, rewards=[], sampling=sampling, **changes)
    assert result.metrics[0]["reward/mean"] < 0.1 and result.metrics[-1]["reward/mean"] > 0.8


@pytest.mark.parametrize("in_place", [False, True])
def test_an_environment_changes_its_own_copy_of_the_prompt(keys, in_place):
    class Appends(Count):
        def reset(self, prompt):
            super().reset()
            if not in_place:
                return prompt + "x"
            prompt[0]["content"] += "x"
            return None

    data = [{"prompt": [{"role": "user", "content": "q"}] if in_place else "q"}]
    before = json.dumps(data)
    with rollgrad.Trainer(keys | TURNS, data=data, environment=Appends, rollout={"prompts": 1, "group_size": 2}) as run:
        starts = [t.prompt_ids for _ in range(2) for t in run.collect().trajectories]
    assert [TOKENIZER.decode(ids) for ids in starts] == ["<s>qx" + "." * in_place] * 4
    assert json.dumps(data) == before


def test_a_group_starts_from_one_draw_and_gets_its_columns(keys):
    class Draws(Count):
        def reset(self, prompt, hidden_word):
            super().reset()
            return prompt + hidden_word + "".join(random.choices("cdefg", k=8))

    state = random.getstate()
    rollout = collected(keys, Draws, data=[{"prompt": "q", "Hidden Word": "why"}])
    assert random.getstate() == state
    assert (
        len({t.prompt for t in rollout.trajectories}) == len({(t.group, t.prompt) for t in rollout.trajectories}) == 3
    )
    assert all(t.prompt.startswith("qwhy") for t in rollout.trajectories)


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_the_limits_on_turns_and_tokens_hold_and_a_completion_ends_with_a_reply(keys, family):
    class Endless(Count):
        def step(self, reply):
            return "b, no?", None, False

    limits = {"function": Endless, "max_turns": 3, "max_turn_tokens": 5}
    changes = {"model": tiny.model(family), "tokenizer": TOKENIZER, "rollout.group_size": 24}
    played = collected(keys, limits, **changes, **{"sampling.max_new_tokens": 18}).trajectories
    assert max(t.episode.turns for t in played) == 3
    assert max(len(t.completion_ids) for t in played) == 18
    assert max(len(reply) for t in played for reply in runs_of(t, True)) == 5
    assert {(t.finish, t.reward, t.action_mask[-1]) for t in played} == {("length", 0, True)}


def test_rewards_get_the_whole_chat_and_add_to_the_environments(keys):
    def turns(prompts, completions, **_):
        assert all(chat[-1]["role"] == "assistant" for chat in completions)
        assert all(chat[1] == {"role": "user", "content": "b, no?"} for chat in completions if len(chat) > 1)
        return [100 * len(chat) for chat in completions]

    rollout = collected(keys, Count, rewards=[turns], **{"data.chat": True})
    assert all(t.reward == 100 * (2 * t.episode.turns - 1) + t.episode.reward for t in rollout.trajectories)
    assert rollout.metrics["environment/reward/mean"] > 0


def test_async_steps_overlap_and_a_sync_one_may_run_a_loop_of_its_own(keys):
    class Meets(Count):
        everyone = asyncio.Barrier(12)

        def reset(self):
            asyncio.run(asyncio.sleep(0))

        async def step(self, reply):
            return "", await asyncio.wait_for(self.everyone.wait(), 30), True

    assert sorted(t.reward for t in collected(keys, Meets).trajectories) == list(range(12))


@pytest.mark.parametrize("kind", ["sync", "async", "overlapped"])
def test_a_step_that_hangs_costs_only_its_own_completion(keys, server, kind, caplog):
    class Hangs(Count):
        def step(self, reply):
            try:
                if kind != "async":
                    time.sleep(30 * reply.endswith("s"))
                    return "", 1, True
            except Exception:
                return "", -1, True
            return asyncio.sleep(30 * reply.endswith("s"), ("", 1, True))

    changes = server | {"rollout.max_staleness": 1} if kind == "overlapped" else {}
    rollout = collected(keys, {"function": Hangs, "timeout": 0.3}, **changes, **{"rollout.group_size": 6})
    late = [t.completion.endswith("s") for t in rollout.trajectories]
    assert [t.reward for t in rollout.trajectories] == [None if hung else 1 for hung in late]
    assert rollout.metrics["environment/timeouts"] == sum(late) > 0
    assert "ran out of time" in caplog.text


@pytest.mark.parametrize("staleness", [0, 2])
def test_an_exception_shows_the_reply_closes_every_environment_and_the_run_resumes_bit_for_bit(
    keys, tmp_path, staleness
):
    class Breaks(Chance):
        made, closed, breaks_at = 0, 0, None

        def reset(self):
            super().reset()
            Breaks.made += 1

        def step(self, reply):
            if Breaks.made == self.breaks_at:
                raise KeyError("the sandbox is down")
            return super().step(reply)

        def close(self):
            Breaks.closed += 1

    keys |= TURNS | {"environment": Breaks, "steps": 5, "rollout.max_staleness": staleness, "rewards": [tiny.vowels]}
    Breaks.breaks_at = 4 * 12
    with pytest.raises(UserCodeError, match=r"`step` raised KeyError.*row \d:\n  prompt: .*\n  reply: ") as caught:
        rollgrad.train(keys)
    assert isinstance(caught.value.__cause__, KeyError) and Breaks.closed == Breaks.made
    assert any(Path(keys["out"], "checkpoints").iterdir())
    Breaks.breaks_at = None
    assert torch.equal(flat(rollgrad.train(keys).model), flat(rollgrad.train(keys, out=tmp_path / "whole").model))


def test_an_object_is_copied_for_each_completion_and_a_class_is_named_by_its_file(keys, tmp_path):
    source = "class Game:\n def __init__(self, prize): self.prize = prize\n def reset(self): pass\n"
    (tmp_path / "game.py").write_text(source + " def step(self, reply): return None, self.prize, True")
    named = {"function": f"{tmp_path}/game.py:Game", "args": {"prize": 7}}
    assert {t.reward for t in collected(keys, named).trajectories} == {7}
    own = Count()
    assert collected(keys, own).trajectories == collected(keys, Count).trajectories
    assert not vars(own)


def returning(step=("", 0, True), reset=None):
    return type("Odd", (), {"reset": lambda self: reset, "step": lambda self, reply: step})


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (returning("done"), r"`step` returned 'done'. Return \(observation, reward, done\)"),
        (returning(("", True, 0.5)), "True or False"),
        (returning(("", float("inf"), True)), "finite number"),
        (returning((None, 0, False)), "Return a string, as the prompt is one"),
        (returning(reset=("q", {})), "`reset` returns a prompt or None"),
        (returning(reset="q" * 100), "`reset` made a prompt of 101 tokens"),
        (type("Half", (), {"reset": lambda self: None}), "no method `step`"),
        (type("Needs", (Count,), {"reset": lambda self, answer: None}), "needs the argument answer"),
        ({"function": Count, "args": {"size": 1}}, "environment.args"),
        ({"max_turns": 2}, "needs an environment"),
    ],
)
def test_an_environment_that_breaks_its_contract_is_told_how(keys, environment, message):
    with pytest.raises(UserError, match=message):
        collected(keys, environment)
