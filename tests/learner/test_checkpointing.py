"""model.activation_checkpointing=auto, and the size of micro-batches."""

from unittest import mock

import pytest
import torch

from rollgrad import UserError
from rollgrad.learner.budget import ActivationMemory, checkpointed_bytes, largest_micro_batch, token_budget
from rollgrad.learner.micro_batches import target_tokens
from tests.plain import tiny
from tests.plain.forked_ranks import on_two_ranks
from tests.plain.memory_limit import memory_for
from tests.plain.replaying import SGD, distance, flat, line, replay, replaying

MODEL = tiny.model("llama", num_hidden_layers=4)
CPU, CUDA, MB = torch.device("cpu"), torch.device("cuda"), 2**20
# 2,048 tokens fit, and 16,384 with checkpointing.
GPU = ActivationMemory(16_000 * MB, 3 * MB, checkpointed_bytes(3 * MB, 2048, 28))


def group(step, length):
    return [line([7 + n] * length, n, step=step) for n in range(2)]


def free(size):
    return mock.patch("rollgrad.learner.budget.free_bytes", return_value=size)


def checkpointed_steps(lines, keys):
    """For each step, whether the policy's layers and the critic's were computed again in the backward pass."""
    with replaying(MODEL, lines, {"update": SGD} | keys) as trainer:
        critic, steps = trainer._learner.critic, []
        models = [trainer._policy, *([critic.model] if critic else [])]
        in_backward = [set() for _ in models]
        for model, seen in zip(models, in_backward, strict=True):
            model.layers[0].mlp.register_forward_pre_hook(
                lambda *_, seen=seen: seen.add((trainer.step, torch._C._current_graph_task_id() >= 0))
            )
        for step in range(trainer.config.steps):
            trainer.update(trainer.score(trainer.collect()))
            steps.append([(step, True) in seen for seen in in_backward])
    return steps, trainer.model


@pytest.mark.parametrize(
    ("setting", "prompt", "completion", "expected"),
    [
        ("auto", 100, 101, (False, 1800)),  # two groups fit
        ("auto", 100, 901, (False, 1900)),  # computing a short prompt again is cheaper
        ("auto", 1000, 901, (True, 8200)),  # a long one is kept with all its completions
        ("auto", 100, 3001, (True, 12100)),  # one sequence does not fit
        (8192, 100, 101, (True, 3600)),  # the user's size does not
        (2000, 1000, 901, (False, 1900)),
    ],
)
def test_auto_checkpoints_to_fit_or_to_share_long_prompts(setting, prompt, completion, expected):
    assert largest_micro_batch(token_budget(setting, "auto", GPU, CUDA), prompt, completion, 8, 4) == expected


@pytest.mark.parametrize(("told", "tokens"), [(False, 1900), (True, 8200)])
def test_true_and_false_size_the_micro_batches_as_told(told, tokens):
    assert largest_micro_batch(token_budget("auto", told, GPU, CUDA), 1000, 901, 8, 4) == (False, tokens)


def test_on_a_cpu_a_wide_model_takes_one_group_at_a_time_and_a_narrow_one_more():
    wide = token_budget("auto", "auto", ActivationMemory(20_000 * MB, 4 * MB, MB // 2), CPU)
    assert largest_micro_batch(wide, 64, 16, 4, 2) == (False, 64 + 4 * 15)
    assert target_tokens(CPU, MB) == 640


def test_only_the_steps_that_need_it_are_checkpointed_and_the_bits_are_the_same(llama):
    lines = group(1, 5) + group(2, 70) + group(3, 5)
    keys = {"objective": {"advantage": {"baseline": "gae", "critic": llama}}}
    with free(0):  # for which the least is assumed: 64 tokens
        steps, auto = checkpointed_steps(lines, keys)
        never, plain = checkpointed_steps(lines, keys | {"model": {"activation_checkpointing": False}})
    assert steps == [[False, False], [True, True], [False, False]]
    assert never == [[False, False]] * 3
    assert torch.equal(flat(auto), flat(plain))


def test_a_model_with_no_layers_to_checkpoint_goes_without():
    with free(0), mock.patch("rollgrad.models.LanguageModel.layers", []):
        assert replay(MODEL, group(1, 70), {})[1][0]["grad_norm"] > 0


def test_memory_that_an_engine_takes_after_the_learner_is_built_is_not_counted_as_free():
    with replaying(MODEL, group(1, 5), {}) as trainer, free(0):
        trainer.score(trainer.collect())
    assert trainer._learner.runner.budget.limit == 64


def test_a_sequence_that_runs_out_of_memory_turns_it_on_unless_it_is_false(caplog):
    lines, keys = group(1, 30) + group(2, 30), {"update": SGD}
    expected, _ = replay(MODEL, lines, keys)
    with memory_for(40_000):
        assert distance(MODEL, replay(MODEL, lines, keys)[0], expected) < 1e-5
        with pytest.raises(UserError, match=r"Set model\.activation_checkpointing=true"):
            replay(MODEL, lines, keys | {"model": {"activation_checkpointing": False}})
    assert caplog.text.count("starts over with model.activation_checkpointing=true") == 1


def test_all_ranks_follow_the_one_with_the_least_memory(tmp_path):
    lines = group(1, 70)
    _, (metrics,) = replay(MODEL, lines, {"update": SGD})

    def work():
        with free(2**40 * torch.distributed.get_rank()):
            assert checkpointed_steps(lines, {})[0] == [[True]]
            assert replay(MODEL, lines, {"update": SGD})[1][0]["grad_norm"] == pytest.approx(metrics["grad_norm"], 1e-4)

    on_two_ranks(work, tmp_path)
