"""The rewards and the environment of the stored runs. Each release's folder has its own copy."""

import os
from itertools import count

_calls = count(1)


def vowels(completions, **_):
    if next(_calls) == int(os.environ.get("DIE_AT_REWARD_CALL", 0)):
        os._exit(9)
    return [sum(map(text.count, "aeiou")) + len(text) / 10 for text in completions]


def low_ids(completion_ids, **_):
    return [-sum(ids) / 10_000 for ids in completion_ids]


class Echo:
    def reset(self, seed):
        self.turns_left = 2 + seed % 2

    def step(self, reply):
        self.turns_left -= 1
        return f"{reply[:1]}?", len(set(reply)) / 4, not self.turns_left
