"""The user's environment and tools, and the state of one multi-turn episode."""
