"""Episodes that branch, against the dense float64 reference, which runs each branch on its own."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollgrad import UserError
from rollgrad.learner.micro_batches import TokenBudget, micro_batches
from rollgrad.records import Trajectory, pack
from tests.learner.test_methods import FILTERS, GAE, kl, with_folder
from tests.plain import tiny
from tests.plain.pretend_cuda import pretend_cuda
from tests.plain.replaying import SGD, check_against_reference, distance, line, make_episodes, replay, replaying

MODEL, LINES = tiny.model("llama"), make_episodes()
TWO_EPOCHS = SGD | {"epochs": 2, "minibatches": 2}
OBJECTIVES = {
    "token_mean": {},
    "sequence_mean": {"aggregate": "sequence_mean", "correction": {"normalize": True}},
    "constant": {"aggregate": "constant", "advantage": {"baseline": "leave_one_out", "level": "turn"}},
    "gspo": {"ratio": "sequence", "clip_low": 0.02, "clip_high": 0.02},
    "simko": {"simko": {"alpha": 0.3, "top1_penalty": 1.5}},
    "sequence_weights": {"correction": {"level": "sequence", "high": 50.0, "normalize": True}},
    "veto": {"correction": {"veto": 0.2}},
    "kl_in_reward": kl(placement="reward"),
    "exact_kl": kl(estimator="exact", target=0.01, horizon=4),
    "gae": {"advantage": GAE},
}


@pytest.mark.parametrize("tokens", [10, 1000])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_episode_is_one_completion_in_any_micro_batches(name, tokens, other):
    keys = {"objective": with_folder(OBJECTIVES[name], other), "update": TWO_EPOCHS | {"micro_batch_tokens": tokens}}
    check_against_reference(MODEL, make_episodes(steps=1 + (name == "exact_kl")), keys)


def test_branches_that_are_taken_for_episodes_give_another_update():
    keys, apart = {"update": SGD}, [{name: x for name, x in own.items() if name != "episode_id"} for own in LINES]
    (trained, (metrics,)), (wrong, _) = replay(MODEL, LINES, keys), replay(MODEL, apart, keys)
    assert distance(MODEL, wrong, trained) > 0.1
    assert (metrics["completion/count"], metrics["completion/mean_branches"]) == (8, 2.5)
    assert metrics["reward/mean"] == pytest.approx(
        sum({(x["group"], x.get("episode_id")): x["reward"] for x in LINES}.values()) / 8
    )


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "llama4", "dynamic_rope", *tiny.HYBRIDS, "bloom"])
def test_each_kind_of_layer_runs_on_a_tree(family):
    keys = {"update": SGD, "model": {"activation_checkpointing": family in tiny.HYBRIDS}}
    check_against_reference(tiny.model(family), LINES, keys)


@settings(max_examples=6)
@given(seed=st.integers(0, 10**6))
@example(seed=54)  # a tie at the entropy quantile
def test_all_five_methods_on_random_trees(seed):
    objective = kl(model="initial", estimator="exact") | {"simko": {"alpha": 0.2}, "correction": {}}
    model = tiny.model("qwen3", head_dim=32)  # a size that the CPU's own attention kernel takes
    check_against_reference(
        model, make_episodes(seed), {"objective": objective, "sampling": FILTERS, "update": TWO_EPOCHS}
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_tree_trains_on_the_pretend_gpu_as_on_the_cpu(family):
    model, keys = tiny.model(family), {"update": SGD}
    expected, _ = replay(model, LINES, keys)
    with pretend_cuda():
        trained, _ = replay(model, LINES, keys | {"model": {"device": "cuda"}})
        assert distance(model, trained, expected) < 1e-4


def test_two_threads_add_up_the_gradient_of_a_shared_token_in_one_order(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    model = tiny.model("llama", hidden_size=256, num_hidden_layers=1)
    lines = [line([3 + n % 30, 3 + n // 30, 2], n % 7) for n in range(300)]
    with replaying(model, lines, {"update": SGD | {"lr": 0.0}}) as trainer:
        rollout = trainer.collect()
        assert len({trainer.update(trainer.score(rollout))["grad_norm"] for _ in range(8)}) == 1


def test_the_model_runs_a_shared_prefix_once():
    trunk, mask = list(range(3, 33)), [0] * 20 + [1] * 2
    lines = [line(trunk, 1.0, episode_id="a"), line([5, 2], 0.0)]
    lines += [line([*trunk[:20], 34 + n, 2], 1.0, episode_id="a", action_mask=mask) for n in range(3)]
    with replaying(MODEL, lines, {"update": SGD}) as trainer:
        batch, seen = trainer.score(trainer.collect()), []
        trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
        assert trainer.update(batch)["update/tokens"] == 30 + 2 + 3 * 2
    assert sum(seen) == 2 + 29 + 1 + 3 * 1


@pytest.mark.parametrize("splits", [False, True])
def test_an_episode_beyond_the_limit_is_split_only_if_the_loss_allows(splits):
    branches = [Trajectory(0, (1, 2), (3 + n,) * 9, episode_id=0) for n in range(4)]
    batches = micro_batches(branches, range(4), TokenBudget(20, 20, splits_episodes=splits))
    assert [len(pack([branches[n] for n in batch]).ids) for batch in batches] == ([18, 18] if splits else [34])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            [line([3], 1.0, episode_id=0), line([4], 0.0, episode_id=0)],
            "line 2: `reward` is 0.0, and 1.0 in an earlier",
        ),
        ([line([3], 1.0, episode_id=0, token_rewards=[1])], "line 1: `token_rewards` need turns in one order"),
        ([line([3], 1.0, token_rewards=[1, 0])], "line 1: `token_rewards` has 2 entries for 1 tokens"),
        ([line([3], 1.0, token_rewards=[float("nan")])], "line 1: `token_rewards`"),
    ],
)
def test_a_file_whose_episodes_make_no_sense_is_refused(lines, message):
    with pytest.raises(UserError, match=message):
        replaying(MODEL, lines, {})


def test_a_loop_that_gives_branches_different_rewards_is_told():
    with replaying(MODEL, LINES, {}) as trainer:
        rollout = trainer.collect()
        changed = tuple(replace(t, reward=n) for n, t in enumerate(rollout.trajectories))
        with pytest.raises(UserError, match="Give each that of the whole episode"):
            trainer.score(replace(rollout, trajectories=changed))
