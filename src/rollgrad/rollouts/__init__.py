"""From prompts to rewarded trajectories, for training and for evaluation."""
