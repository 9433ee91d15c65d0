"""The progress display: live on a terminal, and plain lines anywhere else."""

import logging
import os
import re
import select
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from rollgrad.errors import printable

_SPARKS = "▁▂▃▄▅▆▇█"


class Progress(logging.Handler):
    """Shows steps, evaluations and, inside `shown`, rollgrad's log. Disabled, it leaves the log alone."""

    def __init__(self, steps: int, *, enabled: bool) -> None:
        super().__init__()
        self.steps, self.enabled = steps, enabled
        self._console = Console(highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._status, self._step = "", 0
        self._seconds: deque[float] = deque(maxlen=10)
        self._rewards: deque[float] = deque(maxlen=40)

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not self.enabled:
            yield
            return
        logger = logging.getLogger("rollgrad")
        level = logger.level
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        logger.addHandler(self)
        if sys.stdout.isatty() and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, refresh_per_second=4, transient=True)
            self._live.start()
        try:
            yield
        finally:
            if self._live:
                with _output_may_fail():
                    self._live.stop()
            logger.removeHandler(self)
            logger.setLevel(level)

    def set_status(self, status: str) -> None:
        self._status = printable(status)
        if self._live:
            self._redraw()
        else:
            self.print(status)

    def step(self, metrics: Mapping[str, Any]) -> None:
        self._step, reward = metrics["step"], metrics["reward/mean"]
        self._seconds.append(metrics["time/step"])
        if reward is not None:
            self._rewards.append(reward)
        left = timedelta(seconds=round(fmean(self._seconds) * (self.steps - self._step)))
        parts = [
            f"step {self._step:>{len(str(self.steps))}}/{self.steps}",
            f"reward {'none' if reward is None else format(reward, '.3f')}",
            f"entropy {metrics['entropy']:.3f}",
            *(f"{name} {value:.4f}" for name, value in metrics.items() if re.fullmatch("kl/[^/]+", name)),
            f"{metrics['tokens_per_second']:,.0f} tokens/s",
            f"{left} left",
        ]
        self.print("  ".join(parts))
        self._redraw()

    def evaluation(self, label: str, result: Mapping[str, Any]) -> None:
        self.print(f"{label}: {describe_evaluation(result)}", style="bold")

    def print(self, text: str, style: str = "") -> None:
        with _output_may_fail():
            if self._live:
                self._console.print(Text(printable(text), style))
            elif self.enabled:
                print(printable(text), flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self.print(record.getMessage())
        elif self._live:
            self.print(f"Warning: {record.getMessage()}", style="yellow")
        else:
            with _output_may_fail():
                print(f"Warning: {printable(record.getMessage())}", file=sys.stderr, flush=True)

    def _redraw(self) -> None:
        if not self._live:
            return
        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(self.steps, self._step, width=20)
        row.add_row(bar, Text(f"{self._step}/{self.steps}"), Text(_sparkline(self._rewards), "cyan"))
        self._live.update(Group(Spinner("dots", Text(self._status)), row))


def discard_closed_output() -> None:
    """Sends stdout and stderr nowhere if their terminal or pipe has closed, so that no later print can raise."""
    if hasattr(select, "poll"):  # Windows lacks it
        closed = select.poll()
        for descriptor in (1, 2):
            closed.register(descriptor, select.POLLERR | select.POLLHUP)
        for descriptor, _ in closed.poll(0):
            os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), descriptor)
            if nowhere != descriptor:
                os.close(nowhere)


@contextmanager
def _output_may_fail() -> Iterator[None]:
    """A closed terminal or a full log file must not cost a run its work."""
    try:
        yield
    except OSError:
        discard_closed_output()


def describe_evaluation(result: Mapping[str, Any]) -> str:
    # Where the samples that pass are worth less than 1, a bonus may be all that they have earned.
    has_partial_credit = (result.get("reward/mean") or 0) < result.get("pass@1", 0) - 1e-9
    labels = {"pass@1": "pass@1 (any reward above eval.threshold)" if has_partial_credit else "accuracy (pass@1)"}
    parts = []
    for name in (name for name in result if name.startswith("pass@")):
        low, high = result.get(f"ci_low/{name}"), result.get(f"ci_high/{name}")
        within = "" if low is None or high is None else f" (95% CI {100 * low:.0f}-{100 * high:.0f})"
        parts.append(f"{labels.get(name, name)} {result[name]:.1%}{within}")
    if result.get("reward/mean") is not None:
        parts.append(f"mean reward {result['reward/mean']:.3f}")
    return f"{', '.join(parts)} on {result.get('prompts', 0):,} held-out prompts"


def _sparkline(values: deque[float]) -> str:
    if not values:
        return ""
    low, span = min(values), (max(values) - min(values)) or 1
    return "reward " + "".join(_SPARKS[round((value - low) / span * (len(_SPARKS) - 1))] for value in values)
