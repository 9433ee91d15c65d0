import json
import os
import shutil
from functools import cache

import pytest

import rollgrad
from rollgrad import UserError
from tests.parallel import on_ranks
from tests.parallel.launching import run_checks, torchrun
from tests.plain import tiny
from tests.plain.replaying import distance

SAMPLINGS = {
    "plain": {},
    "top_p": {"top_p": 0.8, "temperature": 0.7},
    "all": {"top_k": 25, "top_p": 0.9, "min_p": 0.02},
}
# By number of ranks, as tensor x context. The remaining ranks are data-parallel.
LAYOUTS = {2: ["1x1", "2x1", "1x2"], 3: ["1x1"], 4: ["2x1", "2x2"]}
# Two ranks run every check along each axis. More ranks are slow on few cores, and leave these to `make layouts`.
ON_TWO_RANKS = {
    "ppo_gspo_and_other_families",
    "dppo_gdpo_maxrl_and_padded_teachers",
    "sft_stops_early_resumes_and_exports_its_best_step",
    "a_16_bit_base_stays_so_and_gives_the_reference_update",
    "a_4_bit_base_gives_its_dequantized_twins_update",
    "bfloat16_arithmetic_gathers_in_bfloat16_and_reduces_in_float32",
    "an_adapters_own_embeddings_are_saved_unrounded",
    "a_loaded_model_is_not_sharded_by_evaluation",
    "turns_are_sampled_by_all_ranks_and_played_by_the_first",
    "an_agent_on_the_first_rank_is_answered_by_all",
    "all_ranks_evaluate_in_the_chunks_that_rank_0s_rewards_need",
    "the_heads_traffic_does_not_grow_with_the_vocabulary",
    "the_advice_on_a_layout_works",
}
CHECKS = {
    ranks: [
        check
        for layout in each
        for check in on_ranks.checks_for(layout)
        if ranks == 2 or os.environ.get("ROLLGRAD_EVERY_LAYOUT") or check.partition(":")[2] not in ON_TWO_RANKS
    ]
    for ranks, each in LAYOUTS.items()
}
MODEL = tiny.model("llama", **on_ranks.UNEVEN)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """Runs all the checks for a number of ranks, once, and returns their folder and their failures."""

    @cache
    def launched(ranks):
        folder = tmp_path_factory.mktemp(f"{ranks}-ranks")
        keys, samples = tiny.run_keys(tiny.save(folder / "model", MODEL), folder / "unused"), {}
        greedy = {"data.eval": keys["data"], "eval.sampling.temperature": 0}
        for name, sampling in SAMPLINGS.items():
            with rollgrad.Trainer(keys, sampling=sampling, **greedy) as trainer:
                samples[name] = {"keys": sampling, "samples": on_ranks.samples(trainer)}
        (folder / "samples.json").write_text(json.dumps(samples))
        rollgrad.train(on_ranks.resumable(folder, folder / "alone"), steps=2)
        for layout in LAYOUTS[ranks]:
            shutil.copytree(folder / "alone", folder / f"resumed-{layout}")
        return folder, run_checks(ranks, on_ranks.__name__, folder, CHECKS[ranks])

    return launched


def by_launch(cases):
    """The tests of one launch stay in one process of pytest-xdist."""
    return [
        pytest.param(ranks, case, marks=pytest.mark.xdist_group(f"{ranks} ranks"))
        for ranks, each in cases.items()
        for case in each
    ]


@pytest.mark.parametrize(("ranks", "check"), by_launch(CHECKS))
def test_on_several_ranks(launched, ranks, check):
    _, failures = launched(ranks)
    assert check not in failures, failures[check]


@pytest.mark.parametrize(("ranks", "layout"), by_launch(LAYOUTS))
def test_a_checkpoint_passes_from_one_process_to_several_ranks_and_back(launched, ranks, layout):
    folder, _ = launched(ranks)
    assert (folder / f"resumed-{layout}" / "checkpoints" / "step-000004").is_dir()
    alone = rollgrad.train(on_ranks.resumable(folder, folder / "alone"), steps=6)
    resumed = rollgrad.train(on_ranks.resumable(folder, folder / f"resumed-{layout}"), steps=6)
    assert [row["reward/mean"] for row in resumed.metrics] == [row["reward/mean"] for row in alone.metrics]
    assert distance(MODEL, resumed.model, alone.model) < 1e-3  # Adam magnifies the rounding of tiny gradients


FAULTS = """
import os

calls = []

def reward(completions, **_):
    calls.append(None)
    if len(calls) > 2:
        raise KeyError("the judge is down")
    return [len(text) for text in completions]

def term(tokens):
    if os.environ["RANK"] == "1":
        raise KeyError("only on this rank")
    return tokens.logprob
"""


@pytest.mark.parametrize(
    ("overrides", "message", "saved"),
    [([], "the judge is down", ["step-000002"]), (["objective.terms=FILE:term"], "only on this rank", [])],
)
def test_a_failure_on_one_rank_ends_all_with_the_real_error(overrides, message, saved, keys, tmp_path):
    (tmp_path / "faults.py").write_text(FAULTS)
    (tmp_path / "c.yaml").write_text(json.dumps(keys | {"rewards": "faults.py:reward", "steps": 5}))
    overrides = [override.replace("FILE", str(tmp_path / "faults.py")) for override in overrides]
    done = torchrun(2, "-m", "rollgrad", "train", tmp_path / "c.yaml", *overrides)
    assert done.returncode != 0
    assert done.stderr.count(f"KeyError: '{message}'") == 1, done.stderr
    assert [path.name for path in (tmp_path / "run" / "checkpoints").glob("*")] == saved
    assert done.stdout.count("step 1/5") == len(saved)


def test_a_layout_that_the_ranks_do_not_fill_is_refused(keys):
    with pytest.raises(UserError, match="torchrun --nproc-per-node 2"):
        rollgrad.train(keys, **{"parallel.tensor": 2})
