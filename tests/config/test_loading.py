import re
from pathlib import Path

import pytest

from rollgrad import UserError
from rollgrad.config import parse_keywords, parse_override
from rollgrad.config.reference import reference_page
from rollgrad.config.saving import config_to_dict
from rollgrad.config.yaml_text import format_yaml
from rollgrad.preflight.checks import check_for_training
from rollgrad.recipes import RECIPES, configure


def quickstart(*overrides):
    return configure("quickstart", [parse_override(override) for override in overrides])


def from_text(folder, text, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes(text.encode(encoding))
    return configure(folder / "mine.yaml", [])


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_is_valid_and_survives_being_written_out(recipe, tmp_path):
    config = configure(recipe, [])
    check_for_training(config)
    assert config.out == str(Path.cwd() / "runs" / recipe)
    assert from_text(tmp_path, format_yaml(config_to_dict(config))) == config


def test_overrides_are_dotted_keys_with_yaml_values():
    config = quickstart("update.lr=3e-6", "objective.simko={}", "sampling={top_k: 5}", "objective.anchors.a.coef=1")
    assert (config.update.lr, config.objective.simko.top_k, config.objective.anchors["a"].coef) == (3e-6, 3, 1)
    assert (config.sampling.top_k, config.sampling.max_new_tokens) == (5, 4)
    assert not quickstart("objective.anchors.a={}", "objective.anchors.a=null").objective.anchors
    assert not quickstart("objective.anchors.a={}", "objective.anchors={}").objective.anchors
    assert quickstart("sampling={}").sampling.max_new_tokens == 4
    assert quickstart("out=007").out.endswith("007")
    assert quickstart("sampling.stop=[no, '1e3', 12:30]").sampling.stop == ("no", "1e3", "12:30")


def test_explicit_keys_win_over_a_preset():
    config = quickstart("objective.clip_high=0.2", "algorithm=dapo")
    assert (config.objective.clip_high, config.objective.train_truncated, config.rollout.resample) == (0.2, False, 3)
    assert quickstart("algorithm=simko", "objective.simko=null").objective.simko is None


def test_evaluation_samples_as_training_does_except_where_it_says():
    sampling = quickstart("eval.sampling.temperature=0").eval.sampling
    assert (sampling.temperature, sampling.max_new_tokens) == (0, 4)


def test_a_kl_target_needs_no_coefficient():
    assert quickstart("objective.anchors.a.target=0.1").objective.anchors["a"].coef > 0


def test_paths_are_relative_to_their_file_or_to_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "project" / "weights").mkdir(parents=True)
    text = "model: weights\ndata: {train: a.jsonl, eval: owner/set:test}\nout: o\n"
    text += "rewards: [r.py:f, {function: m:g}, math]\n"
    (tmp_path / "project" / "c.yaml").write_text(text + "objective: {terms: t.py:h, anchors: {b: {model: weights}}}")
    monkeypatch.chdir(tmp_path)
    config, project = configure("project/c.yaml", [parse_override("data.train=b.jsonl")]), tmp_path / "project"
    assert config.model.name == config.objective.anchors["b"].model == str(project / "weights")
    assert (config.data.train, config.data.eval) == (str(tmp_path / "b.jsonl"), "owner/set:test")
    assert [reward.function for reward in config.rewards] == [f"{project}/r.py:f", "m:g", "math"]
    assert (config.out, config.objective.terms[0].function) == (str(project / "o"), f"{project}/t.py:h")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(tmp_path, encoding):
    config = from_text(
        tmp_path, "model:\r\n  name: m\r\nupdate:\r\n  lr: 1e-5\r\nobjective:\r\nseed: 010\r\n", encoding
    )
    assert (config.update.lr, config.seed) == (1e-5, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nsteps: 1\nsteps: 2\n", "line 3 is not valid YAML: the key steps comes twice"),
        ("model:\n\tname: m\n", "Indent with spaces"),
        ("```yaml\nmodel: m\n```\n", "Remove the ``` lines"),
        ("model:\n  name:\xa0m\n  dtype: auto\n", "Line 2 has a no-break space"),
        ("- a\n- b\n", "lines of `key: value`"),
        ("model: !!python/object/apply:os.getcwd []\nsteps: 1", "not valid YAML"),
        ("model: &a [*a]", "refers to itself"),
        ("", "model.name is missing"),
        pytest.param(
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "over 100,000 values",
            id="merges that double",
        ),
        pytest.param("a." * 500 + "a: 1", "Unknown key", id="a key of many parts"),
        pytest.param("".join(f"k{n}: 1\n" for n in range(5000)), "And 4,997 more", id="many unknown keys"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("sampling.temprature=1", "Unknown key sampling.temprature. Did you mean sampling.temperature?"),
        ("samplng.top_p=1", "Did you mean sampling.top_p?"),
        ("lr=1", "Did you mean update.lr?"),
        ("update.learning_rate=1", "Did you mean update.lr?"),
        ("objective.anchors.a.coeff=1", "Did you mean objective.anchors.a.coef?"),
        ("rewards=[{function:f,wieght:2}]", "rewards[0]"),
        ("model.lora.r=8", "Did you mean model.lora.rank?"),
        ("rewards.0.weight=2", "Give the whole list"),
        ("sampling.top_k=0", "null turns it off"),
        ("rollout.cache_gb=0", "null means half of the free memory"),
        ("steps", "Write key=value"),
        ("steps=true", "expected a number, got true"),
        ("sampling.top_p=1.5", "sampling.top_p: expected less than or equal to 1; got 1.5"),
        ("update.micro_batch_tokens=big", "or 'auto'; got 'big'"),
        ("update=3", "update holds keys of its own"),
        ("algorithm=gpro", "'grpo'"),
        ("rollout.engine=replay", "needs rollout.path"),
        ("objective.surrogate=cispo objective.dual_clip=3", "dual_clip bounds the `clip` surrogate"),
        ("objective.views.kl_anchor=sampled objective.anchors.a.estimator=exact", "would be infinite"),
        ("objective.correction.low=3", "low (3.0) is above high"),
        ("objective.advantage.critic=m", "belongs to PPO"),
        ("objective.anchors.a.target=1 objective.anchors.a.coef=0", "would stay 0"),
        ("objective.anchors.coef=1", "needs a name of its own"),
        ("eval.k=[16]", "pass@16 needs"),
    ],
)
def test_a_bad_key_or_combination_is_explained(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        quickstart(*overrides.split())


def test_live_objects_and_secrets_are_not_written_out(tmp_path):
    rewards = [{"function": lambda **_: [], "args": {"api_key": "hunter2", "depth": 2}}]
    text = format_yaml(
        config_to_dict(configure("quickstart", [parse_keywords({"rewards": rewards, "data": ["a", "b"]})]))
    )
    assert "hunter2" not in text
    assert "depth: 2" in text
    with pytest.raises(UserError, match=r"data\.train is <list of 2, not stored>"):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    ("key", "value", "is_stored"),
    [
        ("judge_key", "hunter2", False),
        ("auth", ["me", "hunter2"], False),
        ("url", "http://me:hunter2@127.0.0.1:9/v1", False),
        ("url", "http://127.0.0.1:9/v1?model=m&api_key=hunter2", False),
        ("judge", "sk-hunter2hunter2hunter2", False),
        ("flags", ["--header", "X: Bearer hunter2hunter2"], False),
        ("url", "http://127.0.0.1:9/v1?model=hunter2", True),
        ("answer_key", "hunter2", True),
        ("stop_token", "hunter2", True),
        ("note", "a risk-hunter2-and-more-words-after-it", True),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(key, value, is_stored):
    config = configure("quickstart", [parse_keywords({"rewards": [{"function": "f", "args": {key: value}}]})])
    assert ("hunter2" in format_yaml(config_to_dict(config))) == is_stored


def test_the_reference_page_is_that_of_the_schema():
    page = Path(__file__).parents[2] / "docs" / "configuration.md"
    assert page.read_text() == reference_page(), "run `make docs`"
