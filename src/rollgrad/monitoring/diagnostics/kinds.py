"""What a rule returns, and the title of each kind."""

from dataclasses import dataclass

TITLES = {
    "unscored": "No completion has a reward",
    "mostly_unscored": "Most completions have no reward",
    "untrained": "No token is trained",
    "flat": "The reward never varies",
    "negative": "MaxRL needs rewards above 0",
    "silent": "The reward {} never gave a score",
    "stuck": "The reward {} never moved",
    "lagging": "The reward {} was left behind",
    "held_out_fell": "Held-out results have fallen",
    "held_out_loss": "The held-out loss has risen",
    "held_out_flat": "Held-out results did not follow the training reward",
    "mismatch": "The sampler disagrees with the trainer",
    "unrecorded": "Routing replay has little to replay",
    "collapse": "Entropy has collapsed",
    "runaway": "The entropy bonus outweighs the reward",
    "no_signal": "Most groups give no signal",
    "truncated": "Most answers are cut off",
    "resample": "Dynamic sampling falls short",
    "waiting": "Most of a step is spent waiting",
    "schedule": "The learning rate is 0",
    "risen": "The training reward has risen",
    "learned": "The task has been learned",
}


@dataclass(frozen=True)
class Diagnostic:
    kind: str  # a key of TITLES
    problem: str
    fix: str
    reward: str = ""  # the name of the one reward that it is about

    @property
    def title(self) -> str:
        return TITLES[self.kind].format(self.reward)
