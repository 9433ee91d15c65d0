"""Diagnoses stored runs: each from its logs, in the order in which training would have, and all side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollgrad.config import Config
from rollgrad.config.data import RewardConfig
from rollgrad.monitoring.diagnostics.held_out import data_name
from rollgrad.monitoring.diagnostics.kinds import Diagnostic
from rollgrad.monitoring.diagnostics.rules import Diagnostics
from rollgrad.monitoring.diagnostics.trend import WINDOW
from rollgrad.storage.logs import Row, as_number, read_run_file

# These are about the run so far. The others are about a few steps, and may come back at the next.
_CUMULATIVE = ("flat", "silent", "stuck", "lagging")


@dataclass(frozen=True)
class Occurrence:
    """A diagnostic in one run."""

    diagnostic: Diagnostic  # as it was worded at its first step
    steps: list[int]  # at which it held; none for a note
    resolved: bool = False  # the run has gone on without it


def read_changes(folder: Path) -> list[Row]:
    """The settings that changed when a run resumed, each with its `key` and the last `step` before the change."""
    try:
        changes = read_run_file(folder)["changes"]
        return [each for each in changes if isinstance(each["key"], str) and as_number(each["step"]) is not None]
    except (KeyError, TypeError):  # it is damaged, or from before changes were recorded
        return []


def diagnose(
    config: Config, metrics: Sequence[Row], evaluations: Sequence[Row], changes: Sequence[Row]
) -> list[Occurrence]:
    """The warnings, and then the note if there is one. The logs are in step order."""
    rules = Diagnostics(config, config.model.dtype)
    found: dict[str, tuple[Diagnostic, list[int], Sequence[Row]]] = {}
    events = [(row, log) for log in (metrics, evaluations, changes) for row in log]
    for row, log in sorted(events, key=lambda event: event[0]["step"]):
        if log is changes:
            rules.forget(row["key"])
            continue
        for diagnostic in rules.check(row) if log is metrics else rules.check_evaluation(row["step"], row):
            found.setdefault(diagnostic.title, (diagnostic, [], log))[1].append(row["step"])
    warnings = []
    for diagnostic, steps, log in found.values():
        quiet = WINDOW if log is metrics and diagnostic.kind not in _CUMULATIVE else 1
        warnings.append(Occurrence(diagnostic, steps, resolved=log[-1]["step"] - steps[-1] >= quiet))
    # A mean over a few of the completions says nothing about the task.
    if any(not each.resolved and each.diagnostic.kind.endswith("unscored") for each in warnings):
        return warnings
    return warnings + [Occurrence(note, []) for note in filter(None, [rules.note()])]


def comparison_caveats(configs: Sequence[Config]) -> Iterator[str]:
    """Which results of these runs measure different things, so that the highest is not the best."""
    if not train_on_the_same_rewards(configs):
        yield "The runs are trained on different rewards, so their reward values cannot be compared."
    if not evaluate_alike(configs):
        yield "The runs are evaluated with different rewards, thresholds or prompts, so pass@k cannot be compared."


def train_on_the_same_rewards(configs: Sequence[Config]) -> bool:
    training = [_scoring(config, config.training_rewards) for config in configs]
    return all(each == training[0] for each in training)


def evaluate_alike(configs: Sequence[Config]) -> bool:
    """Whether those that evaluate do so on the same prompts, with the same rewards and threshold."""
    held_out = [
        (
            [_scoring(config, source.rewards) for source in config.held_out_sources],
            config.eval.threshold,
            data_name(config.data.eval) or config.data.eval or config.eval.problems,
        )
        for config in configs
        if config.evaluates
    ]
    return all(each == held_out[0] for each in held_out)


def _scoring(config: Config, rewards: Sequence[RewardConfig]) -> list[object]:
    specs = [vars(spec) | dict.fromkeys(["name", "timeout", "workers"]) for spec in rewards]
    return [*specs, config.environment.function, config.environment.agent, config.environment.args]
