import random

import pytest

from rollgrad.parallel import Mesh
from rollgrad.records import Episode, Rollout, Support, Trajectory
from rollgrad.storage import checkpoints
from rollgrad.storage.checkpoints import Checkpoint, Checkpoints, DamagedCheckpoint
from tests.records.test_trajectory import random_trajectory


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "TRAJECTORIES_PER_FILE", 4)
    rng = random.Random(0)
    episode = Episode([{"role": "user", "content": "é"}], [], 2, None, False, 1, 0, True)
    odd = Trajectory(7, (5,), (), support=Support.unrestricted(0), prompt="", completion="\ud800", episode=episode)
    rollouts = [Rollout(step, (odd, odd, *(random_trajectory(rng) for _ in range(45)))) for step in (4, 5)]
    folder = Checkpoints(tmp_path / "checkpoints", Mesh())
    folder.save(Checkpoint(3, {}, {}, rollouts), keep=1)
    return folder, rollouts


def test_rollouts_in_flight_come_back_as_they_were(saved):
    folder, rollouts = saved
    assert [Rollout(step, tuple(folder.load(3).read_rollout(step))) for step in (4, 5)] == rollouts


def test_a_changed_bit_in_a_rollout_is_noticed(saved):
    folder, _ = saved
    file = folder.folder / "step-000003" / "rollout-000005-00002.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(DamagedCheckpoint, match=f"{file.name} does not match its checksum"):
        folder.load(3)
