"""The frozen data that passes between generating and learning."""

from rollgrad.records.images import Image, PromptImages
from rollgrad.records.packing import PackedBatch, PrefixGroup, pack
from rollgrad.records.routing import RoutedExperts
from rollgrad.records.support import Support
from rollgrad.records.support_builder import SupportBuilder, append_supports
from rollgrad.records.trajectory import (
    ENVIRONMENT_REWARD,
    MAX_REWARD,
    Episode,
    Finish,
    Message,
    Metrics,
    Prompt,
    Rollout,
    Trajectory,
    by_episode,
    by_group,
    by_source,
    episode_indices,
    episode_length,
    provenance,
)

__all__ = [
    "ENVIRONMENT_REWARD",
    "MAX_REWARD",
    "Episode",
    "Finish",
    "Image",
    "Message",
    "Metrics",
    "PackedBatch",
    "PrefixGroup",
    "Prompt",
    "PromptImages",
    "Rollout",
    "RoutedExperts",
    "Support",
    "SupportBuilder",
    "Trajectory",
    "append_supports",
    "by_episode",
    "by_group",
    "by_source",
    "episode_indices",
    "episode_length",
    "pack",
    "provenance",
]
