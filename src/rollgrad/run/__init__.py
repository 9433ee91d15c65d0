"""The one loop, and what it writes: the run's folder, checkpoints and progress."""
