import numpy as np
import pytest

from rollgrad.comparison import Difference, paired_difference
from studies.coverage import WORLDS, coverage


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("world", WORLDS)
def test_the_interval_holds_a_known_difference_about_95_times_in_100(world, seeds):
    assert 0.93 <= coverage(WORLDS[world], seeds, 36, 1, 1000) <= 0.98


@pytest.mark.parametrize("world", WORLDS)
def test_it_holds_at_least_as_often_where_few_prompts_differ(world):
    assert coverage(WORLDS[world], 3, 20, 16, 300) >= 0.94


def test_one_number_for_each_run_gives_the_paired_t_interval():
    found = paired_difference([11, 22, 33, 44], [10, 20, 30, 40])
    half = 3.182446 * np.std([1, 2, 3, 4], ddof=1) / 2
    assert (found.mean, found.seeds, found.prompts, found.verdict) == (2.5, 4, None, "higher")
    assert found.interval == pytest.approx((2.5 - half, 2.5 + half))


def test_what_both_arms_share_does_not_widen_it():
    random = np.random.default_rng(0)
    arm, baseline = random.normal(size=(2, 3, 30))
    shared = 100 * random.normal(size=(3, 1)) + 100 * random.normal(size=30)
    plain, shifted = paired_difference(arm, baseline), paired_difference(arm + shared, baseline + shared)
    assert shifted.interval == pytest.approx(plain.interval)


def test_seeds_that_agree_prove_nothing_about_other_prompts():
    gains = np.array([[0.5, -0.4, 0.3, -0.3, 0.4, -0.2]] * 5)
    assert paired_difference(gains.mean(1), np.zeros(5)).verdict == "higher"
    assert paired_difference(gains, 0 * gains).verdict == "cannot tell"


def test_arms_that_solve_every_prompt_may_still_differ():
    low, high = paired_difference(np.ones((3, 50)), np.ones((3, 50))).interval
    assert -low == high == pytest.approx(2.01 / 50, rel=0.01)


def test_neither_one_seed_nor_rounding_shows_a_difference():
    assert paired_difference(np.ones((1, 500)), np.zeros((1, 500))) == Difference(1, None, 1, 500)
    assert paired_difference([2 + 1e-7] * 3, [2] * 3).verdict == "cannot tell"


@pytest.mark.parametrize(
    ("mean", "interval", "text"),
    [
        (0.0123, (-0.0204, 0.045), ("+0.012", "-0.020 to +0.045")),
        (-140.2, (-200.0, -80.4), ("-140", "-200 to -80")),
        (0.0, (0.0, 0.0), ("+0", "+0 to +0")),
        (0.25, None, ("+0.25", "needs more seeds")),
    ],
)
def test_the_text_has_the_digits_that_the_width_supports(mean, interval, text):
    assert Difference(mean, interval, 3, None).as_text() == text
