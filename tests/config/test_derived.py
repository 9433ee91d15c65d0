import pytest
import yaml

from rollgrad.config import parse_keywords
from rollgrad.config.derived import format_config
from rollgrad.config.presets import PRESETS
from rollgrad.config.saving import config_to_dict
from rollgrad.recipes import configure

BASE = {"model": "m", "out": "o"}
# Each equals what a default, a preset or another key would give, so only the file's comment shows that it was set.
CHOSEN = {
    "objective": {"clip_high": 0.2, "aggregate": "sequence_mean", "anchors": {"a": {"target": 1, "coef": 0.05}}},
    "eval.sampling.temperature": 1.0,
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("first", [None, *PRESETS])
@pytest.mark.parametrize("chosen", [{}, CHOSEN])
def test_overrides_do_to_a_saved_config_what_they_do_to_its_source(file, first, chosen):
    keys = (
        BASE | chosen | {"algorithm": first} | ({"objective.anchors.teacher.model": "t"} if first == "distill" else {})
    )
    file.write_text(text := format_config(configure(keys, [])))
    assert format_config(configure(file, [])) == text
    assert yaml.safe_load(text) == config_to_dict(configure(keys, []))
    for algorithm in (None, "dapo", "simko"):
        changes = {"algorithm": algorithm, "sampling.temperature": 0.5, "objective.anchors.a.target": None}
        assert configure(file, [parse_keywords(changes)]) == configure(keys, [parse_keywords(changes)])


def test_edits_to_a_saved_config_count_as_set(file):
    text = format_config(configure(BASE | {"algorithm": "gspo"}, []))
    file.write_text(text.replace("algorithm: gspo", "algorithm: dapo").replace("clip_high: 0.0004", "clip_high: 0.5"))
    assert configure(file, []) == configure(BASE | {"algorithm": "dapo", "objective.clip_high": 0.5}, [])


def test_a_mapping_of_the_users_is_passed_on_and_not_changed():
    state, keys = {"calls": 0}, BASE | {"objective": {"clip_low": 0.1}}
    config = configure(
        keys, [parse_keywords({"algorithm": "dapo", "environment": {"function": "f", "args": {"s": state}}})]
    )
    assert config.environment.args["s"] is state
    assert keys["objective"] == {"clip_low": 0.1}
