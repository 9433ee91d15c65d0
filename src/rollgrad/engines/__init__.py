"""Inference engines: requests in, trajectories out. Nothing here knows about the loss."""

from rollgrad.engines.protocol import Engine, Request
from rollgrad.engines.sampling_params import SamplingParams

__all__ = ["Engine", "Request", "SamplingParams"]
