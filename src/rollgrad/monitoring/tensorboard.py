"""Logs to TensorBoard."""

import html
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.config.saving import config_to_dict
from rollgrad.config.yaml_text import format_yaml
from rollgrad.errors import printable


class TensorBoard:
    def __init__(self, config: Config, folder: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        (logs := folder / "tensorboard").mkdir(parents=True, exist_ok=True)
        # TensorBoard reads files in the order of their names, which give the time only to the second.
        if any(logs.glob(f"events.out.tfevents.{int(time.time())}*")):
            time.sleep(1)
        # `purge_step` hides what an earlier attempt logged for the steps that are about to run again.
        self._writer: Any = SummaryWriter(str(logs), purge_step=step + 1 if step else 0)
        self._add_table("config", [[format_yaml(config_to_dict(config))]], step)
        self._writer.flush()

    def step(self, step: int, scalars: Mapping[str, float], table: Sequence[Mapping[str, Any]]) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)
        if table:
            self._add_table("samples", [[*table[0]], *([*row.values()] for row in table)], step)
        self._writer.flush()

    def evaluation(self, step: int, scalars: Mapping[str, float]) -> None:
        self.step(step, scalars, [])

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _add_table(self, tag: str, rows: Sequence[Sequence[object]], step: int) -> None:
        """TensorBoard draws a matrix of strings as a table. `add_text` takes only one string, and renames the tag."""
        from tensorboard.plugins.text.summary_v2 import text_pb

        self._writer.file_writer.add_summary(text_pb(tag, [[*map(_as_html, row)] for row in rows]), step)


def _as_html(cell: object) -> str:
    """One line of raw HTML, which TensorBoard's Markdown leaves alone."""
    text = "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    escaped = html.escape(printable(text).expandtabs(4))
    spaced = re.sub(r"^ | (?= )", "&nbsp;", escaped, flags=re.MULTILINE)
    return "<p>" + spaced.replace("\n", "<br>") + "</p>"
