"""Credit by turn."""

import json
import math
import random
from functools import partial
from itertools import product

import pytest
import torch

import rollgrad
from rollgrad import UserError
from rollgrad.config.objective import ObjectiveConfig
from rollgrad.learner import Batch
from rollgrad.learner.loss import Loss
from rollgrad.records import Rollout, Trajectory
from tests.learner.test_methods import GAE, kl, with_folder
from tests.plain import tiny
from tests.plain.replaying import SGD, check_against_reference, distance, flat, line, replay
from tests.rollouts.test_episodes import TURNS, Count

MODEL = tiny.model("llama")


def turn_lines():
    """Uneven turns, with rewards on replies and on observations, and a part of the total that no turn was given."""
    chance, lines = random.Random(1), []
    for number in range(12):
        mask = [0] * (number == 3) + [x for _ in range(1 + number % 4) for x in [1] * chance.randint(1, 3) + [0]][:-1]
        given = [chance.choice([0, 0, 0.5, -1]) for _ in mask]
        reward = None if number == 5 else 1.0 if number >= 9 else sum(given) + chance.random()
        fields = {"group": number // 3, "action_mask": mask, "finish": "length" if number == 6 else "stop"}
        fields |= {"token_rewards": given} if number != 1 else {}
        lines.append(line([chance.randrange(3, 36) for _ in mask], reward, **fields))
    return lines


@pytest.mark.parametrize(
    ("advantage", "others"),
    [
        *(({"baseline": b, "scale": s}, {}) for b in ("mean", "leave_one_out") for s in ("group", "batch", "none")),
        ({"scale": "none"}, {"train_truncated": False, "simko": {"alpha": 0.3}} | kl(placement="reward")),
        (GAE | {"gamma": 0.9}, {}),
    ],
)
def test_it_matches_the_reference_and_differs_from_credit_by_episode(advantage, others, other):
    objective = with_folder(others, other) | {"advantage": advantage}
    keys, lines = {"update": SGD | {"epochs": 2}, "objective": objective}, turn_lines()
    by_episode = check_against_reference(MODEL, lines, keys)
    by_turn = check_against_reference(
        MODEL, lines, keys | {"objective": objective | {"advantage": advantage | {"level": "turn"}}}
    )
    assert distance(MODEL, by_turn.model, by_episode.model) > 1e-2


def test_without_token_rewards_it_is_credit_by_episode():
    lines = [{name: x for name, x in own.items() if name != "token_rewards"} for own in turn_lines()]
    by_episode, by_turn = (
        replay(MODEL, lines, {"update": SGD, "objective": {"advantage": {"level": level}}})[0]
        for level in ("episode", "turn")
    )
    assert torch.equal(flat(by_episode), flat(by_turn))


# In each of up to three turns the policy stops, or makes one of two moves. Its logits depend on the turn.
STOP, PAYS = 0, torch.tensor([[0.3, 2.0, -1.0], [0.5, -1.0, 1.0], [0.0, 0.4, -0.6]], dtype=torch.float64)
GAMES = [
    moves
    for n in (1, 2, 3)
    for moves in product(range(3), repeat=n)
    if STOP not in moves[:-1] and (n == 3 or moves[-1] == STOP)
]


def played(moves):
    """With an observation between two moves, and a bonus for the whole game that no turn is given."""
    ids = [x for move in moves for x in (move, 9)][:-1]
    given = [x for turn, move in enumerate(moves) for x in (float(PAYS[turn, move]), 0.0)][:-1]
    mask = tuple(place % 2 == 0 for place in range(len(ids)))
    return Trajectory(
        0, (1,), tuple(ids), sum(given) + 0.25 * moves.count(1) ** 2, action_mask=mask, token_rewards=tuple(given)
    )


def estimator_moments(level, baseline, logits, size):
    """The mean and the total variance of a group's gradient, over all groups, with the learner's own advantages."""
    groups = list(product(GAMES, repeat=size))
    rollout = Rollout(1, tuple(played(moves).with_fields(group=n) for n, group in enumerate(groups) for moves in group))
    batch = Batch.of(rollout, train_truncated=True)
    loss = Loss(ObjectiveConfig(advantage={"level": level, "baseline": baseline, "scale": "none"}))
    advantages, p = (
        loss.with_advantages(batch, torch.zeros(batch.tokens, dtype=torch.float64)).advantage,
        logits.softmax(1),
    )
    gradients = torch.zeros(len(groups), 3, 3, dtype=torch.float64)
    for member, t in enumerate(batch.trajectories):
        for turn, (move, advantage) in enumerate(
            zip(t.completion_ids[::2], advantages[batch.span(member)], strict=True)
        ):
            gradients[t.group, turn] += advantage * (torch.eye(3)[move] - p[turn]) / size
    chances = torch.stack([math.prod(map(partial(chance_of, p), group)) for group in groups])
    assert chances.sum() == pytest.approx(1)
    mean = (chances[:, None, None] * gradients).sum(0)
    return mean, (chances * (gradients - mean).square().sum((1, 2))).sum()


def chance_of(p, moves):
    return math.prod(p[turn, move] for turn, move in enumerate(moves))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("baseline", ["leave_one_out", "mean"])
def test_where_the_policy_chooses_when_to_stop_the_gradient_is_the_true_one_with_less_variance(baseline, size):
    logits = torch.randn(3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(size)).requires_grad_()
    value = sum(chance_of(logits.softmax(1), moves) * played(moves).reward for moves in GAMES)
    (true,) = torch.autograd.grad(value, logits)
    true *= 1 if baseline == "leave_one_out" else (size - 1) / size  # a mean that includes the episode itself
    by_turn, by_episode = (estimator_moments(level, baseline, logits.detach(), size) for level in ("turn", "episode"))
    torch.testing.assert_close(by_turn[0], true, rtol=0, atol=1e-7)
    torch.testing.assert_close(by_episode[0], true, rtol=0, atol=1e-7)
    assert by_turn[1] < 0.9 * by_episode[1]


def test_a_steps_reward_is_kept_on_the_last_token_of_its_reply_and_a_saved_run_replays(keys, tmp_path):
    keys |= TURNS | {"objective.advantage.level": "turn"}
    live = rollgrad.train(keys, environment=Count, **{"rollout.save": True, "rollout.max_staleness": 1})
    for row in map(json.loads, (live.out / "rollouts.jsonl").read_text().splitlines()):
        mask, ids, vowels = row["action_mask"], row["completion_ids"], 0
        for place, token in enumerate(ids):
            vowels += mask[place] * tiny.vowels([live.tokenizer.decode([token]) * (token != tiny.EOS)])[0]
            is_last = mask[place] and mask[place + 1 : place + 2] != [1]
            assert row["token_rewards"][place] == vowels * is_last
            vowels *= not is_last
        assert sum(row["token_rewards"]) == row["reward"]
    again = rollgrad.train(
        keys, rollout={"engine": "replay", "path": live.out / "rollouts.jsonl"}, out=tmp_path / "again"
    )
    torch.testing.assert_close(flat(again.model), flat(live.model))


def test_a_users_rule_sees_each_turns_reward_and_may_credit_each_turn():
    lines = [
        line([3, 4, 5, 6], 3.5, action_mask=[1, 1, 0, 1], token_rewards=[0, 1, 0, 2]),
        line([7], 4.0, token_rewards=[4]),
    ]

    def immediate(outcomes):
        assert outcomes.turns.tolist() == [2, 1] and outcomes.reward_to_go.tolist() == [[3.5, 2.5], [4, 4]]
        return outcomes.turn_rewards

    def advantages(level):
        loss = Loss(ObjectiveConfig(advantage={"function": immediate, "level": level}))
        fields = [
            {name: tuple(x) if isinstance(x, list) else x for name, x in own.items() if name != "step"} for own in lines
        ]
        batch = Batch.of(Rollout(1, tuple(Trajectory(**each) for each in fields)), train_truncated=True)
        return loss.with_advantages(batch, torch.zeros(4, dtype=torch.float64)).advantage.tolist()

    assert advantages("turn") == [1, 1, 2, 4]
    with pytest.raises(UserError, match="must return a tensor shaped like `reward`"):
        advantages("episode")
