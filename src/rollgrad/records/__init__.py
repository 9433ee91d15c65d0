"""The frozen data that passes between generating and learning."""

from rollgrad.records.pack import Example, Family, Pack
from rollgrad.records.support import Support
from rollgrad.records.trajectory import Completion, Episode, Finish, Message, Prompt, Request, Rollout, Trajectory

__all__ = [
    "Completion",
    "Episode",
    "Example",
    "Family",
    "Finish",
    "Message",
    "Pack",
    "Prompt",
    "Request",
    "Rollout",
    "Support",
    "Trajectory",
]
