"""The frozen data that passes between generating and learning."""

from rollgrad.records.pack import Example, Family, Pack
from rollgrad.records.support import Support
from rollgrad.records.trajectory import Completion, Finish, Message, Prompt, Rollout, Trajectory

__all__ = ["Completion", "Example", "Family", "Finish", "Message", "Pack", "Prompt", "Rollout", "Support", "Trajectory"]
