"""A two-turn environment: the model asks which box holds the prize, and then names that box."""

import random
import re

COLOURS = ["red", "blue", "green", "yellow"]


class Boxes:
    def reset(self, seed: int) -> None:
        """All episodes in a group get the same seed, and so the same prize. Returning None keeps the prompt."""
        self.prize, self.told = random.Random(seed).choice(COLOURS), False

    def step(self, reply: str) -> tuple[str, float, bool]:
        """Returns the next observation, the reward, and whether the episode is done."""
        named = [word for word in re.findall("[a-z]+", reply.lower()) if word in COLOURS]
        if self.told or named:
            return "", float(named == [self.prize]), True
        self.told = True
        return f"The prize is in the {self.prize} box. Which colour do you pick?", 0.0, False
