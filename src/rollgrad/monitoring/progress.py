"""The progress display: live on a terminal, and plain lines anywhere else."""

import logging
import os
import re
import select
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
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
from rollgrad.metric_names import DISTINCT, split_source

_SPARKS = "▁▂▃▄▅▆▇█"
_REWARD_MEAN = re.compile("reward/([^/]+)/mean|(environment)/reward/mean")


class Progress(logging.Handler):
    """Shows steps, evaluations and, inside `shown`, rollgrad's log. Disabled, it leaves the log alone."""

    def __init__(self, steps: int, *, enabled: bool) -> None:
        super().__init__()
        self.steps, self.enabled = steps, enabled
        self._console = Console(highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._status, self._step = "", 0
        self._seconds: deque[float] = deque(maxlen=10)
        self._curve: deque[float] = deque(maxlen=40)
        self._curve_name = "reward"  # or the loss, in a run without rewards
        self._sample: Mapping[str, Any] | None = None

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

    def step(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, Any]] = ()) -> None:
        """`samples` are the step's lines of samples.jsonl."""
        self._step, self._sample = metrics["step"], samples[0] if samples else self._sample
        self._seconds.append(metrics["time/step"])
        self._curve_name = "reward" if "reward/mean" in metrics else "loss"
        if (value := metrics.get("reward/mean", metrics["loss"])) is not None:
            self._curve.append(value)
        left = timedelta(seconds=round(fmean(self._seconds) * (self.steps - self._step)))
        parts = [
            f"step {self._step:>{len(str(self.steps))}}/{self.steps}",
            f"{self._curve_name} {_number(value)}{_each_reward(metrics)}",
            *(
                f"{name} {_number(x)}"
                for name, x in _by_source(metrics, "reward/mean" if "reward/mean" in metrics else "loss").items()
            ),
            f"entropy {metrics['entropy']:.3f}",
            *(f"{name} {value:.4f}" for name, value in metrics.items() if re.fullmatch("kl/[^/]+", name)),
            f"length {metrics['completion/mean_length']:,.1f} ({metrics['completion/truncated']:.0%} cut off)",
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
        row.add_row(bar, Text(f"{self._step}/{self.steps}"), Text(_sparkline(self._curve_name, self._curve), "cyan"))
        sample = _sample_lines(self._sample, self._console.width) if self._sample else []
        self._live.update(Group(Spinner("dots", Text(self._status)), row, *sample))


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
    """A line for all held-out prompts, and one for each named set."""
    by_set: dict[str | None, dict[str, Any]] = {}
    for key, value in result.items():
        source, name = split_source(key)
        by_set.setdefault(source, {})[name] = value
    return "\n  ".join(f"{f'{name}: ' * (name is not None)}{_describe_set(own)}" for name, own in by_set.items())


def _describe_set(result: Mapping[str, Any]) -> str:
    # Where the samples that pass are worth less than 1, a bonus may be all that they have earned.
    has_partial_credit = (result.get("reward/mean") or 0) < result.get("pass@1", 0) - 1e-9
    labels = {"pass@1": "pass@1 (any reward above eval.threshold)" if has_partial_credit else "accuracy (pass@1)"}
    parts = [f"{name} {x:.4f}" for name, x in result.items() if re.fullmatch("loss|kl/[^/]+", name) and x is not None]
    for name in (name for name in result if name.startswith("pass@")):
        low, high = result.get(f"ci_low/{name}"), result.get(f"ci_high/{name}")
        within = "" if low is None or high is None else f" (95% CI {100 * low:.0f}-{100 * high:.0f})"
        parts.append(f"{labels.get(name, name)} {result[name]:.1%}{within}")
    if result.get(DISTINCT, 0) > 1:  # where a prompt has one right answer, it only repeats pass@k
        parts.append(f"{result[DISTINCT]:.1f} distinct right answers")
    if result.get("reward/mean") is not None:
        parts.append(f"mean reward {result['reward/mean']:.3f}{_each_reward(result)}")
    return f"{', '.join(parts)} on {result.get('prompts', 0):,} held-out prompts"


def _each_reward(metrics: Mapping[str, Any]) -> str:
    """In brackets, if there are several."""
    means = {match[1] or match[2]: x for key, x in metrics.items() if (match := _REWARD_MEAN.fullmatch(key))}
    return f" ({', '.join(f'{name} {_number(x)}' for name, x in means.items())})" * (len(means) > 1)


def _by_source(metrics: Mapping[str, Any], wanted: str) -> dict[str, Any]:
    parts = ((*split_source(key), value) for key, value in metrics.items())
    return {f"[{source}]": value for source, name, value in parts if source is not None and name == wanted}


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _sample_lines(sample: Mapping[str, Any], width: int) -> list[Text]:
    """The end of a prompt and the start of its completion, in a line or two each."""
    prompt, completion = (printable(" ".join(sample[key].split())) for key in ("prompt", "completion"))
    reward, room = "" if sample["reward"] is None else f" (reward {sample['reward']:.3g})", max(width - 12, 20)
    prompt = prompt if len(prompt) <= room else "..." + prompt[3 - room :]
    completion = completion if len(completion) <= 2 * room else completion[: 2 * room - 3] + "..."
    return [Text.assemble(("Prompt: ", "dim"), prompt), Text.assemble((f"Sample{reward}: ", "dim"), completion)]


def _sparkline(name: str, values: deque[float]) -> str:
    if not values:
        return ""
    low, span = min(values), (max(values) - min(values)) or 1
    return f"{name} " + "".join(_SPARKS[round((value - low) / span * (len(_SPARKS) - 1))] for value in values)
