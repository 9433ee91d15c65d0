from math import comb

import pytest

from rollgrad.report import write_report
from rollgrad.report.curves import MAX_POINTS, pass_by_k
from tests.report.made_up import charts, embedded, folder, full_run, markup


def rewards(*values):
    return [{"step": step, "reward/mean": value} for step, value in enumerate(values, 1)]


def test_seeds_are_one_line_with_a_band_and_each_folder_is_named(tmp_path):
    for seed, values in enumerate([(0, 2, 7), (1, 4), (5, 6)]):
        folder(tmp_path / f"lr=1,seed={seed}", rewards(*values), {"lr": 1, "seed": seed, "out": f"x{seed}", "same": 0})
    folder(tmp_path / "lr=2,seed=0", rewards(9), {"lr": 2, "seed": 0, "same": 0})
    page = write_report([tmp_path])
    seeds, alone = charts(page)["Reward"]["lines"]
    assert (seeds["name"], alone["name"]) == ("lr=1", "lr=2,seed=0")
    assert (seeds["curve"]["y"], seeds["curve"]["band"]) == ([2, 4, 7], [[0, 5], [2, 6], [7, 7]])
    assert alone["curve"]["band"] is None
    assert all(f"lr=1,seed={seed}" in markup(page) for seed in range(3))


def test_a_sweeps_line_is_named_without_its_seeds_even_if_it_began_with_none(tmp_path):
    for seed, name in enumerate(["simko=null", "simko=null+seed=1"]):
        folder(tmp_path / name, config={"seed": seed})
    assert embedded(write_report([tmp_path]))["experiments"] == ["simko=null"]


@pytest.mark.parametrize("config", [None, {"seed": 0}, {"steps": 1}])
def test_runs_that_are_not_known_to_differ_in_seed_stay_apart(config, tmp_path):
    runs = [folder(tmp_path / name, config=config) for name in "ab"]
    assert embedded(write_report(runs, tmp_path / "page.html"))["experiments"] == ["a", "b"]


def test_only_the_settings_that_differ_are_compared(tmp_path):
    folder(tmp_path / "a", config={"objective": {"simko": None}, "steps": 1.0, "seed": 0, "out": "a"})
    folder(tmp_path / "b", config={"objective": {"simko": {"alpha": 0.5}}, "steps": 1, "seed": 0, "out": "b"})
    table = markup(write_report([tmp_path])).partition('id="differences"')[2].partition("</section>")[0]
    assert table.partition("<tbody>")[2].count("<tr>") == 1
    assert "objective.simko.alpha" in table and "not set" in table and "0.5" in table


def test_a_long_run_is_averaged_and_its_spikes_stay_in_the_band(tmp_path):
    run = folder(tmp_path / "run", rewards(*(100 if step == 500 else 1 for step in range(1000))))
    curve = charts(write_report([run]))["Reward"]["lines"][0]["curve"]
    assert len(curve["x"]) <= MAX_POINTS and max(curve["y"]) < 100 == max(high for _, high in curve["band"])


@pytest.mark.parametrize("successes", [[3, 0, 2, 1, 4], [1] * 201])
def test_pass_at_k_follows_from_the_counts_of_successes(successes):
    n, found = len(successes) - 1, pass_by_k({"successes": successes})
    assert {1, 2, 3, n} <= set(found)
    for k, value in found.items():
        plain = sum(prompts * (1 - comb(n - c, k) / comb(n, k)) for c, prompts in enumerate(successes))
        assert value == pytest.approx(plain / sum(successes))


@pytest.mark.parametrize("successes", [None, [], [0, 0], [5], [1, None], "3"])
def test_without_usable_counts_the_logged_values_are_drawn(successes):
    assert pass_by_k({"pass@1": 0.25, "pass@4": 0.5, "pass@2": None, "successes": successes}) == {1: 0.25, 4: 0.5}


def test_one_experiment_has_related_metrics_in_one_chart_and_several_have_one_for_each(tmp_path):
    one = charts(write_report([full_run(tmp_path / "a", 8)]))
    assert [line["name"] for line in one["KL to start, split"]["lines"]] == ["cross-entropy", "entropy"]
    before, after = one["pass@k against k"]["lines"]
    assert (before["name"], after["name"], after["curve"]["x"]) == ("step 0", "step 8", [*range(1, 9)])
    assert all(one["pass@k against step"]["lines"][0]["curve"]["intervals"])
    full_run(tmp_path / "b", 8, lr=1)
    two = charts(write_report([tmp_path]))
    for title in ("KL to start: cross-entropy", "Probability of rank 2", "pass@8", "Tokens clipped: low", "loss"):
        assert [line["name"] for line in two[title]["lines"]] == ["a", "b"]


def test_the_parts_of_the_time_add_up_to_the_step(tmp_path):
    run = folder(tmp_path / "run", [{"step": 1, "time/step": 5, "time/collect": 3.5, "time/sample": 3}])
    assert embedded(write_report([run]))["seconds"] == [["sampling", [3]], ["other", [2]]]
