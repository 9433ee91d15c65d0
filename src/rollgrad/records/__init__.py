"""The frozen data that passes between generating and learning."""

from rollgrad.records.packing import PackedBatch, PrefixGroup, pack
from rollgrad.records.support import Support
from rollgrad.records.support_builder import SupportBuilder, append_supports
from rollgrad.records.trajectory import (
    MAX_REWARD,
    Episode,
    Finish,
    Message,
    Metrics,
    Prompt,
    Rollout,
    Trajectory,
    by_group,
)

__all__ = [
    "MAX_REWARD",
    "Episode",
    "Finish",
    "Message",
    "Metrics",
    "PackedBatch",
    "PrefixGroup",
    "Prompt",
    "Rollout",
    "Support",
    "SupportBuilder",
    "Trajectory",
    "append_supports",
    "by_group",
    "pack",
]
