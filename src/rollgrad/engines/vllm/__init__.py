"""Sampling from stock vLLM servers over HTTP. Only the NCCL transfer imports vLLM."""

from rollgrad.engines.vllm.engine import VllmEngine
from rollgrad.engines.vllm.policy import Served, Snapshot

__all__ = ["Served", "Snapshot", "VllmEngine"]
