"""Monitoring of a run: progress, diagnostics, logged samples, W&B and TensorBoard."""
