"""The learner at its edges."""

import copy
import math

import pytest
import torch

from rollgrad import UserError
from rollgrad.errors import UserCodeError
from rollgrad.objective import needs
from tests.plain import tiny
from tests.plain.reference import Reference, forward, in_float64
from tests.plain.replaying import SGD, check_against_reference, distance, flat, line, make_lines, replay, replaying

MODEL = tiny.model("llama")
PAIR = [line([7, 2], 1.0), line([8, 4, 2], 0.0)]


def advantages_by_reward(lines, advantage):
    with replaying(MODEL, lines, {"objective": {"advantage": advantage}}) as trainer:
        scored = trainer.score(trainer.collect())
    return {t.reward: scored.advantage[scored.span(index)].tolist() for index, t in enumerate(scored.trajectories)}


@pytest.mark.parametrize("unscored", [None, math.nan])
def test_an_unscored_completion_is_no_part_of_its_groups_statistics(unscored):
    lines = [line([7], 1.0), line([8], 0.0), line([9], unscored)]
    assert advantages_by_reward(lines, {"scale": "none"}) == {1.0: [0.5], 0.0: [-0.5], None: [0.0]}


def test_gae_skips_untrained_positions_and_reads_the_state_that_predicts_each_token():
    lines = [line([7, 8, 9, 2], 1.0, action_mask=[1, 0, 1, 0])]
    with replaying(MODEL, lines, {"objective": {"advantage": {"baseline": "gae", "lambda": 0.9}}}) as trainer:
        rollout = trainer.collect()
        assert trainer.score(rollout).returns.tolist() == pytest.approx([0.9, 1.0])
        head = trainer._learner.critic.head
        torch.nn.init.normal_(head.weight)
        states = MODEL.eval().model(torch.tensor([[5, 9, 7, 8, 9, 2]])).last_hidden_state[0]
        torch.testing.assert_close(trainer.score(rollout).old.value, head(states)[[1, 3], 0], rtol=1e-4, atol=1e-4)


def test_a_cut_off_completion_counts_in_its_group_and_not_in_the_denominator():
    lines = [line([7, 2], 1.0), line([8] * 8, 0.0, finish="length")]
    keys = {"objective": {"train_truncated": False, "advantage": {"scale": "none"}}}
    (metrics,) = replay(MODEL, lines, keys)[1]
    assert (metrics["update/tokens"], metrics["loss"]) == (2, -0.5)


def test_with_every_completion_masked_out_nothing_changes_and_a_warning_says_so(caplog):
    lines = PAIR + [pair | {"step": 2, "finish": "length"} for pair in PAIR]
    keys = {"objective": {"train_truncated": False, "anchors": {"start": {"coef": 0.1}}}, "update": {"lr": 0.01}}
    after_one, _ = replay(MODEL, PAIR, keys)
    after_two, (_, metrics) = replay(MODEL, lines, keys)
    assert torch.equal(flat(after_one), flat(after_two))  # not even by Adam's momentum
    assert metrics["loss"] == 0
    assert all(math.isfinite(value) for value in metrics.values())
    assert "no trained token" in caplog.text


def test_pad_and_eos_being_one_id_hides_no_token():
    lines = [line([7, 2], 1.0, prompt_ids=[5, 2, 6]), line([2, 2, 4], 0.0, prompt_ids=[5, 2, 6])]
    for family in ("llama", "bloom"):
        check_against_reference(tiny.model(family), lines, {"update": SGD})


def test_completions_with_no_advantage_skip_the_backward_pass_but_keep_adams_momentum():
    lines = PAIR + [pair | {"step": 2, "reward": 0.3} for pair in PAIR]
    skipped, (_, metrics) = replay(MODEL, lines, {"update": {"lr": 0.01}})
    computed, _ = replay(MODEL, lines, {"update": {"lr": 0.01}, "objective": {"terms": [lambda t: 0 * t.logprob]}})
    assert metrics["time/backward"] == 0
    assert metrics["entropy"] > 0
    torch.testing.assert_close(flat(skipped), flat(computed))
    assert not torch.equal(flat(skipped), flat(replay(MODEL, PAIR, {"update": {"lr": 0.01}})[0]))


def test_the_order_of_the_lines_changes_nothing_even_with_minibatches():
    lines, keys = make_lines(MODEL), {"update": SGD | {"minibatches": 3}}
    assert torch.equal(flat(replay(MODEL, lines, keys)[0]), flat(replay(MODEL, lines[::-1], keys)[0]))


def test_log_probs_that_the_engine_did_not_report_weigh_one_and_are_counted():
    lines = [line([7, 8, 2], 1.0, sampler_logprobs=[-0.2, None, math.nan]), line([9], 0.0, sampler_logprobs=[-3.0])]
    keys = {"objective": {"correction": {}}, "update": SGD}
    check_against_reference(MODEL, lines, keys)
    assert replay(MODEL, lines, keys)[1][0]["mismatch/missing"] == 0.5


@pytest.mark.parametrize("mask", [[1, 1], [0, 1]])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_log_ratio_of_a_hundred_is_bounded_and_gives_the_references_update(mask, level):
    lines = [line([7, 2], 1.0, sampler_logprobs=[-104.0, -1.0], action_mask=mask), PAIR[1]]
    keys = {"objective": {"correction": {"level": level}}, "update": SGD}
    check_against_reference(MODEL, lines, keys)
    trained, (metrics,) = replay(MODEL, lines, keys)
    assert flat(trained).isfinite().all()
    assert all(math.isfinite(value) for value in metrics.values())
    assert metrics["update/skipped"] == 0


def test_a_gradient_that_is_not_finite_skips_the_step_and_several_stop_the_run():
    lines = [pair | {"step": step} for pair in PAIR for step in (1, 2, 3)]
    with replaying(MODEL, lines, {"objective": {"terms": [lambda tokens: tokens.logprob * math.inf]}}) as trainer:
        for _ in range(2):
            assert trainer.update(trainer.score(trainer.collect()))["update/skipped"] == 1
        assert torch.equal(flat(trainer.model), flat(MODEL))
        assert not any(shard.local.any() for shard in trainer.state().tensors["optimizer"].values())
        with pytest.raises(UserError, match=r"not finite in 3 optimizer steps in a row.*scale the rewards down"):
            trainer.update(trainer.score(trainer.collect()))


def test_small_updates_move_a_weight_under_bfloat16_arithmetic():
    model = tiny.model("llama").bfloat16()
    torch.nn.init.constant_(model.model.norm.weight, 0.02)
    keys = {"model": {"dtype": "bfloat16"}, "update": {"lr": 1e-6, "epochs": 100}}
    moved = (replay(model, PAIR, keys)[0].model.norm.weight - model.model.norm.weight).abs()
    assert moved.median().item() == pytest.approx(1e-4, rel=0.1)


@pytest.mark.parametrize(
    ("update", "rates"),
    [
        ({"schedule": "linear"}, [0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1]),
        ({"schedule": "cosine"}, [0.4 + 0.4 * math.cos(math.pi * i / 8) for i in range(8)]),
        ({"schedule": "linear", "warmup_steps": 4}, [0.2, 0.4, 0.6, 0.8, 0.8, 0.6, 0.4, 0.2]),
    ],
)
def test_the_schedule_runs_over_all_optimizer_steps(update, rates):
    lines, used = [pair | {"step": step} for pair in PAIR for step in (1, 2, 3, 4)], []
    with replaying(MODEL, lines, {"update": update | {"lr": 0.8, "minibatches": 2, "optimizer": "sgd"}}) as trainer:
        trainer._learner.optimizer._optimizer.register_step_pre_hook(lambda o, *_: used.append(o.param_groups[0]["lr"]))
        logged = [trainer.update(trainer.score(trainer.collect()))["lr"] for _ in range(4)]
    assert used == pytest.approx(rates)
    assert logged == pytest.approx(rates[::2])


@pytest.mark.parametrize(
    ("builtin", "own"),
    [
        ({"entropy_bonus": 0.2}, {"terms": [{"function": lambda tokens: tokens.entropy, "coef": -0.2}]}),
        (
            {"advantage": {"scale": "none"}},
            {"advantage": {"function": lambda o: o.reward - o.group_reduce(o.reward, "mean")}},
        ),
        (
            {"correction": {"level": "geometric", "high": 1.1}},
            {"correction": {"function": lambda m: m.completion_mean(m.log_ratio).exp().clamp(max=1.1)}},
        ),
    ],
)
def test_a_users_function_can_do_what_a_builtin_does(builtin, own):
    lines, update = make_lines(MODEL), SGD | {"micro_batch_tokens": 12}
    expected, got, without = (replay(MODEL, lines, {"objective": o, "update": update})[0] for o in (builtin, own, {}))
    torch.testing.assert_close(flat(got), flat(expected), rtol=0, atol=1e-6)
    assert (flat(got) - flat(without)).norm() > 1e-3


def test_a_term_gets_the_statistics_that_it_declares():
    @needs(top_k=5, views=("raw",))
    def margin(tokens):
        return tokens.top_logprobs[:, 4] - tokens.stats.logprob_in["raw"] + 3 * tokens.old_logprob_in["raw"]

    keys = {"objective": {"terms": [margin], "advantage": {"function": lambda o: 0 * o.reward}}, "update": SGD}
    trained, (metrics,) = replay(MODEL, PAIR, keys | {"sampling": {"temperature": 0.5}})

    expected = in_float64(MODEL)
    logits = torch.cat([forward(expected, pair)[0] for pair in PAIR])
    raw = logits.log_softmax(1)[range(5), [token for pair in PAIR for token in pair["completion_ids"]]]
    loss = ((logits / 0.5).log_softmax(1).topk(5).values[:, 4] - raw + 3 * raw.detach()).mean()
    loss.backward()
    torch.optim.SGD(expected.parameters(), SGD["lr"]).step()
    assert metrics["loss/margin"] == pytest.approx(loss.item(), rel=1e-4)
    assert distance(MODEL, trained, expected) < 1e-4


def test_an_update_leaves_its_batch_alone_and_a_second_one_keeps_the_old_policy():
    lines, keys = make_lines(MODEL), {"objective": {"anchors": {"start": {"coef": 0.3}}}, "update": SGD}
    with replaying(MODEL, lines, keys) as trainer:
        batch = trainer.score(trainer.collect())
        before = copy.deepcopy((batch.advantage, batch.anchor_logprob, batch.old, batch.metrics))
        for _ in range(2):
            trainer.update(batch)
    torch.testing.assert_close(
        (batch.advantage, batch.anchor_logprob, batch.old, batch.metrics), before, rtol=0, atol=0
    )
    assert (
        distance(MODEL, trainer.model, Reference(MODEL, keys | {"update": SGD | {"epochs": 2}}).train(lines).model)
        < 1e-4
    )


@pytest.mark.parametrize(
    ("objective", "error", "message"),
    [
        ({"terms": [lambda t: t.logprob.mean()]}, UserError, r"terms\[0\].*\[5\], and returned one of shape \[\]"),
        ({"terms": [lambda t: 1 / 0]}, UserCodeError, "ZeroDivisionError"),
        ({"advantage": {"function": lambda o: o.reward / 0}}, UserError, "NaN or infinity"),
        ({"correction": {"function": lambda m: None}}, UserError, "returned None"),
        ({"terms": ["nowhere.py:f"]}, UserError, "no file"),
    ],
)
def test_a_users_function_that_misbehaves_is_named(objective, error, message):
    with pytest.raises(error, match=message):
        replay(MODEL, PAIR, {"objective": objective})


def test_an_anchor_with_another_vocabulary_is_refused_before_any_step(llama, tmp_path):
    larger = tiny.save(tmp_path / "larger", tiny.model("llama", vocab_size=50))
    with pytest.raises(UserError, match="vocabulary has 50 ids and the policy's 40"):
        replaying(llama, PAIR, {"objective": {"anchors": {"a": {"model": larger}}}})
    renamed = tiny.save(tmp_path / "renamed", tiny.model("llama"))
    file = tmp_path / "renamed" / "tokenizer.json"
    file.write_text(file.read_text().replace('"x":', '"X":'))
    with pytest.raises(UserError, match="another vocabulary: id 26 is 'X' there"):
        replaying(llama, PAIR, {"objective": {"anchors": {"a": {"model": renamed}}}})


def test_the_base_anchor_needs_adapters():
    with pytest.raises(UserError, match="Use `initial`"):
        replaying(MODEL, PAIR, {"objective": {"anchors": {"a": {"model": "base"}}}})
