"""What the report knows of one run."""

from dataclasses import dataclass
from pathlib import Path

from rollgrad.config import Config
from rollgrad.report.settings import by_key, read_settings, understood
from rollgrad.storage.logs import Row, numbers, read_rows

Series = dict[int, float]  # by step, in order


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    settings: dict[str, str]  # by dotted key; empty where there is no config.yaml
    config: Config
    metrics: list[dict[str, float]]
    evaluations: list[Row]
    caveats: list[str]  # what could not be read

    @property
    def last_step(self) -> int:
        return int(self.metrics[-1]["step"]) if self.metrics else 0

    def trained(self, key: str) -> Series:
        return {int(row["step"]): row[key] for row in self.metrics if key in row}

    def evaluated(self, key: str) -> Series:
        return {row["step"]: row[key] for row in self.evaluations if key in numbers(row)}


def read_run(name: str, folder: Path) -> Run:
    stored, logs, caveats = read_settings(folder / "config.yaml"), {}, []
    for log in ("metrics.jsonl", "eval.jsonl"):
        logs[log], damaged = read_rows(folder / log)
        if damaged:
            lines = "1 line that is" if damaged == 1 else f"{damaged:,} lines that are"
            caveats.append(f"{log} has {lines} damaged or without a step, and left out.")
    if not logs["metrics.jsonl"]:
        caveats.append("No step has been logged yet.")
    elif not stored:
        caveats.append("config.yaml is missing or damaged, so the findings assume the default settings.")
    metrics = [numbers(row) for row in logs["metrics.jsonl"]]
    return Run(name, folder, by_key(stored), understood(stored), metrics, logs["eval.jsonl"], caveats)
