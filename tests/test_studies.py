from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

import rollgrad
from studies import gradient_bias, mismatch, models, task, top_p, training
from studies.__main__ import STUDIES, main
from studies.enumeration import DISTINCT_AMONG, Tree, measure
from studies.lab import Lab
from studies.reuse import cost_to_reach
from studies.tables import percent

PAGE = Path(__file__).parents[1] / "docs" / "studies.md"
PROMPTS = ["127", "080", "219"]


@pytest.fixture(scope="module")
def model():
    return models.untrained().eval()


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.fixture
def toy(monkeypatch):
    """Shrinks what `--size` does not."""
    monkeypatch.setattr(task, "split", lambda: (PROMPTS[:2], PROMPTS[2:]))
    monkeypatch.setitem(training.COMMON, "rollout.prompts", 1)
    monkeypatch.setattr(top_p, "ENUMERATED_AT", (0.5,))
    monkeypatch.setattr(mismatch, "SAMPLERS", {"both": {"rollout.precision": "int8", "rollout.max_staleness": 1}})


@torch.no_grad()
def plain_logprobs(model, prompt, mass=1.0):
    """Of each completion, from a row of its own, with transformers' filter."""
    rows = task.ids([prompt + completion for completion in task.TRIPLES])
    logits = model(rows).logits[:, 2:5].flatten(0, 1).double()
    logprobs = TopPLogitsWarper(mass)(None, logits).log_softmax(-1)
    return logprobs.gather(1, rows[:, 3:].reshape(-1, 1)).view(-1, 3).sum(1)


def test_right_answers_are_those_that_the_reward_pays_for():
    for prompt, right in zip(PROMPTS, task.right_answers(PROMPTS), strict=True):
        assert right.tolist() == task.reward([prompt] * 1000, task.TRIPLES)
    assert task.reward(["127"] * 4, ["345", "660", "723", "344"]) == [1, 1, 0, 0]


def test_held_out_prompts_can_be_solved_and_are_not_trained_on():
    trained, held_out = task.split()
    assert task.right_answers(held_out).any(1).all()
    assert held_out and not set(trained) & set(held_out)


@pytest.mark.parametrize("mass", [1.0, 0.8])
@torch.no_grad()
def test_enumeration_agrees_with_one_row_for_each_completion(model, mass):
    plain = torch.stack([plain_logprobs(model, prompt, mass).exp() for prompt in PROMPTS])
    torch.testing.assert_close(Tree.of(model, PROMPTS).filtered(mass).completions(), plain, rtol=1e-4, atol=1e-9)


@torch.no_grad()
def test_entropy_and_kl_are_a_third_of_the_whole_completions(model):
    policy, anchor = plain_logprobs(model, "127"), plain_logprobs(model, "080")
    tree = Tree.of(model, ["127"])
    assert 3 * tree.kl(Tree.of(model, ["080"])) == pytest.approx(float(policy.exp() @ (policy - anchor)), rel=1e-4)
    assert 3 * measure(tree, ["127"])["entropy"] == pytest.approx(float(-policy.exp() @ policy), rel=1e-4)


def test_exact_measures_agree_with_rollgrads_samples(model):
    groups = 50
    keys = {"sampling": {"max_new_tokens": 3}, "rollout": {"prompts": groups, "group_size": DISTINCT_AMONG}}
    given = {"name": model, "device": "cpu", "dtype": "float32", "tokenizer": models.tokenizer()}
    with rollgrad.Trainer(model=given, data=["080"] * groups, rewards=[task.reward], **keys) as trainer:
        samples = trainer.collect().trajectories
    rewards = np.array([sample.reward for sample in samples])
    distinct = Counter(group for group, _ in {(s.group, s.completion_ids) for s in samples if s.reward})
    seen = {
        "pass@1": rewards,
        "pass@8": rewards.reshape(-1, 8).max(1),
        "distinct": np.array([distinct[group] for group in {sample.group for sample in samples}]),
    }
    with torch.no_grad():
        exact = measure(Tree.of(model, ["080"]), ["080"])
    for name, values in seen.items():
        assert values.mean() == pytest.approx(exact[name], abs=4 * values.std() / len(values) ** 0.5), name


def test_only_the_sampled_view_gives_the_true_gradient_under_top_p(model):
    truth = gradient_bias.true_gradient(model, PROMPTS, 0.7)
    sampled, tempered = (
        gradient_bias.compare(gradient_bias.expected_update(model, PROMPTS, 0.7, view), truth)["error"]
        for view in ("sampled", "tempered")
    )
    assert sampled < 1e-4 and tempered > 1e-2


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_runs_and_rewrites_only_its_own_part_of_the_page(name, toy, out, tmp_path):
    page, before = tmp_path / "studies.md", PAGE.read_text(encoding="utf-8")
    page.write_text(before, encoding="utf-8")
    main([name, "--out", str(out), "--seeds", "1", "--size", "0.005", "--page", str(page)])

    start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
    table = (out / name / "table.md").read_text(encoding="utf-8")
    assert (
        page.read_text(encoding="utf-8") == f"{before.split(start)[0]}{start}\n\n{table}\n{end}{before.split(end)[1]}"
    )
    assert "nan" not in table
    assert (tmp_path / "figures" / f"study-{name}.png").exists()


def test_a_finished_run_is_repeated_only_with_other_settings(tmp_path):
    lab = Lab(tmp_path)
    assert lab.kept("study", {"seed": 0}, lambda: {"reward": 1}) == {"reward": 1}
    assert lab.kept("study", {"seed": 0}, lambda: {"reward": 2}) == {"reward": 1}
    assert lab.kept("study", {"seed": 1}, lambda: {"reward": 3}) == {"reward": 3}


def test_a_spread_is_the_sample_standard_deviation():
    assert percent([0.1, 0.2, 0.3]) == "20.0 ± 10.0"


def test_the_cost_of_a_goal_is_that_of_the_first_crossing():
    reward, cost = np.array([0.2, 0.4, 0.8, 0.5, 0.9]), np.arange(5.0)
    assert [cost_to_reach(goal, reward, cost) for goal in (0.1, 0.6, 0.95)] == [0, pytest.approx(1.5), None]
