"""Trajectories in, one update out. Nothing here knows how they were sampled."""

from rollgrad.learner.learner import Learner
from rollgrad.learner.scored import Scored

__all__ = ["Learner", "Scored"]
