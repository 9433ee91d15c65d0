"""Finds, seeds and calls the user's own functions."""
