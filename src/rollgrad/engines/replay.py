"""Replays a rollouts file. It has the rewards too, so it stands in for the whole `Collector` and is no `Engine`."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from rollgrad.errors import UserError, brief, first_line
from rollgrad.image_files import ImageError, checked_size, file_within, read_image_file
from rollgrad.records import Image, PromptImages, Rollout
from rollgrad.records.rollouts_file import check_line, parse_line
from rollgrad.text_files import json_lines

log = logging.getLogger(__name__)

# Steps without a line. Some are normal, as dynamic sampling may keep no group; each still takes time and a log line.
MAX_EMPTY_STEPS = 10**5
_EXAMPLES = 8  # of prompts with images, to go through the processor at the start


class Replay:
    """Reads rollouts by step. It validates all lines at the start, and keeps them on disk, not in memory."""

    def __init__(self, path: Path, *, keep: bool = True) -> None:
        """Without `keep` it only validates, for a rank that gets its rollouts from another."""
        self.path = path
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115 - it lives until `close`
        self._offsets: dict[int, list[int]] = {}
        self._groups: dict[str, int] = {}
        self._largest_id = self._longest = last = (0, 0)  # each with its line's number
        self._images: dict[str, Image] = {}  # by the lines' names for them
        self._examples: dict[PromptImages, tuple[int, tuple[int, ...]]] = {}  # each with its line's number and ids
        rewards: dict[tuple[int, int, int], float | None] = {}  # of the episodes that have branches
        for number, fields in json_lines(path, "rollout.path"):
            line = check_line(fields, self._where(number), self._groups, self._image)
            if line.episode and rewards.setdefault(line.episode, line.reward) != line.reward:
                raise UserError(
                    f"{self._where(number)}: `reward` is {line.reward}, and {rewards[line.episode]} in an earlier line "
                    "with its `episode_id`. Give every branch the reward of its whole episode."
                )
            if line.images and len(self._examples) < _EXAMPLES:
                self._examples.setdefault(line.images, (number, line.prompt_ids[: line.images.length]))
            self._offsets.setdefault(line.step, []).append(self._lines.tell())
            last = max(last, (line.step, number))
            if keep:
                self._lines.writelines([json.dumps(fields).encode(), b"\n"])
            self._largest_id = max(self._largest_id, (line.largest_id, number))
            self._longest = max(self._longest, (line.length, number))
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

    @property
    def first_with_images(self) -> str | None:
        """Names that line, for a message."""
        return next((self._where(number) for number, _ in self._examples.values()), None)

    def check_images(self, processor: Any) -> None:
        """Checks on the first few prompts with images that the processor makes the file's ids of them."""
        for images, (number, ids) in self._examples.items():
            try:
                made = tuple(images.inputs(processor)["input_ids"][0].tolist())
                problem = "" if made == ids else f"makes other ids of them ({len(made):,}, for {len(ids):,})"
            except Exception as error:  # each model's processor has its own errors
                problem = f"refuses them ({first_line(error)})"
            if problem:
                raise UserError(
                    f"{self._where(number)}: it has images, and the model's processor {problem}. Replay with the "
                    "model and the data.processor_kwargs that it was sampled with."
                )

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
        trajectories, prompts = [], dict[tuple[int, ...], tuple[int, ...]]()
        for offset in self._offsets.get(step, []):
            self._lines.seek(offset)
            _, parsed = parse_line(json.loads(self._lines.readline()), "rollout.path", self._groups, self._image)
            trajectories.append(parsed.with_fields(prompt_ids=prompts.setdefault(parsed.prompt_ids, parsed.prompt_ids)))
        return Rollout(step, tuple(trajectories))

    def close(self) -> None:
        self._lines.close()

    def _image(self, name: str) -> Image:
        if name not in self._images:
            try:
                checked_size(content := read_image_file(path := file_within(self.path.parent, name)))
            except ImageError as error:
                raise ValueError(f"its image {brief(name)} {error}") from None
            self._images[name] = Image.of(content, path)
        return self._images[name]

    def _where(self, number: int) -> str:
        return f"rollout.path: {self.path} line {number}"
