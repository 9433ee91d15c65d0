"""Agents: the user's code drives the episode, and calls the policy through an OpenAI-compatible endpoint."""
