"""The builtin engine: samples from the policy's own modules, in the trainer's process."""

from rollgrad.engines.builtin.engine import BuiltinEngine

__all__ = ["BuiltinEngine"]
