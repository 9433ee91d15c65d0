"""The learner: a rollout in, an update out. Nothing here knows how the trajectories were sampled."""

from rollgrad.learner.batch import Batch
from rollgrad.learner.learner import Learner

__all__ = ["Batch", "Learner"]
