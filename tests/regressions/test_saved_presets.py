"""An override does to a run's saved config.yaml what it would have done to the file that began the run."""

from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import rollgrad
from rollgrad.cli.commands import app
from tests.compatibility.stored import RELEASES, unpack
from tests.plain import tiny


@pytest.fixture
def keys(llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": "why"}\n')
    data = dict.fromkeys(["train", "eval"], str(tmp_path / "rows.jsonl"))
    changes = {"data": data, "rewards": ["tests.plain.tiny:vowels"], "steps": 1, "eval": {"samples": 1}}
    return tiny.run_keys(llama, tmp_path / "run") | changes


def saved(keys, **changes):
    return rollgrad.train(keys, progress=False, **changes).out / "config.yaml"


def resolved(source, **changes):
    with rollgrad.Trainer(source, **changes) as trainer:
        return trainer.config


@pytest.mark.parametrize("first", [None, "dapo", "simko", "ppo"])
def test_a_preset_applies_to_a_saved_config_and_the_old_one_goes(keys, first):
    keys |= {"algorithm": first, "objective": {"clip_low": 0.1}}
    file = saved(keys)
    assert resolved(file) == resolved(keys)
    for algorithm in ("simko", "rloo", None):
        config = resolved(file, algorithm=algorithm)
        assert config == resolved(keys, algorithm=algorithm)
        assert (config.objective.clip_low, bool(config.objective.simko)) == (0.1, algorithm == "simko")


def test_a_preset_applies_to_a_config_that_the_first_release_saved(tmp_path):
    file = unpack(RELEASES[0], tmp_path / "release") / "saved" / "ppo" / "config.yaml"
    file.write_text(file.read_text().replace("clip_high: 0.2", "clip_high: 0.3"))
    assert resolved(file).objective.advantage.baseline == "gae"
    for source in (file, yaml.safe_load(file.read_text())):
        objective = resolved(source, algorithm="simko").objective
        assert (objective.simko.top_k, objective.advantage.baseline, objective.clip_high) == (3, "mean", 0.3)


def test_a_sweep_of_algorithms_on_a_saved_config_trains_different_objectives(keys, tmp_path):
    done = CliRunner().invoke(app, ["sweep", str(saved(keys)), "algorithm=grpo,simko", f"out={tmp_path / 'sweep'}"])
    assert done.exit_code == 0, done.output
    grpo, simko = (yaml.safe_load(x.read_text())["objective"] for x in sorted(tmp_path.glob("sweep/*/config.yaml")))
    assert (grpo["aggregate"], grpo["simko"]) == ("sequence_mean", None)
    assert (simko["aggregate"], simko["simko"]["top_k"]) == ("token_mean", 3)


def test_values_that_follow_other_keys_still_follow_them(keys):
    keys |= {"eval.sampling.temperature": 0, "objective.anchors": {"logged": {}, "adaptive": {"target": 0.1}}}
    changes = {
        "sampling.max_new_tokens": 5,
        "objective.anchors": {"logged": {"target": 1}, "adaptive": {"target": None}},
    }
    config = resolved(saved(keys), **changes)
    assert config == resolved(keys, **changes)
    assert (config.eval.sampling.max_new_tokens, config.eval.sampling.temperature) == (5, 0)
    assert [anchor.coef for anchor in config.objective.anchors.values()] == [0.05, 0]


def test_a_key_of_the_file_that_cancels_an_overrides_preset_is_named(keys, caplog):
    assert resolved(keys | {"objective.clip_high": 0.25}, algorithm="dapo").objective.clip_high == 0.25
    assert "algorithm=dapo does not get its objective.clip_high=0.28" in caplog.text


def test_editing_the_algorithm_in_a_released_config_is_not_ignored_in_silence(tmp_path, caplog):
    file = Path(unpack(RELEASES[0], tmp_path / "release"), "saved", "ppo", "config.yaml")
    file.write_text(file.read_text().replace("algorithm: ppo", "algorithm: simko"))
    resolved(file)
    assert "algorithm=simko does not get its objective.simko={}" in caplog.text
