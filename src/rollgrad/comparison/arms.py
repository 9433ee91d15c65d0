"""Compares an arm with the baseline: pairs their runs, leaves out what they measure differently, and sums it up."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollgrad.comparison.difference import MISS_RATE, Difference, paired_difference
from rollgrad.comparison.outcome import DISTINCT_RIGHT, TRAINING, Outcome, informative
from rollgrad.monitoring.diagnostics.stored import evaluate_alike, train_on_the_same_rewards

Pair = tuple[Outcome, Outcome]  # a run of the arm, and one of the baseline


@dataclass(frozen=True)
class Comparison:
    differences: dict[str, Difference]  # by measure: the held-out ones, and then those of training
    notes: list[str]  # what was left out or could not be paired

    @property
    def summary(self) -> str:
        """What the runs show, in a sentence. Held-out results decide it, where there are any."""
        deciding = {name: each for name, each in self.differences.items() if name not in TRAINING}
        deciding = deciding or {name: each for name, each in self.differences.items() if name != "entropy"}
        if not deciding:
            return "It has no result that can be compared with the baseline's."
        if all(each.interval is None for each in deciding.values()):
            return "One seed cannot tell it from the baseline. Run at least three, as with seed=0,1,2."
        by_verdict = {
            verdict: ", ".join(name for name, each in deciding.items() if each.verdict == verdict)
            for verdict in ("higher", "lower")
        }
        clear = " and ".join(f"{verdict} in {names}" for verdict, names in by_verdict.items() if names)
        return f"It is {clear}." if clear else "These runs cannot tell it from the baseline."


def compare(arm: Sequence[Outcome], baseline: Sequence[Outcome]) -> Comparison:
    """Each is the finished runs of one arm."""
    if not (pairs := _pairs(arm, baseline)):
        return Comparison({}, [f"{'The baseline' if arm else 'It'} has no finished run."])
    runs, notes = [run for pair in pairs for run in pair], []
    if extra := abs(len(arm) - len(baseline)):
        notes.append(
            f"Left out for want of a pair: {extra} run(s) of {'it' if len(arm) > len(baseline) else 'the baseline'}."
        )
    configs, held_out, training = [run.config for run in runs], informative(runs), [*TRAINING]
    if held_out and (not evaluate_alike(configs) or len({(*run.places,) for run in runs if run.places}) > 1):
        held_out = []
        notes.append(
            "Its held-out prompts, rewards or threshold are not the baseline's, so no such result is compared."
        )
    if len({run.samples for run in runs}) > 1 and any(name.startswith(DISTINCT_RIGHT) for name in held_out):
        held_out = [name for name in held_out if not name.startswith(DISTINCT_RIGHT)]
        notes.append("It has another eval.samples, so the distinct right answers are not compared.")
    if not train_on_the_same_rewards(configs):
        training.remove("reward")
        notes.append("It is trained on other rewards, so the training reward is not compared.")
    shared = [name for name in (*held_out, *training) if all(name in run.values for run in runs)]
    differences = {name: _difference(pairs, name) for name in shared}
    if any(name.startswith("pass@") and each.prompts is None for name, each in differences.items()):
        notes.append(
            "Some runs lack their last samples in eval_samples/, so its intervals hold for these prompts only."
        )
    return Comparison(differences, notes)


def chance_note(comparisons: Sequence[Comparison]) -> str:
    """A caution for a table in which something stands out. Empty for any other."""
    differences = [each for comparison in comparisons for each in comparison.differences.values() if each.interval]
    if len(differences) < 2 or not any(each.is_clear for each in differences):
        return ""
    return (
        f"Where there is no true difference, one interval in {1 / MISS_RATE:.0f} still leaves out 0, and there are "
        f"{len(differences):,} intervals here. Confirm a narrow result with new seeds."
    )


def _pairs(arm: Sequence[Outcome], baseline: Sequence[Outcome]) -> list[Pair]:
    """Runs with the same seed, and then the rest in order. Those are independent, so any pairing of them is fair."""
    shared = {run.config.seed for run in arm} & {run.config.seed for run in baseline}
    ordered = (
        sorted(runs, key=lambda run: (run.config.seed not in shared, run.config.seed)) for runs in (arm, baseline)
    )
    return list(zip(*ordered, strict=False))


def _difference(pairs: Sequence[Pair], measure: str) -> Difference:
    sides = list(zip(*pairs, strict=True))
    if (
        len({len(run.by_prompt.get(measure, ())) for side in sides for run in side}) == 1
        and measure in sides[0][0].by_prompt
    ):
        return paired_difference(*([run.by_prompt[measure] for run in side] for side in sides))
    return paired_difference(*([run.values[measure] for run in side] for side in sides))
