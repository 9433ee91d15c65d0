"""Sampling from stock vLLM servers over HTTP. Only the NCCL transfer imports vLLM."""

from rollgrad.engines.vllm.engine import VllmEngine

__all__ = ["VllmEngine"]
