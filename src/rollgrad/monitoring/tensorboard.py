"""Writes TensorBoard's event files. Its record writer needs neither a thread nor torch, and fails where we see it."""

import html
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollgrad.config import Config
from rollgrad.config.saving import plain_data
from rollgrad.config.yaml_text import format_yaml
from rollgrad.errors import printable
from rollgrad.monitoring.sample_table import Row


class TensorBoard:
    def __init__(self, config: Config, folder: Path, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        (logs := folder / "tensorboard").mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        self._records = RecordWriter((logs / f"events.out.tfevents.{time.time_ns()}").open("xb"))
        self._event = Event
        self._write(0, file_version="brain.Event:2")
        # This hides what an earlier try logged from the given step on, as those steps are about to run again.
        self._write(step + 1 if step else 0, session_log={"status": "START"})
        self._write(step, summary={"value": [_text("config", [[format_yaml(plain_data(config))]])]})

    def step(self, step: int, numbers: Mapping[str, float], samples: Sequence[Row]) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in numbers.items()]
        tables = [_text("samples", [Row._fields, *samples])] if samples else []
        self._write(step, summary={"value": values + tables})

    def evaluation(self, step: int, numbers: Mapping[str, float]) -> None:
        self.step(step, numbers, [])

    def close(self, *, failed: bool) -> None:
        self._records.close()

    def _write(self, step: int, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), step=step, **fields).SerializeToString())
        self._records.flush()


def _text(tag: str, rows: Sequence[Sequence[object]]) -> dict[str, Any]:
    """TensorBoard draws a matrix of strings as a table."""
    tensor = {
        "dtype": "DT_STRING",
        "tensor_shape": {"dim": [{"size": len(rows)}, {"size": len(rows[0])}]},
        "string_val": [_literal(cell).encode() for row in rows for cell in row],
    }
    return {"tag": tag, "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": tensor}


def _literal(cell: object) -> str:
    """One line of raw HTML, which TensorBoard's Markdown leaves alone."""
    text = "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    escaped = html.escape(printable(text).expandtabs(4))
    spaced = re.sub(r"^ | (?= )", "&nbsp;", escaped, flags=re.MULTILINE)
    return "<p>" + spaced.replace("\n", "<br>") + "</p>"
