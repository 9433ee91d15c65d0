"""Replays a rollouts file. It has the rewards too, so it stands in for the whole `Collector` and is no `Engine`."""

import json
import logging
import tempfile
from pathlib import Path

from rollgrad.errors import UserError
from rollgrad.records import Rollout, Trajectory
from rollgrad.records.rollouts_file import parse_line
from rollgrad.text_files import json_lines

log = logging.getLogger(__name__)

# Steps without a line. Some are normal, as dynamic sampling may keep no group; each still takes time and a log line.
MAX_EMPTY_STEPS = 10**5


class Replay:
    """Reads rollouts by step. It validates all lines at the start, and keeps them on disk, not in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115 - it lives until `close`
        self._offsets: dict[int, list[int]] = {}
        self._groups: dict[str, int] = {}
        self._largest_id = self._longest = last = (0, 0)  # each with its line's number
        for number, fields in json_lines(path, "rollout.path"):
            step, trajectory = parse_line(fields, self._where(number), self._groups)
            self._offsets.setdefault(step, []).append(self._lines.tell())
            last = max(last, (step, number))
            self._lines.write(json.dumps(fields).encode() + b"\n")
            self._largest_id = max(self._largest_id, (_largest_id(trajectory), number))
            self._longest = max(self._longest, (len(trajectory.prompt_ids) + len(trajectory.completion_ids), number))
        if not self._offsets:
            raise UserError(f"rollout.path: {path} is empty. Write it with rollout.save=true.")
        if (empty := last[0] - len(self._offsets)) > MAX_EMPTY_STEPS:
            raise UserError(
                f"{self._where(last[1])}: `step` is {last[0]:,}, which leaves {empty:,} steps without a line, and the "
                f"limit is {MAX_EMPTY_STEPS:,}. Number the steps 1, 2, 3 and so on."
            )
        if empty:
            first = next(step for step in range(1, last[0]) if step not in self._offsets)
            log.warning(
                f"rollout.path: {path} has no line for {empty:,} of its {last[0]:,} steps, from step {first:,}, so "
                "those train on nothing. To leave them out, number the steps 1, 2, 3 and so on."
            )

    @property
    def last_step(self) -> int:
        return max(self._offsets)

    def check_fits(self, vocabulary: int, context: int | None) -> None:
        (largest, id_line), (longest, length_line) = self._largest_id, self._longest
        if largest >= vocabulary:
            raise UserError(
                f"{self._where(id_line)}: the id {largest} is outside the model's vocabulary of {vocabulary:,}. "
                "Replay with the model that the ids belong to."
            )
        if context is not None and longest > context:
            raise UserError(
                f"{self._where(length_line)}: it has {longest:,} tokens and the model takes {context:,}. "
                "Shorten or remove it."
            )

    def rollout(self, step: int) -> Rollout:
        trajectories = []
        for offset in self._offsets.get(step, []):
            self._lines.seek(offset)
            trajectories.append(parse_line(json.loads(self._lines.readline()), "rollout.path", self._groups)[1])
        return Rollout(step, tuple(trajectories))

    def close(self) -> None:
        self._lines.close()

    def _where(self, number: int) -> str:
        return f"rollout.path: {self.path} line {number}"


def _largest_id(trajectory: Trajectory) -> int:
    support = trajectory.support
    largest = max(trajectory.prompt_ids + trajectory.completion_ids)
    if support is None or not len(support.places):
        return largest
    last = support.places.max()
    top_bit = max((word % 2**64).bit_length() for word in support.words[support.places == last].tolist()) - 1
    return max(largest, 64 * int(last) + top_bit)
