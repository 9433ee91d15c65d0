import json
import shutil

import pytest

import rollgrad
from rollgrad import UserError
from tests.parallel import on_ranks
from tests.parallel.launching import torchrun
from tests.plain import tiny
from tests.plain.replaying import distance

SAMPLINGS = {
    "plain": {},
    "top_p": {"top_p": 0.8, "temperature": 0.7},
    "all": {"top_k": 25, "top_p": 0.9, "min_p": 0.02},
}


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(2, ["1x1", "2x1", "1x2"]), (3, ["1x1"]), (4, ["2x1", "2x2"])],
    ids=["2 data, tensor or context ranks", "3 data ranks", "2 x 2"],
)
def test_every_check_holds_in_every_layout_and_checkpoints_pass_between_them(ranks, layouts, tmp_path):
    model = tiny.model("llama", **on_ranks.UNEVEN)
    keys, samples = tiny.run_keys(tiny.save(tmp_path / "model", model), tmp_path / "unused"), {}
    for name, sampling in SAMPLINGS.items():
        with rollgrad.Trainer(
            keys, sampling=sampling, **{"data.eval": keys["data"], "eval.sampling.temperature": 0}
        ) as t:
            samples[name] = {"keys": sampling, "samples": on_ranks.samples(t)}
    (tmp_path / "samples.json").write_text(json.dumps(samples))
    rollgrad.train(on_ranks.resumable(tmp_path, tmp_path / "alone"), steps=2)
    for layout in layouts:
        shutil.copytree(tmp_path / "alone", tmp_path / f"resumed-{layout}")

    done = torchrun(ranks, "-m", "tests.parallel.on_ranks", tmp_path, *layouts)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [f"passed {layout} {name}" for layout in layouts for name in on_ranks.NAMES]

    alone = rollgrad.train(on_ranks.resumable(tmp_path, tmp_path / "alone"), steps=6)
    for layout in layouts:
        resumed = rollgrad.train(on_ranks.resumable(tmp_path, tmp_path / f"resumed-{layout}"), steps=6)
        assert [row["reward/mean"] for row in resumed.metrics] == [row["reward/mean"] for row in alone.metrics]
        assert distance(model, resumed.model, alone.model) < 1e-3  # Adam magnifies the rounding of tiny gradients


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
