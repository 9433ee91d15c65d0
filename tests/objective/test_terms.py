"""Values that can be worked out by hand."""

import math
from dataclasses import replace

import pytest
import torch

from rollgrad import token_stats
from rollgrad.objective import Mismatch, Outcomes, Tokens
from rollgrad.objective.advantages import GroupAdvantage, gae
from rollgrad.objective.correction import Correction, mismatch_metrics
from rollgrad.objective.losses import Aggregation, KLTerm, PolicyTerm, adapted_coef
from rollgrad.objective.simko import SimKO


def tokens_of(logits, ids, lengths=None, advantage=1.0):
    """On-policy tokens, from [tokens, vocabulary] logits."""
    ids, lengths = torch.tensor(ids), torch.tensor(lengths or [len(ids)])
    stats = token_stats(logits, None, ids, views=["tempered"])
    old = {view: logprob.detach() for view, logprob in stats.logprob_in.items()}
    return Tokens(torch.repeat_interleave(lengths), lengths, ids, torch.full(ids.shape, advantage), stats, old)


def advantages(rewards, groups, **settings):
    outcomes = Outcomes(torch.tensor(rewards, dtype=torch.float64), torch.tensor(groups), torch.ones(len(groups)))
    return GroupAdvantage(**settings)(outcomes).tolist()


def test_the_token_mean_is_the_same_in_one_micro_batch_or_two():
    reduce, losses = Aggregation("token_mean", tokens=4, completions=2, max_new_tokens=8), torch.tensor([4.0, 0, 0, 0])
    both, short, long = (tokens_of(torch.zeros(sum(n), 2), [0] * sum(n), n) for n in ([1, 3], [1], [3]))
    assert reduce(losses, both) == reduce(losses[:1], short) + reduce(losses[1:], long) == 1


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_and_lone_completions_get_exactly_zero(baseline, scale):
    assert advantages([0.1, 0.1, 0.1, 0.7], [0, 0, 0, 1], baseline=baseline, scale=scale) == [0, 0, 0, 0]


def test_groups_are_known_by_id_and_not_by_order():
    assert advantages([1, 10, 0, 20, 2], [0, 1, 0, 1, 0], scale="none") == [0, -5, -1, 5, 1]


def test_gae_decays_the_final_reward():
    assert gae(torch.tensor([0.0, 1.0]), torch.zeros(2), 1, 0.9).tolist() == pytest.approx([0.9, 1.0])
    assert gae(torch.tensor([0.0, 1.0]), torch.tensor([0.2, 0.3]), 1, 1).tolist() == pytest.approx([0.8, 0.7])


@pytest.mark.parametrize(("estimator", "gradient"), [("k3", 0.19775), ("k2", 0.19775), ("k3_plain", 0.4)])
def test_each_estimator_has_its_expected_gradient(estimator, gradient):
    p = torch.tensor([0.9, 0.1])
    logits = p.log().requires_grad_()
    tokens = replace(tokens_of(logits.expand(2, 2), [0, 1]), anchor_logprob={"a": torch.full((2,), math.log(0.5))})
    expected_value = p @ KLTerm("a", estimator)(tokens)
    assert torch.autograd.grad(expected_value, logits)[0].tolist() == pytest.approx([gradient, -gradient], abs=1e-5)
    assert estimator == "k2" or expected_value.item() == pytest.approx(0.36806, abs=1e-5)


@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
@pytest.mark.parametrize("advantage", [1.0, -1.0])
@pytest.mark.parametrize(
    "term",
    [
        *(PolicyTerm(surrogate, ratio) for surrogate in ("clip", "cispo", "sapo") for ratio in ("token", "sequence")),
        *(KLTerm("a", estimator) for estimator in ("k3", "k3_plain", "k2")),
    ],
)
def test_a_huge_log_ratio_gives_a_finite_gradient(term, advantage, log_ratio):
    logits = torch.zeros(1, 2, requires_grad=True)
    tokens = tokens_of(logits, [0], advantage=advantage)
    far = tokens.logprob.detach() - log_ratio
    tokens = replace(
        tokens, old_logprob_in={"sampled": far, "tempered": far}, anchor_logprob={"a": far + 2 * log_ratio}
    )
    assert torch.autograd.grad(term(tokens).sum(), logits)[0].isfinite().all()


def test_forks_are_strictly_above_their_own_completions_quantile():
    sharpness = torch.tensor([9.0, 8, 7, 6, 5, 4, 1, 1, 1, 0.5])
    tokens = tokens_of(torch.stack([sharpness, 0 * sharpness], 1), [0] * 10, [6, 3, 1])
    assert SimKO().forks(tokens.entropy, tokens).nonzero().tolist() == [[5]]


def test_simko_changes_the_gradient_and_not_the_loss():
    logits = torch.tensor([[5.0, 0, 0, 0], [1, 0.5, 0, -1]], requires_grad=True)
    losses = [PolicyTerm(simko=simko)(tokens_of(logits, [0, 3])) for simko in (None, SimKO(alpha=0.5, top_k=2))]
    plain, smoothed = (torch.autograd.grad(loss.sum(), logits)[0] for loss in losses)
    assert torch.equal(*losses)
    torch.testing.assert_close(smoothed - plain, torch.tensor([[0, 0, 0, 0], [-0.25, -0.25, 0, 0.5]]))


def mismatch_of(ratios, lengths):
    lengths = torch.tensor(lengths)
    return Mismatch(torch.repeat_interleave(lengths), lengths, torch.tensor(ratios).log())


def test_mismatch_is_logged_before_bounding():
    mismatch = mismatch_of([4.0, 1.0, 0.25, 1.0], [2, 2])
    metrics = mismatch_metrics(mismatch, Correction(mode="mask", veto=0.3))
    expected = {"mean_abs": math.log(4) / 2, "kl": 0, "k3": 0.5625, "max_weight": 4, "min_weight": 0.25}
    expected |= {"max_abs": math.log(4), "ess": 6.25**2 / 4 / 18.0625, "truncated": 0, "masked": 0.25, "vetoed": 0.5}
    assert metrics == pytest.approx({f"mismatch/{name}": value for name, value in expected.items()}, abs=1e-6)
    assert mismatch_metrics(mismatch, None)["mismatch/truncated"] == 0


def test_weights_that_are_all_zero_stay_zero_when_normalised():
    mask, mismatch = Correction(mode="mask"), mismatch_of([4.0, 5.0], [2])
    assert (mask(mismatch) / mask.normaliser(mismatch)).tolist() == [0, 0]


def test_the_coefficient_follows_its_target_and_stays_positive():
    assert adapted_coef(0.1, kl=0.11, target=0.1, completions=100, horizon=1000) == pytest.approx(0.101)
    assert adapted_coef(0.1, kl=9.0, target=0.1, completions=100, horizon=1000) == pytest.approx(0.102)
    assert 0 < adapted_coef(0.1, kl=0.0, target=0.1, completions=100, horizon=1) < 0.1
