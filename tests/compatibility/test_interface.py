"""The public names, arguments, commands and configuration keys of every release still work."""

import json
from dataclasses import make_dataclass
from typing import Literal

import pytest
from pydantic import create_model

from tests.compatibility.interface import breaking_changes, config_keys, describe, exported
from tests.compatibility.stored import RELEASES

# `auto` checkpoints only where a batch would otherwise not fit or be split, and the gradient is the same.
HARMLESS = {"config.model.activation_checkpointing no longer defaults to false"}


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return describe(tmp_path_factory.mktemp("interface"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_nothing_that_a_release_made_public_is_removed_or_changed(release, current):
    pinned = json.loads((release / "interface.json").read_text("utf-8"))
    broken = [change for change in breaking_changes(pinned, current) if change not in HARMLESS]
    assert not broken, "\n".join([f"This breaks code that was written for {release.name}:", *broken])


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["f(c) is gone"]),
        (lambda a, renamed=1, *, c=2: 0, ["f(b) is gone"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["f(b) no longer has position 1"]),
        (lambda a, *, b=1, c=2: 0, ["f(b) no longer has position 1"]),
        (lambda a, /, b=1, *, c=2: 0, ["f(a) no longer goes by keyword"]),
        (lambda a, b=5, *, c=2: 0, ["f(b) no longer defaults to 1"]),
        (lambda a, b=1, *, c=2, new: 0, ["f(new) is now required"]),
    ],
)
def test_a_signature_may_grow_and_any_other_change_is_named(changed, expected):
    assert list(breaking_changes(exported("f", lambda a, b=1, *, c=2: 0), exported("f", changed))) == expected


def test_a_class_may_gain_members_and_one_that_it_loses_is_named():
    before = make_dataclass("Before", ["x"], namespace={"old": lambda self, a: 0})
    after = make_dataclass("After", ["x", ("y", int, 0)], namespace={"new": lambda self, a: 0})
    assert list(breaking_changes(exported("C", before), exported("C", after))) == ["C.old is gone"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"mode": (Literal["a", "b", "c"], "a"), "new": (int, 0)}, []),
        ({}, ["config.mode is gone"]),
        ({"mode": (Literal["a"], "a")}, ["config.mode no longer accepts b"]),
        ({"mode": (Literal["a", "b"], "b")}, ['config.mode no longer defaults to "a"']),
        ({"mode": (Literal["a", "b"], "a"), "new": (int, ...)}, ["config.new is now required"]),
    ],
)
def test_the_configuration_may_grow_and_any_other_change_is_named(fields, expected):
    before, after = create_model("Before", mode=(Literal["a", "b"], "a")), create_model("After", **fields)
    assert list(breaking_changes(config_keys("config", before), config_keys("config", after))) == expected
