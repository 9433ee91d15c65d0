"""Copies a run's metrics and samples to Weights & Biases and TensorBoard. Neither is imported until it is used."""

from rollgrad.run.trackers.dispatch import Trackers, check_trackers

__all__ = ["Trackers", "check_trackers"]
