import functools
import sys

import pytest

from rollgrad.config import Config
from rollgrad.storage.changes import compare
from rollgrad.storage.code_digests import code_digests
from rollgrad.usercode.loading import load_function

SOURCE = """
import functools, re, time
import digest_neighbour

LIMIT = 10
TABLE = {"a": 11}
STARTED = time.time()
calls, seen = 0, []

@functools.cache
def cached(text):
    return 12

def listed(text):
    return 13

STAGES = [listed]

class Base:
    SCALE = 14
    def value(self):
        return 15 * self.SCALE

class Judge(Base):
    count = 0
    def __call__(self):
        Judge.count += 1
        return self.value()

def make(bonus):
    def reward(completions, penalty=16, **_):
        global calls
        calls += 1
        seen.append(STARTED)
        extra = [cached(text) + STAGES[0](text) + 17 for text in completions if text in {"x", "y"}]
        return LIMIT + TABLE["a"] + Judge()() + bonus + digest_neighbour.score() + len(extra)
    return reward

reward = make(18)

def unrelated():
    return 99

STEPS = 98
"""
NEIGHBOUR = "import os\nNOISE = os.urandom(8)\ndef score():\n    return 19\n"


@pytest.fixture(params=["named", "passed"])
def digest(tmp_path, monkeypatch, request):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def digest(old="", new="", source=SOURCE):
        sys.modules.pop("digest_neighbour", None)
        (tmp_path / "digest_neighbour.py").write_text(NEIGHBOUR.replace(old, new))
        (tmp_path / "mine.py").write_text(source.replace(old, new) + f"# {old!r}")
        reward = f"{tmp_path}/mine.py:reward"
        return digests(rewards=[reward if request.param == "named" else load_function(reward, "")])

    yield digest
    sys.modules.pop("digest_neighbour", None)


def digests(**keys):
    return code_digests(Config.model_validate({"model": {"name": "any"}, **keys}))


@pytest.mark.parametrize("number", range(10, 20))
def test_an_edit_to_anything_that_a_function_reaches_changes_its_digest(digest, number):
    assert digest() != digest(str(number), "0")


@pytest.mark.parametrize(("old", "new"), [("99", "0"), ("98", "0"), ("\nLIMIT", "\n\n# a comment\nLIMIT")])
def test_other_edits_to_its_file_do_not(digest, old, new):
    assert digest() == digest(old, new) != {}


def test_calling_it_does_not(digest, tmp_path):
    before = digest()
    (reward := load_function(name := f"{tmp_path}/mine.py:reward", ""))(["x"])
    assert before in (digests(rewards=[name]), digests(rewards=[reward]))


@pytest.mark.parametrize(
    "source",
    [
        "if True:\n    X = [19]",
        "X = {}\nX['a'] = 19",
        "Y = 19\nX = 2 * Y",
        "class X:\n    bonus = 19",
        "class Y:\n    def __init__(self, bonus): ...\nX = [Y(19)]",
        "X = []\n@X.append\ndef registered(): return 19",
        "from digest_neighbour import score as X",
        "from digest_neighbour import *\nX = score",
    ],
)
def test_an_edit_is_seen_however_the_value_is_defined(digest, source):
    source += "\ndef reward(completions): return X\n"
    assert digest(source=source) != digest("19", "0", source)


@pytest.mark.parametrize(
    "source",
    [
        "try:\n    X = os.urandom(8)\nexcept OSError: ...\ndef reward(completions): return X",
        "from digest_neighbour import NOISE\ndef reward(completions): return NOISE",
        "def reward(completions, x=os.urandom(8)): ...",
        "class X:\n    NOISE = os.urandom(8)\ndef reward(completions): return X",
        "def reward(completions):\n    steps = X\n    return steps\nif True:\n    X = 1\n    steps = 98",
    ],
)
def test_a_value_that_differs_in_each_process_is_no_edit(digest, source):
    source = f"import os\n{source}\n"
    assert digest(source=source) == digest("98", "0", source) != {}


def test_tools_partials_and_instances_have_digests_and_built_in_rewards_have_none():
    def made(one, two):
        game = type("Game", (), {"step": one})()
        environment = {"function": game, "tools": [len, functools.partial(one, 1), functools.partial(len, two)]}
        return digests(rewards=["math"], environment=environment)

    changes = compare(made(lambda _: 1, 1), made(lambda _: 2, 2), 0)
    assert [change.key.split()[-1] for change in changes] == [
        "environment.function",
        "environment.tools[1]",
        "environment.tools[2]",
    ]


def test_digests_of_another_python_or_of_a_run_that_stored_none_are_no_change():
    now = digests(rewards=[lambda: 1])
    assert compare(dict.fromkeys(now, "cpython-27 0123"), now, 0) == compare({}, now, 0) == []
