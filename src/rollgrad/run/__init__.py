"""The training loop, and the trainer whose steps it calls."""
