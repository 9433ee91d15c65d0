"""Checkpoints of format 2 hold the rollouts in flight as lines of JSON, and later ones as safetensors."""

import json

import rollgrad
from rollgrad.records.rollouts_file import format_rollout
from rollgrad.rollouts.collector import Collector
from rollgrad.storage import checkpoints
from tests.plain.replaying import flat
from tests.rollouts.test_episodes import TURNS, Chance


def state_in_format_2(self, state=Collector.state):
    saved, rollouts = state(self)
    for started, rollout in zip(saved["ahead"], rollouts, strict=True):
        started["lines"] = list(format_rollout(rollout))
        started["episodes"] = [json.dumps(vars(t.episode)) for t in rollout.trajectories]
    return saved, []


def test_episodes_in_flight_resume_bit_for_bit_from_format_2_and_through_the_current_one(keys, tmp_path, monkeypatch):
    def train(**changes):
        stale = {"sampling.top_p": 0.9, "rollout.max_staleness": 2, "rollout.prompts": 1, "rollout.save": True}
        return rollgrad.train(keys | TURNS, environment=Chance, progress=False, **stale, **changes)

    with monkeypatch.context() as earlier:
        earlier.setattr(checkpoints, "FORMAT", 2)
        earlier.setattr(Collector, "state", state_in_format_2)
        folder = train(steps=2).out / "checkpoints"
    train(steps=3)  # it saves the rollout of step 4 again
    assert [file.relative_to(folder).as_posix() for file in sorted(folder.glob("*/rollout-*"))] == [
        f"step-000003/rollout-00000{step}-00000.safetensors" for step in (4, 5)
    ]
    resumed, whole = train(steps=4), train(steps=4, out=tmp_path / "whole")
    assert (resumed.out / "rollouts.jsonl").read_text() == (whole.out / "rollouts.jsonl").read_text()
    assert flat(resumed.model).equal(flat(whole.model))
