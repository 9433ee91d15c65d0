"""The frozen data that passes between generating and learning."""

from rollgrad.records.support import Support
from rollgrad.records.trajectory import Completion, Finish, Message, Prompt, Rollout, Trajectory

__all__ = ["Completion", "Finish", "Message", "Prompt", "Rollout", "Support", "Trajectory"]
