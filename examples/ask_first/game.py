"""An environment of two turns: ask the keeper which box holds the prize, and then name that box."""

import random
import re

COLOURS = ["red", "blue", "green", "yellow"]


class Boxes:
    def reset(self, seed: int) -> None:
        """The members of a group get one seed, and so one prize. The prompt stays as the data has it."""
        self.prize, self.told = random.Random(seed).choice(COLOURS), False

    def step(self, reply: str) -> tuple[str, float, bool]:
        """Returns what the model reads next, a reward, and whether the game is over."""
        named = [word for word in re.findall("[a-z]+", reply.lower()) if word in COLOURS]
        if self.told or named:
            return "", float(named == [self.prize]), True
        self.told = True
        return f"The prize is in the {self.prize} box. Which colour do you pick?", 0.0, False
