"""Mixtures, named held-out sets and the curriculum."""

import json
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollgrad
from rollgrad import UserError
from rollgrad.config.data import DataConfig
from rollgrad.config.sources import TRAIN, resolve_sources
from rollgrad.data import read_rows
from rollgrad.errors import UserCodeError
from rollgrad.records import Trajectory
from rollgrad.report import write_report
from rollgrad.rollouts.prompt_stream import Curriculum, PromptStream
from tests.plain import tiny
from tests.plain.reference import Reference
from tests.plain.replaying import SGD, distance
from tests.plain.run_folders import OnCall, fail, outcome, rows
from tests.report.made_up import charts, embedded, markup
from tests.rollouts.test_episodes import TURNS, Chance


def size(completions, limit):
    return [min(len(chat[0]["content"]), own) / own for chat, own in zip(completions, limit, strict=True)]


def letters(completions):
    return [len(set(chat[0]["content"]) & set("abcd")) or None for chat in completions]


WORDS = [{"prompt": text} for text in ("a cat", "the dog", "why")]
SIZES = [{"question": text, "limit": 20} for text in ("one", "two", "three", "four", "five", "six", "seven")]
OWN = {"prompt_template": "say {question}", "rewards": [size, {"function": letters, "weight": 0.5}]}
DATA = {
    "train": {"words": {"source": WORDS, "weight": 3}, "sizes": {"source": SIZES, **OWN}},
    "eval": {"words": WORDS[:2], "sizes": SIZES[:3]},
}


@pytest.fixture
def mixed(keys):
    return keys | {"data": DATA, "rollout": {"prompts": 4, "group_size": 4, "save": True}, "eval.samples": 3}


@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0, 0.1, 1, 2.5, 7])), min_size=1, max_size=5),
    st.integers(1, 7),
)
def test_shares_follow_the_weights_at_every_step_and_each_source_runs_in_whole_passes(sources, count):
    sizes, weights = ({f"s{n}": each[side] for n, each in enumerate([*sources, (3, 1)])} for side in (0, 1))
    stream = PromptStream(SimpleNamespace(parts={name: range(size) for name, size in sizes.items()}), weights, 0)
    cursor, drawn = {}, []
    for _ in range(20):
        draws, cursor = stream.draw(json.loads(json.dumps(cursor)), count)
        drawn += draws
        for name, weight in weights.items():
            got = sum(source == name for source, _ in drawn)
            assert abs(got - len(drawn) * weight / sum(weights.values())) < (1.5 if weight else 0.5)
    assert drawn == stream.draw({}, len(drawn))[0]
    for name, rows_in_it in sizes.items():
        counts = Counter(index for source, index in drawn if source == name)
        assert max(counts[n] for n in range(rows_in_it)) - min(counts[n] for n in range(rows_in_it)) <= 1


def test_each_source_has_its_own_prompts_rewards_metrics_and_samples(mixed):
    result = rollgrad.train(mixed)
    lines = [line for line in rows(result.out, "rollouts.jsonl") if line["step"] == 1]
    words, sizes = ([line for line in lines if line["source"] == name] for name in ("words", "sizes"))
    assert (len(words), len(sizes)) == (12, 4)
    for line in words:
        assert line["prompt"] == WORDS[line["row"] - 1]["prompt"]
        assert line["rewards"] == {"vowels": line["reward"]} == {"vowels": tiny.vowels([line["completion"]])[0]}
    for line in sizes:
        assert f"say {SIZES[line['row'] - 1]['question']}" in line["prompt"]
        assert line["reward"] == line["rewards"]["size"] + 0.5 * (line["rewards"]["letters"] or 0)
    metrics = result.metrics[0]
    for key, expected in {
        "reward/mean": [line["reward"] for line in lines],
        "source/words/reward/mean": [line["reward"] for line in words],
        "source/sizes/reward/size/mean": [line["rewards"]["size"] for line in sizes],
        "reward/size/mean": [line["rewards"]["size"] for line in sizes],
        "source/sizes/completion/mean_length": [len(line["completion_ids"]) for line in sizes],
    }.items():
        assert metrics[key] == pytest.approx(fmean(expected)), key
    tokens = [sum(len(line["completion_ids"]) for line in each) for each in (words, sizes)]
    assert fmean([metrics[f"source/{name}/entropy"] for name in ("words", "sizes")], tokens) == pytest.approx(
        metrics["entropy"]
    )

    logged = rows(result.out, "samples.jsonl")
    assert {line["source"] for line in logged} == {"words", "sizes"} and all(line["rewards"] for line in logged)
    assert all(line["columns"] == SIZES[line["row"] - 1] for line in logged if line["source"] == "sizes")
    held_out = [line for line in rows(result.out, "eval_samples/step-000002.jsonl") if line["source"] == "sizes"]
    assert [line["columns"] for line in held_out] == [row for row in SIZES[:3] for _ in range(3)]
    last = result.evaluations[-1]
    assert last["source/sizes/reward/size/mean"] == pytest.approx(fmean(line["rewards"]["size"] for line in held_out))
    assert last["pass@1"] == pytest.approx((2 * last["source/words/pass@1"] + 3 * last["source/sizes/pass@1"]) / 5)

    drawn = charts(page := write_report([result.out]))
    for title in ("Training reward by source", "Held-out pass@1 by source", "Held-out reward by source"):
        assert {line["name"] for line in drawn[title]["lines"]} == {"words", "sizes"}
    assert {line["name"] for line in drawn["Held-out rewards of sizes"]["lines"]} == {"size", "letters"}
    assert "pass@1 on sizes" in markup(page)
    assert "row" in embedded(page)["samples"][0]["steps"][0]["samples"][0]["origin"]


def test_a_held_out_set_scores_as_it_would_alone(mixed):
    both, alone = rollgrad.evaluate(mixed), rollgrad.evaluate(mixed, data={"train": WORDS, "eval": WORDS[:2]})
    assert {key: both[f"source/words/{key}"] for key in alone} == alone


def test_gdpo_on_a_mixture_is_the_references_and_replays_from_its_file(mixed, tmp_path):
    keys = {"update": SGD, "objective": {"advantage": {"per_reward": True}}}
    result = rollgrad.train(mixed, **keys)
    reference = Reference(start := tiny.model("llama"), keys).train(rows(result.out, "rollouts.jsonl"))
    assert distance(start, result.model, reference.model) < 1e-4
    replay = {"engine": "replay", "path": result.out / "rollouts.jsonl"}
    again = rollgrad.train(model=mixed["model"], rollout=replay, out=tmp_path / "again", **keys)
    assert distance(start, again.model, reference.model) < 1e-4
    assert again.metrics[0]["source/sizes/reward/mean"] == result.metrics[0]["source/sizes/reward/mean"]


def test_an_environments_reward_is_one_of_a_samples_rewards(keys):
    with rollgrad.Trainer(keys | TURNS, environment=Chance, data={"train": {"a": WORDS, "b": WORDS}}) as trainer:
        rollout = trainer.collect()
        metrics = trainer.update(trainer.score(rollout))
    own = [t.rewards["environment/reward"] for t in rollout.trajectories if t.source == "b"]
    assert metrics["source/b/environment/reward/mean"] == pytest.approx(fmean(own))
    assert all(t.reward == pytest.approx(sum(t.rewards.values())) for t in rollout.trajectories)


def by_kind(completions, kind):
    return [
        {"solved": 1, "hopeless": 0}.get(own, len(set(text)) % 2) for text, own in zip(completions, kind, strict=True)
    ]


KINDS = [{"prompt": "a" * n + "?", "kind": ("solved", "hopeless", "open")[n % 3]} for n in range(6)]


def test_the_curriculum_draws_solved_and_hopeless_prompts_less_often_even_under_a_length_penalty(keys):
    rewards = [by_kind, {"function": "length", "weight": 0.001}]
    rollout = {"prompts": 3, "group_size": 8, "curriculum": True}
    with rollgrad.Trainer(keys, data=KINDS, rewards=rewards, rollout=rollout) as trainer:
        rollouts = [trainer.collect() for _ in range(30)]
    counts = Counter(KINDS[t.row - 1]["kind"] for each in rollouts[5:] for t in each.trajectories[::8])
    assert counts["open"] > 0.7 * counts.total() and counts["solved"] and counts["hopeless"]
    assert rollouts[-1].metrics["rollout/held_back"] == 4


def test_a_prompt_that_gives_a_signal_again_is_drawn_as_before():
    curriculum, draw = Curriculum(0), ("", 0)
    chances = []
    for rewards in ([0, 0], [0, 0], [None, 1], [0, 1]):
        curriculum.observe(draw, [Trajectory(0, (1,), (2,), reward) for reward in rewards])
        chances.append(fmean(curriculum.takes(draw, position) for position in range(2000)))
    assert chances == pytest.approx([0.25, 0.1, 0.1, 1], abs=0.03)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "gdpo", "rollout.max_staleness": 2},
        {"algorithm": "dppo", "update.epochs": 2, "rollout.resample": 2},
        {"algorithm": "maxrl", "update.betas": [0.8, 0.9]},
    ],
    ids=lambda changes: changes["algorithm"],
)
def test_a_mixture_and_its_curriculum_resume_bit_for_bit_after_a_failed_reward(keys, changes, tmp_path):
    def train(reward, **more):
        sources = {
            "words": {"source": WORDS, "rewards": [reward]},
            "kinds": {"source": KINDS, "weight": 2.5, "rewards": [by_kind]},
        }
        rollout = {"prompts": 4, "curriculum": True, "save": True}
        return rollgrad.train(keys | changes, data={"train": sources}, rollout=rollout, steps=7, **more)

    whole = train(OnCall(), out=tmp_path / "whole")
    assert whole.metrics[3]["rollout/held_back"] >= 3
    with pytest.raises(UserCodeError):
        train(OnCall(5, fail))
    assert outcome(train(OnCall()).out) == outcome(whole.out)


def test_a_weight_may_change_on_resume_and_a_sources_rows_may_not(mixed):
    rollgrad.train(mixed)
    only_sizes = {"data.train.words.weight": 0}
    assert "source/words/reward/mean" not in rollgrad.train(mixed, steps=3, **only_sizes).metrics[-1]
    with pytest.raises(UserError, match=r"data\.train\.sizes is not what the run"):
        rollgrad.train(mixed, steps=4, **only_sizes, **{"data.train.sizes.source": SIZES[::-1]})


def test_paths_of_a_mixture_are_relative_to_its_file_and_its_saved_config_runs(keys, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}')
    (tmp_path / "b.csv").write_text("text\nb\n")
    (tmp_path / "r.py").write_text("def r(completions): return list(map(len, completions))")
    sources = {
        "a": "a.jsonl",
        "b": {"source": ["b.csv"], "prompt_column": "text", "rewards": "r.py:r"},
        "c": "gone.csv",
    }
    (tmp_path / "c.yaml").write_text(json.dumps(keys | {"data": {"train": sources}, "rewards": "length"}))
    result = rollgrad.train(tmp_path / "c.yaml", **{"data.train.a.weight": 2, "data.train.c": None})
    assert [result.metrics[0][f"source/{name}/completion/count"] for name in "ab"] == [8, 4]
    assert outcome(rollgrad.train(result.out / "config.yaml", out=tmp_path / "again").out) == outcome(result.out)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": {"source": WORDS, "weight": 2}}}, "needs a name of its own"),
        ({"data": {"train": {"prompt": ["a", "b"], "answer": ["c", "d"]}}}, "holds columns"),
        ({"data": {"train": {"a/b": WORDS}}}, "goes into metric keys"),
        ({"data": {"train": {"a": {"weight": 2}}}}, r"data\.train\.a: `source` must name its rows"),
        ({"data": {"train": {"a": {"source": WORDS, "wieght": 2}}}}, r"Did you mean data\.train\.a\.weight"),
        ({"data": {"train": {"a": {"source": WORDS, "weight": 0}}}}, "has the weight 0"),
        ({"data": {"a": {"source": WORDS}}}, r"as in data\.train\.a"),
        ({"data": DATA, "rewards": []}, r"data\.train\.words has no rewards"),
        ({"data": {"train": {"a": {"source": SIZES, **OWN}}, "eval": WORDS}, "rewards": []}, r"Set eval\.rewards"),
        ({"data": {"train": {"a": WORDS, "b": [{"text": "b"}]}}}, r"data\.train\.b row 1: there is no column prompt"),
        (
            {"data": {"train": {"a": {"source": WORDS, "system_prompt": "a"}}}, "environment": Chance},
            "one format for all",
        ),
        ({"rollout": {"curriculum": True, "group_size": 1}, "algorithm": "ppo"}, "compares a prompt's completions"),
    ],
)
def test_a_mixture_that_cannot_be_meant_is_refused(keys, changes, message):
    with pytest.raises(UserError, match=message):
        rollgrad.Trainer(keys | changes)


def test_a_sources_own_system_prompt_or_chat_overrides_the_runs_other_key():
    def first_prompt(run, own):
        data = DataConfig(train={"a": {"source": WORDS, **own}}, **run)
        (source,) = resolve_sources(data, TRAIN, ())
        return next(iter(read_rows(source.rows, source.data, source.key)))[0]

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a cat"}]
    assert first_prompt({"chat": False}, {"system_prompt": "Be brief."}) == chat
    assert first_prompt({"system_prompt": "Be brief."}, {"chat": False}) == "a cat"


def test_a_source_that_is_named_like_a_held_out_split_is_warned_of(keys, caplog):
    rollgrad.Trainer(keys, data={"train": {"train": WORDS, "test": WORDS}}).close()
    assert "data.train.test is a source of the mixture, and is trained on" in caplog.text
