"""From prompts to rewarded trajectories, for training and for evaluation. These are the engine's clients."""
