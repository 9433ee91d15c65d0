"""Attention over packed sequences that share prompts, with a kernel for each device."""
