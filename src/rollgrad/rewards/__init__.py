"""Scores completions, with the user's functions, the built-in ones and reward models."""

from rollgrad.rewards.builtin import (
    exact_match,
    first_number,
    length,
    math,
    overlong_penalty,
    reasoning_gym,
    regex,
    think_format,
    uses_words,
)
from rollgrad.rewards.llm_judge import judge
from rollgrad.rewards.scoring import Rewards, Scores

__all__ = [
    "Rewards",
    "Scores",
    "exact_match",
    "first_number",
    "judge",
    "length",
    "math",
    "overlong_penalty",
    "reasoning_gym",
    "regex",
    "think_format",
    "uses_words",
]
