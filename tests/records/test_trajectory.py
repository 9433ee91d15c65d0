import copy
import dataclasses
import json
import math
import pickle
import random

import numpy as np
import pytest
import torch

import rollgrad
from rollgrad.learner import Batch
from rollgrad.records import Rollout, Support, Trajectory, pack
from rollgrad.records.rollouts_file import format_rollout
from rollgrad.storage.checkpoints import Checkpoints
from tests.plain import tiny
from tests.rollouts.test_episodes import TURNS, Chance

PER_TOKEN = ("completion_ids", "sampler_logprobs", "action_mask")


def random_trajectory(rng):
    """From so few values that many of them tie."""
    count = rng.randint(1, 4)
    return Trajectory(
        rng.randrange(2),
        rng.choice([(1,), (1, 2), (300,)]),
        tuple(rng.choices([1, 256, 70_000], k=count)),
        rng.choice([None, 0.0, 10.0, 9.0]),
        rng.choice(["stop", "length"]),
        rng.choice([None, tuple(rng.choices([None, -0.1, -2.0], k=count))]),
        rng.choice([None, Support.from_ids(rng.sample(range(200), rng.randrange(3)) for _ in range(count))]),
        rng.choice([None, tuple(rng.choices([True, False], k=count))]),
    )


def with_arrays(t):
    return t.with_fields(completion_ids=t.ids_array, sampler_logprobs=t.logprobs_array, action_mask=t.mask_array)


def actions(t):
    return [index for index, chosen in enumerate(t.action_mask or [True] * len(t.completion_ids)) if chosen]


def test_arrays_read_as_the_tuples_that_they_stand_for():
    rng = random.Random(0)
    for plain in (random_trajectory(rng) for _ in range(50)):
        for copied in (lambda t: t, dataclasses.replace, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))):
            assert repr(copied(with_arrays(plain))) == repr(plain)


@pytest.mark.parametrize("as_dict", [vars, dataclasses.asdict])
def test_a_trajectory_with_arrays_hashes_and_becomes_json_as_one_with_tuples_does(as_dict):
    plain = Trajectory(0, (1,), (2, 3), 1.0, "stop", (-0.1, None), None, (True, False))
    assert json.dumps(as_dict(with_arrays(plain))) == json.dumps(as_dict(plain))
    assert with_arrays(plain) in {plain}


def test_pickling_keeps_the_arrays_on_both_sides():
    sent = with_arrays(Trajectory(0, (1,), (2, 3)))
    for t in (sent, pickle.loads(pickle.dumps(sent))):
        assert isinstance(t.__getstate__()["completion_ids"], np.ndarray)


def test_the_ids_are_required_and_frozen():
    with pytest.raises(TypeError, match="completion_ids"):
        Trajectory(0, (1,))
    with pytest.raises(dataclasses.FrozenInstanceError):
        Trajectory(0, (1,), (2,)).completion_ids = (3,)


@pytest.mark.parametrize("seed", range(6))
def test_a_batch_has_the_trained_tokens_sorted_by_content(seed):
    rng, train_truncated = random.Random(seed), bool(seed % 2)
    plain = [random_trajectory(rng) for _ in range(80)]
    batch = Batch.of(Rollout(1, tuple(map(with_arrays, plain))), train_truncated)
    plain.sort(key=lambda t: repr((t.reward, t.finish, t.action_mask, t.sampler_logprobs)))
    plain.sort(key=lambda t: (t.group, t.prompt_ids, t.completion_ids))
    trained = [(t, i) for t in plain if train_truncated or t.finish == "stop" for i in actions(t)]
    logprobs = [(t.sampler_logprobs and t.sampler_logprobs[i]) or math.nan for t, i in trained]
    torch.testing.assert_close(batch.sampler_logprob, torch.tensor(logprobs), rtol=0, atol=0, equal_nan=True)
    sets = [t.support.ids(i).tolist() if t.support else [] for t, i in trained]
    assert batch.support(batch.trained) == Support.from_ids(sets)
    assert list(batch.trajectories) == plain


@pytest.mark.parametrize("seed", range(4))
def test_each_packed_target_is_predicted_from_the_token_before_it(seed):
    rng = random.Random(seed)
    plain = [t for t in (random_trajectory(rng) for _ in range(30)) if actions(t)]
    packed = pack([with_arrays(t) for t in plain])
    trained = [(t.prompt_ids + t.completion_ids, len(t.prompt_ids) + i) for t in plain for i in actions(t)]
    assert packed.targets.tolist() == [ids[position] for ids, position in trained]
    assert packed.ids[packed.logits_indices].tolist() == [ids[position - 1] for ids, position in trained]
    assert packed.positions[packed.logits_indices].tolist() == [position - 1 for _, position in trained]


@pytest.mark.parametrize("more", [{}, TURNS | {"environment": Chance}], ids=["one turn", "episodes"])
def test_a_step_makes_no_tuples_and_no_second_copy_of_the_supports(tmp_path, more):
    keys = tiny.run_keys(tiny.save(tmp_path / "model", tiny.model("llama")), tmp_path / "run") | more
    with rollgrad.Trainer(keys, **{"sampling.top_k": 5, "rollout.max_staleness": 1}) as trainer:
        trainer.collect()
        Checkpoints(tmp_path / "checkpoints", trainer._learner.mesh).save(trainer.state(), keep=1)
        list(format_rollout(rollout := trainer.collect()))
        trainer.update(batch := trainer.score(rollout))
    for member, t in enumerate(batch.trajectories):
        assert {type(t.__getstate__()[name]) for name in PER_TOKEN} <= {np.ndarray, type(None)}
        assert batch.support([member]).words.data_ptr() == t.support.words.data_ptr()
