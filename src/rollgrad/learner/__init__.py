"""Trajectories in, one update out. Nothing here knows how they were sampled."""

from rollgrad.learner.batch import Scored
from rollgrad.learner.learner import Learner

__all__ = ["Learner", "Scored"]
