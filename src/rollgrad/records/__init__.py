"""The frozen data that passes between generating and learning."""

from rollgrad.records.packing import PackedBatch, PrefixGroup, pack
from rollgrad.records.support import Support
from rollgrad.records.trajectory import Completion, Episode, Finish, Message, Prompt, Request, Rollout, Trajectory

__all__ = [
    "Completion",
    "Episode",
    "Finish",
    "Message",
    "PackedBatch",
    "PrefixGroup",
    "Prompt",
    "Request",
    "Rollout",
    "Support",
    "Trajectory",
    "pack",
]
