"""What a run shows of itself: progress, diagnostics, logged samples, W&B and TensorBoard."""
