"""Everything that sees the vocabulary: per-token statistics with gradients, and sampling. It needs torch alone."""

from rollgrad.head.logits import Logits, Shard
from rollgrad.head.stats import ExactKL, KLStats, TokenStats, View, token_stats
from rollgrad.parallel import RankGroup as Group
from rollgrad.records import Support

__all__ = ["ExactKL", "Group", "KLStats", "Logits", "Shard", "Support", "TokenStats", "View", "token_stats"]
