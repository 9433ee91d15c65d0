"""Completions of several turns: the user's environment and tools, and the tokens that go between the replies."""

from rollgrad.environments.dialogue import Dialogue, Dialogues

__all__ = ["Dialogue", "Dialogues"]
